"""Other builds of the VM must give this one's answers. `make test-builds` runs these."""

import io
import runpy
import shutil
import subprocess
from array import array
from pathlib import Path

import pytest
import torch

from dvm_fusion import _vm
from dvm_fusion._ir.primitives import COMPUTE_DTYPE, ELEMENTWISE, dtype_name
from dvm_fusion._ir.reference import memory_of
from dvm_fusion._targets.host.bytecode import assemble
from tests.harness.compilers import assert_same_zeros
from tests.harness.processes import REPOSITORY, run_python

from .test_vm import launch, random_kernel, special_values, vector_kernel

pytestmark = pytest.mark.builds
BUILD = runpy.run_path(str(REPOSITORY / "packages" / "dvm-fusion" / "build_native.py"))


def build_runner(folder, compiler, machine):
    return BUILD["link"](folder / "runner", folder, compiler, machine, Path(__file__).with_name("runner.cpp"))


def run_elsewhere(command, launches):
    """Each launch's status, and its tensors' memory afterwards."""

    def listed(words):
        return array("q", [len(words), *words]).tobytes()

    request = []
    for words, sizes, tensors in launches:
        request += [listed(array("q", words)), listed(sizes), array("q", [len(tensors)]).tobytes()]
        for tensor in tensors:
            memory = memory_of(tensor).view(torch.uint8).numpy().tobytes()
            request.append(array("q", [_vm.DTYPES.index(dtype_name(tensor.dtype))]).tobytes())
            request += [
                listed(tensor.shape),
                listed(tensor.stride()),
                array("q", [len(memory)]).tobytes(),
                memory,
            ]
    done = subprocess.run(command, input=b"".join(request), capture_output=True)
    assert (done.returncode, done.stderr.decode()) == (0, "")
    answer = io.BytesIO(done.stdout)
    for _, _, tensors in launches:
        (status,) = array("q", answer.read(8))
        sizes = [memory_of(tensor).numel() * tensor.element_size() for tensor in tensors]
        yield (
            status,
            [
                torch.frombuffer(bytearray(answer.read(n)), dtype=t.dtype)
                for n, t in zip(sizes, tensors, strict=True)
            ],
        )


def kernels():
    """Each with whether libm, which differs between systems, computes some of it."""
    for seed in range(60):
        kernel, inputs, outputs = random_kernel(seed)
        yield kernel, [*inputs, *outputs], False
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


def assert_same_answers(command):
    cases = list(kernels())
    launches = [
        ((bytecode := assemble(kernel)).words, bytecode.sizes, tensors) for kernel, tensors, _ in cases
    ]
    for (kernel, tensors, uses_libm), (status, theirs) in zip(
        cases, list(run_elsewhere(command, launches)), strict=True
    ):
        launch(kernel, *tensors)
        assert status == 0
        ours = [memory_of(tensor) for tensor in tensors]
        torch.testing.assert_close(
            theirs, ours, rtol=1e-15 * uses_libm, atol=0, equal_nan=True, msg=str(kernel)
        )
        for pair in zip(theirs, ours, strict=True):
            assert_same_zeros(*pair)


def test_neon_gives_the_same_bits(tmp_path):
    runner = build_runner(tmp_path, ["aarch64-linux-gnu-g++", "-static"], "aarch64")
    assert_same_answers(["qemu-aarch64", runner])


def test_sanitizers_find_nothing_even_in_damaged_bytecode_and_wrong_arguments(tmp_path):
    """The VM's tests, with the whole extension built anew."""
    package = tmp_path / "dvm_fusion"
    shutil.copytree(BUILD["SOURCES"].parent, package, ignore=shutil.ignore_patterns("*.so"))
    flags = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    BUILD["build"](package / "_vm.abi3.so", tmp_path / "objects", flags)
    # The sanitizer must come before all else, and must find the C++ runtime's exceptions then.
    runtimes = (
        subprocess.check_output(["c++", f"-print-file-name={name}.so"], text=True)
        for name in ("libasan", "libstdc++")
    )
    environment = {
        "LD_PRELOAD": " ".join(path.strip() for path in runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",  # Python itself leaks at exit
        "PYTHONPATH": f"{tmp_path}:{REPOSITORY}",
    }
    loaded = run_python("-c", "import dvm_fusion._vm as vm; print(vm.__file__)", env=environment).stdout
    assert loaded.startswith(str(package))
    tests = [
        f"tests/dvm_fusion/test_{name}.py" for name in ("vm", "matmul", "superinstructions", "plan", "arena")
    ]
    run_python("-m", "pytest", "-x", "--capture=sys", *tests, env=environment, cwd=REPOSITORY, timeout=1800)
