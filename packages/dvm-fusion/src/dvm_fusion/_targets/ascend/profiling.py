"""Ranges around launches, for torch_npu's profiler. Whether it runs is asked at each launch."""

import contextlib
import ctypes
import functools
import importlib
from collections.abc import Iterator, Sequence
from ctypes import c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any

import torch

# aclDataType and aclFormat.
_DTYPES = {
    torch.float32: 0,
    torch.float16: 1,
    torch.int32: 3,
    torch.int64: 9,
    torch.bool: 12,
    torch.bfloat16: 27,
}
_FORMAT_ND = 2
_ATTRIBUTES_VERSION = 1


class _Tensor(ctypes.Structure):
    _fields_ = (
        *((name, c_uint32) for name in ("is_output", "format", "dtype", "rank")),
        ("shape", c_uint32 * 8),
    )


class _TensorInfo(ctypes.Structure):
    _fields_ = (
        *((name, c_uint64) for name in ("name", "type")),
        *((name, c_uint32) for name in ("reserved", "count", "kernel_type", "blocks")),
        ("stream", c_void_p),
        ("tensors", ctypes.POINTER(_Tensor)),
    )


class _Attributes(ctypes.Structure):
    _fields_ = (
        ("version", c_uint16),
        ("size", c_uint16),
        ("message_type", c_uint32),
        ("info", ctypes.POINTER(_TensorInfo)),
    )


@functools.cache
def _profiler_state() -> Any:
    return importlib.import_module("torch_npu.profiler._profiler_path_creator").ProfPathCreator()


@functools.cache
def _library() -> Any:
    """None for a CANN that is too old to have the calls."""
    for name in ("libascendcl.so", "libmsprofiler.so"):
        with contextlib.suppress(OSError):
            library = ctypes.CDLL(name)
            if all(hasattr(library, f"aclprof{call}") for call in ("Str2Id", "RangePushEx", "RangePop")):
                library.aclprofStr2Id.restype = c_uint64
                return library
    return None


@contextlib.contextmanager
def profiled(
    name: str, inputs: Sequence[torch.Tensor], outputs: Sequence[tuple[Sequence[int], torch.dtype]]
) -> Iterator[None]:
    if not _profiler_state().is_prof_inited or (library := _library()) is None:
        yield
        return
    described = [(False, t.shape, t.dtype) for t in inputs] + [(True, *output) for output in outputs]
    tensors = (_Tensor * len(described))(
        *(
            _Tensor(is_output, _FORMAT_ND, _DTYPES[dtype], len(shape), tuple(shape))
            for is_output, shape, dtype in described
        )
    )
    label = library.aclprofStr2Id(name.encode())
    stream = torch.get_device_module("npu").current_stream().npu_stream
    info = _TensorInfo(label, label, 0, len(described), 0, 0, stream, tensors)
    attributes = _Attributes(_ATTRIBUTES_VERSION, ctypes.sizeof(_Attributes), 0, ctypes.pointer(info))
    pushed = library.aclprofRangePushEx(ctypes.byref(attributes)) == 0
    try:
        yield
    finally:
        if pushed:
            library.aclprofRangePop()
