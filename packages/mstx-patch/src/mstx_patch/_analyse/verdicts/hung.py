"""A job that has stopped making progress, and the rank that the others wait for."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..._format import BACKWARD, COLLECTIVE, COMPILE, CONTROL, GC, GRADIENT_SYNC, LOAD, PHASE, SAVE, Line
from ..events import OPEN
from ..hotspots import at, grouped, hottest_line, time_in
from ..intervals import between
from ..owners import NO_PHASE
from ..recording import Recording, name_ranks
from ..timeline import Timeline
from .verdict import Verdict, verdict

HUNG_US = 5_000_000
TIMES_THE_LONGEST = 3
# For what may only be slow: a checkpoint, a first step, or work that moves from function to function.
PATIENT_US = 60_000_000
ONE_FUNCTION_PART = 0.8
# A job that is interrupted ends its open ranges, and then takes a moment to exit.
ENDING_US = 3_000_000
MAX_GROUPS_NAMED = 4

_COLLECTIVE_NAMES = {GRADIENT_SYNC: f"{GRADIENT_SYNC}, the collective that ends backward"}


class _Silence(NamedTuple):
    """The stretch at the end of a rank's trace in which no range began or ended."""

    length: float
    phase: str
    waiting: bool
    line: Line | None
    in_one_function: bool


def _last_quiet_stretch(timeline: Timeline) -> tuple[float, float]:
    moment = timeline.last_seen - ENDING_US * timeline.status.closed
    start, end = min(timeline.extent[0] if timeline.extent[1] else moment, moment), timeline.last_seen
    for key, ranges in [*timeline.ranges.items(), (None, timeline.model_calls)]:
        if key is None or (timeline.holds_up_training(key) and key.category != CONTROL and key.name != GC):
            for edges in (ranges.starts, ranges.ends):
                # What is still open ends, as far as we know it, at the last sign of life.
                if edges is not ranges.starts and (key is None or key.detail == OPEN):
                    edges = edges[edges < timeline.last_seen - 1]
                start = max(start, edges[edges <= moment].max(initial=start))
                end = min(end, edges[edges > moment].min(initial=end))
    return float(start), float(end)


def _silence(recording: Recording, rank: int) -> _Silence:
    timeline, (start, end) = recording.ranks[rank], _last_quiet_stretch(recording.ranks[rank])
    if not (timeline.status.recording or timeline.status.closed):
        start = end
    rows = recording.hotspots(rank, between(start, end))
    phase, rows = next(iter(grouped(rows, lambda row: row.phase).items()), (NO_PHASE, []))
    sampled = [row for row in rows if row.line is not None]
    if timeline.status.closed and phase == NO_PHASE and not sampled:  # Recording had been switched off.
        start = end
    functions = grouped(sampled, lambda row: row.line and (row.line.file, row.line.function))
    in_one_function = time_in(next(iter(functions.values()), [])) >= ONE_FUNCTION_PART * time_in(sampled)
    waiting = any(key.name == phase for key, _ in timeline.each(COLLECTIVE))
    return _Silence(end - start, phase, waiting, hottest_line(sampled, 0), in_one_function)


def _with_named_ranges(recording: Recording, silences: dict[int, _Silence]) -> Iterator[tuple[int, _Silence]]:
    """A trace may name its open ranges and lack their times. The other ranks then tell how long."""
    longest = max(each.length for each in silences.values())
    collectives = {key.name for each in recording.ranks.values() for key, _ in each.each(COLLECTIVE)}
    for rank, silence in silences.items():
        status = recording.ranks[rank].status
        if status.open and not status.open_ranges and not status.closed and silence.length < HUNG_US:
            phase = status.open[-1]
            phase = GRADIENT_SYNC if phase == BACKWARD and GRADIENT_SYNC in collectives else phase
            if phase in collectives:
                silence = _Silence(longest, phase, True, None, True)
        yield rank, silence


