"""The functions that bring quantized weights into the kernel's layout. Their results are constants."""

from collections.abc import Sequence
from typing import Any

import torch

from ..._ir.quantization import CODE_BLOCK


def _packed(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Takes a row for each output."""
    if bits == 8:
        return codes.to(torch.int8).contiguous()
    halves = codes.to(torch.uint8).view(len(codes), -1, 2, CODE_BLOCK // 2)
    return (halves[:, :, 0] | halves[:, :, 1] << 4).flatten(1).contiguous()


def repacked_codes(
    source: torch.Tensor,
    order: torch.Tensor | None,
    digits: Sequence[tuple[int, int]],
    offset: int,
    source_bits: int,
    is_signed: bool,
    outputs: int,
    bits: int,
    zero: int,
) -> torch.Tensor:
    """Reads a `Field` whose digits are those of N and then of K, and packs each of its values less `zero`.

    `order` lists the values of K, if they are to be reordered.
    """
    width, sizes = 8 * source.element_size(), [size for size, _ in digits]
    flat = source.contiguous().flatten()
    codes = flat.as_strided(sizes, [stride // width if stride >= width else 0 for _, stride in digits])
    if source_bits < width or is_signed != source.dtype.is_signed:
        shifts = torch.tensor(offset)
        for size, stride in digits:
            shifts = shifts[..., None] + (torch.arange(size) * stride if stride < width else 0)
        codes = (codes >> shifts.to(codes.dtype)).to(torch.int16) & (1 << source_bits) - 1
        if is_signed:
            codes -= codes >> source_bits - 1 << source_bits
    rows = codes.reshape(outputs, -1) if order is None else codes.reshape(outputs, -1)[:, order]
    if source.is_floating_point():
        return rows.clone(memory_format=torch.contiguous_format)
    return _packed((rows.to(torch.int16) - zero).contiguous(), bits)


def repacked_int4pack(packed: torch.Tensor) -> torch.Tensor:
    """Takes the weights of `_weight_int4pack_mm_for_cpu`.

    Those lie in blocks of outputs, and within a block by K. The blocks' width and the order of their outputs
    depend on the processor, so they are found by having torch pack some numbers.
    """
    outputs, k = len(packed), 2 * packed.size(1)

    def pack(codes: torch.Tensor) -> Any:
        return torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes.int().contiguous(), 1)

    def nibbles(data: torch.Tensor) -> torch.Tensor:
        return torch.stack([data & 15, data >> 4], -1).flatten()

    numbers = torch.arange(2 * outputs).view(outputs, 2)
    shifts = range(0, (2 * outputs).bit_length(), 4)
    places = torch.stack([nibbles(pack(numbers >> shift & 15)).long() << shift for shift in shifts]).sum(0)
    width = int((places % 2).argmax())
    codes = torch.empty(outputs, k, dtype=torch.uint8)
    for order, block in zip(
        (places[places % 2 == 0] // 2).split(width), nibbles(packed).split(width * k), strict=True
    ):
        codes[order] = block.view(k, -1).t()
    if not torch.equal(pack(codes), packed):
        raise RuntimeError("this torch packs int4 weights in a layout that dvm-fusion does not know")
    return _packed(codes, 4)


def sorted_groups(groups: torch.Tensor, count: int, wraps: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """GPTQ's `g_idx` in ascending order, and where each stood. One out of range raises as in eager."""
    numbers = torch.arange(count, dtype=torch.int32)
    ascending, order = (numbers[groups] if wraps else numbers.index_select(0, groups)).sort(stable=True)
    return ascending, order


def folded_factors(factors: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return factors.to(dtype, copy=True, memory_format=torch.contiguous_format)


REPACKINGS = repacked_codes, repacked_int4pack, sorted_groups, folded_factors
