"""Giving each moment of a process's time to exactly one owner, so that the shares add up."""

import itertools
from collections import Counter, defaultdict
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from .._format import (
    BACKWARD,
    CLOSURE,
    COLLECTIVE,
    COMPILE,
    CONTROL,
    DATALOADER,
    DEFAULT_DOMAIN,
    EVALUATION,
    FORWARD,
    GC,
    GENERATE,
    LOAD,
    OPTIMIZER,
    PAUSED,
    PHASE,
    SAVE,
    Line,
)
from .intervals import BATCH, Intervals, Times, between
from .timeline import Timeline

NO_PHASE = "no phase"
DERIVED_FORWARD = "forward (derived)"
MAX_USER_OWNERS = 8

_WORK = (DATALOADER, FORWARD, BACKWARD, OPTIMIZER, EVALUATION, GENERATE, SAVE, LOAD)
_OURS = {*_WORK, COMPILE, GC, PAUSED, NO_PHASE, DERIVED_FORWARD}


def user_name(domain: str, name: str) -> str:
    return name if domain == DEFAULT_DOMAIN else f"{domain}/{name}"


class Owners:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline

        def phase(name: str) -> list[tuple[str, Intervals]]:
            return [(name, ranges) for _, ranges in timeline.each(PHASE, name)]

        # Where the model's call was not seen, as in a compiled function, the gap before backward stands in.
        gaps = timeline.derived_forwards
        # Where several are open, the earliest in this list has the time.
        layers = [
            (PAUSED, timeline.pauses),
            *phase(COMPILE),
            *phase(SAVE),
            *phase(LOAD),
            (EVALUATION, timeline.evaluations),
            *phase(GC),
            *((key.name, ranges) for key, ranges in timeline.each(COLLECTIVE)),
            *phase(DATALOADER),
            *phase(BACKWARD),
            *phase(FORWARD),
            (FORWARD, timeline.model_calls),
            *self._user_layers(),
            (
                DERIVED_FORWARD,
                gaps[timeline.model_calls.cover(gaps) == 0] if len(timeline.model_calls) else gaps,
            ),
            (NO_PHASE, timeline.intervals(PHASE, CLOSURE)),
            *phase(OPTIMIZER),
            *phase(GENERATE),
            *(phase(EVALUATION) if timeline.by_calls else []),
        ]
        self.names = list(dict.fromkeys([NO_PHASE, *(name for name, ranges in layers if len(ranges))]))
        self._layers = [(self.names.index(name), ranges) for name, ranges in layers if len(ranges)]
        start, end = timeline.extent
        self.whole = between(
            timeline.steady_start if timeline.cut and len(timeline.steady_steps) else start, end
        )

    def _user_layers(self) -> list[tuple[str, Intervals]]:
        """The user's longest ranges, but for those that hold phases: `epoch` would own all that is left."""
        timeline = self._timeline
        work = [ranges.starts for _, ranges in timeline.each(PHASE, *_WORK)]
        taken = _OURS | {key.name for key in timeline.ranges if key.category == COLLECTIVE}
        users = [
            (key, ranges)
            for key, ranges in timeline.ranges.items()
            if key.category not in (PHASE, COLLECTIVE, CONTROL) and key.tid == timeline.training_tid
        ]
        users.sort(key=lambda user: -user[1].durations.sum())
        updates, closures = (timeline.intervals(PHASE, name) for name in (OPTIMIZER, CLOSURE))
        layers = []
        for key, ranges in users[: 4 * MAX_USER_OWNERS]:
            free, ends = ~updates.contain(ranges.starts) | closures.contain(ranges.starts), ranges.ends
            for starts in work:
                free &= np.searchsorted(starts, ranges.starts) == np.searchsorted(starts, ends)
            name = user_name(key.category, key.name)
            if free.any():
                layers.append(
                    (
                        f"{key.category}/{name}" if name in taken else name,
                        ranges if free.all() else ranges[free],
                    )
                )
        # Of nested ranges, the inner one has the time.
        return layers[:MAX_USER_OWNERS][::-1]

    def at(self, moments: Times) -> NDArray[np.intp]:
        """Each moment's owner, as its place in `names`."""
        owners = np.zeros(len(moments), np.intp)
        for owner, ranges in reversed(self._layers):
            owners[ranges.contain(moments)] = owner
        return owners

    def spent(self, stretches: Intervals) -> dict[str, Times]:
        """Each owner's time in each of some disjoint stretches."""
        table = np.zeros((len(stretches), len(self.names)))
        ends = stretches.ends
        for start, end in itertools.pairwise(self._windows(stretches)):
            edges = [
                stretches.starts,
                ends,
                *(each for _, ranges in self._layers for each in ranges.near(start, end)),
            ]
            cuts = np.unique(np.clip(np.concatenate([*edges, [start, end]]), start, end))
            rows = np.searchsorted(stretches.starts, cuts[:-1], "right") - 1
            inside = cuts[:-1] < ends[rows]
            cells = rows[inside] * len(self.names) + self.at(cuts[:-1][inside])
            table += np.bincount(cells, np.diff(cuts)[inside], table.size).reshape(table.shape)
        return {name: table[:, index] for index, name in enumerate(self.names) if name != PAUSED}

    def _windows(self, stretches: Intervals) -> Times:
        if not len(stretches):
            return np.zeros(0)
        start, end = stretches.starts[0], stretches.ends.max()
        busiest = max((ranges.starts for _, ranges in self._layers), key=len, default=stretches.starts)
        return np.unique(np.clip([start, *busiest[:: BATCH // 4], end], start, end))

    def total(self, stretches: Intervals) -> dict[str, float]:
        """Each owner's time in all of some disjoint stretches, of which there may be millions."""
        found = {name: 0.0 for name in self.names if name != PAUSED}
        for at in range(0, len(stretches), BATCH):
            for name, times in self.spent(stretches[at : at + BATCH]).items():
                found[name] += float(times.sum())
        return found

    @cached_property
    def totals(self) -> dict[str, float]:
        return self.total(self.whole)

    def lines(self, stretches: Intervals) -> Counter[Line]:
        """For the lines that were seen in no phase during the stretches, each one's part of the samples."""
        moments, weights, numbers = self._timeline.samples
        wanted = stretches.contain(moments) & (self.at(moments) == 0)
        if not (total := weights[wanted].sum()):
            return Counter()
        # One line of the user's may have been seen within several functions: the likeliest stands for all.
        alike: dict[tuple[str, int], list[tuple[float, Line]]] = defaultdict(list)
        for (line, _, _), weight in zip(
            self._timeline.spots, np.bincount(numbers[wanted], weights[wanted]), strict=False
        ):
            if weight:
                alike[line[:2]].append((float(weight / total), line))
        parts = {
            max(seen, key=lambda each: each[0])[1]: sum(part for part, _ in seen) for seen in alike.values()
        }
        return Counter(parts)
