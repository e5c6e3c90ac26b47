"""The kernel of a function that flex attention applies to each score."""

import math
from collections.abc import Sequence

import torch

from .._ir import loop
from .._ir import tensor as ir
from .._ir.contractions import MOD_POINTS
from .._ir.sizes import Affine, Index
from .emit import Emitter
from .indexing import NotAffine


def mod_kernel(
    result: ir.Node, given: Sequence[ir.Node | None], captured: Sequence[ir.Node], *, is_mask: bool
) -> loop.Kernel | None:
    """None if it changes no score. `given` are the 0-dim inputs for a score and its place, where used."""
    if any(isinstance(n, (ir.Reduce, ir.Scan, ir.Scatter, ir.Matmul)) for n in ir.in_order([result])):
        raise ir.Unsupported("it has a loop of its own")
    builder, point = loop.Builder([loop.Axis(MOD_POINTS)]), (Affine.of(0),)
    # Only the query and the key change within a block.
    places = point, (), (), point, point
    for dtype, place in zip((torch.float32, *[torch.int32] * 4), places, strict=True):
        builder.tensor(dtype, (MOD_POINTS,) * len(place))
    tensors = {node: builder.tensor(node.dtype, node.shape) for node in captured}

    def fetch(node: ir.Node, index: Index, clipped: bool) -> int | None:
        if node in given:
            return builder.convert(builder.load(given.index(node), places[given.index(node)]), node.dtype)
        return builder.load(tensors[node], index, clipped=clipped) if node in tensors else None

    try:
        value, score = Emitter(builder, fetch).value(result, ()), builder.load(0, point)
    except NotAffine:
        raise ir.Unsupported("no strides express a reshape") from None
    if value == score:
        return None
    if is_mask:
        value = builder.apply("where", value, score, builder.scalar(-math.inf, torch.float32))
    builder.store(0, point, builder.convert(value, torch.float32))
    return builder.finish()
