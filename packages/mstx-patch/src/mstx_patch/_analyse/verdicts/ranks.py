"""A rank that is slower than the others in most steps."""

from collections.abc import Iterator

import numpy as np

from ..._format import BACKWARD, DATALOADER, FORWARD, GC, OPTIMIZER
from ..intervals import between, percentile
from ..owners import DERIVED_FORWARD, NO_PHASE
from ..recording import Recording
from .verdict import Verdict, verdict

SLOW_RANK_SHARE = 0.10
SLOW_RANK_US = 1_000
SLOW_RANK_STEPS = 4


def slow_ranks(recording: Recording) -> Iterator[Verdict]:
    ranks = {
        rank: each for rank, each in recording.ranks.items() if len(each.steady_steps) >= SLOW_RANK_STEPS
    }
    if len(ranks) < 2:
        return
    quartiles = {}
    for rank, timeline in ranks.items():
        work = timeline.step_times(waits=False)
        quartiles[rank] = [percentile(work, percent) for percent in (25, 50, 75)]
    typical = sorted(ranks, key=lambda rank: quartiles[rank][1])[(len(ranks) - 1) // 2]
    _, usual, usual_high = quartiles[typical]
    for rank, (low, own, _) in quartiles.items():
        steps = ranks[rank].steady_steps
        step = float(np.median(steps.ends - steps.starts))
        if low > usual_high and own - usual >= max(SLOW_RANK_SHARE * step, SLOW_RANK_US):
            slow, normal = _phase_times(recording, rank), _phase_times(recording, typical)
            phase = max(slow, key=lambda name: slow[name] - normal[name])
            if phase == NO_PHASE or slow[phase] - normal[phase] < (own - usual) / 3:
                owners = recording.owners[rank]
                phase = "code outside the recorded phases"
                phase += "".join(f", such as {line}" for line, _ in owners.lines(owners.whole).most_common(1))
            message = (
                f"Rank {rank} is slow: its own work takes {own / 1e3:.1f} ms a step, against "
                f"{usual / 1e3:.1f} ms on rank {typical}. The largest difference is in {phase}."
            )
            yield verdict("slow_rank", {rank: (own - usual) / step}, message)


def _phase_times(recording: Recording, rank: int) -> dict[str, float]:
    """Each phase's mean time in a steady step."""
    steps = recording.ranks[rank].steady_steps
    spent = recording.owners[rank].spent(between(steps.starts[0], steps[-1:].ends[0]))
    spent[FORWARD] = spent.get(FORWARD, np.zeros(1)) + spent.get(DERIVED_FORWARD, 0)
    names = (DATALOADER, FORWARD, BACKWARD, OPTIMIZER, GC, NO_PHASE)
    return {name: float(spent[name][0]) / len(steps) if name in spent else 0.0 for name in names}
