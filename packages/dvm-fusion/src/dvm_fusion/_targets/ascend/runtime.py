"""All contact with torch_npu. It is imported only once an `npu` tensor has been seen."""

import contextlib
import ctypes
import functools
import importlib
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ..._ir.sizes import contiguous_strides
from ..._ir.tensor import Unsupported
from .chips import Chip, chip_for
from .levels import has_views
from .stages import Part, Stage
from .tape import Player, Recorder, Varying
from .translate import Number, Stride, Translator

# What an instruction that the chip lacks turns into.
_MISSING_INSTRUCTION = "BroadcastS.b8"
_PLAIN_FORMATS = 0, 1, 2, 30  # NCHW, NHWC, ND and NCDHW

# A queued launch points to its kernel, which is therefore freed only after the device has been waited for.
_retired: list[tuple[torch.device, Any]] = []
# A captured launch may read its kernel's code at each replay, and nothing tells when its graph is gone.
_captured: dict[int, Any] = {}
# For each device, ever longer ranges. A capture may still read an earlier one.
_integers: dict[int, list[torch.Tensor]] = {}
_MOST_INTEGERS = 1 << 18


@functools.cache
def _torch_npu() -> Any:
    return importlib.import_module("torch_npu")


def npu() -> Any:
    return _torch_npu().npu


def dvm_module() -> Any:
    """Not torch_npu._inductor.dvm, whose import patches Inductor for the whole process."""
    return _torch_npu()._C.dvm


@functools.cache
def current_chip() -> Chip:
    return chip_for(_torch_npu()._C._npu_get_soc_version())


def approximates_gelu() -> bool:
    """Whether eager computes every GELU by the tanh formula."""
    try:
        return current_chip().approximates_gelu and not npu().are_compatible_impl_enabled()
    except Unsupported:  # nothing is fused on this chip
        return False


@functools.cache
def capture_stream(device: torch.device) -> Any:
    """torch_npu's default one is on whichever device was current at the first capture."""
    return npu().Stream(device)


@functools.cache
def vector_cores(device: str) -> int:
    return int(npu().get_device_properties(device).vector_core_num)


def is_capturing() -> bool:
    return bool(_torch_npu()._C._npu_isCurrentStreamCapturing())


def stream_id(device: torch.device) -> int:
    return int(_torch_npu()._C._npu_getCurrentRawStreamNoWait(device.index))


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    is_current = _torch_npu()._C._npu_getDevice() == device.index
    context: contextlib.AbstractContextManager[Any] = (
        contextlib.nullcontext() if is_current else npu().device(device)
    )
    return context


class _Mode(threading.local):
    wants_static = False


_mode = _Mode()


@contextlib.contextmanager
def static_kernels(is_wanted: bool) -> Iterator[None]:
    """Has programs build kernels for each call's very numbers, since only those can be captured."""
    before, _mode.wants_static = _mode.wants_static, is_wanted
    try:
        yield
    finally:
        _mode.wants_static = before


wants_static: Callable[[], bool] = functools.partial(getattr, _mode, "wants_static")


def new_player(*, is_dynamic: bool) -> Player:
    module, lock = _torch_npu()._C, threading.RLock()  # a kernel object is not re-entrant
    library = ctypes.CDLL(str(Path(_torch_npu().__file__).parent / "lib" / "libtorch_npu.so"))
    format_of = ctypes.cast(
        library["_ZN6at_npu6native14get_npu_formatERKN2at6TensorE"], ctypes.c_void_p
    ).value
    settings = module._npu_getDevice, module._npu_isCurrentStreamCapturing, *[wants_static] * is_dynamic
    return Player({}, settings, (lock.__enter__, lock.__exit__), format_of or 0)


