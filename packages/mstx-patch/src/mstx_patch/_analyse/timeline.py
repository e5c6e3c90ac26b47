"""One process's ranges, sorted into steps, training and evaluation. Times are in microseconds."""

import math
import time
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
from .events import CALL, INFERRED, Caller, Events, Key
from .intervals import BATCH, NOTHING, Intervals, Mask, Times, between
from .reader import blaming, read_events, read_tail
from .rollouts import are_rollouts
from .runs import Process

# A range is named in the status once it has been open for this long, and the file may be this far behind.
LONG_OPEN_US = 1_000_000
FLUSH_US = 1_500_000


class Timeline:
    def __init__(self, process: Process, tail_bytes: int | None = None) -> None:
        """With `tail_bytes`, only about so much of the end of the trace is read, as it is now."""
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
            self.batches = {key: each.in_order() for key, each in events.batches.items()}
            self.padding, self.epochs = events.padding.in_order(), events.epochs.in_order()
            self.device_marks = events.device_marks.in_order()
            examined = Intervals(*events.examined.in_order())
        self.marks, self.status, self.compiles = events.marks, events.status, events.compiles
        self.spots, self.cores = list(events.spots), events.cores
        self._model_calls = {
            key.tid: self.ranges.pop(key) for key in list(self.ranges) if key[:2] == (READING, MODEL_CALL)
        }
        self.last_seen = self._last_seen(live=tail_bytes is not None)
        self._add_open_ranges()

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
        # Nor do the steps count that we slowed ourselves, unless they are all that there is.
        if len(examined) and (usual := examined.cover(self.steady_steps) < 1).any():
            self.steady_steps, self.steady_numbers = self.steady_steps[usual], self.steady_numbers[usual]

    def _last_seen(self, *, live: bool) -> float:
        """The last moment at which the process is known to have been there."""
        process, status = self.process, self.status
        moments = [float(each.ends.max()) for each in (*self.ranges.values(), *self._model_calls.values())]
        moments += [*self.samples[0][-1:], *(start + LONG_OPEN_US for _, start in status.open_ranges)]
        if status.closed_at is not None:
            moments.append(status.closed_at)
        elif live and status.recording and not status.closed and process.is_local and process.may_be_alive():
            # A process that is stuck with the GIL held writes nothing at all.
            moments.append((time.time_ns() - process.unix_offset_ns) / 1e3 - FLUSH_US)
        return float(max(moments, default=process.started_at))

    def _add_open_ranges(self) -> None:
        for key, start in () if self.status.closed else self.status.open_ranges:
            so_far = between(start, self.last_seen)
            # Whether a model's call would have been a `forward` range is not known until it ends.
            if key[:2] == (PHASE, FORWARD):
                self._model_calls[key.tid] = Intervals.union(
                    [self._model_calls.get(key.tid, NOTHING), so_far]
                )
            else:
                self.ranges.setdefault(key, so_far)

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
    def asides(self) -> Intervals:
        """Evaluations and rollouts. A job that does nothing else has none."""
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

    @cached_property
    def _are_rollouts(self) -> Mask:
        asides = self.asides
        announced = Intervals.union(
            each for key, each in self.each(PHASE, EVALUATION) if key.detail not in (INFERRED, CALL)
        )
        loading = self.intervals(PHASE, DATALOADER)
        found: Mask = (announced.cover(asides) == 0) & (loading.cover(asides) == 0)
        if not found.any():
            return found
        batches = list(self.batches.values())
        return found & are_rollouts(
            asides[found], asides=asides, steps=self.steps, calls=self.calls, batches=batches
        )

    @cached_property
    def evaluations(self) -> Intervals:
        return self.asides[~self._are_rollouts]

    @cached_property
    def rollouts(self) -> Intervals:
        return self.asides[self._are_rollouts]

    def split(self, ranges: Intervals) -> tuple[Intervals, Intervals]:
        """Into those of training and the others."""
        evaluating = self.asides.contain(ranges.starts)
        if not evaluating.any():
            return ranges, NOTHING
        return ranges[~evaluating], ranges[evaluating]

    @cached_property
    def extent(self) -> tuple[float, float]:
        """From the first range to the last, or to the last sign of life of a job that has gone quiet since.

        Collections count only if nothing else happened.
        """
        work = [each for key, each in self.ranges.items() if key[:2] not in ((PHASE, GC), (CONTROL, PAUSED))]
        work = work or list(self.ranges.values())
        if not (work := [*work, *(each for each in self._model_calls.values() if not self.status.closed)]):
            # After a long hang, samples may be all that is left of the trace.
            hangs = self.cut and len(self.samples[0]) and not self.status.closed
            return (float(self.samples[0][0]), self.last_seen) if hangs else (0.0, 0.0)
        start = min(float(ranges.starts[0]) for ranges in work)
        end = max(float(ranges.ends.max()) for ranges in work)
        quiet = not self.status.closed and self.status.recording and self.last_seen - end >= LONG_OPEN_US
        return start, self.last_seen if quiet else end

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

    @property
    def calls(self) -> Intervals:
        """All of the training thread's calls of a model."""
        own = (each for key, each in self.each(PHASE, FORWARD) if key.tid == self.training_tid)
        return Intervals.union([self.model_calls, *own])

    @cached_property
    def calls_by_model(self) -> dict[str, Intervals]:
        """A call's batch is noted just before it starts. A call that is under way may have no range yet."""
        calls, models = (
            self.calls,
            sorted({key.model for key in self.batches if key.tid == self.training_tid}),
        )
        noted, owners = np.full(len(calls) + 1, -math.inf), np.full(len(calls) + 1, -1, np.int32)
        for key, (moments, _, _) in self.batches.items():
            if key.tid == self.training_tid:
                places = np.searchsorted(calls.starts, moments)
                later = moments > noted[places]
                noted[places[later]], owners[places[later]] = moments[later], models.index(key.model)
        return {model: calls[owners[:-1] == index] for index, model in enumerate(models)}

    def input_sizes(self, stretches: Intervals, *callers: Caller) -> Times:
        """For each stretch, the elements of the batches that it gave in training, to these callers or all."""
        total = np.zeros(len(stretches))
        for moments, _, sizes in (self.batches[key] for key in callers or self.batches):
            # The sums are made in place and read in batches, as a long job has millions of them.
            sums = np.zeros(len(moments) + 1)
            np.copyto(sums[1:], sizes, where=~self.asides.contain(moments))
            sums.cumsum(out=sums)
            for at in range(0, len(stretches), BATCH):
                some = stretches[at : at + BATCH]
                first, stop = np.searchsorted(moments, [some.starts, some.ends])
                total[at : at + BATCH] += sums[stop] - sums[first]
        return total

    @cached_property
    def step_sizes(self) -> Times:
        """Of the steady steps. They are 0 where no call of a model was seen."""
        return self.input_sizes(self.steady_steps)

    def steady_stretches(self, first: int = 0, stop: int | None = None) -> Intervals:
        """The steady steps between these places, with those that follow one another joined."""
        steps, numbers = self.steady_steps[first:stop], self.steady_numbers[first:stop]
        if not len(steps):
            return NOTHING
        breaks = np.flatnonzero(np.diff(numbers) != 1)
        starts, ends = steps.starts[np.append(0, breaks + 1)], steps[np.append(breaks, len(steps) - 1)].ends
        return Intervals(starts, ends - starts)

    def waited_for_a_core(self, stretches: Intervals) -> Times:
        """For each stretch, an estimate: within one reading, the wait is taken to be spread evenly."""
        if not self.cores:
            return np.zeros(len(stretches))
        moments = [
            each for reading in self.cores for each in (reading.start, reading.start + reading.duration)
        ]
        sums = np.cumsum([each for reading in self.cores for each in (0, reading.waited)])
        waited: Times = np.interp(stretches.ends, moments, sums) - np.interp(stretches.starts, moments, sums)
        return waited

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

    def step_times(self, *, waits: bool, rollouts: bool = False) -> Times:
        """The steady steps, without what some of them are expected to do. `waits` keeps their collectives.

        Ranks that train together take equally long over a step. A slow one stands out by never waiting.
        """
        excused = [self.intervals(PHASE, SAVE, LOAD, COMPILE), self.evaluations if rollouts else self.asides]
        if not waits:
            excused.append(self.intervals(COLLECTIVE))
        steps = self.steady_steps
        return steps.ends - steps.starts - Intervals.union(excused).cover(steps)

    def step_at(self, moment: float) -> int | None:
        place = int(np.searchsorted(self.steps.starts, moment, "right")) - 1
        inside = place >= 0 and moment < self.steps.starts[place] + self.steps.durations[place]
        return int(self.step_numbers[place]) if inside else None
