"""Finding and running the C++ compiler."""

import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from dvm_fusion._extension import flags

from .._version import __version__

_HEADER_FOLDERS = (flags.HEADERS, Path(__file__).parent)


class CannotCompile(RuntimeError):
    pass


class Compiler(NamedTuple):
    command: tuple[str, ...]
    fingerprint: str  # of all besides the source that decides what comes out

    def build(self, source: Path, library: Path, more: Sequence[str] = ()) -> None:
        includes = [f"-I{folder}" for folder in (*_HEADER_FOLDERS, Path(__file__).parents[1])]
        done = subprocess.run(
            [*self.command, *includes, str(source), *more, "-o", str(library)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            # What a killed compiler leaves is ours to remove.
            env=os.environ | {"TMPDIR": str(library.parent)},
        )
        if done.returncode:
            raise CannotCompile(
                f"{self.command[0]} failed with status {done.returncode}: {done.stdout[-2000:]}"
            )


def find_compiler(isa: str) -> Compiler:
    return _find(os.environ.get("CXX") or "", os.environ.get("PATH", ""), isa)


@functools.cache
def _find(chosen: str, path: str, isa: str) -> Compiler:
    candidates = [shlex.split(chosen)] if chosen.strip() else [["c++"], ["g++"], ["clang++"]]
    found = [[program, *rest] for name, *rest in candidates if (program := shutil.which(name, path=path))]
    if not found:
        raise CannotCompile(
            f"no C++ compiler was found (tried {', '.join(c[0] for c in candidates)}); set CXX"
        )
    try:
        version = subprocess.run([*found[0], "--version"], capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        raise CannotCompile(f"{found[0][0]} does not work: {error}") from None
    command = (*found[0], *flags.FLAGS, *flags.INSTRUCTION_SET_FLAGS.get(isa, ()), "-w", "-shared")
    headers = b"".join(h.read_bytes() for folder in _HEADER_FOLDERS for h in sorted(folder.rglob("*.h")))
    facts = repr((command, platform.machine(), isa, __version__)).encode()
    return Compiler(command, hashlib.sha256(facts + version + headers).hexdigest())
