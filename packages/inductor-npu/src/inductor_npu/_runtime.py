"""Loading a plan, with each kernel on the VM or in native code."""

import functools
import logging
import warnings
from collections.abc import Sequence
from multiprocessing.pool import ThreadPool
from typing import Any

from dvm_fusion._extension import Launcher, LoadedPlan, plan, vm

from ._checks import check_layout, launch_and_check, watched_on_device
from ._native.compiler import CannotCompile
from ._native.kernels import NpuInductorAutoTuneKernel, NpuInductorKernel
from ._native.library import Library, load_library
from ._options import Options
from ._spec import KernelSpec

_MOST_COMPILERS = 8  # at once

log = logging.getLogger("inductor_npu")


@functools.cache
def _say_once(message: str) -> None:
    warnings.warn(f"inductor_npu stays on the VM: {message}", RuntimeWarning, stacklevel=1)


class TieredKernel(Launcher):
    """The runner launches it natively. It calls this object only for a launch that is tuned or checked."""

    def __init__(self, spec: KernelSpec) -> None:
        super().__init__(spec.name, spec.kernel, spec.options.isa, spec.symbols)
        self.spec, self._options = spec, spec.options
        self.compiled: NpuInductorKernel | None = None
        self._untuned: Library | None = None
        self.native.divert(spec.options.watches)

    @property
    def tier(self) -> str:
        return "native" if self.compiled else "vm"

    def build(self) -> None:
        """Compile its library. Tuning needs real tensors, and so waits for the first launch."""
        try:
            self._untuned = load_library(self.spec)
        except CannotCompile as problem:
            if self._options.tier == "native":
                raise
            _say_once(str(problem))
        else:
            self.native.divert(True)

    def on_vm(self, *args: Any) -> None:
        super().__call__(*args)

    def __call__(self, *args: Any) -> None:
        if self._options.check_layout:
            check_layout(self.spec, args)
        if library := self._untuned:
            self._adopt(library, args)
            self._untuned = None
            self.native.divert(self._options.watches)
        launch = self.compiled.run if self.compiled else self.on_vm
        launch_and_check(self.spec, launch, args) if self._options.check_accuracy else launch(*args)

    def _adopt(self, library: Library, args: Sequence[Any]) -> None:
        # Tuning copies tensors with ATen, which in a forked child would wait for threads that are gone.
        if self._options.autotune and vm.pool_threads():
            tuned = NpuInductorAutoTuneKernel(self.spec, library)
            if not tuned.tune(args, rival=self.on_vm) and self._options.tier == "auto":
                log.debug("%s is faster on the VM", self.spec)
                return
            self.compiled = tuned
        else:
            self.compiled = NpuInductorKernel(self.spec, library)
        self.native.use_library(self.compiled._handle)
        log.debug("%s now runs native code", self.spec)


def load(made: plan.Plan, options: Options) -> LoadedPlan:
    kernels: dict[KernelSpec, TieredKernel] = {}  # layers repeat, and then share their kernels

    def kernel_for(step: plan.Launch, layouts: Sequence[plan.Layout | None]) -> TieredKernel:
        spec = KernelSpec.of(step, layouts, options)
        return kernels.get(spec) or kernels.setdefault(spec, TieredKernel(spec))

    watch = functools.partial(watched_on_device, options) if options.watches else None
    loaded = LoadedPlan(made, options, kernel_for, watch)
    if options.generates_code and kernels:
        # Unlike concurrent.futures, this pool also serves a thread that has outlived the main one.
        with ThreadPool(min(vm.pool_threads() or 1, _MOST_COMPILERS)) as pool:
            pool.map(TieredKernel.build, kernels.values(), chunksize=1)
    return loaded


def load_saved(made: plan.Plan, given: dict[str, Any], mode: str | None) -> LoadedPlan:
    """Saved files name this function."""
    return load(made, Options.read(given, mode))
