"""The runtime without Python, on other processors and compilers. `make test-builds` runs these."""

import dataclasses
import functools
import itertools
import platform
import runpy
import sys

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

import dvm_fusion
from dvm_fusion import _vm
from dvm_fusion._entry.model.files import read_program
from dvm_fusion._entry.model.planning import plan_program
from dvm_fusion._entry.pipeline import make_plan
from dvm_fusion._ir.plan import Contraction, External, Launch, Origin, Plan
from dvm_fusion._ir.primitives import COMPUTE_DTYPE, ELEMENTWISE
from dvm_fusion._ir.reference import memory_of
from dvm_fusion._options import MICROKERNELS, Options
from tests.harness.compilers import assert_same_bits, assert_same_zeros
from tests.harness.contractions import small_cnn
from tests.harness.model_checks import assert_each_close
from tests.harness.models import build_model
from tests.harness.processes import REPOSITORY

from . import (
    test_attention,
    test_convolution,
    test_gradient_steps,
    test_interpolation,
    test_matmul,
    test_quantized_kernels,
    test_winograd,
)
from .contractions import DTYPES, contraction_plan, packing
from .standalone import BUILD, FEATURES, RUNNER, UNCHECKED, Standalone
from .test_jit import random_chain
from .test_vm import launch, random_kernel, random_scatter, special_values, vector_kernel

pytestmark = pytest.mark.builds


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


CHECKS_BY_DTYPE = [
    test_matmul.test_random_shapes_and_strides,
    test_matmul.test_random_batches_of_small_matrices,
    test_matmul.test_several_products_scaled_or_packed,
    test_matmul.test_long_k_is_split,
    test_quantized_kernels.test_random_quantized_weights,
    test_convolution.test_random_convolutions,
    test_convolution.test_random_filter_gradients,
    test_convolution.test_random_stems,
    test_convolution.test_random_folds,
    test_convolution.test_random_gradients_of_averages,
    test_interpolation.test_random_interpolations,
    test_convolution.test_random_poolings,
    functools.partial(test_winograd.test_random_shapes, precision="highest"),
    test_attention.test_random_attention,
    test_gradient_steps.test_random_attention_backward,
    test_gradient_steps.test_random_depthwise_backward,
    test_gradient_steps.test_random_grouped_matmul,
]


@pytest.fixture
def elsewhere(monkeypatch):
    """Has a program run the other tests' contractions, with all its micro-kernels but those left out.

    Returns the name of the instruction set by which tests and plans then find them.
    """

    def divert(standalone, without=()):
        def contract(_, operation, operands, results):
            (memories,) = standalone.run(
                [(contraction_plan(operation, operands, results), operands + results)]
            )
            for result, memory in zip(results, memories[len(operands) :], strict=True):
                if memory is not None:
                    memory_of(result).copy_(memory)
            return results

        rows = tuple(row for row in standalone.microkernels() if row.name not in without)
        monkeypatch.setitem(MICROKERNELS, _vm.INSTRUCTION_SETS[-1], rows)
        for check in CHECKS_BY_DTYPE:
            monkeypatch.setitem(getattr(check, "func", check).__globals__, "contract", contract)
        return _vm.INSTRUCTION_SETS[-1]

    return divert


def test_neon_has_its_rows(neon):
    assert [row.name for row in neon.microkernels()] == ["int8_dot", "int8", "bfloat16", "float32"]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("check", CHECKS_BY_DTYPE)
def test_neon_contractions(neon, elsewhere, check, dtype):
    check(elsewhere(neon), dtype)


@pytest.mark.parametrize("without", [(), ("int8_dot",)])
def test_neon_integer_products(neon, elsewhere, without):
    isa = elsewhere(neon, without)
    layout = packing(isa, torch.int8)
    test_quantized_kernels.test_random_integer_matmuls(isa, layout)
    test_quantized_kernels.test_random_integer_convolutions(isa, layout)
    test_quantized_kernels.test_no_integer_sum_saturates(isa, layout, 40)


