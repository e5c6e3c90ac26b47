"""One process's ranges, and the sums over them that a summary needs. Times are in microseconds."""

import bisect
import itertools
import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

from .._format import (
    BACKWARD,
    COLLECTIVE,
    CONTROL,
    DATALOADER,
    FORWARD,
    GC,
    LOAD,
    OPTIMIZER,
    PAUSED,
    PHASE,
    SAVE,
    STATUS,
    STEP,
)
from .reader import Event, blaming, read_events
from .runs import Process

Interval = tuple[float, float]


class Ranges:
    """The occurrences of one range on one thread, packed."""

    def __init__(self) -> None:
        self.starts = array("d")
        self.durations = array("d")

    def add(self, start: float, duration: float) -> None:
        if not (math.isfinite(start) and 0 <= duration < math.inf):
            raise ValueError(f"a range starts at {start} and lasts {duration}")
        self.starts.append(start)
        self.durations.append(duration)

    def __iter__(self) -> Iterator[Interval]:
        return ((start, start + length) for start, length in zip(self.starts, self.durations, strict=True))


class Coverage:
    """The union of some intervals."""

    def __init__(self, intervals: Iterable[Interval]) -> None:
        self._starts: list[float] = []
        self._ends: list[float] = []
        for start, end in sorted(intervals):
            if self._ends and start <= self._ends[-1]:
                self._ends[-1] = max(self._ends[-1], end)
            else:
                self._starts.append(start)
                self._ends.append(end)
        lengths = (end - start for start, end in zip(self._starts, self._ends, strict=True))
        self._sums = list(itertools.accumulate(lengths, initial=0.0))

    def within(self, start: float, end: float) -> float:
        return self._before(end) - self._before(start)

    def _before(self, moment: float) -> float:
        begun = bisect.bisect_right(self._starts, moment)
        return self._sums[begun] - max(self._ends[begun - 1] - moment, 0) if begun else 0.0


class Timeline:
    def __init__(self, process: Process) -> None:
        self.process = process
        self.ranges: dict[tuple[str, str, int], Ranges] = defaultdict(Ranges)  # By category, name and thread.
        self.marks: Counter[tuple[str, str]] = Counter()
        self.device: str | None = None
        self.dropped = 0
        self.closed = False
        self.left_open: list[str] = []
        self._first_step_end = -math.inf
        for _, path in sorted(process.files.items()):
            events = read_events(path)
            with blaming(path):
                for event in events:
                    self._add(event)
        self.ranges = dict(self.ranges)

    def _add(self, event: Event) -> None:
        kind, name = event["ph"], str(event["name"])
        if kind in ("X", "b"):
            category = str(event["cat"])
            self.ranges[category, name, event["tid"]].add(event["ts"], event["dur"])
            if name == STEP and category == PHASE and event["args"]["step"] == 0:
                self._first_step_end = event["ts"] + event["dur"]
        elif kind == "i":
            self.marks[str(event["cat"]), name] += 1
        elif kind == "M" and name == STATUS:
            status: dict[str, Any] = event["args"]
            self.device = status["device"] and str(status["device"])
            self.dropped, self.closed = int(status["dropped"]), bool(status["closed"])
            self.left_open = [str(each) for each in status["open"]]

    @cached_property
    def training_tid(self) -> int:
        """The thread that goes backward or updates weights. Time spent on another does not hold it up."""
        for phase in (BACKWARD, OPTIMIZER):
            counts = {
                key[2]: len(each.starts) for key, each in self.ranges.items() if key[:2] == (PHASE, phase)
            }
            if counts:
                return max(counts, key=counts.__getitem__)
        return self.process.main_tid

    def holds_up_training(self, category: str, name: str, tid: int) -> bool:
        # Steps have a track of their own, and a collection stops every thread.
        return tid == self.training_tid or category == CONTROL or (category == PHASE and name in (STEP, GC))

    def intervals(self, category: str, *names: str) -> list[Interval]:
        """The ranges of a category that hold up training: those with these names, or else all."""
        return sorted(
            interval
            for key, ranges in self.ranges.items()
            if key[0] == category and (not names or key[1] in names) and self.holds_up_training(*key)
            for interval in ranges
        )

    @cached_property
    def steps(self) -> list[Interval]:
        return self.intervals(PHASE, STEP)

    @cached_property
    def steady_steps(self) -> list[Interval]:
        """Without the job's first step, which pays for start-up and compilation."""
        return [step for step in self.steps if step[1] > self._first_step_end]

    @cached_property
    def extent(self) -> Interval:
        """From the first range to the last. Collections count only if nothing else happened."""
        work = [each for key, each in self.ranges.items() if key[:2] not in ((PHASE, GC), (CONTROL, PAUSED))]
        work = work or list(self.ranges.values())
        start = min((min(ranges.starts) for ranges in work), default=0.0)
        return start, max((end for ranges in work for _, end in ranges), default=0.0)

    @cached_property
    def steady_start(self) -> float:
        return max(self.extent[0], self._first_step_end)

    @cached_property
    def _pauses(self) -> Coverage:
        return Coverage(self.intervals(CONTROL, PAUSED))

    def recorded(self, start: float, end: float) -> float:
        """How much of this stretch the recording was on for."""
        return end - start - self._pauses.within(start, end)

    @cached_property
    def forward_is_derived(self) -> bool:
        return not self.intervals(PHASE, FORWARD)

    @cached_property
    def forwards(self) -> list[Interval]:
        """As measured, or else the gap before each backward pass, back to the phase before it."""
        if not self.forward_is_derived:
            return self.intervals(PHASE, FORWARD)
        ends = sorted(end for _, end in self.intervals(PHASE, DATALOADER, BACKWARD, OPTIMIZER, SAVE, LOAD))
        # After a window's start the phase before is not in the trace, but the step's start is.
        ends = sorted(ends + [start for start, _ in self.steady_steps])
        gaps = [
            (ends[before - 1], start)
            for start, _ in self.intervals(PHASE, BACKWARD)
            if (before := bisect.bisect_right(ends, start))
        ]
        return [gap for gap in gaps if not self._pauses.within(*gap)]

    @cached_property
    def waits(self) -> list[Interval]:
        """When the rank was in a collective, and so perhaps waiting for another."""
        return self.intervals(COLLECTIVE)


def percentile(ordered: list[float], percent: int) -> float:
    """By nearest rank, so that it is a time that really occurred."""
    return ordered[max(math.ceil(len(ordered) * percent / 100), 1) - 1]
