"""Other builds of the VM must give this one's answers. `make test-builds` runs these."""

import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

from dvm_fusion import _vm
from dvm_fusion._entry.pipeline import make_plan
from dvm_fusion._ir.plan import External, Launch, Origin, Plan
from dvm_fusion._ir.primitives import COMPUTE_DTYPE, ELEMENTWISE
from dvm_fusion._ir.reference import memory_of
from dvm_fusion._options import Options
from tests.harness.compilers import assert_same_bits, assert_same_zeros
from tests.harness.processes import REPOSITORY, run_python

from . import test_attention, test_convolution, test_gradient_steps, test_matmul, test_quantized_kernels
from .contractions import DTYPES, contraction_plan
from .standalone import FEATURES, Standalone
from .test_jit import random_chain
from .test_vm import launch, random_kernel, random_scatter, special_values, vector_kernel

pytestmark = pytest.mark.builds
BUILD = runpy.run_path(str(REPOSITORY / "packages" / "dvm-fusion" / "build_native.py"))
CONTRACTIONS = "contractions contraction_gradients freezing quantized_kernels winograd"
RUNNER = Path(__file__).with_name("runner.cpp")


@pytest.fixture(scope="module")
def neon(tmp_path_factory):
    folder, compiler = tmp_path_factory.mktemp("neon"), ["aarch64-linux-gnu-g++", "-static"]
    return Standalone(
        ["qemu-aarch64", BUILD["link"](folder / "runner", folder, compiler, "aarch64", RUNNER)], "neon"
    )


@pytest.fixture(scope="module")
def x86_runner(tmp_path_factory):
    folder = tmp_path_factory.mktemp("x86")
    return BUILD["link"](folder / "runner", folder, ["c++", "-static"], "x86_64", RUNNER)


@pytest.fixture
def avx2(x86_runner):
    return Standalone([x86_runner], "avx2")


def kernels():
    """Each with whether libm, which differs between systems, computes some of it."""
    for seed in range(60):
        kernel, inputs, outputs = random_kernel(seed)
        yield kernel, [*inputs, *outputs], False
    for seed in range(20):
        kernel, inputs, outputs = random_scatter(seed)
        yield kernel, [*inputs, *outputs], False
    for seed in range(300):
        yield *random_chain(seed), False
    for op, primitive in ELEMENTWISE.items():
        for dtype in primitive.dtypes:
            dtypes = [torch.bool, dtype, dtype] if op == "where" else [dtype] * primitive.arity
            pools = [torch.cat([special_values(d).repeat(20), (torch.randn(700) * 9).to(d)]) for d in dtypes]
            inputs = [pool[torch.randint(len(pool), (3000,))] for pool in pools]
            kernel, output = vector_kernel(lambda builder, *args, op=op: builder.apply(op, *args), inputs)
            yield kernel, [*inputs, output], primitive.cost >= 10 and dtype == torch.float64
    for source in COMPUTE_DTYPE:
        for target in COMPUTE_DTYPE:
            x = (torch.rand(999) * 120).to(source)
            kernel, output = vector_kernel(lambda b, v, t=target: b.rounded(b.convert(v, t), t), [x], target)
            yield kernel, [x, output], False


def launch_elsewhere(standalone, cases):
    def plan_for(kernel, count):
        return Plan(count, (External(),) * count, (), (Launch(kernel, tuple(range(count)), Origin()),), ())

    return standalone.run([(plan_for(kernel, len(tensors)), tensors) for kernel, tensors, _ in cases])


