"""Host copies of the user's tensors.

Only the copies are ever given to NumPy: `Tensor.numpy()` would forbid resizing the user's storage.
"""

import ctypes
import sys
from functools import cache, lru_cache
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

Array = npt.NDArray[Any]

_memcmp = (ctypes.cdll.msvcrt if sys.platform == "win32" else ctypes.CDLL(None)).memcmp
_memcmp.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)

_AnyBytes = ctypes.c_char * (1 << 46)
_WORTH_SHARING = 1 << 16
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_SUPPORTED_DTYPES = {
    *(torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64),
    *(torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex32, torch.complex64, torch.complex128),
}


@cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def why_unreadable(tensor: torch.Tensor) -> str | None:
    if tensor.is_meta or (type(tensor) not in _PLAIN_TYPES and isinstance(tensor, FakeTensor)):
        return "has meta or fake tensors, which hold no values"
    if tensor.layout is not torch.strided or tensor.is_nested:
        return "has sparse, nested or opaque tensors"
    if tensor.dtype not in _SUPPORTED_DTYPES:
        return f"has tensors of dtype {dtype_name(tensor.dtype)}"
    if tensor._is_zerotensor():
        return "has a symbolic zero tensor"
    return None


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Neither a DTensor, whose values are spread over ranks, nor one of `vmap`'s or `grad`'s stand-ins."""
    return not (
        is_traceable_wrapper_subclass(tensor) or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )


def is_plain_type(tensor: torch.Tensor) -> bool:
    """Whether its values are in memory of its own on some device, and can be read there."""
    return (
        type(tensor) in _PLAIN_TYPES
        and is_ordinary(tensor)
        and not why_unreadable(tensor)
        # FSDP frees a parameter's memory between its uses.
        and (tensor.untyped_storage().nbytes() > 0 or not tensor.numel())
    )


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard of a DTensor, or else the tensor."""
    return getattr(tensor, "_local_tensor", tensor)


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether the host's memory holds the values just as the strides say."""
    return type(tensor) in _PLAIN_TYPES and tensor.is_cpu and not (tensor.is_conj() or tensor.is_neg())


def _without_broadcast(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    for dim, stride in enumerate(strides):
        if stride == 0 and tensor.shape[dim] > 1:
            tensor = tensor.narrow(dim, 0, 1)
    return tensor


def zeros_like(tensor: torch.Tensor) -> torch.Tensor:
    """A CPU tensor with the same strides, made without reading this one."""
    blank = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
    _without_broadcast(blank, tensor.stride()).zero_()
    return blank


def strided_copy(
    tensor: torch.Tensor,
    strides: tuple[int, ...],
    device: torch.device | str = "cpu",
    dtype: torch.dtype | None = None,
) -> torch.Tensor:
    copy = torch.empty_strided(tensor.shape, strides, dtype=dtype or tensor.dtype, device=device)
    if 0 not in strides:
        return copy.copy_(tensor)
    _without_broadcast(copy, strides).copy_(_without_broadcast(tensor, strides))
    return copy


def host_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A CPU copy with the same strides."""
    if not _is_plain(tensor):
        # Strides need not describe a device's storage (Ascend's NZ and 5HD formats): let it do the reading.
        dense = dense_host_copy(tensor)
        return dense if dense.stride() == tensor.stride() else strided_copy(dense, tensor.stride())
    return tensor.clone() if tensor.is_contiguous() else strided_copy(tensor, tensor.stride())


def converted_copy(copy: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Another copy of a host copy, with the same strides."""
    if not copy.is_contiguous():
        return strided_copy(copy, copy.stride(), dtype=dtype)
    return copy.clone() if copy.dtype is dtype else copy.type(dtype)


def dense_host_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous CPU copy."""
    if _is_plain(tensor) and tensor.is_contiguous():
        return tensor.clone()
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """Like `dense_host_copy`, for immediate use: it may share the tensor's memory, though not its storage."""
    if tensor.nbytes < _WORTH_SHARING or not (_is_plain(tensor) and tensor.is_contiguous()):
        return dense_host_copy(tensor)
    memory: Any = _AnyBytes.from_address(tensor.data_ptr())
    memory.owner = tensor
    return torch.frombuffer(memory, dtype=tensor.dtype, count=tensor.numel()).view(tensor.shape)


def same_bytes(left: torch.Tensor, right: torch.Tensor) -> bool:
    """For plain tensors of one dtype and layout, without gaps."""
    size = right.nbytes
    return not size or bool(_memcmp(left.data_ptr(), right.data_ptr(), size) == 0)


def is_unchanged(tensor: torch.Tensor, copy: torch.Tensor) -> bool:
    """Whether a tensor still holds what its host copy does."""
    if tensor.shape != copy.shape or tensor.dtype is not copy.dtype:
        return False
    strides = copy.stride()
    if _is_plain(tensor) and tensor.stride() == strides and _is_dense(copy.shape, strides):
        return same_bytes(tensor, copy)
    tensor, copy = _without_broadcast(tensor, strides), _without_broadcast(copy, strides)
    return same_bytes(dense_host_copy(tensor), copy.contiguous())


@lru_cache(maxsize=4096)
def _is_dense(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """Contiguous, once the axes are put in order."""
    expected = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def layout_of(shape: tuple[int, ...], strides: tuple[int, ...]) -> str:
    steps = [stride for stride, size in zip(strides, shape, strict=True) if size > 1]
    if 0 in steps:
        return "broadcast"
    if not (_is_dense(shape, strides) or 0 in shape):
        return "sliced"
    if steps == sorted(steps, reverse=True):
        return "contiguous"
    return "channels-last" if len(shape) > 3 and strides[1] == 1 else "transposed"


def as_tensor(value: Any) -> torch.Tensor:
    """A host tensor for a tensor or a Python number."""
    return value if isinstance(value, torch.Tensor) else torch.from_numpy(np.array(value))


def to_numpy(copy: torch.Tensor) -> Array:
    """A host copy's values, in a dtype that NumPy has and computes quickly in."""
    dtype = copy.dtype
    if dtype.itemsize < 4 and dtype.is_floating_point:
        return copy.float().numpy()
    return (copy.to(torch.complex64) if dtype is torch.complex32 else copy).numpy(
        force=copy.is_conj() or copy.is_neg()
    )


def flat_values(copy: torch.Tensor) -> Array:
    """The values in row-major order; a complex number gives two."""
    if copy.dtype is torch.float32 and not copy.is_neg():
        return copy.numpy().ravel()
    values = to_numpy(copy).ravel()
    return values.view(values.real.dtype) if values.dtype.kind == "c" else values
