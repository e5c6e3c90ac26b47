"""Compile the native core with ninja. The wheel's build hook calls this; so does `make native`."""

import os
import platform
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

import ninja

ROOT = Path(__file__).absolute().parent
SOURCES = ROOT / "src" / "dvm_fusion" / "_native"
EXTENSION = SOURCES.parent / "_vm.abi3.so"

# By path, because the package cannot be imported before it is built.
_flags = runpy.run_path(str(SOURCES / "flags.py"))
PYTHON_FLAGS = ["-DPy_LIMITED_API=0x030A0000", "-isystem", sysconfig.get_path("include")]
_LAYERS = "jit", "vm", "gemm", "ops", "runtime"


def kernel_sources() -> list[Path]:
    """Those that are built once for each instruction set."""
    return [*SOURCES.glob("handlers/*.cpp"), *SOURCES.glob("*/kernels/*.cpp")]


def _shell(words: Sequence[str]) -> str:
    return str(ninja.escape(shlex.join(words)))


def link(
    target: Path, folder: Path, compiler: Sequence[str], machine: str, program: Path | None = None
) -> Path:
    """Build the extension in `folder`, or, given a `program`'s source, that program as the runtime's host.

    The extension gets a static library beside it, with all but the host, for `inductor-npu build`.
    """
    try:
        is_clang = b"clang" in subprocess.check_output([*compiler, "--version"])
    except FileNotFoundError:
        sys.exit(f"dvm-fusion needs a C++17 compiler to build, and {compiler[0]!r} was not found. Set CXX.")
    plain = [path for name in _LAYERS for path in SOURCES.glob(f"{name}/*.cpp")]
    units = {f"{path.parent.name}_{path.stem}": (path, []) for path in plain}
    for path in [program] if program else SOURCES.glob("python/*.cpp"):
        units[f"host_{path.stem}"] = path, PYTHON_FLAGS * (not program)
    sets = {"baseline": [], **(_flags["INSTRUCTION_SET_FLAGS"] if machine == "x86_64" else {})}
    for path in kernel_sources():
        tuning = [] if is_clang else _flags["GCC_TUNING"][path.parent.name]
        for isa, flags in sets.items():
            units[f"{isa}_{path.stem}"] = path, [f"-DDVM_ISA={isa}", *flags, *tuning]

    loader = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-ldl"]
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "build.ninja", "w", encoding="utf-8") as file:
        writer, common = ninja.Writer(file), _shell([*compiler, *_flags["FLAGS"], f"-I{SOURCES}"])
        # With paths relative to ROOT, ccache also serves the builds in other folders, as pip makes them.
        cache = _shell(["env", f"CCACHE_BASEDIR={ROOT}", "ccache"]) if shutil.which("ccache") else ""
        writer.rule(
            "compile", f"{cache} {common} $flags -MMD -MF $out.d -c $in -o $out", "$out", "$out.d", deps="gcc"
        )
        writer.rule(
            "link", f"{common} -pthread $in {'' if program else _shell(['-shared', *loader])} -o $out", "$out"
        )
        for name, (path, flags) in sorted(units.items()):
            writer.build(f"{name}.o", "compile", str(path), variables={"flags": _shell(flags)})
        writer.build(str(target), "link", [f"{name}.o" for name in sorted(units)])
        if not program:
            writer.rule("archive", f"rm -f $out && {os.environ.get('AR', 'ar')} rcs $out $in", "$out")
            objects = [f"{name}.o" for name in sorted(units) if not name.startswith("host_")]
            writer.build(str(target.with_name(_flags["CORE"].name)), "archive", objects)
    subprocess.run([Path(ninja.BIN_DIR, "ninja"), "--quiet", "-C", folder], check=True)
    return target


def build(target: Path = EXTENSION, folder: Path = ROOT / "build", extra_flags: Sequence[str] = ()) -> Path:
    return link(
        target, folder, [*shlex.split(os.environ.get("CXX", "c++")), *extra_flags], platform.machine()
    )


if __name__ == "__main__":
    build()
