"""Matmuls inside a kernel: those that Ascend fuses with their epilogue, and those that are mere loops."""

from typing import Any

import torch

from .._ir import tensor as ir
from .._ir.sizes import Shape
from .._ir.tensor import Node
from .promotion import own, widen
from .registry import Result, lowers

_SHORTEST_GEMV = 32


def _unswapped(x: Node) -> tuple[Node, bool]:
    if isinstance(x, ir.View) and (source := x.args[0]).rank == x.rank:
        swapped = ir.permute(source, [*range(x.rank - 2), x.rank - 1, x.rank - 2])
        if isinstance(swapped, ir.View) and (swapped.shape, swapped.index) == (x.shape, x.index):
            return source, True
    return x, False


def is_loop(shape_of_b: Shape, dtype: torch.dtype) -> bool:
    """Whether a bmm is too small for a GEMM: an outer product, or short rows times a vector."""
    k, n = shape_of_b[1:]
    return dtype.is_floating_point and (k == 1 or (n == 1 and type(k) is int and 0 < k < _SHORTEST_GEMV))


@lowers("bmm.default")
def _batched_matmul(out: Result, a: Node, b: Node) -> Node:
    if not is_loop(b.shape, out.dtype):
        return _matmul(out, a, b)
    terms = ir.reshape(own(a), (*a.shape, 1)) * ir.reshape(own(b), (b.shape[0], 1, *b.shape[1:]))
    return ir.reshape(ir.reduce("sum", terms, [2]), out.shape)


@lowers("mm.default matmul.default")  # torch_npu keeps matmul whole
def _matmul(out: Result, a: Node, b: Node) -> Node:
    if min(a.rank, b.rank) < 2:
        raise ir.Unsupported("a library kernel is used")
    (a, swap_a), (b, swap_b) = _unswapped(a), _unswapped(b)
    return ir.matmul(a, b, (swap_a, swap_b))


@lowers("addmm.default")
def _addmm(out: Result, bias: Node, a: Node, b: Node, *, beta: Any = 1, alpha: Any = 1) -> Node:
    if (beta, alpha) != (1, 1):
        raise ir.Unsupported("a library kernel is used")
    return own(_matmul(out, a, b)) + widen(bias, out.dtype)
