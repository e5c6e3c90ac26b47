"""What Inductor's generated code calls: a kernel that starts on the VM and may move to native code."""

import functools
import logging
import time
import warnings
from concurrent.futures import Future
from typing import Any

import torch

from dvm_fusion._extension import Launcher, Source

from ._checks import Launch, checking_accuracy, checking_layout
from ._native import background
from ._native.compiler import CannotCompile
from ._native.kernels import NpuInductorAutoTuneKernel, NpuInductorKernel
from ._native.library import Library, load_library
from ._spec import KernelSpec

HOT_SECONDS = 0.02  # on the VM in all, before a kernel is worth a second of compiling
HOT_LAUNCHES = 3

log = logging.getLogger("inductor_npu")


def assert_size_stride(tensor: torch.Tensor, size: Any, stride: Any, *origin: str) -> None:
    """Inductor's own, which also excuses strides that do not matter, costs as much as a small kernel."""
    if tensor.stride() != stride or tensor.shape != size:
        torch._C._dynamo.guards.assert_size_stride(tensor, size, stride, *origin)


def vm_launch(spec: KernelSpec) -> Launch:
    launcher = Launcher(spec.name, spec.kernel)
    tensors = [f"tensor{position}" for position in range(len(spec.operands))]
    source = Source("on_vm", [*tensors, *map(str, spec.symbols)])
    arguments = [source.values(launcher.bytecode.sizes, launcher.bytecode.scalars), *tensors]
    source.line(f"{source.constant(launcher.native.launch)}({', '.join(arguments)})")
    return source.function()


@functools.cache
def _say_once(message: str) -> None:
    warnings.warn(f"inductor_npu stays on the VM: {message}", RuntimeWarning, stacklevel=1)


class TieredKernel:
    """`run(*tensors, *symbol_values)` launches it. Each step up replaces that attribute."""

    run: Launch

    def __init__(self, text: str) -> None:
        self.spec = KernelSpec.from_json(text)
        self.tier = "vm"  # the one it runs on now
        self._wanted = self.spec.options.chosen_tier()
        self._on_vm = vm_launch(self.spec)
        self._seconds, self._launches = 0.0, 0
        self._library: Future[Library] | None = None
        if self._wanted == "native":
            self._library = background.submit(load_library, self.spec, urgent=True)
        self._use({"vm": self._on_vm, "auto": self._warm_up, "native": self._go_native}[self._wanted])

    def _use(self, launch: Launch) -> None:
        if self.spec.options.check_accuracy:
            launch = checking_accuracy(self.spec, launch)
        self.run = checking_layout(self.spec, launch) if self.spec.options.check_layout else launch

    def _warm_up(self, *args: Any) -> None:
        start = time.perf_counter()
        self._on_vm(*args)
        self._seconds += time.perf_counter() - start
        self._launches += 1
        if self._seconds >= HOT_SECONDS and self._launches >= HOT_LAUNCHES:
            self._library = background.submit(load_library, self.spec)
            self._use(self._await_library)

    def _await_library(self, *args: Any) -> None:
        # Timings taken beside a running compiler would mislead.
        if background.is_idle():
            self._go_native(*args)
        else:
            self._on_vm(*args)

    def _go_native(self, *args: Any) -> None:
        assert self._library is not None
        try:
            library = background.result(self._library, load_library, self.spec)
        except CannotCompile as problem:
            if self._wanted == "native":
                raise
            _say_once(str(problem))
            self._use(self._on_vm)
            return self._on_vm(*args)
        kernel = NpuInductorKernel(self.spec, library)
        if self.spec.options.autotune:
            kernel = NpuInductorAutoTuneKernel(self.spec, library)
            if not kernel.tune(args, rival=self._on_vm) and self._wanted == "auto":
                log.debug("%s is faster on the VM", self.spec)
                self._use(self._on_vm)
                return self._on_vm(*args)
        log.debug("%s now runs native code", self.spec)
        self.tier = "native"
        self._use(kernel.run)
        return kernel.run(*args)
