"""Compile the VM. The wheel's build hook calls this; run it by hand after editing the C++."""

import os
import platform
import runpy
import shlex
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parent
SOURCES = ROOT / "src" / "dvm_fusion" / "_native"
EXTENSION = SOURCES.parent / "_vm.abi3.so"

# By path, because the package cannot be imported before it is built.
_flags = runpy.run_path(str(SOURCES / "flags.py"))
FLAGS, X86_SETS = _flags["FLAGS"], _flags["INSTRUCTION_SET_FLAGS"]
# GCC only: interleave the vectors of a block, and leave short copies inline.
HANDLER_TUNING = ["-fschedule-insns", "-fsched-pressure", "-fno-tree-loop-distribute-patterns"]


def _run(command: Sequence[object]) -> str:
    words = [str(word) for word in command]
    try:
        return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout
    except FileNotFoundError:
        sys.exit(f"dvm-fusion needs a C++17 compiler to build, and {words[0]!r} was not found. Set CXX.")


def _is_stale(target: Path, inputs: Sequence[Path]) -> bool:
    return not target.exists() or any(path.stat().st_mtime > target.stat().st_mtime for path in inputs)


def compile_objects(folder: Path, compiler: Sequence[str], machine: str, *, python: bool) -> list[Path]:
    """Compile what has changed. Without `python`, the objects are the VM alone."""
    sets = {"baseline": [], **(X86_SETS if machine == "x86_64" else {})}
    tuning = [] if "clang" in _run([*compiler, "--version"]) else HANDLER_TUNING
    jobs = [(name, name, []) for name in ("program", "plan", "driver")]
    if python:
        flags = ["-DPy_LIMITED_API=0x030A0000", "-isystem", sysconfig.get_path("include")]
        jobs += [(name, name, flags) for name in ("torch_bridge", "launch", "products", "module")]
    for source in sorted(SOURCES.glob("isa_*.cpp")):
        for isa, flags in sets.items():
            own = [] if source.stem == "isa_matmul" else tuning  # that would spill its sums
            jobs.append((source.stem, f"{source.stem}_{isa}", [f"-DDVM_ISA={isa}", *flags, *own]))

    def compile_one(stem: str, name: str, flags: list[str]) -> Path:
        source, target = SOURCES / f"{stem}.cpp", folder / f"{name}.o"
        if _is_stale(target, [source, Path(__file__), SOURCES / "flags.py", *SOURCES.glob("*.h")]):
            _run([*compiler, *FLAGS, *flags, "-c", source, "-o", target])
        return target

    folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(lambda job: compile_one(*job), jobs))


def build(target: Path = EXTENSION, folder: Path = ROOT / "build", extra_flags: Sequence[str] = ()) -> Path:
    compiler = [*shlex.split(os.environ.get("CXX", "c++")), *extra_flags]
    objects = compile_objects(folder, compiler, platform.machine(), python=True)
    if _is_stale(target, objects):
        link = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-ldl"]
        # Replaced whole, because a running process may have the old file mapped.
        staged = target.with_suffix(".staged.so")
        _run([*compiler, "-shared", "-pthread", *objects, *link, "-o", staged])
        staged.replace(target)
    return target


if __name__ == "__main__":
    build()
