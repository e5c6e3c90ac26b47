"""One process's events, packed as they are read."""

import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from .._format import (
    BATCH,
    COMPILE,
    CORES,
    DATALOADER,
    DEVICE_STEP,
    EVALUATION,
    EXAMINED,
    GENERATE,
    MEMORY,
    MODEL_CALL,
    PADDING,
    PEAK_MEMORY,
    PHASE,
    SAMPLE,
    STATUS,
    STEP,
    Line,
    Module,
)
from .intervals import Intervals, Times
from .reader import Event


class Key(NamedTuple):
    category: str
    name: str
    tid: int
    # A loader's dataset, or one of the three below.
    detail: str | None


# Of a step that a model's call ended, rather than an update.
CALL = "call"
# Of an evaluation that no framework announced.
INFERRED = "inferred"
# Of a range that had not ended when the trace did.
OPEN = "still open"


class Spot(NamedTuple):
    """Where a sample found the job."""

    line: Line
    module: Module | None
    checksum: int | None


class Caller(NamedTuple):
    """A model, or a part of one, that a thread calls."""

    model: str
    part: str
    tid: int
    # Whether it is given token ids.
    tokens: bool


class CoreReading(NamedTuple):
    start: float
    duration: float
    threads: int
    # A bit for each core that the process may use.
    cores: int
    # The training thread's wait for a core, and the time that the process's other threads ran.
    waited: float
    others_ran: float
    quota: float | None
    throttled: float
    throttled_periods: float


class FlopCount(NamedTuple):
    flops: float
    start: float
    duration: float
    compiled: bool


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
    open_ranges: list[tuple[Key, float]] = field(default_factory=list)
    recording: bool = True
    raised: bool = False
    detects_anomalies: bool = False
    flops: FlopCount | None = None
    profile: dict[str, Any] = field(default_factory=dict)


class Events:
    def __init__(self) -> None:
        self.marks: Counter[tuple[str, str]] = Counter()
        self.status = Status()
        self.compiles: list[Compile] = []
        self.spots: dict[Spot, int] = {}
        # Start, duration, time to the first token or -1, sequences and their length.
        self.generations = Columns("ddddd")
        # Moment, weight and the number in `spots`.
        self.samples = Columns("ddi")
        # Moment, samples and the number of elements.
        self.batches: dict[Caller, Columns] = defaultdict(lambda: Columns("dff"))
        # Moment, the places of a mask that are padding, and all of its places.
        self.padding = Columns("ddd")
        # The start of each epoch of a loader, and the workers that it starts.
        self.epochs = Columns("dd")
        # The host's moment, the device's lag, and the start of the step.
        self.device_marks = Columns("ddd")
        self.examined = Columns("dd")
        self.cores: list[CoreReading] = []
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
            elif kind == "M":
                self._add_metadata(name, event)

    def _add_metadata(self, name: str, event: Event) -> None:
        if name == MODEL_CALL:
            self._add_range(name, event)
        elif name == BATCH:
            self._add_batch(event, event["args"])
        elif name == SAMPLE:
            number = self.spots.setdefault(read_spot(event["args"]), len(self.spots))
            self.samples.add(event["ts"], _amount(event["dur"]), number)
        elif name == PADDING:
            self.padding.add(event["ts"], event["args"]["padding"], event["args"]["of"])
        elif name == DEVICE_STEP:
            for offset, lag in event["args"]["marks"]:
                self.device_marks.add(event["ts"] + offset / 1e3, _amount(lag) / 1e3, event["ts"])
        elif name == EXAMINED:
            self.examined.add(event["ts"], _amount(event["dur"]))
        elif name == CORES:
            self.cores.append(_core_reading(event, event["args"]))
        elif name == STATUS:
            self.status = _status(event["args"])

    def _add_batch(self, event: Event, args: dict[str, Any]) -> None:
        shape, ids = args["shape"], "ids" in args
        # One vector of floats is a sample without a batch around it.
        samples = 0 if not shape else shape[0] if len(shape) > 1 or ids else 1
        caller = Caller(str(args["model"]), str(args.get("part", "")), event["tid"], ids and len(shape) == 2)
        self.batches[caller].add(event["ts"], samples, math.prod(map(int, shape)) if shape else 0)

    def _add_range(self, name: str, event: Event) -> None:
        category, start, duration = event["cat"], event["ts"], event["dur"]
        if not (-math.inf < start < math.inf and 0 <= duration < math.inf):
            raise ValueError(f"a range starts at {start} and lasts {duration}")
        detail = number = None
        if event["ph"] == "b" and (category, name) == (PHASE, EVALUATION):
            detail = INFERRED
        if category == PHASE and (name == STEP or "args" in event):
            args = event["args"]
            if name == STEP:
                number, detail = args["step"], CALL if args.get("call") else None
            elif name == DATALOADER:
                detail = args.get("dataset")
                if "new_workers" in args:
                    self.epochs.add(start, args["new_workers"])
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


def _amount(value: Any) -> float:
    if not 0 <= value < math.inf:
        raise ValueError(f"{value} is not a time or a size")
    return float(value)


def read_spot(args: dict[str, Any]) -> Spot:
    line = Line(
        str(args["file"]), int(args["line"]), str(args["function"]), args["within"] and str(args["within"])
    )
    module = None
    if found := args.get("module"):
        classes = tuple(map(str, found["classes"])) or (str(found["model"]),)
        module = Module(
            str(found["model"]), str(found["path"]), classes, _amount(found["weights"]), bool(found["stock"])
        )
    return Spot(line, module, args.get("checksum") and int(args["checksum"]))


def _core_reading(event: Event, args: dict[str, Any]) -> CoreReading:
    return CoreReading(
        _amount(event["ts"]),
        _amount(event["dur"]),
        int(args["threads"]),
        int(args["cores"], 16),
        _amount(args["waited"]),
        _amount(args["others_ran"]),
        args.get("quota") and _amount(args["quota"]),
        _amount(args.get("throttled", 0)),
        _amount(args.get("throttled_periods", 0)),
    )


def _status(args: dict[str, Any]) -> Status:
    if (closed_at := args.get("closed_at")) is not None and not math.isfinite(closed_at):
        raise ValueError(f"it was closed at {closed_at}")
    flops = args.get("flops")
    return Status(
        device=args["device"] and str(args["device"]),
        dropped=int(args["dropped"]),
        closed=bool(args["closed"]),
        open=[str(each) for each in args["open"]],
        wants_forward=bool(args.get("wants_forward")),
        never_on=args.get("never_on") and str(args["never_on"]),
        closed_at=closed_at,
        open_ranges=[
            (Key(str(each["cat"]), str(each["name"]), int(each["tid"]), OPEN), _amount(each["ts"]))
            for each in args.get("open_ranges", ())
        ],
        recording=bool(args.get("recording", True)),
        raised=bool(args.get("raised")),
        detects_anomalies=bool(args.get("detects_anomalies")),
        flops=flops
        and FlopCount(
            _amount(flops["count"]), _amount(flops["ts"]), _amount(flops["dur"]), bool(flops["compiled"])
        ),
        profile=dict(args.get("profile") or {}),
    )
