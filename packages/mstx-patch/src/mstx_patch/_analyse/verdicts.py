"""Saying in plain words what holds a job up."""

import statistics
from collections.abc import Iterable
from typing import Any

from .._format import BACKWARD, DATALOADER, FORWARD, GC, LOAD, OPTIMIZER, PHASE, SAVE
from .timeline import Coverage, Timeline, percentile

Verdict = dict[str, Any]

# Each verdict needs a share of the time, and an amount that is more than noise on a tiny job.
INPUT_SHARE = 0.15
INPUT_US_PER_STEP = 1_000
CHECKPOINT_SHARE = 0.10
CHECKPOINT_US = 100_000
SLOW_RANK_SHARE = 0.10
SLOW_RANK_US = 1_000
SLOW_RANK_STEPS = 4


def judge(ranks: dict[int, Timeline]) -> list[Verdict]:
    return [*_waiting_on_input(ranks), *_stalled_on_checkpoints(ranks), *_slow_ranks(ranks)]


def name_ranks(ranks: Iterable[int]) -> str:
    numbers = [str(rank) for rank in ranks]
    if len(numbers) == 1:
        return f"rank {numbers[0]}"
    return f"ranks {', '.join(numbers[:8])}" + f" and {len(numbers) - 8} more" * (len(numbers) > 8)


def _steady_time(timeline: Timeline, phases: list[str], until: float) -> tuple[float, float]:
    """The time in these phases between the first step's end and `until`, and its share."""
    stretch = timeline.steady_start, until
    spent = Coverage(timeline.intervals(PHASE, *phases)).within(*stretch)
    return spent, spent / max(timeline.recorded(*stretch), spent, 1)


def _verdict(kind: str, shares: dict[int, float], ranks: dict[int, Timeline], words: str) -> list[Verdict]:
    if not shares:
        return []
    share = max(shares.values())
    amount = f"{'up to ' * (len(shares) > 1)}{share:.0%} of the time"
    where = f" on {name_ranks(shares)}" * (len(ranks) > 1)
    return [{"kind": kind, "ranks": list(shares), "share": share, "message": words.format(amount + where)}]


def _waiting_on_input(ranks: dict[int, Timeline]) -> list[Verdict]:
    shares = {}
    for rank, timeline in ranks.items():
        # After the last step, a loader is only stopping its workers or feeding a final evaluation.
        until = timeline.steps[-1][1] if timeline.steps else timeline.extent[1]
        spent, share = _steady_time(timeline, [DATALOADER], until)
        turns = len(timeline.steady_steps if timeline.steps else timeline.intervals(PHASE, DATALOADER))
        if share >= INPUT_SHARE and turns and spent >= INPUT_US_PER_STEP * turns:
            shares[rank] = share
    words = "Waiting on input: the data loader takes {}. Try more workers, or less work for each sample."
    return _verdict("waiting_on_input", shares, ranks, words)


def _stalled_on_checkpoints(ranks: dict[int, Timeline]) -> list[Verdict]:
    shares = {}
    for rank, timeline in ranks.items():
        spent, share = _steady_time(timeline, [SAVE, LOAD], until=timeline.extent[1])
        if timeline.steady_steps and share >= CHECKPOINT_SHARE and spent >= CHECKPOINT_US:
            shares[rank] = share
    words = (
        "Stalled on checkpoints: they take {}. Try saving less often, to a faster disk, or asynchronously."
    )
    return _verdict("stalled_on_checkpoints", shares, ranks, words)


def own_work(timeline: Timeline) -> list[float]:
    """Each steady step's time without collectives and checkpoints, in rising order.

    Ranks that train together take equally long over a step. A slow one stands out by never waiting.
    """
    excused = Coverage(timeline.waits + timeline.intervals(PHASE, SAVE, LOAD))
    return sorted(end - start - excused.within(start, end) for start, end in timeline.steady_steps)


def _slow_ranks(ranks: dict[int, Timeline]) -> list[Verdict]:
    work = {rank: own_work(each) for rank, each in ranks.items() if len(each.steady_steps) >= SLOW_RANK_STEPS}
    if len(work) < 2:
        return []
    typical = sorted(work, key=lambda rank: percentile(work[rank], 50))[(len(work) - 1) // 2]
    usual = percentile(work[typical], 50)
    verdicts = []
    for rank, times in work.items():
        own = percentile(times, 50)
        step = statistics.median(end - start for start, end in ranks[rank].steady_steps)
        persistent = percentile(times, 25) > percentile(work[typical], 75)
        if persistent and own - usual >= max(SLOW_RANK_SHARE * step, SLOW_RANK_US):
            slow, normal = _phase_times(ranks[rank]), _phase_times(ranks[typical])
            phase = max(slow, key=lambda name: slow[name] - normal[name])
            if slow[phase] - normal[phase] < (own - usual) / 3:
                phase = "code outside the recorded phases"
            message = (
                f"Rank {rank} is slow: its own work takes {own / 1e3:.1f} ms a step, against "
                f"{usual / 1e3:.1f} ms on rank {typical}. The largest difference is in {phase}."
            )
            share = (own - usual) / step
            verdicts.append({"kind": "slow_rank", "ranks": [rank], "share": share, "message": message})
    return verdicts


def _phase_times(timeline: Timeline) -> dict[str, float]:
    """Each phase's mean time in a steady step, without the collectives and collections within it."""
    pauses = timeline.intervals(PHASE, GC)

    def mean(intervals: list[tuple[float, float]]) -> float:
        coverage = Coverage(intervals)
        return statistics.fmean(coverage.within(*step) for step in timeline.steady_steps)

    phases = {name: timeline.intervals(PHASE, name) for name in (DATALOADER, BACKWARD, OPTIMIZER)}
    phases[FORWARD] = timeline.forwards
    nested = timeline.waits + pauses
    return {name: mean(each + nested) - mean(nested) for name, each in phases.items()} | {GC: mean(pauses)}
