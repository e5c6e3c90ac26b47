"""Matmul, for a target that fuses them with what follows."""

from typing import Any

from .._ir import tensor as ir
from .._ir.tensor import Node
from .promotion import own, widen
from .registry import Result, lowers


def _unswapped(x: Node) -> tuple[Node, bool]:
    if isinstance(x, ir.View) and (source := x.args[0]).rank == x.rank:
        swapped = ir.permute(source, [*range(x.rank - 2), x.rank - 1, x.rank - 2])
        if isinstance(swapped, ir.View) and (swapped.shape, swapped.index) == (x.shape, x.index):
            return source, True
    return x, False


@lowers("mm.default bmm.default matmul.default")  # torch_npu keeps matmul whole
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
