"""What both compilers have AOTAutograd rewrite while it traces."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .foreach import foreach_decompositions

_NORM_BACKWARD = torch.ops.aten.native_batch_norm_backward.default


def _without_running_statistics(grad: Any, x: Any, weight: Any, mean: Any, variance: Any, *rest: Any) -> Any:
    """Training does not read them, but forward would save a copy of each for it."""
    _, _, training, *_ = rest
    if not training or not x.is_cpu or (mean is None and variance is None):
        return NotImplemented
    return _NORM_BACKWARD(grad, x, weight, None, None, *rest)


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    return {**foreach_decompositions(), _NORM_BACKWARD: _without_running_statistics}
