"""A kernel's library, loaded."""

import ctypes
import hashlib
from dataclasses import dataclass
from pathlib import Path

from .._cache import Cache, usable_cache
from .._spec import KernelSpec
from .codegen import Generated, generate
from .compiler import CannotCompile, find_compiler

INTERFACE = 2  # kLibraryInterface in dvm-fusion's vm/library.h


class Exports:
    """The C interface. All kernels with the same source share one."""

    def __init__(self, path: Path) -> None:
        # PyDLL keeps the GIL: these calls are too short to be worth giving it up.
        library = ctypes.PyDLL(str(path))
        called_natively = library.wrapper, library.set_prof_enabled
        self.addresses = [ctypes.cast(function, ctypes.c_void_p).value for function in called_natively]
        self.init, self.release = library.init, library.release
        self.set_debug_log_path = library.set_debug_log_path
        self.init.argtypes = ctypes.c_int64, ctypes.c_char_p
        self.release.argtypes = self.set_debug_log_path.argtypes = (ctypes.c_char_p,)


@dataclass(frozen=True)
class Library:
    generated: Generated
    exports: Exports
    cache: Cache
    key: str


_loaded: dict[Path, Exports] = {}


def load_library(spec: KernelSpec) -> Library:
    """From the cache, or else by compiling it."""
    compiler, generated = find_compiler(spec.options.isa), generate(spec)
    key = hashlib.sha256(f"{compiler.fingerprint}\n{generated.source}".encode()).hexdigest()[:40]
    try:
        cache = usable_cache()
        with cache.library(key, generated.source, compiler.build) as path:
            exports = _loaded.get(path) or _loaded.setdefault(path, Exports(path))
    except OSError as error:
        raise CannotCompile(f"a library could not be built or loaded: {error}") from error
    return Library(generated, exports, cache, key)
