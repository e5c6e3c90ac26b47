"""Following each element of a tensor back through views, shifts and masks, to the bits that it was stored as.

A tensor's row-major index is written in a mixed radix, and each *digit* moves so many bits through the
source. A reshape then changes nothing, a transpose reorders the digits, a broadcast adds one that does not
move, and joining the two halves of a byte adds one that moves by 4.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from ..._ir.graph import Node, has_static_layout
from ..._ir.tensor import Unsupported
from ..._lowering.promotion import dimension
from ..._lowering.views import order_of, permuted, reshaped

_RESHAPES = frozenset("_unsafe_view alias clone detach reshape squeeze unsqueeze view".split())
_JOINS = "cat", "stack"
_ANDS = "__and__", "bitwise_and"
RIGHT_SHIFTS, _LEFT_SHIFTS = ("__rshift__", "bitwise_right_shift"), ("__lshift__", "bitwise_left_shift")


class Digit(NamedTuple):
    size: int
    stride: int  # in bits, through the source's elements in row-major order


class Field(NamedTuple):
    """Each element of a tensor has the value of so many bits of `source`."""

    source: Node
    digits: tuple[Digit, ...]  # outermost first
    bits: int
    is_signed: bool
    offset: int = 0

    @staticmethod
    def of(node: Node) -> "Field":
        bits = 8 * node.type.dtype.itemsize
        return Field(node, merged([Digit(math.prod(node.type.shape), bits)]), bits, node.type.dtype.is_signed)

    @property
    def width(self) -> int:
        """The bits in an element of the source."""
        return 8 * int(self.source.type.dtype.itemsize)


def name_of(node: Node) -> str:
    return node.label if getattr(node.op, "namespace", "") in ("aten", "prims") else ""


def is_cast(node: Node) -> bool:
    return name_of(node) in ("_to_copy", "convert_element_type")


def is_static(node: Any) -> bool:
    return isinstance(node, Node) and has_static_layout(node.type) and not node.type.is_negated


def merged(digits: Iterable[Digit]) -> tuple[Digit, ...]:
    """The fewest digits that give the same positions."""
    found: list[Digit] = []
    for size, stride in digits:
        if found and found[-1].stride == size * stride:
            found[-1] = Digit(found[-1].size * size, stride)
        elif size != 1:
            found.append(Digit(size, stride))
    return tuple(found)


def split(digits: Sequence[Digit], shape: Sequence[int]) -> list[list[Digit]] | None:
    """The digits of each dimension, or None if a dimension ends inside a digit that it does not divide."""
    pending, dimensions = list(digits)[::-1], []
    for left in shape:
        dimensions.append(own := list[Digit]())
        while left > 1:
            size, stride = pending.pop()
            if max(size, left) % (taken := min(size, left)):
                return None
            own.append(Digit(taken, stride * size // taken))
            pending += [Digit(size // taken, stride)] * (taken < size)
            left //= taken
    return dimensions


def by_k_and_n(field: Field, shape: Sequence[int]) -> tuple[list[Digit], list[Digit]]:
    """The digits of a matmul's weights, or of their factors."""
    *batch, k, n = split(field.digits, shape) or (None, None)
    if k is None or n is None or any(digit.stride for digits in batch for digit in digits or ()):
        raise Unsupported("its weights are rearranged unevenly, or are a batch of matrices")
    return k, n


