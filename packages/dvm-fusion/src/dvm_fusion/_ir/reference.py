"""What a loop kernel means: a slow interpreter that holds each value for the whole iteration space."""

from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch

from . import loop
from .evaluate import evaluated
from .primitives import ELEMENTWISE, REDUCTIONS, SCANS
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
        self.is_wide = any(
            t.dtype != declared.dtype for t, declared in zip(tensors, kernel.tensors, strict=True)
        )
        self.space = [self.number(axis.size) for axis in kernel.axes]
        self.reduced = [a for a, axis in enumerate(kernel.axes) if axis.reduced]
        self.last = list(range(-len(self.reduced), 0))

    def number(self, size: Size) -> Any:
        return evaluated(size, self.symbols)

    def offsets(self, access: loop.Access) -> torch.Tensor:
        strides = (1,) if access.tensor is None else self.tensors[access.tensor].stride()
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

    def rows(self, x: torch.Tensor) -> torch.Tensor:
        return x.expand(self.space).movedim(self.reduced, self.last).flatten(-len(self.last))

    def scan(self, op: str, x: torch.Tensor) -> torch.Tensor:
        rows = SCANS[op](self.rows(x.double() if x.is_floating_point() else x), -1)
        return torch.unflatten(rows, -1, [self.space[a] for a in self.reduced]).movedim(
            self.last, self.reduced
        )

    def reduce(self, op: str, x: torch.Tensor) -> torch.Tensor:
        rows = self.rows(x)
        total = REDUCTIONS[op](rows.double() if op == "sum" and rows.is_floating_point() else rows, -1)
        return total.reshape([1 if a in self.reduced else size for a, size in enumerate(self.space)])

    def evaluate(self, value: loop.Value, args: list[torch.Tensor]) -> torch.Tensor:
        op = value.op
        match value:
            case loop.Apply():
                return ELEMENTWISE[op].meaning(*args)
            case loop.Reduce():
                return self.reduce(op, args[0])
            case loop.Scan():
                return self.scan(op, args[0])
            case loop.Convert(through=dtype):
                return args[0].to(dtype)
            case loop.Constant(number=number) | loop.Scalar(expression=number):
                wide = torch.float64 if value.dtype.is_floating_point else torch.int64
                return torch.tensor(self.number(number), dtype=wide)
            case loop.Index(access=access):
                return self.offsets(access) if op == "index" else self.offsets(access) < 0
            case loop.Load(access=access):
                offsets = self.offsets(access) + sum(args)
                memory, inside = self.memory(access, offsets)
                return torch.cat([memory, memory.new_zeros(1)])[offsets.where(inside, -1)]
        if op == "check_index":
            index, size, lowest = args
            if ((index < lowest) | (index >= size)).any():
                raise IndexError(f"an index is out of range for a dimension of size {int(size)}")
            return index.where(index >= 0, index + size)
        if not args[0].all():
            raise RuntimeError("ZeroDivisionError")
        return args[0]

    def run(self) -> None:
        values: list[torch.Tensor] = []
        for value in self.kernel.values:
            dtype = torch.float64 if self.is_wide and value.dtype.is_floating_point else value.dtype
            values.append(self.evaluate(value, [values[arg] for arg in value.args]).to(dtype))
        for access, number, moved, op in self.kernel.stores:
            offsets = self.offsets(access)
            offsets = offsets if moved is None else (offsets + values[moved]).expand(self.space)
            memory, _ = self.memory(access, offsets)
            stored = values[number].to(memory.dtype).expand(offsets.shape)
            if moved is None:
                memory[offsets] = stored
            elif op:
                memory.scatter_reduce_(
                    0, offsets.flatten(), stored.flatten(), op if op in ("sum", "prod") else f"a{op}"
                )
            else:
                memory.scatter_(0, offsets.flatten(), stored.flatten())


def interpret(
    kernel: loop.Kernel, tensors: Sequence[torch.Tensor], symbols: Mapping[sympy.Symbol, Any] | None = None
) -> None:
    """Given float64 tensors in place of narrower ones, it computes in float64."""
    _Interpreter(kernel, tensors, symbols or {}).run()
