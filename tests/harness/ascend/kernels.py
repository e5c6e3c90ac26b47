"""Numbers for DVM's kernels: the very builder calls that DVM is given, evaluated in NumPy.

It shares no code with the product, and enforces the rules that DVM itself leaves unchecked. Real DVM
still compiles and launches each kernel. The launch may wait in a queue, but the numbers come at once.
"""

import functools

import numpy as np
import torch
import torch_npu

from . import graphs
from .eager import on_host

HALVES = ("float16", "bfloat16")
_FLOAT_OPS = {
    "sqrt": np.sqrt, "log": np.log, "exp": np.exp, "reciprocal": np.reciprocal, "round": np.rint,
    "floor": np.floor, "ceil": np.ceil, "trunc": np.trunc, "div": np.divide, "pow": np.power,
}  # fmt: skip
_INT32_OPS = {"mul": np.multiply, "maximum": np.maximum, "minimum": np.minimum, "abs": np.abs}
_INT64_OPS = {
    "add": np.add, "sub": np.subtract, "equal": np.equal, "not_equal": np.not_equal, "less": np.less,
    "less_equal": np.less_equal, "greater": np.greater, "greater_equal": np.greater_equal,
}  # fmt: skip
_BOOL_OPS = {"logical_and": np.logical_and, "logical_or": np.logical_or, "logical_not": np.logical_not}


launched = []  # the kind of each kernel that torch_npu was asked to launch


class Value:
    def __init__(self, array, dtype):
        assert dtype != "int64" or torch_npu._C._npu_get_soc_version() < 260, "the A5 has no int64"
        if dtype in HALVES:
            array = torch.from_numpy(np.array(array, np.float32)).to(getattr(torch, dtype)).float().numpy()
        self.array, self.dtype = np.asarray(array).astype("float32" if dtype in HALVES else dtype), dtype
        assert 1 <= self.array.ndim <= 8


def _name(dtype):
    types = torch_npu._C.dvm.DataType
    return next(
        n for n in ("bool", "float16", "bfloat16", "float32", "int32", "int64") if getattr(types, n) == dtype
    )


class _Evaluator:
    def __init__(self, kind, dynamic, arguments):
        self.kind, self.dynamic, self.arguments, self.stores = kind, dynamic, list(arguments), []
        self.unfinished = []  # reductions whose results may not be used yet
        self.part, self.reads, self.batch = 0, [], ()

    def parallel_add(self, ktype, flags):
        assert self.kind in ("parallel", "vector") and ktype == torch_npu._C.dvm.Kernel.K_VEC
        self.kind, self.part = "vector", self.part + 1
        self.unfinished.clear()

    def check_view(self, dtype, shape, strides):
        assert dtype in (*HALVES, "float32", "int32") and self.kind != "mix"
        assert self.kind == "vector" or (strides[-1] == 1 and shape[-1] != 1)

    def view_load(self, shape, strides, dtype):
        assert self.dynamic or list(self.arguments[0].stride()) == strides
        self.check_view(_name(dtype), self.arguments[0].shape, self.arguments[0].stride())
        return self.read(shape, dtype)

    def load(self, shape, dtype):
        assert self.arguments[0].is_contiguous(), "torch_npu would copy it"
        return self.read(shape, dtype)

    def read(self, shape, dtype):
        tensor = self.arguments.pop(0)
        assert str(tensor.dtype) == f"torch.{_name(dtype)}"
        assert tensor.dim() == len(shape) if self.dynamic else list(tensor.shape) == list(shape)
        self.reads.append((self.part, tensor))
        return Value((tensor.float() if tensor.is_floating_point() else tensor).numpy().copy(), _name(dtype))

    def scalar(self, dtype):
        assert self.dynamic
        value = self.arguments.pop(0)
        assert type(value) is (float if _name(dtype) == "float32" else int)
        return value

    def store(self, x):
        self.stores.append((self.part, x, torch.empty(x.array.shape, device="meta").stride()))

    def view_store(self, x, strides):
        assert self.kind == "vector"
        self.check_view(x.dtype, x.array.shape, strides)
        self.stores.append((self.part, x, strides))

    def cast(self, x, dtype):
        return Value(x.array, _name(dtype))

    def copy(self, x):
        assert x.dtype != "int64"
        return x

    def full(self, value, shape, dtype):
        assert _name(dtype) != "int64"
        return Value(np.full(shape, np.float32(value) if isinstance(value, float) else value), _name(dtype))

    def broadcast(self, x, shape):
        assert x.dtype != "int64"
        return Value(np.broadcast_to(x.array, shape), x.dtype)

    def select(self, condition, a, b):
        assert (condition.dtype, a.dtype) == ("bool", b.dtype)
        assert a.dtype in ("float32", "int32", "int64")
        return Value(np.where(condition.array, a.array, b.array), a.dtype)

    def reduce(self, function, x, dims, keepdims):
        assert x.dtype == "float32"
        assert self.kind != "mix"
        assert all(0 <= dim < x.array.ndim for dim in dims)
        self.unfinished.append(result := Value(function(x.array, tuple(dims), keepdims=keepdims), x.dtype))
        return result

    def spec_next(self):
        assert self.kind == "spec"
        self.unfinished.clear()

    def matmul(self, a, b, swap_a, swap_b):
        assert self.kind == "mix"
        assert a.dtype == b.dtype in HALVES
        assert all(2 <= x.array.ndim <= 4 for x in (a, b))
        left, right = (
            np.swapaxes(x.array, -1, -2) if swap else x.array for x, swap in ((a, swap_a), (b, swap_b))
        )
        self.batch = (left @ right).shape[:-2]
        return Value(left @ right, a.dtype)

    def grouped_matmul(self, a, b, swap_a, swap_b, bias, groups, group_type, list_type):
        assert (self.kind, groups.dtype) == ("mix", "int64") and a.dtype == b.dtype in HALVES
        left, right = (
            np.swapaxes(x.array, -1, -2) if swap else x.array for x, swap in ((a, swap_a), (b, swap_b))
        )
        ends, parts = np.cumsum(groups.array) if list_type else groups.array, []
        for n, group in enumerate(map(slice, [0, *ends], ends)):
            part = left[:, group] @ right[group] if group_type else left[group] @ right[n]
            parts.append(part + (bias.array[n] if bias else 0))
        return Value((np.stack if group_type else np.concatenate)(parts), a.dtype)

    def elementwise(self, method, *operands):
        (dtype,) = {x.dtype for x in operands if isinstance(x, Value)}  # DVM never promotes
        for x in operands if self.batch else ():
            assert not isinstance(x, Value) or x.array.shape[:-2] == self.batch, (
                "torch_npu refuses that epilogue"
            )
        tables = {
            "float32": _FLOAT_OPS | _INT32_OPS | _INT64_OPS,
            "int32": _INT32_OPS | _INT64_OPS,
            "int64": _INT64_OPS,
            "bool": _BOOL_OPS,
        }
        narrow = np.float32 if dtype == "float32" else np.int32
        result = tables[dtype][method](*(x.array if isinstance(x, Value) else narrow(x) for x in operands))
        return Value(result, "bool" if result.dtype == bool else dtype)

    def call(self, method, args):
        reuses = any(arg is value for arg in args for value in self.unfinished)
        assert not reuses or method == "store", "that would be a partial result"
        if method in ("sum", "max", "min"):
            return self.reduce(getattr(np, method), *args)
        with np.errstate(all="ignore"):
            return getattr(self, method)(*args) if hasattr(self, method) else self.elementwise(method, *args)


