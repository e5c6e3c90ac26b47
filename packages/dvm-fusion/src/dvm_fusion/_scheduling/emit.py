"""Turning tensor-graph nodes into a loop kernel's values, by pushing an index down through them."""

from collections.abc import Callable

import torch

from .._ir import loop
from .._ir import tensor as ir
from .._ir.sizes import ZERO, Affine, Index, Shape
from .._ir.tensor import Node
from .indexing import IndexSpace, NotAffine

# Gives the value of a node that is not computed in place, or None. The flag is `Access.clipped`.
Fetch = Callable[[Node, Index, bool], int | None]


def _broadcast(index: Index, shape: Shape) -> Index:
    trailing = index[len(index) - len(shape) :]
    if 1 not in [size for size in shape if type(size) is int]:  # sympy compares slowly
        return trailing
    return tuple(ZERO if size == 1 else i for i, size in zip(trailing, shape, strict=True))


class Emitter:
    def __init__(self, builder: loop.Builder, fetch: Fetch) -> None:
        self.builder = builder
        self.fetch = fetch
        self.computed: dict[Node, None] = {}
        self._values: dict[tuple[Node, Index, int | None], int] = {}
        self.space = IndexSpace(builder.axes)

    def value(self, node: Node, index: Index, active: int | None = None) -> int:
        """`active` is the mask under which the value is used. Elsewhere the index may be out of range."""
        key = node, index, active
        value = self._values.get(key)
        if value is None:
            value = self.fetch(node, index, active is not None)
            self._values[key] = value = self.compute(node, index, active) if value is None else value
        return value

    def compute(self, node: Node, index: Index, active: int | None = None) -> int:
        """For a reduction, `index` runs over its operand, and for a scatter over what that puts."""
        builder = self.builder
        self.computed[node] = None
        match node:
            case ir.Apply(op=op):
                args = [self.value(arg, _broadcast(index, arg.shape), active) for arg in node.args]
                if op == "int_div":
                    args[1] = builder.check_divisor(args[1], active=active)
                return builder.apply(op, *args)
            case ir.Scalar():
                return builder.scalar(node.value, node.dtype)
            case ir.Iota():
                return builder.index(index[0])
            case ir.Cat():
                return self._cat(node, index, active)
            case ir.View():
                index = tuple(affine.substitute(index) for affine in node.index)
            case ir.Gather():
                index = self.indexed(node, index, active)
            case ir.Scatter():
                return self.value(node.args[1], index)
            case ir.Reshape():
                try:
                    index = self.space.reshaped(index, node.shape, node.args[0].shape)
                except NotAffine:
                    raise NotAffine(node) from None
        source = node.args[0]
        value = self.value(source, _broadcast(index, source.shape), active)
        if isinstance(node, ir.Convert):
            if not node.rounds:
                return builder.convert(value, node.dtype)
            return builder.rounded(
                builder.convert(builder.rounded(value, source.dtype), node.dtype), node.dtype
            )
        if isinstance(node, ir.Scan):
            return builder.scan(node.op, value)
        return builder.reduce(node.op, value) if isinstance(node, ir.Reduce) else value

    def _cat(self, node: ir.Cat, index: Index, active: int | None) -> int:
        builder, dim = self.builder, node.dim
        position = index[dim]
        parts, choices = list(node.args), []
        # The parts that the index cannot reach need no mask.
        while len(parts) > 1 and self.space.surely_nonnegative(position.shifted(-parts[0].shape[dim])):
            position = position.shifted(-parts.pop(0).shape[dim])
        if self.space.surely_nonnegative(Affine.combine([(position, -1)], parts[0].shape[dim] - 1)):
            del parts[1:]
        for number, part in enumerate(parts):
            inside, last = active, number == len(parts) - 1
            ends_later = builder.is_negative(position.shifted(-part.shape[dim]))
            conditions = [builder.apply("bit_not", builder.is_negative(position))] * bool(number)
            for condition in conditions + [ends_later] * (not last):
                inside = condition if inside is None else builder.apply("bit_and", inside, condition)
            part_index = _broadcast((*index[:dim], position, *index[dim + 1 :]), part.shape)
            choices.append((ends_later, self.value(part, part_index, inside)))
            position = position.shifted(-part.shape[dim])
        _, result = choices.pop()
        for condition, value in reversed(choices):
            result = builder.apply("where", condition, value, result)
        return result

    def indexed(self, node: ir.Gather | ir.Scatter, index: Index, active: int | None = None) -> Index:
        """Where in its first operand the node reads or writes."""
        source, positions = node.args[0], list(node.args[1 + isinstance(node, ir.Scatter) :])
        result = []
        for size, dim in zip(source.shape, node.dims, strict=True):
            if dim is not None:
                result.append(index[dim])
                continue
            position = positions.pop(0)
            value = self.value(position, _broadcast(index, position.shape), active)
            value = self.builder.convert(value, torch.int64)
            variable = ~self.builder.check_index(value, size, wraps=node.wraps, active=active)
            self.space.extents[variable] = size
            result.append(Affine.of(variable))
        return tuple(result)