def _is_stuck(timeline: Timeline, silence: _Silence, *, awaited: bool) -> bool:
    steps = timeline.step_times(waits=True) if len(timeline.steady_steps) else timeline.steps.durations
    limit = max(HUNG_US, TIMES_THE_LONGEST * steps.max(initial=0))
    if silence.phase in (SAVE, LOAD):
        ended = (each.durations.max() for key, each in timeline.each(PHASE, SAVE, LOAD) if key.detail != OPEN)
        limit = max(limit, PATIENT_US, TIMES_THE_LONGEST * max(ended, default=0))
    elif not (awaited or silence.waiting):
        # A server between requests is idle. A forked process cannot close its trace, so it may have ended.
        if silence.phase == NO_PHASE and (timeline.by_calls or timeline.process.forked):
            return False
        if not (len(steps) and silence.in_one_function):
            limit = max(limit, PATIENT_US)
    return silence.phase != COMPILE and silence.length >= limit


def _last_seen(timeline: Timeline) -> float:
    """On a clock that all hosts share."""
    return timeline.last_seen + timeline.process.unix_offset_ns / 1e3


def hung_ranks(recording: Recording) -> Iterator[Verdict]:
    ranks = recording.ranks
    if all(each.status.closed and not each.status.raised for each in ranks.values()):
        return
    silences = dict(_with_named_ranges(recording, {rank: _silence(recording, rank) for rank in ranks}))
    awaited = any(each.waiting and each.length >= HUNG_US for each in silences.values())
    stuck = {rank: each for rank, each in silences.items() if _is_stuck(ranks[rank], each, awaited=awaited)}
    waiters = {rank: each for rank, each in stuck.items() if each.waiting}
    culprits = {rank: each for rank, each in stuck.items() if not each.waiting}
    latest = max(map(_last_seen, ranks.values()))
    gone = [rank for rank in ranks if rank not in stuck and _last_seen(ranks[rank]) < latest - ENDING_US]
    gone += [rank for rank in range(min(recording.run.world_size, 10**6)) if rank not in ranks]
    # The waiters are fine if they wait for a rank that is evaluating, compiling or saving.
    if not (culprits or (waiters and (gone or len(waiters) == len(ranks)))):
        return

    groups = _groups(culprits)
    sentences = [
        f"{name_ranks(group)} {_have(group)} made no progress for {_seconds(culprits, group)}, "
        f"in {phase}{at(line)}"
        for (phase, line), group in groups
    ]
    remedy = "Look at what that line waits for, and give it a timeout or move it to another thread."
    if not culprits and gone:
        sentences = [f"{name_ranks(gone)} {_have(gone)} ended, {_have(gone)} been stopped, or never started"]
        remedy = "Look at that rank's log, and see that every rank has the same number of batches."
    elif not culprits:
        remedy = (
            "See that every rank makes the same collectives in the same order, and then look at the network."
        )
    sentences += [
        f"{name_ranks(group)} {_have(group)} waited for {_seconds(waiters, group)} in "
        f"{_COLLECTIVE_NAMES.get(phase, phase)}{at(line)}"
        for (phase, line), group in _groups(waiters)
    ]
    blamed = [rank for _, group in groups for rank in group] or gone or list(waiters)
    first = stuck.get(blamed[0])
    length = first.length if first else max(each.length for each in stuck.values())
    recorded = max(each.recorded(*each.extent) for each in ranks.values())
    later = "".join(f" {each[0].upper()}{each[1:]}." for each in sentences[1:])
    yield verdict(
        "hung",
        dict.fromkeys(blamed, length / max(recorded, length)),
        f"Hung: {sentences[0]}.{later} {remedy}",
        seconds=length / 1e6,
        phase=first and first.phase,
        line=first and first.line and first.line._asdict(),
        waiting=[
            {
                "rank": rank,
                "collective": each.phase,
                "seconds": each.length / 1e6,
                "line": each.line and each.line._asdict(),
            }
            for rank, each in waiters.items()
        ],
    )


def _groups(silences: dict[int, _Silence]) -> list[tuple[tuple[str, Line | None], list[int]]]:
    """The ranks at each place. The smallest group comes first: the others most likely wait for it."""
    places = defaultdict(list)
    for rank, silence in silences.items():
        places[silence.phase, silence.line].append(rank)
    return sorted(places.items(), key=lambda place: len(place[1]))[:MAX_GROUPS_NAMED]


def _have(ranks: list[int]) -> str:
    return "has" if len(ranks) == 1 else "have"


def _seconds(silences: dict[int, _Silence], ranks: list[int]) -> str:
    return f"{np.max([silences[rank].length for rank in ranks]) / 1e6:.0f} s"
