"""Running sums, products and extremes."""

import functools
from typing import Any

import torch

from .._ir import tensor as ir
from .._ir.tensor import Node, where
from .promotion import along, dimension, equal, exact, is_nan
from .registry import Result, lowers


def _scan(op: str, out: Result, x: Node, dim: int, *, dtype: Any = None) -> Node:
    return ir.scan(op, exact(x, out.dtype), dimension(dim, x.rank))


def _running_extreme(op: str, out: list[Result], x: Node, dim: int) -> list[Node]:
    """With the last position that has it."""
    x, dim = exact(x, x.dtype), dimension(dim, x.rank)
    best = ir.scan(op, x, dim)
    found = equal(x, best) | is_nan(x) if x.dtype.is_floating_point else equal(x, best)
    position = along(ir.iota(x.shape[dim]), dim, x.rank) if x.rank else ir.scalar(0, torch.int64)
    return [best, ir.scan("cummax", where(found, position, 0), dim)]


for _op in ("cumsum", "cumprod", "logcumsumexp"):
    lowers(f"{_op}.default")(functools.partial(_scan, _op))
for _op in ("cummax", "cummin"):
    lowers(f"{_op}.default")(functools.partial(_running_extreme, _op))