def cut_at(digits: Iterable[Digit], bits: int) -> list[Digit]:
    """Cuts in two the digit that moves by less than so many bits at a time, but by more in all."""
    found = []
    for size, stride in digits:
        inner = bits // stride if 0 < stride < bits < size * stride else 1
        is_cut = inner * stride == bits and size % inner == 0 and inner > 1
        found += [Digit(size // inner, bits), Digit(inner, stride)] if is_cut else [Digit(size, stride)]
    return found


def broadcast(field: Field, old: Sequence[int], new: Sequence[int]) -> Field | None:
    shape = (*[1] * (len(new) - len(old)), *old)
    if math.prod(shape) == math.prod(new):
        return field
    if (dimensions := split(field.digits, shape)) is None:
        return None
    pairs = zip(dimensions, new, strict=True)
    return field._replace(digits=merged(digit for own, size in pairs for digit in own or [Digit(size, 0)]))


def moved_operands(node: Node) -> Sequence[Node]:
    """The operands of a node that only rearranges elements, and none for any other."""
    name = name_of(node)
    is_move = name in _RESHAPES or name in ("expand", *_JOINS) or (name and order_of(node) is not None)
    return node.operands if is_move and all(x.type.dtype == node.type.dtype for x in node.operands) else ()


def moved(node: Node, fields: Sequence[Field]) -> Field | None:
    """The field of such a node, from those of its operands."""
    (first, *others), name, shape = fields, name_of(node), node.operands[0].type.shape
    if name in _RESHAPES:
        return first
    if name == "expand":
        return broadcast(first, shape, node.type.shape)
    if name in _JOINS:
        dim, step = (
            dimension(node.named_arguments()["dim"], node.type.rank),
            fields[-1].offset - first.offset,
        )
        step //= max(len(others), 1)
        is_even = all(
            each == first._replace(offset=first.offset + n * step) for n, each in enumerate(others, 1)
        )
        halves = split(first.digits, (math.prod(shape[:dim]), math.prod(shape[dim:])))
        if not is_even or halves is None or any(x.type.shape != shape for x in node.operands):
            return None
        return first._replace(digits=merged([*halves[0], Digit(len(fields), step), *halves[1]]))
    if (dimensions := split(first.digits, shape)) is None:
        return None
    return first._replace(digits=merged(digit for dim in order_of(node) or () for digit in dimensions[dim]))


def bounds(node: Any, depth: int = 16) -> tuple[float, float]:
    """The least and the greatest value that a tensor or a number may have, if it holds whole numbers."""
    if not isinstance(node, Node):
        return (node, node) if type(node) is int else (-math.inf, math.inf)
    dtype, name, (low, high) = node.type.dtype, name_of(node) if depth > 0 else "", (-math.inf, math.inf)
    first, second = (*node.args, None, None)[:2]
    if is_cast(node) or name in ("index", "index_select", "slice") or (name and moved_operands(node)):
        parts = [bounds(x, depth - 1) for x in (node.operands if name in _JOINS else [first])]
        low, high = min(low for low, _ in parts), max(high for _, high in parts)
    elif name in _ANDS and type(second) is int and second >= 0:
        low, high = 0, second
    elif name in RIGHT_SHIFTS and type(second) is int and 0 <= second < 64:
        low, high = (int(bound) >> second for bound in bounds(first, depth - 1))
    elif name in ("add", "sub") and len(node.args) == 2 and not node.kwargs:
        (low, high), (least, most) = bounds(first, depth - 1), bounds(second, depth - 1)
        low, high = (low + least, high + most) if name == "add" else (low - most, high - least)
    if dtype.is_floating_point or dtype.is_complex or dtype == torch.bool:
        return (low, high) if holds(dtype, low, high) else (-math.inf, math.inf)
    return (low, high) if holds(dtype, low, high) else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def holds(dtype: torch.dtype, low: float, high: float) -> bool:
    """Whether the dtype has every whole number between these."""
    if dtype.is_complex or dtype == torch.bool:
        return False
    if dtype.is_floating_point:
        return bool(max(-low, high) <= 2 / torch.finfo(dtype).eps)
    return bool(torch.iinfo(dtype).min <= low and high <= torch.iinfo(dtype).max)


def keeps_values(cast: Node) -> bool:
    old, new = cast.args[0].type.dtype, cast.type.dtype
    is_wider = (
        old.is_floating_point and (new == torch.float32 or old.itemsize == 1) and old.itemsize < new.itemsize
    )
    return old == new or (is_wider and new.is_floating_point) or holds(new, *bounds(cast.args[0]))


def _some_bits(node: Node, field: Field) -> Field | None:
    """The field of a mask, a shift or a narrowing cast of integers, from that of its operand."""
    name, dtype, amount = name_of(node), node.type.dtype, node.args[-1]
    if dtype.is_floating_point or dtype == torch.bool or field.source.type.dtype.is_floating_point:
        return None
    if is_cast(node) and 8 * dtype.itemsize <= field.bits:
        return field._replace(bits=8 * dtype.itemsize, is_signed=dtype.is_signed)
    if name in _ANDS and 0 < amount < 1 << field.bits and not amount & amount + 1:
        return field._replace(bits=amount.bit_length(), is_signed=False)
    if name in RIGHT_SHIFTS and 0 <= amount < field.bits:
        return field._replace(bits=field.bits - amount, offset=field.offset + amount)
    return None


def field_of(node: Node, *, splits_elements: bool, depth: int = 16) -> Field:
    """Goes back as far as it can. The node must be static."""

    def earlier(operand: Node) -> Field:
        return field_of(operand, splits_elements=splits_elements, depth=depth - 1)

    name, found = name_of(node), None
    if not depth or not name or not node.operands or not all(map(is_static, node.operands)):
        return Field.of(node)
    if operands := moved_operands(node):
        found = moved(node, [*map(earlier, operands)]) if splits_elements or len(operands) == 1 else None
    elif is_cast(node) and keeps_values(node):
        found = earlier(node.args[0])
    elif splits_elements and (is_cast(node) or (name in _ANDS + RIGHT_SHIFTS and type(node.args[1]) is int)):
        found = _sign_extended(node, earlier) or _some_bits(node, earlier(node.args[0]))
    return found or Field.of(node)


def _sign_extended(node: Node, earlier: Any) -> Field | None:
    """The field of `x << n >> n`."""
    shifted, amount, bits = node.args[0], node.args[-1], 8 * node.type.dtype.itemsize
    if (
        name_of(node) not in RIGHT_SHIFTS
        or name_of(shifted) not in _LEFT_SHIFTS
        or not is_static(shifted.args[0])
    ):
        return None
    field: Field = earlier(shifted.args[0])
    fits = type(shifted.args[1]) is int and shifted.args[1] == amount and 0 < bits - amount <= field.bits
    return field._replace(bits=bits - amount, is_signed=node.type.dtype.is_signed) if fits else None


def gathered(source: Node, digits: Sequence[Digit], shape: Sequence[int]) -> Node:
    """The source's elements in the order of these digits, which must cover it. It is a view if it can be."""
    order = sorted(range(len(digits)), key=lambda at: -digits[at].stride)
    by_digit = reshaped(source, [digits[at].size for at in order])
    return reshaped(permuted(by_digit, [order.index(at) for at in range(len(digits))]), shape)
