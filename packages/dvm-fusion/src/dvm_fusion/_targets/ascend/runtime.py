"""All contact with torch_npu. It is imported only once an `npu` tensor has been seen."""

import functools
import importlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .chips import Chip, chip_for
from .profiling import profiled
from .stages import Stage
from .translate import Translator

# What an instruction that the chip lacks turns into.
_MISSING_INSTRUCTION = "BroadcastS.b8"


def _torch_npu() -> Any:
    return importlib.import_module("torch_npu")


def dvm_module() -> Any:
    """Not torch_npu._inductor.dvm, whose import patches Inductor for the whole process."""
    return _torch_npu()._C.dvm


@functools.cache
def current_chip() -> Chip:
    return chip_for(_torch_npu()._C._npu_get_soc_version())


def _new_kernel(module: Any, kind: str, dynamic: bool) -> Any:
    if kind == "split":
        return module.DynGraphSplitKernel() if dynamic else module.GraphSplitKernel()
    names = module.Kernel
    flags = names.F_SPEC * (kind == "spec") | names.F_DYN * dynamic
    return (module.DynKernel if dynamic else module.TorchKernel)(
        names.K_MIX if kind == "mix" else names.K_VEC, flags
    )


class DeviceKernel:
    """One DVM kernel, which launches on the current stream."""

    def __init__(self, name: str, stage: Stage, device: torch.device, *, dynamic: bool) -> None:
        self.name, self.stage = name, stage
        self._npu, self._device = _torch_npu().npu, device
        self._lock = threading.Lock()  # a kernel object is not re-entrant
        self._checked = False
        # A kernel that is built before a device is set makes DVM skip all launches, silently.
        self._npu.set_device(self._npu.current_device())
        with self._npu.device(device):
            module = dvm_module()
            self._kernel = _new_kernel(module, stage.kind, dynamic)
            self.scalars = list(Translator(module, self._kernel, stage, dynamic=dynamic).scalars)
            self._kernel.set_kernel_info(name, name)
            self._kernel.setup()
        if not dynamic:
            self._check()

    def das(self) -> str:
        return str(self._kernel.das())

    def _check(self) -> None:
        """A dynamic kernel has bytecode only after its first launch."""
        complaints = self._kernel.inspect()
        if "[E]" in complaints or _MISSING_INSTRUCTION in self.das():
            raise RuntimeError(f"DVM cannot run {self.name}: {complaints or 'an instruction is missing'}")
        self._checked = True

    def __call__(
        self, tensors: Sequence[torch.Tensor], scalars: Sequence[float], shapes: Sequence[Sequence[int]]
    ) -> list[torch.Tensor]:
        inputs = [tensor.contiguous() if tensor.dim() else tensor.view(1) for tensor in tensors]
        numbers = [kind(value) for (_, kind), value in zip(self.scalars, scalars, strict=True)]
        outputs = [(shape, node.dtype) for shape, node in zip(shapes, self.stage.stores, strict=True)]
        launch: Callable[..., Any] = self._kernel
        with self._lock, self._npu.device(self._device), profiled(self.name, inputs, outputs):
            results = launch(*inputs, *numbers)
            if not self._checked:
                self._check()
        results = results if isinstance(results, tuple) else (results,)
        return [result if shape else result.view(()) for result, shape in zip(results, shapes, strict=True)]
