"""Saying in plain words what holds a job up.

Each verdict needs a share of the time, and an amount that is more than noise on a tiny job. None counts the
first step, which pays for start-up and compilation.
"""

from ..recording import Recording
from .growth import memory_growth
from .ranks import slow_ranks
from .shares import recompiling, slow_evaluation, stalled_on_checkpoints, waiting_on_input
from .stalls import stalled_steps
from .verdict import Verdict

_JUDGES = (
    waiting_on_input,
    stalled_on_checkpoints,
    slow_evaluation,
    recompiling,
    stalled_steps,
    slow_ranks,
    memory_growth,
)


def judge(recording: Recording) -> list[Verdict]:
    return [verdict for each in _JUDGES for verdict in each(recording)]
