"""What both compilers have AOTAutograd rewrite while it traces."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .._ir.primitives import HALVES
from .._torch import is_in_backward
from .foreach import foreach_decompositions
from .transformer import WHOLE_LAYERS

aten = torch.ops.aten
_NORM_BACKWARD = aten.native_batch_norm_backward.default
_MATMULS = (aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default)


def _without_running_statistics(grad: Any, x: Any, weight: Any, mean: Any, variance: Any, *rest: Any) -> Any:
    """Training does not read them, but forward would save a copy of each for it."""
    _, _, training, *_ = rest
    if not training or not x.is_cpu or (mean is None and variance is None):
        return NotImplemented
    return _NORM_BACKWARD(grad, x, weight, None, None, *rest)


def _as_under_autocast(op: Any, *operands: torch.Tensor, **scales: Any) -> Any:
    """Casts the operands of a backward's matmul that mixes half precision with float32.

    A custom backward may leave that to autocast, and so works in eager only if `backward()` is called under
    it. We trace the backward without autocast.
    """
    dtypes = {x.dtype for x in operands}
    if len(halves := dtypes - {torch.float32}) != 1 or len(dtypes) != 2 or not is_in_backward():
        return NotImplemented
    (half,) = halves
    return op(*(x.to(half) for x in operands), **scales) if half in HALVES else NotImplemented


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    matmuls = {op: functools.partial(_as_under_autocast, op) for op in _MATMULS}
    return {
        **foreach_decompositions(),
        **matmuls,
        **WHOLE_LAYERS,
        _NORM_BACKWARD: _without_running_statistics,
    }
