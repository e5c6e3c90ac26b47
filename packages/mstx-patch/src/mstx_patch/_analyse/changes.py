"""What grew between two runs, or between two parts of one: the phase, the module and the line."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from .._format import FORWARD, Line
from .hotspots import Hotspot, at, by_line, grouped, samples_in, time_in
from .owners import DERIVED_FORWARD
from .tree import ANY_NUMBER

# Of all the growth, for a phase to be named; and of the phase's, for a module and a line.
PHASE_PART = 0.2
MODULE_PART = 0.6
LINE_PART = 0.4
# What is named must have grown by this many times the error of its samples.
ERRORS = 1.5


class Change(NamedTuple):
    phase: str
    # The phase's time in a step, in microseconds.
    before: float
    after: float
    module: str | None
    line: Line | None

    def __str__(self) -> str:
        return (
            f"{self.phase} grew from {self.before / 1e3:.1f} to {self.after / 1e3:.1f} ms a step"
            + f", in {self.module}" * bool(self.module)
            + at(self.line)
        )

    def evidence(self) -> dict[str, Any]:
        return {"phase": self.phase, "module": self.module, "line": self.line and self.line._asdict()}


def what_grew(before: list[Hotspot], after: list[Hotspot]) -> list[Change]:
    """The times are those of one step. The largest growth comes first."""
    old, new = (
        grouped(rows, lambda row: FORWARD if row.phase == DERIVED_FORWARD else row.phase)
        for rows in (before, after)
    )
    growth = {phase: time_in(rows) - time_in(old.get(phase, [])) for phase, rows in new.items()}
    least = PHASE_PART * sum(each for each in growth.values() if each > 0)
    phases = sorted(
        (phase for phase, grown in growth.items() if grown > 0 and grown >= least), key=growth.__getitem__
    )
    return [_explain(phase, old.get(phase, []), new[phase]) for phase in reversed(phases)]


def _explain(phase: str, before: list[Hotspot], after: list[Hotspot]) -> Change:
    whole = time_in(after) - time_in(before)

    def grew(old: list[Hotspot], new: list[Hotspot], part: float) -> bool:
        # Time in which no sample fell may have been spent in this very place.
        unknown = time_in(row for row in before if row.line is None and row not in old)
        error = math.hypot(_error(old, before), _error(new, after))
        return time_in(new) - time_in(old) - unknown >= max(part * whole, ERRORS * error)

    old_modules, new_modules = _by_module(before), _by_module(after)
    grown = [key for key, rows in new_modules.items() if grew(old_modules.get(key, []), rows, MODULE_PART)]
    # The deepest, and one layer rather than all that are like it.
    module = max(grown, key=lambda key: (len(key), ANY_NUMBER not in key), default=None)
    old, new = (before, after) if module is None else (old_modules.get(module, []), new_modules[module])
    old_lines, new_lines = grouped(old, _identity), grouped(new, _identity)
    lines = [key for key, rows in new_lines.items() if grew(old_lines.get(key, []), rows, LINE_PART)]
    line = max(lines, key=lambda key: time_in(new_lines[key]) - time_in(old_lines.get(key, [])), default=None)
    return Change(
        phase,
        time_in(before),
        time_in(after),
        _title(module, new[0]) if module else None,
        line and next(iter(by_line(new_lines[line]))),
    )


def _error(rows: list[Hotspot], phase: list[Hotspot]) -> float:
    """The standard error of the rows' time, as the samples of their phase have estimated it."""
    part, count = time_in(rows) / (time_in(phase) or 1), samples_in(phase)
    return time_in(phase) * math.sqrt(max(part * (1 - part), 0) / count) if count else 0


def _identity(row: Hotspot) -> tuple[str, str, int] | None:
    """The same for a line that has moved within its function, or whose checkout has."""
    return row.line and (os.path.basename(row.line.file), row.line.function, row.checksum or row.line.line)


def _by_module(rows: list[Hotspot]) -> dict[tuple[str, ...], list[Hotspot]]:
    groups = defaultdict(list)
    for row in rows:
        for key in set(_enclosing(row)):
            groups[key].append(row)
    return groups


def _enclosing(row: Hotspot) -> Iterator[tuple[str, ...]]:
    if row.module is not None:
        path = [row.module.model, *filter(None, row.module.path.split("."))]
        for names in (path, [ANY_NUMBER if name.isdecimal() else name for name in path]):
            yield from (tuple(names[:length]) for length in range(1, len(names) + 1))


def _title(path: tuple[str, ...], row: Hotspot) -> str:
    assert row.module is not None
    return str(row.module._replace(path=".".join(path[1:]), classes=row.module.classes[: len(path)]))
