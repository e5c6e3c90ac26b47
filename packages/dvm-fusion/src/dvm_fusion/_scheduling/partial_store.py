"""The kernel that writes a part of a tensor, such as one token's place in a cache."""

import functools
from collections.abc import Sequence

import torch

from .._ir import loop
from .._ir import tensor as ir
from .._ir.sizes import Index
from .emit import Emitter
from .indexing import NotAffine, splitting_axes


def _emit(
    inputs: Sequence[ir.Node], part: ir.Node, value: ir.Node, op: str, axes: list[loop.Axis]
) -> loop.Kernel:
    builder = loop.Builder(axes)
    tensors = {node: builder.tensor(node.dtype, node.shape) for node in inputs}
    places: list[Index] = []

    def fetch(node: ir.Node, index: Index, _: bool) -> int | None:
        if node is inputs[0]:
            places.append(index)
        return builder.load(tensors[node], index) if node in tensors else None

    emitter = Emitter(builder, fetch)
    index = emitter.space.index_over(range(len(axes)), part.shape)
    emitter.value(part, index)
    if len(places) != 1:
        raise ir.Unsupported("it writes nothing")
    # An index into a dimension of size 1 leaves no trace in the place.
    variables = {variable for affine in places[0] for variable, _ in affine.terms}
    if min(variables, default=0) >= 0 and (op or len(variables) < len(axes)):
        raise ir.Unsupported("all its indices name one place")
    if op and part.dtype == torch.bool:
        raise ir.Unsupported("it adds truths")
    builder.store(0, places[0], emitter.value(value, index), op)
    return builder.finish()


def update_kernel(inputs: Sequence[ir.Node], part: ir.Node, value: ir.Node, op: str) -> loop.Kernel:
    """It stores `value` where `part` would read the first input, through views and indices."""
    axes = [loop.Axis(size) for size in part.shape if size != 1]
    try:
        return splitting_axes(axes, functools.partial(_emit, inputs, part, ir.expand(value, part.shape), op))
    except NotAffine:
        raise ir.Unsupported("no strides express a reshape") from None
