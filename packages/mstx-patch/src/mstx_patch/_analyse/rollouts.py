"""Telling the rollouts of reinforcement learning from evaluation.

Both are calls of the model that no backward pass follows. But a rollout makes training's data, so "evaluate
less often" would be bad advice, and its time belongs to the policy and to the environment's lines.
"""

from typing import Any

import numpy as np

from .intervals import Intervals

ENVIRONMENT_US = 100_000
FEWEST_IN_MOST_STEPS = 8


def are_rollouts(
    stretches: Intervals, *, asides: Intervals, steps: Intervals, calls: Intervals, batches: list[list[Any]]
) -> bool:
    """`stretches` are those of the `asides` that no framework announced, and that read from no loader."""
    in_model = calls.cover(stretches).sum()
    if stretches.durations.sum() - in_model >= max(in_model, ENVIRONMENT_US):
        return True
    if len(stretches) >= max(len(steps) / 2, FEWEST_IN_MOST_STEPS):
        return True
    # An evaluation may come before the first update too, but its batches are no smaller than training's.
    if len(stretches) < 2 or not len(steps) or stretches.starts[0] >= steps[:1].ends[0]:
        return False
    inside = np.concatenate([[], *(samples[stretches.contain(moments)] for moments, samples, _ in batches)])
    training = np.concatenate([[], *(samples[~asides.contain(moments)] for moments, samples, _ in batches)])
    return bool(len(inside) and len(training) and np.median(inside) < np.median(training))
