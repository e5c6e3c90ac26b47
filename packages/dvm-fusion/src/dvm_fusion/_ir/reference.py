"""What a loop kernel means: a slow interpreter that holds each value for the whole iteration space."""

from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch

from . import loop
from .primitives import ELEMENTWISE, REDUCTIONS
from .sizes import Size


def memory_of(tensor: torch.Tensor) -> torch.Tensor:
    """A vector over all from a tensor's first element to its last."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided((span if tensor.numel() else 0,), (1,))


class _Interpreter:
    def __init__(
        self, kernel: loop.Kernel, tensors: Sequence[torch.Tensor], symbols: Mapping[sympy.Symbol, Any]
    ) -> None:
        self.kernel, self.tensors, self.symbols = kernel, tensors, symbols
        self.space = [self.number(axis.size) for axis in kernel.axes]

    def number(self, size: Size) -> Any:
        if isinstance(size, int | float):
            return size
        return (int if size.is_integer else float)(size.subs(self.symbols))

    def offsets(self, access: loop.Access) -> torch.Tensor:
        strided = access.tensor is not None and self.kernel.tensors[access.tensor].shape is not None
        strides = self.tensors[access.tensor or 0].stride() if strided else (1,)
        total = torch.zeros([1] * len(self.space), dtype=torch.int64)
        for affine, stride in zip(access.position, strides, strict=True):
            total = total + self.number(affine.offset) * stride
            for axis, coefficient in affine.terms:
                along = [size if a == axis else 1 for a, size in enumerate(self.space)]
                total = total + torch.arange(self.space[axis]).view(along) * self.number(coefficient) * stride
        return total

    def memory(self, access: loop.Access, offsets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The tensor's elements by offset, and which offsets are among them."""
        assert access.tensor is not None
        memory = memory_of(self.tensors[access.tensor])
        inside = (offsets >= 0) & (offsets < len(memory))
        if not access.clipped and not inside.all():
            raise ValueError(f"{access} leaves its tensor")
        return memory, inside

    def reduce(self, op: str, x: torch.Tensor) -> torch.Tensor:
        reduced = [a for a, axis in enumerate(self.kernel.axes) if axis.reduced]
        rows = x.expand(self.space).movedim(reduced, list(range(-len(reduced), 0))).flatten(-len(reduced))
        total = REDUCTIONS[op](rows.double() if op == "sum" and rows.is_floating_point() else rows, -1)
        return total.reshape([1 if a in reduced else size for a, size in enumerate(self.space)])

    def evaluate(self, value: loop.Value, args: list[torch.Tensor]) -> torch.Tensor:
        op, attribute = value.op, value.attribute
        if op in ELEMENTWISE:
            return ELEMENTWISE[op].meaning(*args)
        if op in REDUCTIONS:
            return self.reduce(op, args[0])
        if op in ("constant", "scalar"):
            wide = torch.float64 if value.dtype.is_floating_point else torch.int64
            return torch.tensor(self.number(attribute), dtype=wide)
        if op in ("index", "is_negative"):
            return self.offsets(attribute) if op == "index" else self.offsets(attribute) < 0
        if op in ("load", "gather"):
            offsets = self.offsets(attribute) + sum(args)
            memory, inside = self.memory(attribute, offsets)
            return torch.cat([memory, memory.new_zeros(1)])[offsets.where(inside, -1)]
        if op == "check_index":
            index, size, lowest = args
            if ((index < lowest) | (index >= size)).any():
                raise IndexError(f"an index is out of range for a dimension of size {int(size)}")
            return index.where(index >= 0, index + size)
        if op == "check_divisor":
            if not args[0].all():
                raise RuntimeError("ZeroDivisionError")
            return args[0]
        return args[0].to(getattr(torch, op[3:]))  # to_<dtype> and as_<dtype>

    def run(self) -> None:
        values: list[torch.Tensor] = []
        for value in self.kernel.values:
            values.append(self.evaluate(value, [values[arg] for arg in value.args]).to(value.dtype))
        for access, number in self.kernel.stores:
            offsets = self.offsets(access)
            memory, _ = self.memory(access, offsets)
            memory[offsets] = values[number].to(memory.dtype).expand(offsets.shape)


def interpret(
    kernel: loop.Kernel, tensors: Sequence[torch.Tensor], symbols: Mapping[sympy.Symbol, Any] | None = None
) -> None:
    _Interpreter(kernel, tensors, symbols or {}).run()
