"""The object that a kernel's builder function is given."""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..._torch import tree_leaves
from . import operations
from .replay import Handle, Replay

bool_, float16, bfloat16, float32 = torch.bool, torch.float16, torch.bfloat16, torch.float32
int32, int64 = torch.int32, torch.int64


class DataType:
    """torch_npu's names for the dtypes. Here they are torch's own."""

    bool, float16, bfloat16, float32, int32, int64 = bool_, float16, bfloat16, float32, int32, int64


class Parameter(NamedTuple):
    kind: str  # tensor, scalar or int_array
    dtype: torch.dtype | None = None
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] | None = None


def _unary(op: str) -> Callable[["Kernel", Handle], Handle]:
    return lambda self, x: self._record(operations.unary, op, x, name=op)


def _binary(
    name: str, op: str | None = None, *, swapped: bool = False
) -> Callable[["Kernel", Any, Any], Handle]:
    return lambda self, a, b: self._record(
        operations.binary, op or name, *((b, a) if swapped else (a, b)), name=name
    )


class Kernel:
    """Records a kernel. The methods have torch_npu's names and arguments."""

    K_VEC, K_CUBE, K_MIX, K_PARAL, K_SEQ = range(5)
    F_DYN, F_SPEC = 1, 4

    def __init__(self, dynamic: bool) -> None:
        self._dynamic = dynamic
        self._parameters: list[Parameter] = []
        self._handles: list[Handle] = []
        self._stores = 0
        self._static = Replay(())  # a static kernel is checked call by call

    def _record(self, build: Callable[..., Any], *args: Any, name: str | None = None) -> Handle:
        frame = sys._getframe(1)
        name = name or frame.f_code.co_name
        while frame.f_back and frame.f_code.co_filename == __file__:
            frame = frame.f_back
        handle = Handle(build, args, self, f"{name} at {frame.f_code.co_filename}:{frame.f_lineno}")
        if any(isinstance(arg, Handle) and arg.owner is not self for arg in tree_leaves(args)):
            raise ValueError(f"{handle.origin}: an operand belongs to another kernel")
        if not self._dynamic:
            self._static.run(handle)
        self._handles.append(handle)
        return handle

    def _declare(self, parameter: Parameter) -> int:
        if parameter.kind != "tensor" and not self._dynamic:
            raise ValueError(f"{parameter.kind}() needs a kernel with dyn_shape=True")
        self._parameters.append(parameter)
        return len(self._parameters) - 1

    def _load(
        self, name: str, shape: Sequence[int], strides: Sequence[int] | None, dtype: torch.dtype
    ) -> Handle:
        if strides is not None and len(strides) != len(shape):
            raise ValueError(f"{name}: {len(strides)} strides for {len(shape)} dimensions")
        position = self._declare(
            Parameter("tensor", dtype, tuple(shape), strides if strides is None else tuple(strides))
        )
        return self._record(operations.load, position, shape, dtype, self._dynamic, name=name)

    def load(self, shape: Sequence[int], dtype: torch.dtype, /) -> Handle:
        return self._load("load", shape, None, dtype)

    global_access = load

    def view_load(self, shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype, /) -> Handle:
        return self._load("view_load", shape, stride, dtype)

    def gather_load(
        self, shape: Sequence[int], index: Handle, type: torch.dtype, axis: int = 0, gather_mode: int = 0
    ) -> Handle:
        if gather_mode != 0:
            raise ValueError(f"gather_load: only gather_mode 0 is supported, not {gather_mode}")
        return self._record(operations.gather, self._load("gather_load", shape, None, type), index, axis)

    def scalar(self, dtype: torch.dtype | None = None) -> Handle:
        return self._record(operations.scalar, self._declare(Parameter("scalar", dtype)))

    def int_array(self) -> Handle:
        return self._record(operations.int_array, self._declare(Parameter("int_array")))

    def store(self, obj: Handle, type: torch.dtype | None = None) -> Handle:
        self._stores += 1
        return self._record(operations.store, obj, None, type)

    def view_store(self, obj: Handle, stride: Sequence[Any], type: torch.dtype | None = None) -> Handle:
        self._stores += 1
        return self._record(operations.store, obj, stride, type)

    sqrt, abs, log, exp, reciprocal = map(_unary, ("sqrt", "abs", "log", "exp", "reciprocal"))
    round, floor, ceil, trunc, copy = map(_unary, ("round", "floor", "ceil", "trunc", "copy"))
    isfinite, logical_not, element_any = map(_unary, ("isfinite", "logical_not", "element_any"))
    add, sub, mul, div, pow = map(_binary, ("add", "sub", "mul", "div", "pow"))
    maximum, minimum = map(_binary, ("maximum", "minimum"))
    logical_and, logical_or = _binary("logical_and", "bit_and"), _binary("logical_or", "bit_or")
    equal, not_equal = _binary("equal", "eq"), _binary("not_equal", "ne")
    less, greater = _binary("less", "lt"), _binary("greater", "lt", swapped=True)
    less_equal, greater_equal = _binary("less_equal", "le"), _binary("greater_equal", "le", swapped=True)

    def cast(self, x: Handle, dtype: torch.dtype, /) -> Handle:
        return self._record(operations.cast, x, dtype)

    def select(self, cond: Handle, a: Handle, b: Handle, /) -> Handle:
        return self._record(operations.select, cond, a, b)

    def full(self, value: Any, shape: Any, dtype: torch.dtype, /) -> Handle:
        return self._record(operations.full, value, shape, dtype)

    def sum(self, input: Handle, dims: Any, keepdims: bool = False) -> Handle:
        return self._record(operations.reduce, "sum", input, dims, keepdims)

    def max(self, input: Handle, dims: Any, keepdims: bool = False) -> Handle:
        return self._record(operations.reduce, "max", input, dims, keepdims)

    def min(self, input: Handle, dims: Any, keepdims: bool = False) -> Handle:
        return self._record(operations.reduce, "min", input, dims, keepdims)

    def broadcast(self, x: Handle, shape: Any, /) -> Handle:
        return self._record(operations.broadcast, x, shape)

    def reshape(self, x: Handle, shape: Any, /) -> Handle:
        return self._record(operations.reshape, x, shape)

    def permute(self, x: Handle, dims: Any, /) -> Handle:
        return self._record(operations.permute, x, dims)

    def slice(self, x: Handle, start: Any, size: Any, /) -> Handle:
        return self._record(operations.slice_all, x, start, size)

    def slice_dim(self, x: Handle, dim: int, begin: Any, end: Any, /) -> Handle:
        return self._record(operations.slice_dim, x, dim, begin, end)

    def concat(self, xs: Sequence[Handle], dim: int, /) -> Handle:
        return self._record(operations.concat, xs, dim)

    def split(self, x: Handle, dim: int, split_size: int, split_num: int, /) -> list[Handle]:
        arguments = x, dim, split_size, split_num
        return [
            self._record(operations.split_part, *arguments, part, name="split") for part in range(split_num)
        ]

    def matmul(
        self, lhs: Handle, rhs: Handle, trans_a: bool, trans_b: bool, bias: Handle | None = None
    ) -> Handle:
        return self._record(operations.matmul, lhs, rhs, trans_a, trans_b, bias)

    def grouped_matmul(
        self,
        lhs: Handle,
        rhs: Handle,
        trans_a: bool,
        trans_b: bool,
        bias: Handle | None,
        group_list: Handle,
        group_type: int,
        group_list_type: int = 0,
    ) -> Handle:
        arguments = lhs, rhs, trans_a, trans_b, bias, group_list, group_type, group_list_type
        return self._record(operations.grouped_matmul, *arguments)

    def set_load_bind(self, load: Handle, access: Handle, /) -> None:
        """The load then gives what that store or other load has. Its own argument is ignored."""
        self._expect("set_load_bind", load, operations.load)
        self._expect("set_load_bind", access, operations.load, operations.store)
        # What uses the load must come after the access.
        handles = self._handles
        between = handles[handles.index(load) : handles.index(access) + 1]
        if load is access or any(arg is load for handle in between for arg in tree_leaves(handle.args)):
            raise ValueError(f"{load.origin}: it is used before what it is bound to")
        own = dataclasses.replace(load)
        handles.remove(load)
        load.build, load.args = operations.bound, (own, access)
        at = handles.index(access) + 1
        handles[at:at] = own, load

    def _expect(self, method: str, handle: Any, *builds: Any) -> None:
        if not isinstance(handle, Handle) or handle.owner is not self or handle.build not in builds:
            raise TypeError(
                f"{method}: expected a {' or a '.join(b.__name__ for b in builds)} of this kernel"
            )

    # Hints for Ascend's scheduler. Ours works these things out for itself.

    def parallel_add(self, ktype: int, flags: int = 0, core_limit: int = 0) -> None:
        """Begins a kernel that needs nothing of those before it."""
        self.seq_add(ktype)

    def seq_add(self, ktype: int, flags: int = 0) -> None:
        """Begins a kernel that follows those before it."""
        if ktype not in range(self.K_SEQ):
            raise ValueError(f"ktype must be K_VEC, K_CUBE, K_MIX or K_PARAL, not {ktype!r}")

    def set_store_temp(self, store: Handle, /) -> None:
        """Marks a store that is only there for a bound load. As in torch_npu, it still has a result."""
        self._expect("set_store_temp", store, operations.store)

    def spec_next(self) -> None:
        """Marks the end of a reduction whose result is used again."""

    def set_store_inplace(self, store: Handle, /) -> None:
        """Marks a store whose tensor is also an input."""
