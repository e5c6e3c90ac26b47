"""A pointwise op's reference, by its NumPy formula, in blocks that stay in the cache."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch

from .._ops.evidence import Evidence
from .._ops.kinds import names
from .._ops.tensors import Array, flat_values
from .reference import find_reference, widen_options
from .second_opinion import formula_of

BLOCK = 1 << 16
# IEEE 754 has these round just once, so float32 gives what float64 would give after rounding.
_ROUNDED_ONCE = names("add sub mul div sqrt reciprocal")
_IN_BLOCKS = _ROUNDED_ONCE | names("""
    addcmul addcdiv lerp pow rsqrt exp log tanh sigmoid silu tanh_backward sigmoid_backward silu_backward
""")


def can_rerun_in_blocks(evidence: Evidence, like: torch.Tensor) -> bool:
    """Whether each element of the result, which is like this, comes from the same element of each input."""
    op = evidence.op
    return (
        op.stem in _IN_BLOCKS
        and op.is_elementwise
        and not op.unread
        and "rounding_mode" not in evidence.arguments
        and find_reference(op, evidence.device.startswith("npu")) is op.function
        and all(
            tensor.shape == like.shape and tensor.dtype is like.dtype and tensor.is_contiguous()
            for tensor in evidence.tensors.values()
        )
    )


def blocks_of(values: torch.Tensor) -> Iterable[Array]:
    """Flat, and in float32 at the least."""
    if values.dtype.itemsize < 4:
        return map(flat_values, values.reshape(-1).split(BLOCK))
    flat = values.numpy().ravel()
    return (
        [flat]
        if flat.size <= BLOCK
        else [flat[start : start + BLOCK] for start in range(0, flat.size, BLOCK)]
    )


def rerun_in_blocks(evidence: Evidence, wide: torch.dtype | None) -> Iterator[Array]:
    op, arguments = evidence.op, dict(evidence.arguments)
    widen_options(arguments, evidence, wide)
    numbers = [abs(value) for value in arguments.values() if isinstance(value, int | float)]
    is_rounded_once = (
        op.stem in _ROUNDED_ONCE
        and arguments.get("alpha", 1) == 1
        and all(float(np.float32(number)) == number for number in numbers)
    )
    dtype = np.float64 if wide is torch.float64 and not is_rounded_once else np.float32
    function = formula_of(op)
    assert function is not None
    for parts in zip(*map(blocks_of, evidence.tensors.values()), strict=True):
        for name, part in zip(evidence.tensors, parts, strict=True):
            arguments[name] = part.astype(dtype, copy=False)
        yield op.call(function, arguments, evidence.positional)
