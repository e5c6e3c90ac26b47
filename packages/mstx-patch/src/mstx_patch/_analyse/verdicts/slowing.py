"""Steps that take longer and longer."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..._format import COLLECTIVE, COMPILE, EVALUATION, GENERATE, LOAD, PHASE, SAVE
from ..changes import Change, what_grew
from ..intervals import Times, percentile
from ..phases import milliseconds
from ..recording import Recording
from ..timeline import Timeline
from .stalls import allowance
from .verdict import Verdict, verdict, where, worst

# The run is cut into parts, and the usual step of each must be longer than that of the one before. So neither
# one change of pace nor a busy moment on the machine counts.
PARTS = 5
FEWEST_STEPS = 15
PART_OF_AN_EVEN_RISE = 0.25
RATIO = 1.3
RISE_US = 2_000

_REMEDY = (
    "Look for something that grows with each step: a hook that is registered again and again, "
    "a list or a cache that is searched, or a graph that is kept."
)


class Pace(NamedTuple):
    """The parts of a run."""

    # Of their steps' own work.
    medians: Times
    lower_quartiles: Times
    # How many times as long the last part may take as the first, for larger inputs and a busier machine.
    excused: float
    # The places among the steady steps at which the first part ends and the last begins.
    cuts: tuple[int, int]

    def is_slower_at_the_end(self) -> bool:
        first, last = self.medians[0], self.medians[-1]
        return bool(last >= RATIO * self.excused * first and last - first >= RISE_US)

    def describe(self, change: Change | None) -> str:
        return (
            f"a step took {self.medians[0] / 1e3:.1f} ms in the first fifth of the run, "
            f"and {self.medians[-1] / 1e3:.1f} ms in the last" + f". Its {change}" * bool(change)
        )


def pace(timeline: Timeline) -> Pace | None:
    steps, places = timeline.steady_steps, np.arange(len(timeline.steady_steps))
    if timeline.by_calls and len(generations := timeline.intervals(PHASE, GENERATE)):
        # Each token takes longer than the last, and is meant to. So only each generation's second counts.
        places = np.intersect1d(places, np.searchsorted(steps.ends, generations.starts, "right") + 1)
    if len(places) < FEWEST_STEPS:
        return None
    times, parts = timeline.step_times(waits=False), np.array_split(places, PARTS)
    medians, quartiles = (np.array([percentile(times[part], each) for part in parts]) for each in (50, 25))
    first, last = parts[0], parts[-1]
    sizes = [np.median(timeline.step_sizes[part]) for part in (first, last)]
    waits = [
        timeline.waited_for_a_core(steps[part]).sum() / max(steps.durations[part].sum(), 1)
        for part in (first, last)
    ]
    excused = allowance(np.array(sizes[1:]), sizes[0])[0] * max((1 - waits[0]) / max(1 - waits[1], 0.01), 1)
    return Pace(medians, quartiles, float(excused), (int(first[-1]) + 1, int(last[0])))


def largest_growth(recording: Recording, rank: int, found: Pace) -> Change | None:
    collectives = {key.name for key, _ in recording.ranks[rank].each(COLLECTIVE)}
    before, after = (
        [
            row
            for row in recording.step_hotspots(rank, *part)
            if row.phase not in {SAVE, LOAD, COMPILE, EVALUATION, *collectives}
        ]
        for part in ((0, found.cuts[0]), (found.cuts[1], None))
    )
    return next(iter(what_grew(before, after)), None)


def _rises_throughout(times: Times) -> bool:
    rises = np.diff(times)
    return bool(rises.min() >= PART_OF_AN_EVEN_RISE * rises.mean() > 0)


def slowing_down(recording: Recording) -> Iterator[Verdict]:
    slowing = {
        rank: found
        for rank, timeline in recording.ranks.items()
        if (found := pace(timeline))
        and found.is_slower_at_the_end()
        and (_rises_throughout(found.medians) or _rises_throughout(found.lower_quartiles))
    }
    if not slowing:
        return
    shares = {rank: float(1 - each.medians[0] / each.medians[-1]) for rank, each in slowing.items()}
    rank = worst(shares)
    first, last = slowing[rank].medians[[0, -1]]
    change = largest_growth(recording, rank, slowing[rank])
    message = f"Slowing down{where(shares, recording)}: {slowing[rank].describe(change)}. {_REMEDY}"
    evidence = change.evidence() if change else dict.fromkeys(("phase", "module", "line"))
    yield verdict(
        "slowing_down", shares, message, first_ms=milliseconds(first), last_ms=milliseconds(last), **evidence
    )
