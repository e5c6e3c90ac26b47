"""One process's ranges, sorted into steps, training and evaluation. Times are in microseconds."""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from .._format import (
    BACKWARD,
    CLOSURE,
    COLLECTIVE,
    COMPILE,
    CONTROL,
    DATALOADER,
    EVALUATION,
    FORWARD,
    GC,
    GENERATE,
    LOAD,
    MODEL_CALL,
    OPTIMIZER,
    PAUSED,
    PHASE,
    READING,
    SAVE,
    STEP,
)
from .events import CALL, Events, Key
from .intervals import BATCH, NOTHING, Intervals, Times, between
from .reader import blaming, read_events, read_tail
from .runs import Process


class Timeline:
    def __init__(self, process: Process, tail_bytes: int | None = None) -> None:
        """With `tail_bytes`, only about so much of the end of the trace is read."""
        self.process = process
        self.cut = process.rotated
        events, files = Events(), [path for _, path in sorted(process.files.items())]
        if tail_bytes is not None:
            self.cut |= len(files) > 2
            files = files[-2:]
        for index, path in enumerate(files):
            with blaming(path):
                if tail_bytes is None:
                    events.add(read_events(path))
                    continue
                cut, tail = read_tail(path, tail_bytes, files[index + 1 :])
                self.cut |= cut
                events.add(tail)
        with blaming(files[0]):
            self.ranges, numbers = events.ranges()
            self.readings = {key: each.in_order() for key, each in events.readings.items()}
            self.generations = events.generations.in_order()
            self.samples = events.samples.in_order()
        self.marks, self.status, self.compiles = events.marks, events.status, events.compiles
        self.lines = list(events.lines)
        self._model_calls = {
            key.tid: self.ranges.pop(key) for key in list(self.ranges) if key[:2] == (READING, MODEL_CALL)
        }

        # Calls from before the job had an optimizer were a first evaluation, and no steps.
        self.by_calls = bool(numbers) and all(key.detail == CALL for key in numbers)
        for key in [key for key in numbers if key.detail == CALL and not self.by_calls]:
            calls = self.ranges.pop(key)
            del numbers[key]
            if self.intervals(PHASE, EVALUATION).contain(calls.ends).all():
                continue
            self.ranges[Key(PHASE, EVALUATION, self.training_tid, CALL)] = between(
                calls.starts[0], calls.ends.max()
            )
        longest = max(numbers, key=lambda key: len(numbers[key]), default=None)
        self.steps = NOTHING if longest is None else self.ranges[longest]
        self.step_numbers: Times = np.zeros(0) if longest is None else numbers[longest]
        # The job's first step pays for start-up and compilation.
        self._warm_up = int(len(self.steps) > 0 and self.step_numbers[0] == 0)
        self.steady_steps, self.steady_numbers = (
            self.steps[self._warm_up :],
            self.step_numbers[self._warm_up :],
        )

    @cached_property
    def training_tid(self) -> int:
        """The thread that runs the model. Time spent on another does not hold it up."""
        for phase in (BACKWARD, OPTIMIZER, FORWARD):
            counts = {key.tid: len(each) for key, each in self.ranges.items() if key[:2] == (PHASE, phase)}
            if counts:
                return max(counts, key=counts.__getitem__)
        return self.process.main_tid

    def holds_up_training(self, key: Key) -> bool:
        # Steps have a track of their own, a collection stops every thread, and a backward graph is compiled
        # on the device's thread. A server's threads take turns with the model.
        anywhere = (STEP, GC, COMPILE, *((FORWARD, GENERATE) if self.by_calls else ()))
        return (
            key.tid == self.training_tid
            or key.category == CONTROL
            or (key.category == PHASE and key.name in anywhere)
        )

    def each(self, category: str, *names: str) -> Iterator[tuple[Key, Intervals]]:
        """The ranges of a category that hold up training: those with these names, or else all."""
        for key, ranges in self.ranges.items():
            if key.category == category and (not names or key.name in names) and self.holds_up_training(key):
                yield key, ranges

    def intervals(self, category: str, *names: str) -> Intervals:
        return Intervals.union(ranges for _, ranges in self.each(category, *names))

    @cached_property
    def evaluations(self) -> Intervals:
        """A job that does nothing else has none."""
        if self.by_calls:
            return NOTHING
        ended = self.intervals(PHASE, EVALUATION)
        if EVALUATION not in self.status.open:
            return ended
        # One that is under way has no range yet.
        start = max(
            (float(each[-1:].ends[0]) for each in (ended, self.steps) if len(each)), default=self.extent[0]
        )
        return Intervals.union([ended, between(start, self.extent[1])])

    def split(self, ranges: Intervals) -> tuple[Intervals, Intervals]:
        """Into those of training and those of evaluation."""
        evaluating = self.evaluations.contain(ranges.starts)
        if not evaluating.any():
            return ranges, NOTHING
        return ranges[~evaluating], ranges[evaluating]

    @cached_property
    def extent(self) -> tuple[float, float]:
        """From the first range to the last. Collections count only if nothing else happened."""
        work = [each for key, each in self.ranges.items() if key[:2] not in ((PHASE, GC), (CONTROL, PAUSED))]
        work = work or list(self.ranges.values())
        start = min((float(ranges.starts[0]) for ranges in work), default=0.0)
        return start, max((float(ranges.ends.max()) for ranges in work), default=0.0)

    @cached_property
    def steady_start(self) -> float:
        # Where the start of the trace is gone, so are some ranges of the oldest step that is left.
        skipped = self.steps[: max(self._warm_up, self.cut)]
        return max(self.extent[0], float(skipped.ends.max(initial=-math.inf)))

    @cached_property
    def pauses(self) -> Intervals:
        return self.intervals(CONTROL, PAUSED)

    def recorded(self, start: float, end: float) -> float:
        """How much of this stretch the recording was on for."""
        return end - start - self.pauses.within(start, end)

    @property
    def model_calls(self) -> Intervals:
        """Those of training that are no `forward` range."""
        return self._model_calls.get(self.training_tid, NOTHING)

    @cached_property
    def measured_forwards(self) -> Intervals:
        return self.split(self.intervals(PHASE, FORWARD))[0]

    @cached_property
    def derived_forwards(self) -> Intervals:
        """If none is measured: the gap before each backward pass, back to the phase before it."""
        if len(self.measured_forwards):
            return NOTHING
        ends = self.intervals(PHASE, BACKWARD).starts
        starts = np.full(len(ends), -math.inf)
        for moments in self._boundaries():
            for at in range(0, len(ends), BATCH):
                before = np.searchsorted(moments, ends[at : at + BATCH], "right")
                latest = np.where(before > 0, moments[before - 1], -math.inf)
                np.maximum(starts[at : at + BATCH], latest, out=starts[at : at + BATCH])
        first = np.searchsorted(starts, -math.inf, "right")
        gaps = Intervals(starts[first:], ends[first:] - starts[first:])
        return gaps[self.pauses.cover(gaps) == 0] if len(self.pauses) else gaps

    def _boundaries(self) -> Iterator[Times]:
        """Moments at which a forward pass may begin."""
        for _, ranges in self.each(PHASE, DATALOADER, BACKWARD, OPTIMIZER, SAVE, LOAD, EVALUATION):
            ends = ranges.ends
            ends.sort()
            yield ends
        # After a window's start the phase before is not in the trace, but the step's start is.
        steps = self.steps if len(self.model_calls) else self.steady_steps
        yield from (each.starts for each in (steps, self.intervals(PHASE, CLOSURE)) if len(each))

    def own_time(self, updates: Intervals) -> Times:
        """Of optimizers' calls, without the closures that they ran."""
        return updates.durations - self.intervals(PHASE, CLOSURE).cover(updates)

    def step_times(self, *, waits: bool) -> Times:
        """The steady steps, without what some of them are expected to do. `waits` keeps their collectives.

        Ranks that train together take equally long over a step. A slow one stands out by never waiting.
        """
        excused = [self.intervals(PHASE, SAVE, LOAD, COMPILE), self.evaluations]
        if not waits:
            excused.append(self.intervals(COLLECTIVE))
        steps = self.steady_steps
        return steps.ends - steps.starts - Intervals.union(excused).cover(steps)

    def step_at(self, moment: float) -> int | None:
        place = int(np.searchsorted(self.steps.starts, moment, "right")) - 1
        inside = place >= 0 and moment < self.steps.starts[place] + self.steps.durations[place]
        return int(self.step_numbers[place]) if inside else None
