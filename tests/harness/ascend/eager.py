"""ATen's ops for simulated `npu` tensors, computed on the host."""

import ctypes
import functools
import warnings

import torch
from torch.utils._pytree import tree_map_only

# torch_npu's own: they allocate or describe tensors, and compute nothing.
_KEPT = ("empty", "as_strided", "view", "set_", "resize", "record_stream", "is_", "_reshape_alias", "unfold",
         "_pin_memory", "squeeze", "unsqueeze", "_npu", "new_empty", "alias", "_has_compatible")  # fmt: skip
_libraries = []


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


def _run_on_host(op, *args, **kwargs):
    originals = {}

    def host(tensor):
        alias = on_host(tensor)
        originals[id(alias)] = tensor, alias
        return alias

    leaves_device = kwargs.get("device") is not None and kwargs["device"].type != "npu"
    args, kwargs = tree_map_only(torch.Tensor, host, (args, kwargs))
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

    with torch.no_grad():
        return tree_map_only(torch.Tensor, back, op(*args, **kwargs))


def compute_on_host(op, function=None):
    """Override torch_npu's kernel for an op: with the CPU's, or with `function` of CPU tensors."""
    _libraries.append(torch.library.Library(op.namespace, "IMPL"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        _libraries[-1].impl(
            op, functools.partial(_run_on_host, function or op), "PrivateUse1", allow_override=True
        )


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


def _cast(x, dtype, *unused, **options):
    return torch.ops.aten._to_copy.default(x, dtype=dtype)  # this also takes the dtype's number


def _matmul_backward(grad, a, b, mask):
    """torch_npu differentiates matmul as a whole, with an op that the CPU lacks. Matrices only."""
    return (grad @ b.mT).sum_to_size(a.shape), (a.mT @ grad).sum_to_size(b.shape)
