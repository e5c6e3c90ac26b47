"""Other builds of the VM must give this one's answers. `make test-builds` runs these."""

import io
import re
import runpy
import shutil
import subprocess
import sys
from array import array
from pathlib import Path

import pytest
import torch

from dvm_fusion import _vm
from dvm_fusion._ir.contractions import name_of
from dvm_fusion._ir.primitives import COMPUTE_DTYPE, ELEMENTWISE, dtype_name
from dvm_fusion._ir.reference import memory_of
from dvm_fusion._targets.host.bytecode import assemble
from tests.harness.compilers import assert_same_bits, assert_same_zeros
from tests.harness.processes import REPOSITORY, run_python

from . import test_attention, test_convolution, test_gradient_steps, test_matmul
from .contractions import DTYPES
from .test_stitching import random_chain
from .test_vm import launch, random_kernel, random_scatter, special_values, vector_kernel

pytestmark = pytest.mark.builds
BUILD = runpy.run_path(str(REPOSITORY / "packages" / "dvm-fusion" / "build_native.py"))
CONTRACTIONS = "contractions contraction_gradients freezing"
RUNNER = Path(__file__).with_name("runner.cpp")


@pytest.fixture(scope="module")
def neon(tmp_path_factory):
    folder, compiler = tmp_path_factory.mktemp("neon"), ["aarch64-linux-gnu-g++", "-static"]
    return ["qemu-aarch64", BUILD["link"](folder / "runner", folder, compiler, "aarch64", RUNNER)]


def run_elsewhere(command, jobs):
    """Each job's status, and its tensors' memory afterwards."""

    def listed(words):
        return array("q", [len(words), *words]).tobytes()

    def as_bytes(tensor):
        return b"" if tensor is None else memory_of(tensor).view(torch.uint8).numpy().tobytes()

    def read(like):
        data = bytearray(answer.read(len(as_bytes(like))))
        return torch.frombuffer(data, dtype=like.dtype) if data else None

    request = []
    for name, words, sizes, tensors in jobs:
        request += [
            listed(name.encode()),
            listed(array("q", words)),
            listed(sizes),
            array("q", [len(tensors)]),
        ]
        for tensor in tensors:
            if tensor is None:
                request.append(array("q", [-1, 0, 0, 0]))
                continue
            request += [array("q", [_vm.DTYPES.index(dtype_name(tensor.dtype))]), listed(tensor.shape)]
            request += [listed(tensor.stride()), array("q", [len(as_bytes(tensor))]), as_bytes(tensor)]
    done = subprocess.run(command, input=b"".join(request), capture_output=True)
    assert (done.returncode, done.stderr.decode()) == (0, "")
    answer = io.BytesIO(done.stdout)
    for *_, tensors in jobs:
        yield array("q", answer.read(8))[0], [*map(read, tensors)]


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


def launch_elsewhere(command, cases):
    jobs = [
        ("", (bytecode := assemble(kernel)).words, bytecode.sizes, tensors) for kernel, tensors, _ in cases
    ]
    statuses, memories = zip(*run_elsewhere(command, jobs), strict=True)
    assert not any(statuses)
    return memories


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


def test_avx512_gives_the_bits_of_avx2_on_an_emulated_pc(tmp_path):
    """Both run there, because Bochs 2.7 rounds float16's ties away from zero."""
    runner = BUILD["link"](tmp_path / "runner", tmp_path, ["c++", "-static"], "x86_64", RUNNER)
    small = [case for case in kernels() if sum(memory_of(tensor).nbytes for tensor in case[1]) < 200_000]
    assert len(small) > 500
    command = [sys.executable, RUNNER.with_name("bochs.py"), runner]
    assert_same_bits(*(launch_elsewhere([*command, isa], small) for isa in ("avx512", "avx2")))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "check",
    [
        test_matmul.test_random_shapes_and_strides,
        test_matmul.test_several_products_scaled_or_packed,
        test_convolution.test_random_convolutions,
        test_convolution.test_random_poolings,
        test_attention.test_random_attention,
        test_gradient_steps.test_random_attention_backward,
        test_gradient_steps.test_random_depthwise_backward,
        test_gradient_steps.test_random_grouped_matmul,
    ],
)
def test_neon_contractions(neon, check, dtype, monkeypatch):
    def contract(_, operation, operands, results):
        job = (
            name_of(operation),
            array("d", operation.settings).tobytes(),
            [len(operands)],
            operands + results,
        )
        ((_, memories),) = run_elsewhere(neon, [job])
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
    files = [
        next(path for f in folders if (path := f / f"test_{name}.py").exists()) for name in names.split()
    ]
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


def test_avx512_and_its_bfloat16_products_on_emulated_instructions(tmp_path, monkeypatch):
    shadow = tmp_path / "headers"
    (shadow / "microkernels").mkdir(parents=True)
    sources = "".join(path.read_text() for kind in ("*.h", "*.cpp") for path in BUILD["SOURCES"].rglob(kind))
    renames = [
        f"#undef {prefix}{name}\n#define {prefix}{name} emulated::{name}\n"
        for prefix, name in sorted(set(re.findall(r"(_mm512_|_mm256_(?=mask))(\w+)", sources)))
    ]
    (shadow / "avx512.h").write_text(Path(__file__).with_name("avx512.h").read_text() + "".join(renames))
    assembly = r'asm\("(\w+) %2, %1, %0" : ".v"\((.+)\) : "v"\((.+)\), "v"\((.+)\)\)'
    words = (BUILD["SOURCES"] / "microkernels" / "words.h").read_text()
    (shadow / "microkernels" / "words.h").write_text(re.sub(assembly, r"emulated::\1(\2, \3, \4)", words))
    sets = BUILD["_flags"]["INSTRUCTION_SET_FLAGS"]
    monkeypatch.setitem(sets, "avx512", [*sets["avx2"], "-O1", "-include", str(shadow / "avx512.h")])
    avx512, avx2 = (
        "_ZN3dvm9stitching11make_avx512Ev",
        "_ZN3dvm9stitching9make_avx2Ev",
    )  # Bochs runs the real stencils
    stencils = f"-Wl,--wrap={avx512},--defsym=__wrap_{avx512}={avx2}"
    environment = build_anew(tmp_path, [f"-I{shadow}", "-D__builtin_cpu_supports(feature)=1", stencils])
    question = "from dvm_fusion._options import Options; print(Options.read({}).multiplies_pairs)"
    assert run_python("-c", question, env=environment).stdout == "True\n"
    names = "vm accuracy stitching matmul convolution attention gradient_steps flex serving " + CONTRACTIONS
    run_tests(environment, names, "not (own_samples or slow or avx2 or baseline)")


def test_sanitizers_find_nothing_even_in_damaged_bytecode_and_wrong_arguments(tmp_path):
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
        "vm stitching ordered random plan arena matmul convolution attention gradient_steps flex "
        + CONTRACTIONS
    )
    run_tests(build_anew(tmp_path, flags, **environment), names, "not own_samples and not memory_is_refused")
