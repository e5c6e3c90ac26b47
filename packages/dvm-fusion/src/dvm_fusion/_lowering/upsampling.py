"""Nearest upsampling by whole factors, which only repeats pixels, and its gradient."""

from collections.abc import Sequence
from typing import Any

from .._ir import tensor as ir
from .._ir.sizes import Size, exact_quotient
from .._ir.tensor import Node, Unsupported
from .promotion import own, total
from .registry import Result, lowers

# For other factors, ATen's kernels round a pixel's position in several ways.
WHOLE_FACTORS = 1, 2, 4, 8, 16


def _factors(out: Result, small: Sequence[Size], large: Sequence[Size], scales: Sequence[Any]) -> list[Any]:
    factors = [exact_quotient(*pair) for pair in zip(large, small, strict=True)]
    if not out.is_cpu or not all(
        f in WHOLE_FACTORS and scale in (None, f) for f, scale in zip(factors, scales, strict=True)
    ):
        raise Unsupported("a library kernel is used")
    return factors


@lowers("upsample_nearest2d.default")
def _nearest(out: Result, x: Node, _: Any, scales_h: Any = None, scales_w: Any = None) -> Node:
    images, channels, height, width = x.shape
    down, across = _factors(out, x.shape[2:], out.shape[2:], (scales_h, scales_w))
    spread = ir.reshape(x, (images, channels, height, 1, width, 1))
    return ir.reshape(ir.expand(spread, (images, channels, height, down, width, across)), out.shape)


@lowers("upsample_nearest2d_backward.default")
def _nearest_backward(
    out: Result, grad: Node, _: Any, __: Any, scales_h: Any = None, scales_w: Any = None
) -> Node:
    images, channels, height, width = out.shape
    down, across = _factors(out, out.shape[2:], grad.shape[2:], (scales_h, scales_w))
    return ir.reshape(
        total(ir.reshape(own(grad), (images, channels, height, down, width, across)), (3, 5)), out.shape
    )
