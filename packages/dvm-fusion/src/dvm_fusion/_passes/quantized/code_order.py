"""The order in which the kernel meets the codes of one output, where that differs from the order of K."""

import math
from collections.abc import Sequence

import torch

from ..._ir.graph import Node, TensorType
from ..._ir.quantization import CODE_BLOCK
from ..._lowering.views import permuted, reshaped
from .fields import Digit, Field, cut_at, merged, split

aten = torch.ops.aten
_BLOCK_BITS = 4 * CODE_BLOCK


def kernel_order(k: Sequence[Digit], field: Field, groups: int) -> tuple[list[Digit], list[int]] | None:
    """Digits of K, and the order in which the kernel meets them, if it can read the codes in place."""
    size = math.prod(digit.size for digit in k)
    parts = split(k, (groups, size // groups))
    if field.bits != 4 or size % CODE_BLOCK or not parts:
        is_plain = field.bits == 8 and not field.offset and merged(k) == merged([Digit(size, 8)])
        return ([Digit(size, 8)], [0]) if is_plain else None
    outer, inner = (cut_at(cut_at(digits, 8), _BLOCK_BITS) for digits in parts)
    digits = outer + inner
    # The blocks come first, then the two halves of a byte, and then the bytes of a block.
    ranks = [_BLOCK_BITS - 1 if abs(digit.stride) == 4 else digit.stride for digit in digits]
    order = sorted(range(len(digits)), key=lambda at: -ranks[at])
    half = -4 if field.offset == 4 else 4
    wanted = merged([Digit(size // CODE_BLOCK, _BLOCK_BITS), Digit(2, half), Digit(CODE_BLOCK // 2, 8)])
    keeps_groups = order[: len(outer)] == list(range(len(outer))) and all(d.stride > 0 for d in outer)
    fits = field.offset in (0, 4) and merged(digits[at] for at in order) == wanted
    return (digits, order) if fits and keeps_groups else None


def positions(digits: tuple[Digit, ...], order: tuple[int, ...]) -> Node | None:
    """The values of K in the order in which the kernel meets their codes, unless that is their own."""
    sizes = [digit.size for digit in digits]
    flipped = [at for at, digit in enumerate(digits) if digit.stride < 0]
    if not flipped and order == tuple(sorted(order)):
        return None
    k = math.prod(sizes)
    by_digit = reshaped(Node(aten.arange.default, (k,), TensorType(torch.int64, (k,), (1,))), sizes)
    if flipped:
        by_digit = Node(aten.flip.default, (by_digit, flipped), by_digit.type.new(sizes))
    return reshaped(permuted(by_digit, order), [k])
