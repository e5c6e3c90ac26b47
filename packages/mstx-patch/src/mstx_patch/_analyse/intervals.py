"""Stretches of time, packed in arrays: a long job has millions. Times are in microseconds."""

import math
from collections.abc import Iterable
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

Times = NDArray[np.float64]
Mask = NDArray[np.bool_]

# How many moments are worked on at once, which bounds the memory that working takes.
BATCH = 65536


class Intervals:
    """In order of their start. They may overlap."""

    def __init__(self, starts: Times, durations: Times) -> None:
        self.starts, self.durations = starts, durations

    @staticmethod
    def union(parts: Iterable["Intervals"]) -> "Intervals":
        filled = [part for part in parts if len(part)]
        if len(filled) < 2:
            return filled[0] if filled else NOTHING
        starts = np.concatenate([part.starts for part in filled])
        order = np.argsort(starts, kind="stable")
        return Intervals(starts[order], np.concatenate([part.durations for part in filled])[order])

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, selection: Any) -> "Intervals":
        return Intervals(self.starts[selection], self.durations[selection])

    @property
    def ends(self) -> Times:
        return self.starts + self.durations

    @cached_property
    def _longest(self) -> float:
        return float(self.durations.max(initial=0))

    def near(self, start: float, end: float) -> tuple[Times, Times]:
        """The starts and ends of the disjoint stretches that they cover between two moments."""
        first = np.searchsorted(self.starts, start - self._longest)
        some = self[first : np.searchsorted(self.starts, end, "right")]
        starts, reach = some.starts, np.maximum.accumulate(some.ends)
        if len(some) > 1:
            gaps = starts[1:] > reach[:-1]
            starts, reach = starts[np.append(True, gaps)], reach[np.append(gaps, True)]
        kept = reach >= start
        return starts[kept], reach[kept]

    def contain(self, moments: Times) -> Mask:
        """For each moment, whether it is in one of them."""
        found = np.zeros(len(moments), bool)
        for at in range(0, len(moments) if len(self) else 0, BATCH):
            some = moments[at : at + BATCH]
            starts, ends = self.near(some.min(), some.max())
            found[at : at + BATCH] = some < np.append(-math.inf, ends)[np.searchsorted(starts, some, "right")]
        return found

    def cover(self, stretches: "Intervals") -> Times:
        """For each stretch, how much of it they cover. A moment counts once."""
        covered = np.zeros(len(stretches))
        for at in range(0, len(stretches) if len(self) else 0, BATCH):
            some = stretches[at : at + BATCH]
            starts, ends = self.near(some.starts[0], some.ends.max())
            sums, ends = np.append(0, np.cumsum(ends - starts)), np.append(-math.inf, ends)
            for sign, moments in ((1, some.ends), (-1, some.starts)):
                begun = np.searchsorted(starts, moments, "right")
                covered[at : at + BATCH] += sign * (sums[begun] - np.maximum(ends[begun] - moments, 0))
        return covered

    def within(self, start: float, end: float) -> float:
        # `cover` copies every interval that a stretch touches, so a long stretch is taken in pieces.
        cuts = [start, *(cut for cut in self.starts[BATCH::BATCH] if start < cut < end), end]
        return sum(float(self.cover(between(*piece))[0]) for piece in pairwise(cuts))


NOTHING = Intervals(np.zeros(0), np.zeros(0))


def between(start: float, end: float) -> Intervals:
    return Intervals(np.array([start], float), np.array([max(end - start, 0)], float))


def percentile(values: Times, percent: int) -> float:
    """By nearest rank, so that it is a time that really occurred."""
    place = max(math.ceil(len(values) * percent / 100), 1) - 1
    return float(np.partition(values, place)[place])
