"""Operator fusion into bytecode kernels. `torch.compile(backend="dvm")` needs no import."""

from ._aten.registry import DVM_OP_REGISTRY, register_dvm_op
from ._builder.decorator import FusedKernel, kernel
from ._builder.recorder import DataType, Kernel, bfloat16, bool_, float16, float32, int32, int64
from ._checking.checker import AccuracyError
from ._explain import Explanation, explain
from ._fx.symbols import is_fx_dynamic
from ._inductor.patch import DvmGraphFusionPatch
from ._version import __version__

__all__ = [
    "DVM_OP_REGISTRY",
    "AccuracyError",
    "DataType",
    "DvmGraphFusionPatch",
    "Explanation",
    "FusedKernel",
    "Kernel",
    "__version__",
    "bfloat16",
    "bool_",
    "explain",
    "float16",
    "float32",
    "int32",
    "int64",
    "is_fx_dynamic",
    "kernel",
    "register_dvm_op",
]
