"""Recognising dequantization by its arithmetic: (codes - zero points) * scales + offsets, among any views."""

import math
from typing import Any, NamedTuple

import torch

from ..._ir.graph import Node
from ..._ir.primitives import FLOAT8, HALVES
from ..._ir.tensor import Unsupported
from ..._lowering.promotion import dimension
from ..._lowering.quantized import subtracts_exactly
from .fields import (
    Field,
    bounds,
    broadcast,
    field_of,
    holds,
    is_cast,
    is_static,
    keeps_values,
    moved,
    moved_operands,
    name_of,
)

aten = torch.ops.aten
_DEEPEST = 24


class Dequantization(NamedTuple):
    codes: Field
    scales: Field | None = None
    zero_points: Field | None = None
    offsets: Field | None = None
    zero_point: float = 0
    subtracts_offsets: bool = False
    rounding: torch.dtype = torch.float32  # of each weight, at the end


def dequantizer_of(node: Node) -> str:
    """Gives "per_tensor" or "per_channel" for PT2E's operators with constant settings, and else nothing."""
    kind = getattr(node.op, "_name", "").removeprefix("quantized_decomposed::dequantize_")
    if kind not in ("per_tensor", "per_channel") or node.type.dtype != torch.float32:
        return ""
    _, scale, zero_point, *_ = node.args
    if kind == "per_tensor":
        return kind * (type(scale) is float and type(zero_point) is int)
    return kind * subtracts_exactly(scale.type.dtype, zero_point and zero_point.type.dtype)


def _factor(value: Any, user: Node, shape: Any = None) -> Field:
    """A tensor or a number, broadcast to its user. `shape` stands for its own."""
    if type(value) in (int, float):
        kind = user.type.new((), dtype=torch.float32)
        value = Node(aten.full.default, ([], value), kind, {"dtype": torch.float32}, user.source)
    if not is_static(value):
        raise Unsupported("its scales or zero points have sizes that may change")
    if value.type.rank and torch.promote_types(value.type.dtype, user.type.dtype) != user.type.dtype:
        raise Unsupported("its scales or zero points are wider than its weights")
    field = field_of(value, splits_elements=False)
    if not (spread := broadcast(field, shape or value.type.shape, user.type.shape)):
        raise Unsupported("its scales or zero points are rearranged unevenly")
    return spread


class Recogniser:
    def __init__(self, dtype: torch.dtype) -> None:
        """`dtype` is the matmul's. Where eager rounds a weight to that, we may keep more bits."""
        self.dtype = dtype

    def read(self, node: Node, depth: int = _DEEPEST) -> Dequantization:
        """Raises `Unsupported` with the reason if the node is no such arithmetic."""
        if not is_static(node) or not depth:
            raise Unsupported(
                "its weights have sizes that may change" if depth else "its arithmetic is too long"
            )
        if kind := dequantizer_of(node):
            return self._from_operator(node, kind, self.read(node.args[0], depth - 1))
        field = field_of(node, splits_elements=True)
        source, name = field.source, name_of(node)
        stored, is_arithmetic = source.type.dtype, name_of(source) in ("add", "sub")
        is_integer = not (stored.is_floating_point or stored.is_complex or stored == torch.bool)
        plain = Dequantization(field) if stored in FLOAT8 or is_integer else None
        # Integers that were shifted or joined may come from codes that can be read in place.
        if plain and not (
            is_integer and field.bits == field.width and (is_arithmetic or moved_operands(source))
        ):
            return plain
        try:
            if operands := moved_operands(node):
                return self._moved(node, [self.read(x, depth - 1) for x in operands])
            if is_cast(node):
                return self._cast(node, self.read(node.args[0], depth - 1))
            if name in ("add", "sub", "mul") and len(node.args) == 2 and not node.kwargs:
                return self._arithmetic(node, name, depth)
            raise Unsupported(
                f"its weights come from {node.label or 'an input'}, which is no part of a known format"
            )
        except Unsupported:
            if plain:  # these integers are the codes, however they were computed
                return plain
            raise

    def _from_operator(self, node: Node, kind: str, inner: Dequantization) -> Dequantization:
        _, scale, zero_point, axis, *_ = node.args
        if inner != Dequantization(inner.codes):
            raise Unsupported("its codes are computed")
        if kind == "per_tensor":
            return Dequantization(inner.codes, _factor(scale, node), zero_point=zero_point)
        shape = (*scale.type.shape, *[1] * (node.type.rank - 1 - dimension(axis, node.type.rank)))
        return Dequantization(
            inner.codes, _factor(scale, node, shape), zero_point and _factor(zero_point, node, shape)
        )

    def _moved(self, node: Node, parts: list[Dequantization]) -> Dequantization:
        fields: list[Any] = []
        for column in zip(*(part[:4] for part in parts), strict=True):
            fields.append(moved(node, column) if all(column) else None)
            if (any(column) and not fields[-1]) or any(part[4:] != parts[0][4:] for part in parts):
                raise Unsupported(f"{node.label} rearranges its weights unevenly")
        return Dequantization._make([*fields, *parts[0][4:]])

    def _cast(self, node: Node, inner: Dequantization) -> Dequantization:
        if keeps_values(node):
            return inner
        if node.type.dtype not in HALVES or inner.rounding != torch.float32:
            raise Unsupported("its weights are cast to integers, or rounded twice")
        return inner if node.type.dtype == self.dtype else inner._replace(rounding=node.type.dtype)

    def _arithmetic(self, node: Node, name: str, depth: int) -> Dequantization:
        """The codes are on a side that is not broadcast. If neither will do, it gives the first's reason."""
        refusals = []
        for x, other in [node.args] if name == "sub" else [node.args, node.args[::-1]]:
            if is_static(x) and math.prod(x.type.shape) == math.prod(node.type.shape):
                try:
                    return self._combined(node, name, self.read(x, depth - 1), x, other)
                except Unsupported as reason:
                    refusals.append(reason)
        raise refusals[0] if refusals else Unsupported("its codes are broadcast")

    def _combined(self, node: Node, name: str, inner: Dequantization, x: Node, other: Any) -> Dequantization:
        dtype, (low, high), (least, most) = node.type.dtype, bounds(x), bounds(other)
        low, high = (low + least, high + most) if name == "add" else (low - most, high - least)
        is_exact = name != "mul" and holds(dtype, low, high)
        if not is_exact and dtype not in (torch.float32, *HALVES):
            raise Unsupported("its arithmetic is in float64, or in integers that may wrap around")
        if inner.rounding != torch.float32:
            raise Unsupported("its weights are rounded twice")
        if not is_exact and dtype != self.dtype:
            inner = inner._replace(rounding=dtype)
        is_float8 = inner.codes.source.type.dtype in FLOAT8
        if name == "mul" and not inner.scales and not inner.offsets:
            return inner._replace(scales=_factor(other, node))
        if name != "mul" and not inner.scales and not inner.offsets and not is_float8:
            if type(other) in (int, float):
                return inner._replace(zero_point=inner.zero_point + (other if name == "sub" else -other))
            if name == "sub" and not inner.zero_points:
                return inner._replace(zero_points=_factor(other, node))
        if name != "mul" and not inner.offsets:
            return inner._replace(offsets=_factor(other, node), subtracts_offsets=name == "sub")
        raise Unsupported("its weights are scaled or shifted twice")
