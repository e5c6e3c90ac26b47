"""Operator fusion into bytecode kernels. `torch.compile(backend="dvm")` needs no import."""

from ._checking.checker import AccuracyError
from ._entry.builder.decorator import FusedKernel, kernel
from ._entry.builder.recorder import DataType, Kernel, bfloat16, bool_, float16, float32, int32, int64
from ._entry.eager.fuse import fuse
from ._entry.explain import Explanation, explain
from ._entry.guards import keep_savable_guards
from ._entry.model.files import load, save
from ._entry.patch.patch import DvmGraphFusionPatch
from ._lowering.from_fx import is_fx_dynamic
from ._lowering.registry import DVM_OP_REGISTRY, register_dvm_op
from ._version import __version__
from ._vm import arena_bytes, empty_cache

__all__ = [
    "DVM_OP_REGISTRY",
    "AccuracyError",
    "DataType",
    "DvmGraphFusionPatch",
    "Explanation",
    "FusedKernel",
    "Kernel",
    "__version__",
    "arena_bytes",
    "bfloat16",
    "bool_",
    "empty_cache",
    "explain",
    "float16",
    "float32",
    "fuse",
    "int32",
    "int64",
    "is_fx_dynamic",
    "keep_savable_guards",
    "kernel",
    "load",
    "register_dvm_op",
    "save",
]
