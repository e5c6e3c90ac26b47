"""Other builds of the VM must give this one's answers. `make test-builds` runs these."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from dvm_fusion import _vm
from tests.harness.processes import REPOSITORY, run_python

from .standalone import BUILD, FEATURES, RUNNER, UNCHECKED

pytestmark = pytest.mark.builds
CONTRACTIONS = (
    "interpolation contractions contraction_gradients freezing quantized_kernels winograd "
    "output_stage batch_norm_sums"
)


def test_kernels_export_no_code_that_the_linker_could_share(tmp_path):
    """Without optimization, a compiler inlines only what it must. See simd/inline.h."""
    flags = [*BUILD["_flags"]["FLAGS"], *BUILD["_flags"]["AVX512"], "-O0", "-w", "-DDVM_ISA=avx512"]
    for source in BUILD["kernel_sources"]():
        subprocess.run(
            ["c++", *flags, f"-I{BUILD['SOURCES']}", "-c", source, "-o", tmp_path / "o"], check=True
        )
        symbols = subprocess.check_output(["nm", "-C", "--defined-only", tmp_path / "o"], text=True)
        assert " T dvm::avx512::" in symbols or " D dvm::avx512::" in symbols
        assert not re.findall(" W .*", symbols), source


def test_old_compiler_is_told_what_is_needed():
    source = BUILD["SOURCES"] / "simd" / "inline.h"
    done = subprocess.run(["g++", "-U__GNUC__", "-D__GNUC__=7", "-E", source], capture_output=True, text=True)
    assert done.returncode and "needs GCC 10, Clang 14 or a later one" in done.stderr


def build_anew(folder, flags, **environment):
    """The environment in which Python finds that build."""
    package = folder / "dvm_fusion"
    shutil.copytree(BUILD["SOURCES"].parent, package, ignore=shutil.ignore_patterns("*.so"))
    BUILD["build"](package / "_vm.abi3.so", folder / "objects", flags)
    environment["PYTHONPATH"] = f"{folder}:{REPOSITORY}"
    loaded = run_python("-c", "import dvm_fusion._vm as vm; print(vm.__file__)", env=environment).stdout
    assert loaded.startswith(str(package))
    return environment


def run_tests(environment, names, selection):
    folders = [REPOSITORY / "tests" / folder for folder in ("dvm_fusion", "compilers")]
    files = [next(path for f in folders for path in f.rglob(f"test_{name}.py")) for name in names.split()]
    tests = ["-x", "-n2", "--capture=sys", *files]
    run_python(
        "-m",
        "pytest",
        "-k",
        f"not inductor_npu and {selection}",
        *tests,
        env=environment,
        cwd=REPOSITORY,
        timeout=3000,
    )


def test_avx512_vnni_and_bfloat16_products_on_emulated_instructions(tmp_path, monkeypatch):
    shadow, table = tmp_path / "headers", "gemm/kernels/table.h"
    (shadow / table).parent.mkdir(parents=True)
    sources = "".join(path.read_text() for kind in ("*.h", "*.cpp") for path in BUILD["SOURCES"].rglob(kind))
    renames = [
        f"#undef {prefix}{name}\n#define {prefix}{name} emulated::{name}\n"
        for prefix, name in sorted(set(re.findall(r"(_mm512_|_mm256_(?=mask))(\w+)", sources)))
    ]
    (shadow / "avx512.h").write_text(Path(__file__).with_name("avx512.h").read_text() + "".join(renames))
    assembly = r'asm\("(?:%\{vex%\} )?(\w+) %2, %1, %0" : ".[vx]"\((.+)\) : "[vx]"\((.+)\), "[vx]"\((.+)\)\)'
    rows = (BUILD["SOURCES"] / table).read_text()
    (shadow / table).write_text(
        f'#include "{RUNNER.with_name("vnni.h")}"\n' + re.sub(assembly, r"emulated::\1(\2, \3, \4)", rows)
    )
    # With AVX2, no register is wide enough to pin such a vector to.
    nibbles = "gemm/kernels/nibble_gemv.h"
    (shadow / nibbles).write_text((BUILD["SOURCES"] / nibbles).read_text().replace('"+v"(sum)', '"+m"(sum)'))
    sets = BUILD["_flags"]["INSTRUCTION_SET_FLAGS"]
    monkeypatch.setitem(sets, "avx512", [*sets["avx2"], "-O1", "-include", str(shadow / "avx512.h")])
    # Bochs runs the JIT's real code for AVX-512.
    avx512, avx2 = "_ZN3dvm3jit11make_avx512Ev", "_ZN3dvm3jit9make_avx2Ev"
    environment = build_anew(
        tmp_path, [f"-I{shadow}", f"-Wl,--wrap={avx512},--defsym=__wrap_{avx512}={avx2}"]
    )
    features = dict.fromkeys([*FEATURES["avx512"], "avx512_bf16", "avx512_vnni", "avx_vnni"], True)
    (tmp_path / "sitecustomize.py").write_text(
        f"import torch\nfound = dict(torch.cpu.get_capabilities()) | {features}\n"
        "torch.cpu.get_capabilities = lambda: found\n"
    )
    question = "from dvm_fusion._options import Options; print(Options.read({}).multiplies_bfloat16)"
    assert run_python("-c", question, env=environment).stdout == "True\n"
    names = (
        "vm accuracy jit matmul convolution attention gradient_steps flex serving integer_products "
        + CONTRACTIONS
    )
    run_tests(environment, names, "not (own_samples or slow or avx2 or baseline)")
    run_tests(environment, "quantized_kernels", "avx2 and vnni")


@pytest.mark.parametrize("part", ["widest", "narrower"])
def test_sanitizers_find_nothing_even_in_damaged_bytecode_and_wrong_arguments(part, tmp_path, monkeypatch):
    """The widest instruction set is apart from the others, so that CI has the time for it."""
    widest, *narrower = _vm.INSTRUCTION_SETS
    if part == "narrower" and not narrower:
        pytest.skip("this processor has one instruction set")
    checked = [widest] if part == "widest" else narrower
    monkeypatch.setitem(BUILD["_flags"], "FLAGS", [*BUILD["_flags"]["FLAGS"], "-O1"])  # builds much faster
    sets = BUILD["_flags"]["INSTRUCTION_SET_FLAGS"]
    for name in {"baseline", *sets}.difference(checked):  # that code only has to link
        monkeypatch.setitem(sets, name, [*sets.get(name, []), *UNCHECKED])
    flags = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    # The sanitizer must come before all else, and must find the C++ runtime's exceptions then.
    runtimes = (
        subprocess.check_output(["c++", f"-print-file-name={name}.so"], text=True)
        for name in ("libasan", "libstdc++")
    )
    environment = {
        "LD_PRELOAD": " ".join(path.strip() for path in runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",  # Python itself leaks at exit
    }
    names = (
        "vm jit ordered random plan arena file matmul convolution attention gradient_steps flex bands "
        + CONTRACTIONS
    )
    on_checked = [f"not {name}" for name in narrower] if part == "widest" else [f"({' or '.join(narrower)})"]
    selection = " and ".join([*on_checked, "not (own_samples or slow or memory_is_refused)"])
    run_tests(build_anew(tmp_path, flags, **environment), names, selection)
