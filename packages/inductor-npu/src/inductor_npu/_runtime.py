"""A kernel that starts on the VM and may move to native code."""

import functools
import logging
import math
import time
import warnings
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from dvm_fusion._extension import Launcher, LoadedPlan, plan

from ._checks import check_layout, launch_and_check, watched_on_device
from ._native import background
from ._native.compiler import CannotCompile
from ._native.kernels import NpuInductorAutoTuneKernel, NpuInductorKernel
from ._native.library import Library, load_library
from ._options import Options
from ._spec import KernelSpec

HOT_SECONDS = 0.02  # on the VM in all, before a kernel is worth a second of compiling
HOT_LAUNCHES = 3

log = logging.getLogger("inductor_npu")


@functools.cache
def _say_once(message: str) -> None:
    warnings.warn(f"inductor_npu stays on the VM: {message}", RuntimeWarning, stacklevel=1)


class TieredKernel(Launcher):
    """The runner launches it natively, and calls this object only to have something decided or checked."""

    def __init__(self, spec: KernelSpec) -> None:
        super().__init__(spec.name, spec.kernel, spec.options.isa, spec.symbols)
        self.spec, self._options = spec, spec.options
        self.compiled: NpuInductorKernel | None = None
        self._library: Future[Library] | None = None
        self._is_settled = spec.options.tier == "vm"
        self._is_watched = spec.options.watches
        if spec.options.tier == "native":
            self._library = background.submit(load_library, spec, urgent=True)
        is_urgent = spec.options.tier == "native" or spec.options.mode.startswith("max-autotune")
        self._call_back_after(*((0, 0) if is_urgent else (HOT_SECONDS, HOT_LAUNCHES - 1)))

    @property
    def tier(self) -> str:
        return "native" if self.compiled else "vm"

    def _call_back_after(self, seconds: float, launches: int = 0) -> None:
        self._due = time.monotonic() + seconds
        self.native.divert_after(
            *((0, 0) if self._is_watched else (math.inf if self._is_settled else seconds, launches))
        )

    def on_vm(self, *args: Any) -> None:
        super().__call__(*args)

    def __call__(self, *args: Any) -> None:
        if self._options.check_layout:
            check_layout(self.spec, args)
        if not self._is_settled and (not self._is_watched or time.monotonic() >= self._due):
            self._step_up(args)
        launch = self.compiled.run if self.compiled else self.on_vm
        launch_and_check(self.spec, launch, args) if self._options.check_accuracy else launch(*args)

    def _step_up(self, args: Sequence[Any]) -> None:
        if self._library is None:
            self._library = background.submit(load_library, self.spec)
        # Timings taken beside a running compiler would mislead.
        elif self._options.tier == "native" or background.is_idle():
            self.compiled = self._tuned(self._library, args)
            self._is_settled = True
            if self.compiled:
                self.native.use_library(self.compiled._handle)
        self._call_back_after(HOT_SECONDS / 10)

    def _tuned(self, future: "Future[Library]", args: Sequence[Any]) -> NpuInductorKernel | None:
        try:
            library = background.result(future, load_library, self.spec)
        except CannotCompile as problem:
            if self._options.tier == "native":
                raise
            _say_once(str(problem))
            return None
        kernel = (NpuInductorAutoTuneKernel if self._options.autotune else NpuInductorKernel)(
            self.spec, library
        )
        is_slower = isinstance(kernel, NpuInductorAutoTuneKernel) and not kernel.tune(args, rival=self.on_vm)
        if is_slower and self._options.tier == "auto":
            log.debug("%s is faster on the VM", self.spec)
            return None
        log.debug("%s now runs native code", self.spec)
        return kernel


def load(made: plan.Plan, options: Options) -> LoadedPlan:
    kernel_for = functools.cache(TieredKernel)  # layers repeat, and then get hot together
    watch = functools.partial(watched_on_device, options) if options.watches else None
    return LoadedPlan(
        made, options, lambda step, layouts: kernel_for(KernelSpec.of(step, layouts, options)), watch
    )


def load_saved(made: plan.Plan, given: dict[str, Any], mode: str | None) -> LoadedPlan:
    """Saved files name this function."""
    return load(made, Options.read(given, mode))
