"""Reading elements at computed positions."""

from typing import Any

import torch

from .._ir import tensor as ir
from .._ir.sizes import Shape
from .._ir.tensor import Node, Unsupported
from .promotion import along, dimension
from .registry import Result, lowers


@lowers("embedding")
def _embedding(out: Result, weight: Node, indices: Node, *options: Any) -> Node:
    rows = ir.reshape(indices, (*indices.shape, 1))
    return ir.gather(weight, [rows], out.shape, (None, indices.rank), wraps=False)


def _along_one_dimension(out: Result, x: Node, dim: int, index: Node) -> Node:
    x = x if x.rank else ir.reshape(x, (1,))
    shape = out.shape or (1,)
    dims = tuple(None if d == dim else d for d in range(x.rank))
    return ir.reshape(ir.gather(x, [index], shape, dims, wraps=False), out.shape)


@lowers("gather.default")
def _gather(out: Result, x: Node, dim: int, index: Node, *, sparse_grad: bool = False) -> Node:
    return _along_one_dimension(out, x, dimension(dim, x.rank), index)


@lowers("index_select.default")
def _index_select(out: Result, x: Node, dim: int, index: Node) -> Node:
    dim = dimension(dim, x.rank)
    return _along_one_dimension(out, x, dim, along(index, dim, max(x.rank, 1)))


def indexed(x: Node, indices: list[Node | None]) -> tuple[Shape, list[Node], tuple[int | None, ...]]:
    """The shape of `x[indices]`, the indices as they broadcast to that, and `Gather.dims`."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
        raise Unsupported("what a mask selects has a size that depends on the data")
    # The indices' common shape replaces their dimensions if those are adjacent, and comes first if not.
    first = min(given) if max(given) - min(given) + 1 == len(given) else 0
    common = ir.broadcast_shapes(index.shape for index in given.values())
    kept = [size for dim, size in enumerate(x.shape) if dim not in given]
    shape = (*kept[:first], *common, *kept[first:])
    others = (d for d in range(len(shape)) if not first <= d < first + len(common))
    dims = tuple(None if d in given else next(others) for d in range(x.rank))
    trailing = (1,) * (len(kept) - first)
    return shape, [ir.reshape(index, index.shape + trailing) for index in given.values()], dims


@lowers("index.Tensor _unsafe_index.Tensor")
def _index(out: Result, x: Node, indices: list[Node | None]) -> Node:
    _, positions, dims = indexed(x, indices)
    return ir.gather(x, positions, out.shape, dims, wraps=True)
