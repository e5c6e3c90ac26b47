"""What quantized operands of a contraction stand for.

The functions that stand in a graph need torch alone, so that a test which `DVM_FUSION_CHECK` writes can hold
them.
"""

from typing import Any, NamedTuple

import torch

CODE_BLOCK = 32


class Quantization(NamedTuple):
    """A weight is (code - zero point) * scale + offset.

    Each of those three factors is absent, or a matrix of groups by outputs. A fourth operand may
    give the group of each value of K. That is slow unless they come in order, `group` at a time.

    The codes of one column lie side by side in memory, in elements of any integer type, or as float8. Codes
    of 4 bits come in blocks of `CODE_BLOCK`: byte j has code j in its low half, and code j + 16 in its high
    half.
    """

    bits: int = 8
    is_signed: bool = True
    group: int = 0  # the values of K that share their factors, a multiple of `CODE_BLOCK`; 0 for all of K
    zero_point: float = 0  # is added to each group's
    rounding: str = "float32"  # the dtype to which each weight is rounded


def quantized_matmul(
    a: torch.Tensor,
    codes: torch.Tensor,
    bias: torch.Tensor | None,
    scales: torch.Tensor | None,
    zero_points: torch.Tensor | None,
    offsets: torch.Tensor | None,
    groups: torch.Tensor | None,
    *quantization: Any,
) -> torch.Tensor:
    bits, is_signed, group, zero_point, rounding = quantization
    rows, wide = codes.t(), torch.promote_types(a.dtype, torch.float32)
    if not rows.is_floating_point():
        rows = rows.contiguous().flatten().view(torch.int8 if is_signed else torch.uint8).view(len(rows), -1)
    if bits == 4:
        blocks = rows.unflatten(1, (-1, 16))
        rows = torch.cat([blocks << 4 >> 4, blocks >> 4], 2).flatten(1)

    def spread(factors: torch.Tensor | None, absent: int) -> torch.Tensor | int:
        if factors is None:
            return absent
        of_each_k = torch.arange(a.size(-1)) // max(group, 1) if groups is None else groups
        return (factors[of_each_k] if len(factors) > 1 else factors).to(wide)

    weights = (rows.t().to(wide) - (spread(zero_points, 0) + zero_point)) * spread(scales, 1) + spread(
        offsets, 0
    )
    weights = weights if rounding == "float32" else weights.to(getattr(torch, rounding)).to(wide)
    result: torch.Tensor = a.to(wide) @ weights + (0 if bias is None else bias)
    return result.to(a.dtype)


def integer_matmul(
    a: torch.Tensor, b: torch.Tensor, zero_points: torch.Tensor | None, zero_point: int
) -> torch.Tensor:
    return ((a.double() - zero_point) @ (b.double() - (0 if zero_points is None else zero_points))).int()


def integer_convolution(
    x: torch.Tensor,
    filters: torch.Tensor,
    zero_points: torch.Tensor | None,
    zero_point: int,
    *window: Any,
) -> torch.Tensor:
    shift = 0 if zero_points is None else zero_points.view(-1, *[1] * (x.dim() - 1))
    convolve = torch.conv1d if x.dim() == 3 else torch.conv2d
    return convolve(x.double() - zero_point, filters.double() - shift, None, *window).int()
