"""ATen's ops for simulated `npu` tensors, computed on the host."""

import ctypes
import functools
import warnings

import torch
import torch_npu
from torch.utils._pytree import tree_leaves, tree_map_only

from . import graphs

# torch_npu's own: they allocate or describe tensors, and compute nothing.
_KEPT = ("empty", "as_strided", "view", "set_", "resize", "record_stream", "is_", "_reshape_alias", "unfold",
         "_pin_memory", "squeeze", "unsqueeze", "_npu", "new_empty", "alias", "_has_compatible")  # fmt: skip
_libraries = []
_tiled = {}  # by its address, the values of each tensor in FRACTAL_NZ
observers = []  # each is called with an op that the device is about to run, and its arguments


def on_host(tensor):
    """The same memory, as a CPU tensor."""
    if tensor.device.type != "npu":
        return tensor
    storage = tensor.untyped_storage()
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    flat = torch.frombuffer(memory, dtype=tensor.dtype, count=storage.nbytes() // tensor.element_size())
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def on_device(tensor):
    result = torch.empty_strided(
        tensor.shape, torch.empty_like(tensor).stride(), dtype=tensor.dtype, device="npu"
    )
    on_host(result).copy_(tensor)
    return result


def _run_on_host(op, function, *args, **kwargs):
    originals = {}

    def host(tensor):
        alias = on_host(tensor)
        if _tiled and tensor.is_npu and torch_npu.get_npu_format(tensor) == 29:
            values = _tiled[tensor.untyped_storage().data_ptr()]
            alias = values.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        originals[id(alias)] = tensor, alias
        return alias

    leaves_device = kwargs.get("device") is not None and kwargs["device"].type != "npu"
    args, kwargs = tree_map_only(torch.Tensor, host, (args, kwargs))
    for observe in observers:
        observe(op, args)
    if "device" in kwargs:
        kwargs["device"] = torch.device("cpu")
    if "out" in kwargs and not kwargs["out"].numel():
        kwargs["out"] = kwargs["out"].new_empty(0)

    def back(result):
        if id(result) not in originals:
            return result if leaves_device else on_device(result)
        original = originals[id(result)][0]
        if original.shape != result.shape:  # an out= argument that was resized
            on_host(original.resize_(result.shape)).copy_(result)
        return original

    def again():
        for result, value in zip(fresh, tree_leaves(function(*args, **kwargs)), strict=True):
            result is None or result.copy_(value)

    with torch.no_grad():
        if op._schema.is_mutable and torch.npu.is_current_stream_capturing():
            values = graphs.compute(lambda: function(*args, **kwargs), kwargs.get("out", args[0]))
            return tree_map_only(torch.Tensor, back, values)
        results = tree_map_only(torch.Tensor, back, function(*args, **kwargs))
        if torch.npu.is_current_stream_capturing():
            assert not leaves_device, "a capture cannot wait for a value"
            fresh = [result if result is None else on_host(result) for result in tree_leaves(results)]
            graphs.compute(again, *(result for result in fresh if result is not None))
        return results


def compute_on_host(op, function=None):
    """Override torch_npu's kernel for an op: with the CPU's, or with `function` of CPU tensors."""
    _libraries.append(torch.library.Library(op.namespace, "IMPL"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        kernel = functools.partial(_run_on_host, op, function or op)
        _libraries[-1].impl(op, kernel, "PrivateUse1", allow_override=True)


def uninstall():
    while _libraries:
        _libraries.pop()._destroy()


def install():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, path = name.partition("::")
        if namespace == "aten" and not path.startswith(_KEPT) and has_kernel(name, "PrivateUse1"):
            packet, _, overload = path.partition(".")
            if op := getattr(getattr(torch.ops.aten, packet, None), overload or "default", None):
                compute_on_host(op)
    for name in ("npu_dtype_cast", "_npu_dtype_cast"):  # torch_npu's gradient of a cast
        for op in (getattr(torch.ops.npu, name).default, getattr(torch.ops.npu, f"{name}_backward").default):
            compute_on_host(op, _cast)
    compute_on_host(torch.ops.aten.matmul_backward.default, _matmul_backward)
    for op in (torch.ops.aten.gelu.default, torch.ops.aten.gelu_backward.default):
        compute_on_host(op, functools.partial(_gelu, op))


def gelu_formula(approximate="none"):
    """The one that eager uses on this chip."""
    is_exact = torch_npu._C._npu_get_soc_version() >= 260 or torch_npu.npu.are_compatible_impl_enabled()
    return approximate if is_exact else "tanh"


def _gelu(op, *args, approximate="none"):
    return op(*args, approximate=gelu_formula(approximate))


def _cast(x, dtype, *unused, **options):
    return torch.ops.aten._to_copy.default(x, dtype=dtype)  # this also takes the dtype's number


def in_fractal_nz(matrix):
    """A tensor on the device that holds it in squares of 16, a column of them after another."""
    result = torch_npu.empty_with_format(matrix.shape, dtype=matrix.dtype, device="npu", acl_format=29)
    tiles = matrix.unflatten(1, (-1, 16)).transpose(0, 1)
    on_host(result).view(tiles.shape).copy_(tiles)
    _tiled[result.data_ptr()] = matrix.clone()
    return result


def _matmul_backward(grad, a, b, mask):
    """torch_npu differentiates matmul as a whole, with an op that the CPU lacks. Matrices only."""
    return (grad @ b.mT).sum_to_size(a.shape), (a.mT @ grad).sum_to_size(b.shape)
