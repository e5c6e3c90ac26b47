"""Launching a loaded library, and tuning how."""

import os
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from dvm_fusion._extension import vm

from .._checks import Launch, with_copied_outputs
from .._spec import KernelSpec
from .._tuning.search import race, search
from .compiler import CannotCompile
from .library import INTERFACE, Library

TUNING_FORMAT = 1


class Tiling(NamedTuple):
    """TilingData in dvm-fusion's library.h. No choice here changes a result's bits."""

    tile: int = 1024
    threads: int = 0
    layout: int = 0


_CHOICES = {"layout": (0, 1), "tile": (1024, 4096), "threads": (0, 1, 2)}


class NpuInductorKernel:
    """A kernel's library. `run(*tensors, *symbol_values)` launches it through its `wrapper`."""

    def __init__(self, spec: KernelSpec, library: Library) -> None:
        self._spec, self._library, self._exports = spec, library, library.exports
        key = library.generated.kernel_key.encode()
        if self._exports.init(INTERFACE, key):
            raise CannotCompile(f"the library of {spec} is for another kernel or another version")
        weakref.finalize(self, self._exports.release, key).atexit = False
        self._key, self._tiling = key, Tiling()
        self._instructions = vm.Kernel(spec.name, library.generated.bytecode, spec.options.isa, "library")
        self._log_path = spec.options.debug_log and os.fsencode(spec.options.debug_log)

    @property
    def _handle(self) -> Any:
        return self._instructions, *self._exports.addresses, self._key, self._tiling

    def _with(self, tiling: Tiling) -> Launch:
        handle: Any = (*self._handle[:-1], tiling)
        count = len(self._spec.layouts)
        return lambda *args: vm.launch_library(handle, args[count:], *args[:count])

    def run(self, *args: Any) -> None:
        # Only for this launch, because other kernels may share the library.
        self._exports.set_debug_log_path(self._log_path)
        try:
            self._with(self._tiling)(*args)
        finally:
            self._exports.set_debug_log_path(None)


class NpuInductorAutoTuneKernel(NpuInductorKernel):
    """One that picks its tiling, threads and vector layout by timing them."""

    def _search(self, args: Sequence[Any], rival: Launch) -> tuple[Tiling, bool]:
        choices = dict(_CHOICES)
        if any(axis.reduced for axis in self._spec.kernel.axes):  # a reduction's tiles fix its order
            del choices["tile"]
        if self._spec.symbols:  # the right number of threads depends on the sizes
            del choices["threads"]
        best = search(Tiling(), choices, self._with, args)
        ours, theirs = race([self._with(best), rival], args)
        return best, ours <= theirs

    def _stored(self, setting: str) -> tuple[Tiling, bool] | None:
        match self._library.cache.read_tuning(self._library.key, setting):
            case {"format": 1, "tiling": [int(), int(), int()] as numbers, "beats_vm": bool(beats_vm)}:
                tiling = Tiling(*numbers)
                if all(getattr(tiling, field) in choices for field, choices in _CHOICES.items()):
                    return tiling, beats_vm
        return None

    def tune(self, args: Sequence[Any], rival: Launch) -> bool:
        """Adopt the stored tiling, or find and store one. Returns whether it beats `rival`.

        The arguments that a launch writes are copied first, so `args` stay as they are.
        """
        setting = f"{vm.pool_threads()}-threads"
        result = self._stored(setting)
        if result is None:
            try:
                result = self._search(with_copied_outputs(self._spec, args), rival)
            except (IndexError, RuntimeError):
                return True  # these values fail, or do so once overwritten; the real launch will say which
            record = {"format": TUNING_FORMAT, "tiling": list(result[0]), "beats_vm": result[1]}
            self._library.cache.write_tuning(self._library.key, setting, record)
        self._tiling, beats_vm = result
        return beats_vm
