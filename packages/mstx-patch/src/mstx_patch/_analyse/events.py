"""One process's events, packed as they are read."""

import math
from array import array
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from .._format import (
    COMPILE,
    DATALOADER,
    GENERATE,
    MEMORY,
    MODEL_CALL,
    PEAK_MEMORY,
    PHASE,
    SAMPLE,
    STATUS,
    STEP,
)
from .intervals import Intervals, Times
from .reader import Event


class Key(NamedTuple):
    category: str
    name: str
    tid: int
    # A loader's dataset, or CALL.
    detail: str | None


# Of a step that a model's call ended, rather than an update.
CALL = "call"


class Line(NamedTuple):
    file: str
    line: int
    function: str
    within: str | None

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}" + f", within {self.within}" * bool(self.within)


class Compile(NamedTuple):
    start: float
    duration: float
    function: str
    file: str
    line: int
    # Only a recompile has one.
    reason: str | None


class Columns:
    """Rows of numbers that begin with a moment."""

    def __init__(self, types: str) -> None:
        self.columns: list[array[Any]] = [array(each) for each in types]

    def add(self, *row: float) -> None:
        for column, value in zip(self.columns, row, strict=True):
            column.append(value)

    def in_order(self) -> list[Any]:
        columns = [np.frombuffer(column, column.typecode) for column in self.columns]
        for column in columns:
            if not np.isfinite(column).all():
                raise ValueError(f"{column[~np.isfinite(column)][0]} is not a time or a size")
        if (columns[0][1:] < columns[0][:-1]).any():
            order = np.argsort(columns[0], kind="stable")
            for column in columns:
                column[:] = column[order]
        return columns


@dataclass
class Status:
    device: str | None = None
    dropped: int = 0
    closed: bool = False
    open: list[str] = field(default_factory=list)
    wants_forward: bool = False
    never_on: str | None = None
    closed_at: float | None = None


class Events:
    def __init__(self) -> None:
        self.marks: Counter[tuple[str, str]] = Counter()
        self.status = Status()
        self.compiles: list[Compile] = []
        self.lines: dict[Line, int] = {}
        # Start, duration, time to the first token or -1, sequences and their length.
        self.generations = Columns("ddddd")
        # Moment, weight and the line's number in `lines`.
        self.samples = Columns("ddi")
        # By counter and place: moment and bytes.
        self.readings = {
            (counter, place): Columns("df")
            for counter in (MEMORY, PEAK_MEMORY)
            for place in ("host", "device")
        }
        self._ranges: dict[tuple[Any, ...], Columns] = {}

    def add(self, events: Iterable[Event]) -> None:
        for event in events:
            kind, name = event["ph"], event["name"]
            if kind == "X" or kind == "b":
                self._add_range(name, event)
            elif kind == "C":
                for place, size in event["args"].items():
                    if readings := self.readings.get((name, place)):
                        moments, sizes = readings.columns
                        moments.append(event["ts"])
                        sizes.append(size)
            elif kind == "i":
                self.marks[str(event["cat"]), str(name)] += 1
            elif kind == "M" and name == MODEL_CALL:
                self._add_range(name, event)
            elif kind == "M" and name == SAMPLE:
                args = event["args"]
                within = args["within"] and str(args["within"])
                line = Line(str(args["file"]), int(args["line"]), str(args["function"]), within)
                self.samples.add(event["ts"], event["dur"], self.lines.setdefault(line, len(self.lines)))
            elif kind == "M" and name == STATUS:
                self.status = _status(event["args"])

    def _add_range(self, name: str, event: Event) -> None:
        category, start, duration = event["cat"], event["ts"], event["dur"]
        if not (-math.inf < start < math.inf and 0 <= duration < math.inf):
            raise ValueError(f"a range starts at {start} and lasts {duration}")
        detail = number = None
        if category == PHASE and (name == STEP or "args" in event):
            args = event["args"]
            if name == STEP:
                number, detail = args["step"], CALL if args.get("call") else None
            elif name == DATALOADER:
                detail = args.get("dataset")
            elif name == COMPILE:
                place = str(args["function"]), str(args["file"]), int(args["line"])
                reason = str(args["reason"]) if "reason" in args else None
                self.compiles.append(Compile(start, duration, *place, reason))
            elif name == GENERATE:
                first = -1 if args["first_token"] is None else args["first_token"]
                self.generations.add(start, duration, first, args["sequences"], args["length"])
        key = category, name, event["tid"], detail
        if (ranges := self._ranges.get(key)) is None:
            ranges = self._ranges[key] = Columns("ddq" if (category, name) == (PHASE, STEP) else "dd")
        columns = ranges.columns
        columns[0].append(start)
        columns[1].append(duration)
        if len(columns) > 2:
            columns[2].append(number)

    def ranges(self) -> tuple[dict[Key, Intervals], dict[Key, Times]]:
        """Each range's occurrences on each thread, and the steps' numbers."""
        found, numbers = {}, {}
        for (category, name, tid, detail), ranges in self._ranges.items():
            key = Key(str(category), str(name), tid, detail and str(detail))
            starts, durations, *more = ranges.in_order()
            found[key] = Intervals(starts, durations)
            if more:
                numbers[key] = more[0]
        return found, numbers


def _status(args: dict[str, Any]) -> Status:
    if (closed_at := args.get("closed_at")) is not None and not math.isfinite(closed_at):
        raise ValueError(f"it was closed at {closed_at}")
    return Status(
        device=args["device"] and str(args["device"]),
        dropped=int(args["dropped"]),
        closed=bool(args["closed"]),
        open=[str(each) for each in args["open"]],
        wants_forward=bool(args.get("wants_forward")),
        never_on=args.get("never_on") and str(args["never_on"]),
        closed_at=closed_at,
    )
