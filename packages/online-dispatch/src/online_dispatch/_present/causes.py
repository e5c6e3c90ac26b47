"""Why two runs differ: the settings, weights and batches that they recorded, compared step by step."""

import heapq
import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from .._console import counted
from .._errors import InputError
from .._store.reader import SavedRank, records_in

# The order in which groups are listed. A difference in the first four makes these two different jobs.
_GROUPS = (
    "optimizer",
    "module",
    "weights",
    "batch",
    "config",
    "class",
    "seed",
    "state",
    "torch",
    "variable",
    "version",
)
_DECIDING = _GROUPS[:4]
# These choose among implementations of the same update.
_IMPLEMENTATIONS = re.compile(r"\.(foreach|fused|capturable|differentiable|inplace|initial_lr)$")
_ROUNDING = {"bfloat16": 2.0**-5, "float16": 2.0**-8}
_TITLES = {"weights": "the first weights of", "batch": "the batch,", "class": "the class of"}


@dataclass
class Cause:
    step: int
    key: str
    text: str
    is_deciding: bool

    @property
    def group(self) -> str:
        return self.key.partition(" ")[0]

    def __str__(self) -> str:
        name = f"{_TITLES.get(self.group, self.group)} {self.key.partition(' ')[2]}"
        return f"{name}: {self.text}" + f", from step {self.step}" * bool(self.step or self.group == "batch")


def _by_step(saved: SavedRank, side: int) -> Iterator[tuple[int, int, dict[str, Any]]]:
    step = 0
    for record in records_in(saved.path, ("settings",)) if saved.has_sites else ():
        if not (isinstance(record.get("step"), int) and isinstance(record.get("values"), dict)):
            raise InputError(f"{saved.path}: damaged record of settings")
        step = max(step, record["step"])  # The count starts again when the job makes its optimizer.
        yield step, side, record["values"]


def _tensors(a: dict[str, Any], b: dict[str, Any]) -> tuple[str, bool]:
    if a.get("shape") != b.get("shape"):
        return f"its shape is {a.get('shape')} in A and {b.get('shape')} in B", True
    if "norm" not in a or "norm" not in b:
        return "other values", True
    allowed = max(_ROUNDING.get(side["dtype"], 1e-5) for side in (a, b)) * max(a["norm"], b["norm"])
    if abs(a["norm"] - b["norm"]) > allowed:
        return f"other values, of norm {a['norm']:.4g} in A and {b['norm']:.4g} in B", True
    if abs(a["projection"] - b["projection"]) > allowed:
        return "other values, or the same in another order", True
    if a["dtype"] != b["dtype"]:
        return f"{a['dtype']} in A and {b['dtype']} in B", False
    return "values that differ very little", False


def _cause(step: int, key: str, a: Any, b: Any) -> Cause:
    group = key.partition(" ")[0]
    if isinstance(a, dict) and isinstance(b, dict):
        return Cause(step, key, *_tensors(a, b))
    if isinstance(a, dict) or isinstance(b, dict):
        return Cause(step, key, f"only in {'B' if a is None else 'A'}", False)
    if group == "state":
        return Cause(step, key, "it differs", False)
    shown = (
        "absent" if value is None else value if isinstance(value, str) else json.dumps(value)
        for value in (a, b)
    )
    is_deciding = group in _DECIDING and None not in (a, b) and not _IMPLEMENTATIONS.search(key)
    return Cause(step, key, "{} in A and {} in B".format(*shown), is_deciding)


def find_causes(a: SavedRank, b: SavedRank) -> list[Cause]:
    """The first difference in each setting, if both runs have recorded theirs."""
    ends = [max((step for step, *_ in _by_step(saved, 0)), default=None) for saved in (a, b)]
    if ends[0] is None or ends[1] is None:
        return []
    # Where one run is longer, its later batches and rates differ from nothing. A run records only changes.
    last = min(
        max(end, _last_step(saved)) for end, saved in zip(ends, (a, b), strict=True) if end is not None
    )
    values: tuple[dict[str, Any], ...] = ({}, {})
    causes: dict[str, Cause] = {}
    merged = heapq.merge(_by_step(a, 0), _by_step(b, 1), key=lambda entry: entry[0])
    for step, entries in itertools.groupby(merged, lambda entry: entry[0]):
        if step > last:
            break
        changed: dict[str, Any] = {}
        for _, side, settings in entries:
            values[side].update(settings)
            changed |= settings
        for key in changed:
            pair = values[0].get(key), values[1].get(key)
            if pair[0] == pair[1]:
                if key in causes and "absent" in causes[key].text:
                    del causes[key]  # One run has only come to it later.
            elif key not in causes or not causes[key].is_deciding:
                cause = _cause(step, key, *pair)
                causes[key] = cause if cause.is_deciding else causes.get(key, cause)
    return list(causes.values())


def _last_step(saved: SavedRank) -> int:
    """The last that it has certainly finished."""
    return max((int(record.get("steps", 0)) - 1 for record in records_in(saved.path, ("end",))), default=0)


def describe_causes(causes: list[Cause], limit: int) -> list[str]:
    lines = []
    for is_deciding, title in (
        (True, "The runs were given different work:"),
        (False, "They were set up differently:"),
    ):
        chosen = [cause for cause in causes if cause.is_deciding == is_deciding]
        lines += [title] * bool(chosen)
        groups: dict[str, list[Cause]] = {}
        for cause in sorted(
            chosen, key=lambda c: (c.step, _GROUPS.index(c.group) if c.group in _GROUPS else 99)
        ):
            groups.setdefault(cause.group, []).append(cause)
        for group, members in groups.items():
            # One tensor or class speaks for the others of its group.
            shown = 1 if group in ("weights", "batch", "class", "state") else limit
            lines += [f"  {cause}" for cause in members[:shown]]
            if len(members) > shown:
                lines[-1] += f" (and {counted(len(members) - shown, 'other')})"
    return lines
