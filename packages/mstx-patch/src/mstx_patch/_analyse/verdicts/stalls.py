"""Steps that take far longer than those around them."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._format import (
    BACKWARD,
    COLLECTIVE,
    COMPILE,
    DATALOADER,
    EVALUATION,
    GC,
    GENERATE,
    LOAD,
    PHASE,
    SAVE,
    Line,
)
from ..hotspots import hottest_line
from ..intervals import Intervals, Times
from ..owners import DERIVED_FORWARD, NO_PHASE
from ..phases import milliseconds
from ..recording import Recording, name_numbers
from ..timeline import Timeline
from .shares import PERSISTENT_WORKERS, RESTARTS_SHARE, restarts_share
from .verdict import Verdict, verdict, where

# A step is held against the median of about this many around it.
NEIGHBOURS = 50
FEWEST_STEPS = 5
STALL_PART_OF_STEP = 0.5
STALL_DEVIATIONS = 6
STALL_SHARE = 0.10
# Microseconds and count: the shorter the stalls, the more it takes to tell them from a busy machine.
STALL_SIZES = ((50_000, 10), (200_000, 2), (5_000_000, 1))
OPENING_FALL = 0.8
MAX_STEPS_EXAMINED = 1000

_REMEDIES = {
    DATALOADER: "Try more workers or more prefetching, and look for slow samples.",
    GC: "Try gc.freeze() after set-up, or making fewer Python objects.",
    NO_PHASE: "Try doing that work less often, or on another thread.",
    BACKWARD: "Look for larger inputs in those steps, and for hooks that do not run in every step.",
}
_NETWORK_REMEDY = "No rank is late on its own, so look at the network, and at what these steps exchange."
_OTHER_REMEDY = "Look for larger inputs in those steps, and for work that does not run in every step."


class _Stalls(NamedTuple):
    # Among the steady steps.
    places: NDArray[np.intp]
    lost: Times
    share: float


def allowance(sizes: Times, usual: float) -> Times:
    """How many times as long as usual steps with inputs of these sizes may take. Attention is quadratic."""
    return np.maximum(sizes / usual, 1) ** 2 if usual else np.ones(len(sizes))


def _unusual_wait(timeline: Timeline, steps: Intervals) -> Times:
    """The most that each step can have lost to other processes, beyond what they take from every step."""
    if not timeline.cores:
        return np.zeros(len(steps))
    edges = np.array([timeline.cores[0].start, *(each.start + each.duration for each in timeline.cores)])
    starts = edges[np.maximum(np.searchsorted(edges, steps.starts) - 1, 0)]
    ends = edges[np.minimum(np.searchsorted(edges, steps.ends), len(edges) - 1)]
    waited = timeline.waited_for_a_core(Intervals(starts, ends - starts))
    usual_part = np.median(waited / np.maximum(ends - starts, 1))
    unusual: Times = np.maximum(waited - usual_part * np.maximum(ends - starts - steps.durations, 0), 0)
    return unusual


def _find(timeline: Timeline, times: Times, places: NDArray[np.intp] | None = None) -> _Stalls | None:
    """`times` are those of the steady steps at `places`, or of all."""
    if len(times) < FEWEST_STEPS:
        return None
    chosen = slice(None) if places is None else places
    waits, sizes = _unusual_wait(timeline, timeline.steady_steps[chosen]), timeline.step_sizes[chosen]
    lost, at = np.zeros(len(times)), 0
    for block in np.array_split(times, max(len(times) // NEIGHBOURS, 1)):
        if block.max() - block.min() >= STALL_SIZES[0][0]:
            middle = (len(block) - 1) // 2
            usual = np.sort(block)[middle]
            limit = max(STALL_PART_OF_STEP * usual, STALL_DEVIATIONS * np.sort(abs(block - usual))[middle])
            here = slice(at, at + len(block))
            excess = block - usual * allowance(sizes[here], np.sort(sizes[here])[middle])
            lost[here] = np.where(excess - waits[here] >= limit, excess, 0)
        at += len(block)
    # Batches that are sorted by length, and caches that warm up, make a run begin slowly and gather pace.
    opening = int(np.argmin(lost > 0))
    if opening > 2 and times[opening - 1] < times[0] * OPENING_FALL:
        lost[:opening] = 0
    whole = max(timeline.steady_steps.durations.sum(), 1)
    for size, count in STALL_SIZES:
        found = np.flatnonzero(lost >= size)
        if len(found) >= count and (share := float(lost[found].sum() / whole)) >= STALL_SHARE:
            return _Stalls(found if places is None else places[found], lost[found], share)
    return None


def _own_stalls(timeline: Timeline) -> _Stalls | None:
    times = timeline.step_times(waits=False)
    if timeline.by_calls and len(generations := timeline.intervals(PHASE, GENERATE)):
        # A step in which a generation begins reads the whole prompt.
        steps, begins = timeline.steady_steps, generations.starts
        places = np.flatnonzero(np.searchsorted(begins, steps.starts) == np.searchsorted(begins, steps.ends))
        return _find(timeline, times[places], places)
    return _find(timeline, times)


def _shared_stalls(recording: Recording) -> dict[int, _Stalls]:
    """Steps in which every rank waits in a collective for longer than usual."""
    ranks = recording.ranks
    if not all(any(each.each(COLLECTIVE)) for each in ranks.values()):
        return {}
    common = functools.reduce(np.intersect1d, (each.steady_numbers for each in ranks.values()))
    if not len(common):
        return {}
    least = np.full(len(common), np.inf)
    for timeline in ranks.values():
        places = np.searchsorted(timeline.steady_numbers, common).clip(max=len(timeline.steady_steps) - 1)
        np.minimum(least, timeline.intervals(COLLECTIVE).cover(timeline.steady_steps)[places], out=least)
    # A stall is measured against a step's length, so the waits are added to that of a usual step.
    least += np.median(timeline.step_times(waits=False), overwrite_input=True)
    stalls = _find(timeline, least, places)
    return {timeline.process.rank: stalls} if stalls else {}


def _blame(recording: Recording, rank: int, stalls: _Stalls, *, shared: bool) -> tuple[str, Line | None]:
    """The phase that is longer in the stalled steps than in others, and the line that has its time."""
    timeline, owners = recording.ranks[rank], recording.owners[rank]
    steps = timeline.steady_steps
    stalled = np.sort(stalls.places[np.argsort(-stalls.lost)[:MAX_STEPS_EXAMINED]])
    others = np.setdiff1d(np.arange(0, len(steps), len(steps) // MAX_STEPS_EXAMINED + 1), stalls.places)
    examined = np.union1d(stalled, others)
    is_stalled = np.isin(examined, stalled)
    collectives = {key.name for key, _ in timeline.each(COLLECTIVE)}
    extra = {
        name: times[is_stalled].mean() - (np.median(times[~is_stalled]) if len(others) else 0)
        for name, times in owners.spent(steps[examined]).items()
        if (name in collectives) == shared and name not in (SAVE, LOAD, COMPILE, EVALUATION)
    }
    phase = max(extra, key=extra.__getitem__, default=NO_PHASE)
    rows = [row for row in recording.hotspots(rank, steps[stalled]) if row.phase == phase]
    return phase, None if shared else hottest_line(rows, 0 if phase == NO_PHASE else 0.5)


def stalled_steps(recording: Recording) -> Iterator[Verdict]:
    own = {rank: stalls for rank, each in recording.ranks.items() if (stalls := _own_stalls(each))}
    shared = {} if own else _shared_stalls(recording)
    causes: dict[str, dict[int, _Stalls]] = defaultdict(dict)
    lines = {}
    for rank, stalls in (own or shared).items():
        phase, lines[rank] = _blame(recording, rank, stalls, shared=not own)
        causes[phase][rank] = stalls
    for phase, ranks in causes.items():
        rank = max(ranks, key=lambda each: ranks[each].share)
        stalls, line = ranks[rank], lines[rank]
        shares = (
            dict.fromkeys(recording.ranks, stalls.share)
            if shared
            else {key: each.share for key, each in ranks.items()}
        )
        numbers = recording.ranks[rank].steady_numbers[stalls.places]
        steps = [int(number) for number in numbers[:MAX_STEPS_EXAMINED]]
        periods = np.unique(np.diff(numbers))
        period = int(periods[0]) if len(numbers) > 2 and len(periods) == 1 and periods[0] > 1 else None
        phase = "forward" if phase == DERIVED_FORWARD else phase
        remedy = _NETWORK_REMEDY if shared else _REMEDIES.get(phase, _OTHER_REMEDY)
        if phase == DATALOADER and restarts_share(recording.ranks[rank], evaluating=False) >= RESTARTS_SHARE:
            remedy = f"Its workers start anew in each epoch. {PERSISTENT_WORKERS}"
        message = (
            f"Stalled steps{where(shares, recording)}: {name_numbers('step', steps, len(numbers))}"
            f"{f' (one in every {period})' * bool(period)} lost {stalls.lost.mean() / 1e6:.2f} s"
            f"{' each' * (len(numbers) > 1)}, {stalls.share:.0%} of the time, in {phase}"
            f"{f', at {line}' * bool(line)}. {remedy}"
        )
        yield verdict(
            "stalled_steps",
            shares,
            message,
            steps=steps,
            count=len(numbers),
            period=period,
            phase=phase,
            lost_ms=milliseconds(stalls.lost.sum()),
            line=line and line._asdict(),
        )