def test_neon_decodes_every_code(neon, elsewhere):
    isa, dtypes = elsewhere(neon), [*test_quantized_kernels.FLOAT8, torch.int8, torch.uint8]
    for case in itertools.product(dtypes, ["float32", "bfloat16", "float16"], [1, 8, 32]):
        test_quantized_kernels.test_each_code_gives_eagers_very_weight(isa, *case)


def test_arm_processor_without_the_extensions_meets_none_of_their_instructions(neon, elsewhere, monkeypatch):
    monkeypatch.setitem(FEATURES, "neon", [])
    isa = elsewhere(neon._replace(command=["qemu-aarch64", "-cpu", "cortex-a72", neon.command[1]]))
    test_matmul.test_random_shapes_and_strides(isa, torch.bfloat16)
    test_quantized_kernels.test_random_integer_matmuls(isa, packing(isa, torch.int8))


class Writing(torch.nn.Module):
    """The program without Python gives back its inputs, so this puts the net's result into one."""

    def __init__(self, net):
        super().__init__()
        self.net = net.eval()

    def forward(self, x, out):
        out.copy_(tree_leaves(self.net(x))[0])


@torch.no_grad()
def assert_runs_saved_models(standalone, isa, folder, batch):
    llama = runpy.run_path(REPOSITORY / "examples" / "serve.py")["quantized"](
        build_model("llama", use_cache=False)
    )
    for net, x in [(small_cnn(), torch.randn(batch, 3, 30, 31)), (llama, torch.randint(200, (batch, 40)))]:
        want = tree_leaves(net.eval()(x))[0]
        dvm_fusion.save(torch.export.export(Writing(net), (x, want * 0)), folder / "model.dvm")
        program, options = read_program(folder / "model.dvm")
        planned = plan_program(program, dataclasses.replace(options, isa=isa, cpu_matmul=True))
        assert sum(isinstance(step, Contraction) for step in planned.plan.steps) > 3
        ((_, got, *_),) = standalone.run([(planned.plan, [x, want * 0, *planned.weights.values()])])
        assert_each_close(got, want.flatten())


def test_neon_runs_saved_models(neon, elsewhere, tmp_path):
    assert_runs_saved_models(neon, elsewhere(neon), tmp_path, batch=2)


def test_thread_sanitizer_finds_no_race_among_96_threads(elsewhere, tmp_path, monkeypatch):
    monkeypatch.setitem(BUILD["_flags"], "FLAGS", [*BUILD["_flags"]["FLAGS"], "-O1"])
    for isa, flags in BUILD["_flags"]["INSTRUCTION_SET_FLAGS"].items():  # these only have to link
        monkeypatch.setitem(BUILD["_flags"]["INSTRUCTION_SET_FLAGS"], isa, [*flags, *UNCHECKED])
    program = BUILD["link"](
        tmp_path / "runner", tmp_path, ["c++", "-fsanitize=thread"], platform.machine(), RUNNER
    )
    # The sanitizer needs its memory at fixed addresses. It could not see into the code of a JIT.
    standalone = Standalone(["setarch", "-R", program], _vm.INSTRUCTION_SETS[-1], threads=96)
    isa = elsewhere(standalone)
    assert_runs_saved_models(standalone, isa, tmp_path, batch=24)
    test_gradient_steps.test_random_attention_backward(isa, torch.float32)
    test_matmul.test_long_k_is_split(isa, torch.float32)


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_build_by_clang(machine, elsewhere, tmp_path):
    compiler = ["clang++-14", "-static", f"--target={machine}-linux-gnu"]
    program = BUILD["link"](tmp_path / "runner", tmp_path, compiler, machine, RUNNER)
    standalone = (
        Standalone([program], "avx2")
        if machine == "x86_64"
        else Standalone(["qemu-aarch64", program], "neon")
    )
    isa = elsewhere(standalone)
    assert_runs_saved_models(standalone, isa, tmp_path, batch=2)
    test_matmul.test_random_shapes_and_strides(isa, torch.bfloat16)
    test_quantized_kernels.test_random_integer_matmuls(isa, packing(isa, torch.int8))
