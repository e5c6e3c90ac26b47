"""Saying in plain words what holds a job up.

Each verdict needs a share of the time, and an amount that is more than noise on a tiny job. None counts the
first step, which pays for start-up and compilation.
"""

from ..recording import Recording
from .cores import oversubscribed
from .device import host_bound
from .growth import memory_growth
from .hung import hung_ranks
from .modules import slow_modules
from .ranks import slow_ranks
from .shares import recompiling, slow_evaluation, stalled_on_checkpoints, waiting_on_input
from .slowing import slowing_down
from .stalls import stalled_steps
from .verdict import Verdict

_JUDGES = (
    hung_ranks,
    oversubscribed,
    slowing_down,
    slow_modules,
    waiting_on_input,
    stalled_on_checkpoints,
    slow_evaluation,
    recompiling,
    stalled_steps,
    slow_ranks,
    memory_growth,
    host_bound,
)
# Threads that wait for cores make any module slow, and any step stall.
_SYMPTOMS_OF_OVERSUBSCRIPTION = ("slow_module", "stalled_steps")


def judge(recording: Recording) -> list[Verdict]:
    found = [verdict for each in _JUDGES for verdict in each(recording)]
    return [verdict for verdict in found if not any(_explains(other, verdict) for other in found)]


def _explains(cause: Verdict, symptom: Verdict) -> bool:
    if not set(symptom["ranks"]) <= set(cause["ranks"]):
        return False
    if cause["kind"] == "slowing_down" and symptom["kind"] == "slow_module":
        return bool(cause["line"] == symptom["line"] or cause["module"] == symptom["module"])
    return cause["kind"] == "oversubscribed" and symptom["kind"] in _SYMPTOMS_OF_OVERSUBSCRIPTION
