"""Making nodes that view or copy a tensor, with their types worked out from the operand's."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from .._ir.graph import Node
from .._ir.sizes import Shape, Size, canonical, contiguous_strides
from .._ir.tensor import with_size
from .promotion import dimension
from .shapes import position_in, slice_start

aten = torch.ops.aten


def _view(
    op: Any, x: Node, args: Sequence[Any], shape: Shape, strides: Sequence[Size], shift: Size = 0
) -> Node:
    offset = canonical(x.type.offset + shift)
    kind = dataclasses.replace(
        x.type, shape=tuple(shape), strides=tuple(map(canonical, strides)), offset=offset
    )
    return Node(op, (x, *args), kind, source=x.source, storage=x.storage)


def permuted(x: Node, order: Sequence[int]) -> Node:
    shape, strides = (tuple(each[dim] for dim in order) for each in (x.type.shape, x.type.strides))
    return _view(aten.permute.default, x, [list(order)], shape, strides)


def order_of(view: Node) -> list[int] | None:
    """For a view that only reorders dimensions, the operand's dimension behind each of its own."""
    rank = view.type.rank
    if view.op is aten.permute.default:
        return [dimension(dim, rank) for dim in view.args[1]]
    if view.op not in (aten.t.default, aten.transpose.int):
        return None
    first, second = (dimension(dim, rank) for dim in view.args[1:] or (0, -1))
    return [{first: second, second: first}.get(dim, dim) for dim in range(rank)]


def transposed(x: Node) -> Node:
    """With its last two dimensions swapped."""
    rank = x.type.rank
    order = [*range(rank - 2), rank - 1, rank - 2]
    return x.args[0] if order_of(x) == order else permuted(x, order)


def selected(x: Node, dim: int, index: Size) -> Node:
    shape, strides, at = x.type.shape, x.type.strides, dimension(dim, x.type.rank)
    shift = position_in(index, shape[at]) * strides[at]
    return _view(
        aten.select.int,
        x,
        [dim, index],
        shape[:at] + shape[at + 1 :],
        strides[:at] + strides[at + 1 :],
        shift,
    )


def sliced(x: Node, dim: int, start: Any, end: Any, step: Size, *, shape: Shape) -> Node:
    """`shape` is the result's."""
    strides, at = x.type.strides, dimension(dim, x.type.rank)
    shift = slice_start(start, x.type.shape[at]) * strides[at]
    return _view(
        aten.slice.Tensor,
        x,
        [dim, start, end, step],
        shape,
        with_size(strides, at, strides[at] * step),
        shift,
    )


def expanded(x: Node, shape: Shape) -> Node:
    extra = len(shape) - x.type.rank
    own = zip(x.type.shape, shape[extra:], x.type.strides, strict=True)
    strides = [0] * extra + [stride if old == new else 0 for old, new, stride in own]
    return _view(aten.expand.default, x, [list(shape)], shape, strides)


def regrouped(x: Node, sizes: Sequence[Size], kept: int = 0) -> Node:
    """With `sizes` for all but its last `kept` dimensions. Those that are replaced must be contiguous."""
    split = x.type.rank - kept
    shape, unit = (*sizes, *x.type.shape[split:]), x.type.strides[split - 1] if split else 1
    strides = *(stride * unit for stride in contiguous_strides(sizes)), *x.type.strides[split:]
    return _view(aten.view.default, x, [list(shape)], shape, strides)


def copied(x: Node) -> Node:
    """A contiguous copy."""
    settings = {"memory_format": torch.contiguous_format}
    return Node(aten.clone.default, (x,), x.type.new(x.type.shape), settings, x.source)


def cast(x: Node, dtype: torch.dtype) -> Node:
    settings = {"dtype": dtype, "memory_format": torch.contiguous_format}
    kind = x.type.new(x.type.shape, dtype=dtype)
    return x if x.type.dtype == dtype else Node(aten._to_copy.default, (x,), kind, settings, x.source)


def _view_strides(x: Node, shape: Sequence[Size]) -> list[Size] | None:
    """Those of a view with this shape, if any. A symbolic size must stay a dimension by itself."""
    runs: list[tuple[Size, Size]] = []  # the size and the stride of each evenly spaced run of dimensions
    for size, stride in zip(x.type.shape, x.type.strides, strict=True):
        if runs and type(size) is type(runs[-1][0]) is int and runs[-1][1] == canonical(size * stride):
            runs[-1] = runs[-1][0] * size, stride
        elif size != 1:
            runs.append((size, stride))
    strides: list[Size] = []
    for size in reversed(shape):
        left, stride = runs.pop() if size != 1 else (1, 1)
        if left != size:
            if not type(left) is type(size) is int or left % size:
                return None
            runs.append((left // size, stride * size))
        strides.append(stride)
    return strides[::-1]


def reshaped(x: Node, shape: Sequence[Size]) -> Node:
    """A view if there can be one, and otherwise a view of a copy."""
    if tuple(shape) == x.type.shape:
        return x
    if (strides := _view_strides(x, shape)) is None:
        return regrouped(copied(x), shape)
    return _view(aten.view.default, x, [list(shape)], tuple(shape), strides)