def new_tensor(recorder: Recorder, shape: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
    """On the current device. Its strides are contiguous ones if they are None."""
    layout = tuple(shape), contiguous_strides(shape) if strides is None else tuple(strides)
    made: torch.Tensor = recorder.call(_torch_npu()._C._empty_strided_npu, *layout, dtype)
    return made


def integers(count: int) -> torch.Tensor:
    """At least so many, from 0, on the current device. DVM cannot count, so its kernels load these."""
    tables = _integers.setdefault(device := _torch_npu()._C._npu_getDevice(), [])
    if tables and tables[-1].size(0) >= count:
        return tables[-1]
    is_kept = count <= _MOST_INTEGERS and not is_capturing()
    made = torch.arange(max(1024, 1 << count.bit_length()) if is_kept else count, device=f"npu:{device}")
    if is_kept:
        npu().synchronize(device)  # any stream may read them from now on
        tables.append(made)
    return made


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its strides say where its elements are, as in a private format they do not."""
    return int(_torch_npu().get_npu_format(tensor)) in _PLAIN_FORMATS


def in_plain_format(recorder: Recorder, tensor: torch.Tensor) -> torch.Tensor:
    """ATen's copy knows every format, and its views."""
    if is_plain(tensor):
        return tensor
    recorder.call(torch.Tensor.copy_, plain := new_tensor(recorder, tensor.shape, None, tensor.dtype), tensor)
    return plain


def _free_retired() -> None:
    done = _retired[:]
    for device in {device for device, _ in done}:
        npu().synchronize(device)
    del _retired[: len(done)]


def _can_stride(part: Part, tensor: torch.Tensor, *, is_stored: bool) -> bool:
    is_elementwise = part.kind == "vector" and not part.reduces
    has_rows = tensor.stride(-1) == 1 and tensor.size(-1) != 1
    return has_views(tensor.dtype) and (is_elementwise or (has_rows and not is_stored and part.kind != "mix"))


class DeviceKernel:
    """A stage, which launches on the current stream. DVM builds it for each way in which its tensors lie."""

    def __init__(self, name: str, stage: Stage, device: torch.device, *, dynamic: bool) -> None:
        self.name, self.stage = name, stage
        self._device, self._dynamic, self._loads = device, dynamic, len(stage.loads)
        self._parts = [part for part in stage.parts for _ in part.loads]
        self._parts += [part for part in stage.parts for _ in part.stores]
        self._builds: dict[Any, tuple[Any, list[Any]]] = {}
        self._unchecked: set[Any] = set()
        self._latest: Any = None
        weakref.finalize(self, _retired.append, (device, self._builds)).atexit = False

    def das(self) -> str:
        """Of the latest launch."""
        npu().synchronize(self._device)
        return str(self._latest.das()) if self._latest else ""

    def _build(
        self, views: Sequence[Any], goes_across: bool, fixed: Mapping[Any, Any] | None
    ) -> tuple[Any, list[Any]]:
        """The kernel is a dynamic one unless the expressions' values are `fixed`."""
        is_dynamic = fixed is None
        if not is_capturing():
            _free_retired()
        # A kernel that is built before a device is set makes DVM skip all launches, silently.
        npu().set_device(npu().current_device())
        module, kind, arguments = dvm_module(), self.stage.kind, list[Any]()
        names = module.Kernel
        flags = names.F_SPEC * (kind == "spec") | names.F_OPT_FRAC * (goes_across and kind == "vector")
        ktype = {"mix": names.K_MIX, "parallel": names.K_PARAL}.get(kind, names.K_VEC)
        kernel = (
            module.DynKernel(ktype, flags | names.F_DYN) if is_dynamic else module.TorchKernel(ktype, flags)
        )
        tensors = list(enumerate(views))
        loads, stores = iter(tensors[: self._loads]), iter(tensors[self._loads :])
        for part in self.stage.parts:
            if kind == "parallel":
                kernel.parallel_add(names.K_VEC, names.F_DYN * is_dynamic)
            Translator(module, kernel, part, arguments, fixed).run(loads, stores)
        kernel.set_kernel_info(self.name, self.name)  # under which DVM reports each launch to the profiler
        kernel.setup()
        if not is_dynamic:
            self._check(kernel)
        return kernel, arguments

    def _check(self, kernel: Any) -> None:
        code, complaints = kernel.das(), kernel.inspect()
        if "[E]" in complaints or _MISSING_INSTRUCTION in code or not code:
            raise RuntimeError(f"DVM cannot run {self.name}: {complaints or 'an instruction is missing'}")

    def _launch(self, recorder: Recorder, tensors: list[torch.Tensor], numbers: Mapping[Any, Any]) -> None:
        views = [None if tensor.is_contiguous() else tensor.stride() for tensor in tensors]
        goes_across = any(strides and strides[-1] != 1 for strides in views)
        fixed = None
        if not self._dynamic or wants_static():
            fixed = {key: each.value if type(each) is Varying else each for key, each in numbers.items()}
        key = (goes_across, *map(bool, views)) if fixed is None else (tuple(views), repr([*fixed.values()]))
        if key not in self._builds:
            self._builds[key] = self._build(views, goes_across, fixed)
            self._unchecked |= {key} if fixed is None else set()
        self._latest, arguments = self._builds[key]

        def value(argument: Any) -> Any:
            if isinstance(argument, Stride):
                return tensors[argument.tensor].stride(argument.dim)
            if not isinstance(argument, Number):
                return tensors[argument]
            number = numbers[argument.expression]
            return (
                recorder.convert(argument.kind, number) if type(number) is Varying else argument.kind(number)
            )

        # torch_npu takes only a result's address, but copies one that is not contiguous.
        results = [t if t.is_contiguous() else recorder.view(t, (1,), (1,)) for t in tensors[self._loads :]]
        if is_capturing():
            _captured[id(self._latest)] = self._latest
        recorder.call(self._latest.run, *map(value, arguments), *results)
        if key in self._unchecked:
            npu().synchronize()  # it has bytecode only once the task queue has reached its launch
            self._check(self._latest)
            self._unchecked.remove(key)

    def __call__(
        self,
        recorder: Recorder,
        loads: Sequence[torch.Tensor],
        stores: Sequence[torch.Tensor],
        numbers: Mapping[Any, Any],
    ) -> None:
        """`numbers` has each expression's value. A tensor that DVM cannot reach in place is copied."""
        tensors, detours = [], []
        for position, (part, tensor) in enumerate(zip(self._parts, (*loads, *stores), strict=True)):
            is_stored = position >= self._loads
            is_direct = tensor.is_contiguous() or _can_stride(part, tensor, is_stored=is_stored)
            if is_stored and not (is_direct and is_plain(tensor)):
                detours.append((tensor, tensor := new_tensor(recorder, tensor.shape, None, tensor.dtype)))
            elif not is_direct:
                tensor = recorder.call(torch.Tensor.contiguous, tensor)
            tensors.append(tensor if tensor.dim() else recorder.view(tensor, (1,), (1,)))
        self._launch(recorder, tensors, numbers)
        for destination, result in detours:
            recorder.call(torch.Tensor.copy_, destination, result)