class RecordingKernel:
    """Passes every call on to the real kernel."""

    def __init__(self, real, kind, dynamic):
        self._real, self._kind, self._dynamic, self._calls = real, kind, dynamic, []

    def __getattr__(self, method):
        def call(*args):
            result = getattr(self._real, method)(*args)
            if method not in ("setup", "set_kernel_info", "das", "dump", "inspect"):
                self._calls.append((method, args, result))
            return result

        return call

    def run(self, *arguments):
        self._real.run(*arguments)
        tensors = [x for x in arguments if torch.is_tensor(x)]
        assert all(x.is_npu and int(torch_npu.get_npu_format(x)) in (0, 1, 2, 30) for x in tensors)
        count, calls = sum("store" in method for method, *_ in self._calls), self._calls
        inputs = [on_host(x.detach()) if torch.is_tensor(x) else x for x in arguments[:-count]]
        assert all(x.is_contiguous() for x in arguments[-count:]), "torch_npu would have it written elsewhere"
        # From its address to the end of its storage.
        ends = [
            x.untyped_storage().nbytes() // x.element_size() - x.storage_offset() for x in arguments[-count:]
        ]
        outputs = [
            on_host(x.detach().as_strided((n,), (1,))) for x, n in zip(arguments[-count:], ends, strict=True)
        ]
        graphs.compute(
            functools.partial(_evaluate, self._kind, self._dynamic, calls, inputs, outputs), *outputs
        )
        launched.append(self._kind)


def _evaluate(kind, dynamic, calls, inputs, outputs):
    evaluator, values = _Evaluator(kind, dynamic, inputs), {}

    def resolve(arg):
        return [resolve(item) for item in arg] if isinstance(arg, list | tuple) else values.get(id(arg), arg)

    for method, args, result in calls:
        value = evaluator.call(method, resolve(args))
        if result is not None:
            values[id(result)] = value
    assert not evaluator.arguments
    shapes = {(part, x.array.shape) for part, x, _ in evaluator.stores}
    assert len(shapes) == len({part for part, _ in shapes}) or kind == "spec"
    for memory, (part, x, strides) in zip(outputs, evaluator.stores, strict=True):
        assert str(memory.dtype) == f"torch.{x.dtype}"
        output = memory.as_strided(x.array.shape, strides)
        for reader, tensor in evaluator.reads:
            is_in_step = kind in ("vector", "parallel") and reader == part and tensor.shape == output.shape
            assert tensor.data_ptr() != output.data_ptr() or is_in_step, "cores would race"
        output.copy_(torch.from_numpy(x.array.copy()))


class _RecordingModule:
    """Stands in for torch_npu._C.dvm where the product looks it up."""

    def __init__(self, real):
        self._real = real

    def __getattr__(self, name):
        made, constants = getattr(self._real, name), self._real.Kernel
        if name not in ("TorchKernel", "DynKernel"):
            return made

        def make(ktype, flags):
            kinds = {constants.K_MIX: "mix", constants.K_PARAL: "parallel"}
            kind = kinds.get(ktype, "spec" if flags & constants.F_SPEC else "vector")
            assert bool(flags & constants.F_DYN) == (name == "DynKernel")
            return RecordingKernel(made(ktype, flags), kind, name == "DynKernel")

        return make


def install():
    from dvm_fusion._targets.ascend import runtime

    module = _RecordingModule(runtime.dvm_module())
    runtime.dvm_module = lambda: module
