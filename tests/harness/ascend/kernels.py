"""Numbers for DVM's kernels: the very builder calls that DVM is given, evaluated in NumPy.

It shares no code with the product, and enforces the rules that DVM itself leaves unchecked. Real DVM
still compiles and launches each kernel, and decides its outputs' shapes and dtypes.
"""

import numpy as np
import torch
import torch_npu

from . import cann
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

launched = []  # (kind, dynamic) for each launch of a kernel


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

    def load(self, shape, dtype):
        tensor = self.arguments.pop(0)
        assert tensor.device.type == "npu"
        assert tensor.is_contiguous(), "a call does not copy strided tensors"
        assert str(tensor.dtype) == f"torch.{_name(dtype)}"
        assert tensor.dim() == len(shape) if self.dynamic else list(tensor.shape) == list(shape)
        host = on_host(tensor.detach())
        return Value((host.float() if host.is_floating_point() else host).numpy(), _name(dtype))

    def scalar(self, dtype):
        assert self.dynamic
        value = self.arguments.pop(0)
        assert type(value) is (float if _name(dtype) == "float32" else int)
        return value

    def store(self, x):
        self.stores.append(x)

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
        assert self.kind in ("mix", "split")
        assert a.dtype == b.dtype in HALVES
        assert all(2 <= x.array.ndim <= 4 for x in (a, b))
        left, right = (
            np.swapaxes(x.array, -1, -2) if swap else x.array for x, swap in ((a, swap_a), (b, swap_b))
        )
        return Value(left @ right, a.dtype)

    def elementwise(self, method, *operands):
        (dtype,) = {x.dtype for x in operands if isinstance(x, Value)}  # DVM never promotes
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
        assert not reuses or method == "store" or self.kind == "split", "that would be a partial result"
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

    def __call__(self, *arguments):
        before = cann.launches()
        results = self._real(*arguments)
        assert cann.launches() > before, "no launch arrived"
        assert "[E]" not in self._real.inspect(), self._real.inspect()
        evaluator, values = _Evaluator(self._kind, self._dynamic, arguments), {}

        def resolve(arg):
            return (
                [resolve(item) for item in arg] if isinstance(arg, list | tuple) else values.get(id(arg), arg)
            )

        for method, args, result in self._calls:
            value = evaluator.call(method, resolve(args))
            if result is not None:
                values[id(result)] = value
        assert not evaluator.arguments
        shapes = {store.array.shape for store in evaluator.stores}
        assert len(shapes) == 1 or self._kind in ("spec", "split")
        for output, store in zip(
            results if isinstance(results, tuple) else [results], evaluator.stores, strict=True
        ):
            assert (tuple(output.shape), str(output.dtype)) == (store.array.shape, f"torch.{store.dtype}")
            on_host(output).copy_(torch.from_numpy(store.array.copy()))
        launched.append((self._kind, self._dynamic))
        return results


class _RecordingModule:
    """Stands in for torch_npu._C.dvm where the product looks it up."""

    def __init__(self, real):
        self._real = real

    def __getattr__(self, name):
        made, constants = getattr(self._real, name), self._real.Kernel
        if name in ("GraphSplitKernel", "DynGraphSplitKernel"):
            return lambda: RecordingKernel(made(), "split", name.startswith("Dyn"))
        if name not in ("TorchKernel", "DynKernel"):
            return made

        def make(ktype, flags):
            kind = "mix" if ktype == constants.K_MIX else "spec" if flags & constants.F_SPEC else "vector"
            assert bool(flags & constants.F_DYN) == (name == "DynKernel")
            return RecordingKernel(made(ktype, flags), kind, name == "DynKernel")

        return make


def install():
    from dvm_fusion._targets.ascend import runtime

    module = _RecordingModule(runtime.dvm_module())
    runtime.dvm_module = lambda: module
