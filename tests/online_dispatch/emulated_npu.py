"""A device called `npu`, whose tensors keep their values in a CPU tensor and have no storage to read.

Registering it changes the whole process, so import this only in a fresh one. Kernels go in `KERNELS`.
"""

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from tests.online_dispatch.devices import run_kernel

aten = torch.ops.aten
KERNELS = {}

_setup_privateuseone_for_python_backend("npu")
torch.__future__.set_swap_module_params_on_conversion(True)


class NpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = cls._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device="npu:0", **layout)
        tensor.values_ = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        host_args, host_kwargs = tree_map(_on_host, (args, kwargs))
        result = run_kernel(KERNELS, op, host_args, host_kwargs)
        if op is aten.copy_.default:
            return args[0]
        if kwargs.get("device") == torch.device("cpu"):
            return result
        return return_and_correct_aliasing(op, args, kwargs, tree_map_only(torch.Tensor, NpuTensor, result))


def _on_host(value):
    if isinstance(value, NpuTensor):
        return value.values_
    return torch.device("cpu") if isinstance(value, torch.device) else value


def _factory(op):
    def kernel(*args, **kwargs):
        return NpuTensor(run_kernel(KERNELS, op, args, kwargs | {"device": torch.device("cpu")}))

    return kernel


def _copy_from(source, target, non_blocking=False):
    _on_host(target).copy_(_on_host(source))
    return target


_library = torch.library.Library("aten", "IMPL")
for _op in (aten.empty.memory_format, aten.empty_strided.default, aten.arange.default, aten.arange.start):
    _library.impl(_op, _factory(_op), "PrivateUse1")
_library.impl("_copy_from", _copy_from, "PrivateUse1")
_fallback = torch.library.Library("_", "IMPL")
_fallback.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
