"""Hotspots as a tree of modules, with one root for each model."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from .hotspots import Hotspot, grouped, time_in

# Numbered layers of one class are shown as one, `*`, unless one of them has most of their time.
FEWEST_ALIKE = 3
ANY_NUMBER = "*"


@dataclass
class Branch:
    # The model's name and the path, joined by dots.
    name: str
    # The end of `name` that its parent's lacks.
    label: str
    kind: str
    # All of its time, its children's included, and the part that is in none of them.
    rows: list[Hotspot]
    own: list[Hotspot] = field(default_factory=list)
    children: list["Branch"] = field(default_factory=list)

    def walk(self, depth: int = 0) -> Iterator[tuple[int, "Branch"]]:
        yield depth, self
        for child in self.children:
            yield from child.walk(depth + 1)


def module_tree(rows: list[Hotspot]) -> list[Branch]:
    models = grouped(rows, lambda row: row.module and row.module.model)
    return [_branch(model, model, _step(own[0], -1)[1], own, 0) for model, own in models.items()]


def _step(row: Hotspot, depth: int) -> tuple[str, str]:
    """The name and the class of the module at this depth beneath the model, or no name if the path ends."""
    assert row.module is not None
    names = row.module.path.split(".") if row.module.path else []
    if depth >= len(names):
        return "", ""
    return names[depth] if depth >= 0 else "", row.module.classes[min(depth + 1, len(row.module.classes) - 1)]


def _branch(name: str, label: str, kind: str, rows: list[Hotspot], depth: int) -> Branch:
    parts = grouped(rows, lambda row: _step(row, depth))
    own = parts.pop(("", ""), [])
    for alike in {each for _, each in parts}:
        numbered = [key for key in parts if key[0].isdecimal() and key[1] == alike]
        together = [row for key in numbered for row in parts[key]]
        if len(numbered) >= FEWEST_ALIKE and time_in(parts[numbered[0]]) <= 0.6 * time_in(together):
            parts = {key: each for key, each in parts.items() if key not in numbered}
            parts[ANY_NUMBER, alike] = together
    children = [_branch(f"{name}.{key[0]}", *key, each, depth + 1) for key, each in parts.items()]
    if depth and not own and len(children) == 1:  # A list of layers, say, needs no row of its own.
        children[0].label = f"{label}.{children[0].label}"
        return children[0]
    return Branch(name, label, kind, rows, own, sorted(children, key=lambda each: -time_in(each.rows)))