@pytest.mark.parametrize("processor", ["avx2", "neon"])
def test_whole_plan_with_symbolic_sizes_runs_without_python(processor, request):
    def block(x, weight, image, out):
        hidden = F.gelu(x @ weight.t()) @ weight
        pooled = F.max_pool2d(F.conv2d(image, weight.view(48, 10, 2, 2)).relu(), 2)
        out.copy_(torch.cat([hidden.softmax(-1), hidden]) + pooled.mean())

    def arguments(rows, side):
        return (
            torch.randn(rows, 40),
            torch.randn(48, 40) / 6,
            torch.randn(2, 10, side, side),
            torch.zeros(2 * rows, 40),
        )

    traced = make_fx(torch.func.functionalize(block), tracing_mode="symbolic")(*arguments(7, 9))
    plan = make_plan(traced, Options(cpu_matmul=True), is_training=False)
    assert any(getattr(step, "epilogue", None) for step in plan.steps)
    jobs = [(plan, arguments(*sizes)) for sizes in [(7, 9), (3, 13), (50, 21)]]
    for (_, args), (*_, out) in zip(jobs, request.getfixturevalue(processor).run(jobs), strict=True):
        block(*args)
        torch.testing.assert_close(out, args[-1].flatten(), rtol=1e-4, atol=1e-4)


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


def test_neon_gives_the_same_bits(neon):
    cases = list(kernels())
    for (kernel, tensors, uses_libm), theirs in zip(cases, launch_elsewhere(neon, cases), strict=True):
        launch(kernel, *tensors)
        ours = [memory_of(tensor) for tensor in tensors]
        torch.testing.assert_close(
            theirs, ours, rtol=1e-15 * uses_libm, atol=0, equal_nan=True, msg=str(kernel)
        )
        for pair in zip(theirs, ours, strict=True):
            assert_same_zeros(*pair)


def test_avx512_gives_the_bits_of_avx2_on_an_emulated_pc(x86_runner):
    """Both run there, because Bochs 2.7 rounds float16's ties away from zero."""
    small = [case for case in kernels() if sum(memory_of(tensor).nbytes for tensor in case[1]) < 200_000]
    assert len(small) > 500
    command = [sys.executable, RUNNER.with_name("bochs.py"), x86_runner]
    assert_same_bits(
        *(launch_elsewhere(Standalone([*command, isa], isa), small) for isa in ("avx512", "avx2"))
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "check",
    [
        test_matmul.test_random_shapes_and_strides,
        test_matmul.test_random_batches_of_small_matrices,
        test_matmul.test_several_products_scaled_or_packed,
        test_matmul.test_long_k_is_split,
        test_quantized_kernels.test_random_quantized_weights,
        test_convolution.test_random_convolutions,
        test_convolution.test_random_filter_gradients,
        test_convolution.test_random_folds,
        test_convolution.test_random_poolings,
        test_attention.test_random_attention,
        test_gradient_steps.test_random_attention_backward,
        test_gradient_steps.test_random_depthwise_backward,
        test_gradient_steps.test_random_grouped_matmul,
    ],
)
def test_neon_contractions(neon, check, dtype, monkeypatch):
    def contract(_, operation, operands, results):
        (memories,) = neon.run([(contraction_plan(operation, operands, results), operands + results)])
        for result, memory in zip(results, memories[len(operands) :], strict=True):
            if memory is not None:
                memory_of(result).copy_(memory)
        return results

    monkeypatch.setitem(check.__globals__, "contract", contract)
    check("avx2", dtype)  # whose panels are as wide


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


def test_sanitizers_find_nothing_even_in_damaged_bytecode_and_wrong_arguments(tmp_path, monkeypatch):
    monkeypatch.setitem(BUILD["_flags"], "FLAGS", [*BUILD["_flags"]["FLAGS"], "-O1"])  # builds much faster
    if "avx512" not in _vm.INSTRUCTION_SETS:  # that code cannot run here, so it only has to link
        unchecked = [*BUILD["_flags"]["AVX512"], "-O0", "-w", "-fno-sanitize=all"]
        monkeypatch.setitem(BUILD["_flags"]["INSTRUCTION_SET_FLAGS"], "avx512", unchecked)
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
        "vm jit ordered random plan arena file matmul convolution attention gradient_steps flex "
        + CONTRACTIONS
    )
    run_tests(
        build_anew(tmp_path, flags, **environment), names, "not (own_samples or slow or memory_is_refused)"
    )
