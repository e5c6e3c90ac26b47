import copy

import hypothesis
import pytest
import torch
import torch.nn.functional as F

import dvm_fusion as dvm
import inductor_npu
from dvm_fusion._ir import graph
from dvm_fusion._targets.ascend.runtime import current_chip
from tests.harness.compilers import tensors_in
from tests.harness.model_checks import assert_each_close
from tests.harness.models import build_model, make_batch
from tests.harness.processes import run_python
from tests.harness.programs import SETTINGS, programs

from .support import PRELUDE, assert_like_cpu, on_npu


def in_place(x, y):
    x.mul_(y).add_(x.sum(-1, keepdim=True))
    return x.t() * 2


PROGRAMS = {
    "elementwise": (lambda x, y: torch.where(x > y, x * y + 2, -x).relu() / x.shape[0], ["vector"]),
    "one reduction": (lambda x, y: (x.float() * y).sum(0), ["vector"]),
    "softmax": (lambda x, y: (x + y).softmax(-1), ["spec"]),
    "layer_norm": (lambda x, y: F.layer_norm(x, y.shape, y, y), ["spec"]),
    "two reductions": (lambda x, y: (x.float().amax(0, True), (x * y).mean(1, True)), ["vector", "spec"]),
    "composed": (
        lambda x, y: (x.tanh(), x.sigmoid(), x.erf(), x.abs().rsqrt(), F.gelu(x, approximate="tanh")),
        ["vector"],
    ),
    "views": (lambda x, y: ((x * y).t()[1:] + 1).reshape(-1)[::2] * 3, ["vector"] * 3),
    "a reshape": (lambda x, y: (x * x + 1).reshape(-1) * 3, ["vector"]),
    "truth": (lambda x, y: ((x * 0.1).bool() & ~(y < 0)).to(x.dtype) + torch.ones_like(x), ["vector"]),
    "in place": (in_place, ["spec", "vector", "vector"]),
}


@pytest.mark.every_chip
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name, dtype, dynamic, launches):
    fn, kinds = PROGRAMS[name]
    compiled = torch.compile(fn, backend="dvm", dynamic=dynamic, fullgraph=True)
    for rows, columns in [(6, 40), (9, 300)][: 1 + dynamic]:
        launches.clear()
        assert_like_cpu(compiled, fn, (torch.randn(rows, columns).to(dtype), torch.randn(columns).to(dtype)))
        assert [kernel.stage.kind for kernel in launches] == kinds


@pytest.mark.parametrize("name", ["tanh", "sigmoid", "erf", "rsqrt"])
def test_composed_function_is_accurate(name, launches):
    fn = getattr(torch, name)
    sizes = torch.cat(
        [torch.logspace(-30, 1.9, 20_000), torch.linspace(0, 6, 20_000), torch.tensor([torch.inf])]
    )
    x = torch.cat([sizes, -sizes, torch.tensor([torch.nan])])
    got = torch.compile(lambda x: fn(x), backend="dvm")(x.npu()).cpu()
    torch.testing.assert_close(got.double(), fn(x.double()), rtol=4 * 2**-23, atol=0, equal_nan=True)
    assert launches


@pytest.mark.every_chip
@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x: x.sin(), "DVM has no sin for float32"),
        (lambda x: x.int().amax(0), "DVM has no max reduction for int32"),
        (lambda x: x.int() // 2, "DVM has no int_div for int32"),
        (lambda x: x.flip(0), "DVM cannot read backwards"),
        (lambda x: x.to(torch.int8), "DVM has no int8"),
        (lambda x: x.view([1] * 7 + [4, 4]) * 2, "at most 8 dimensions"),
        (lambda x: x * torch.arange(2.0).sum(), "its tensors are on npu:0 and on cpu"),
        (lambda x: torch.cat([x > 0, x < 1]), "DVM does not fuse a cat of bool"),
        (lambda x: x.half() @ x.half(), "unless DVM_FUSION_NPU_MATMUL=1"),
    ],
)
def test_what_dvm_lacks_stays_in_aten(fn, reason):
    x = torch.randn(4, 4) * 9
    assert any(reason in fallback.reason for fallback in dvm.explain(fn, x.npu()).fallbacks)
    assert_like_cpu(torch.compile(fn, backend="dvm"), fn, (x,))


@pytest.mark.every_chip
def test_int64_follows_the_chip(launches):
    def fn(x):
        return x + x < 5

    assert_like_cpu(torch.compile(fn, backend="dvm"), fn, (torch.arange(9),))
    assert bool(launches) == (current_chip().name != "A5")


@pytest.mark.every_chip
@pytest.mark.parametrize("dynamic", [False, True])
def test_matmul_with_its_epilogue(dynamic, launches, monkeypatch):
    monkeypatch.setenv("DVM_FUSION_NPU_MATMUL", "1")

    def fn(x, weight, bias):
        return F.linear(x, weight, bias).relu() * 2

    args = tuple(torch.randint(-3, 4, shape).half() for shape in [(48, 32), (16, 32), (16,)])
    on_device = on_npu(args)
    if dynamic:
        torch._dynamo.mark_dynamic(on_device[0], 0)
    assert torch.equal(torch.compile(fn, backend="dvm")(*on_device).cpu(), fn(*args))
    assert [kernel.stage.kind for kernel in launches] == ["mix"]


@pytest.mark.every_chip
@pytest.mark.parametrize("dynamic", [False, True])
def test_hand_written_kernel(dynamic, launches):
    @dvm.kernel("spec", dyn_shape=dynamic)
    def fn(k):
        x = k.load([5, 8], dvm.float16)
        rows = k.gather_load([9, 8], k.global_access([5], dvm.int32), dvm.float16)
        both = k.concat([k.exp(x), k.permute(k.permute(rows, [1, 0]), [1, 0])], 1)
        k.store(k.sub(both, k.sum(both, [1], True)), dvm.float32)

    args = (
        torch.randn(5, 8).half(),
        torch.tensor([8, 0, 3, 3, 1], dtype=torch.int32),
        torch.randn(9, 8).half(),
    )
    expected, output = fn(*args), torch.empty(5, 16, device="npu")
    torch.testing.assert_close(fn(*on_npu(args)).cpu(), expected, rtol=4e-3, atol=2e-2)
    fn.run(*on_npu(args), output)
    torch.testing.assert_close(output.cpu(), expected, rtol=4e-3, atol=2e-2)
    assert launches
    assert "block_dim" in fn.das()
    with pytest.raises(ValueError, match="the tensors are on cpu and npu:0"):
        fn(args[0].npu(), *args[1:])


def test_hand_written_kernel_that_dvm_would_get_wrong():
    fn = dvm.kernel()(lambda k: k.store(k.max(k.load([4], dvm.int32), [0])))
    with pytest.raises(ValueError, match="cannot run on npu:0: DVM has no max reduction for int32"):
        fn(torch.ones(4, dtype=torch.int32, device="npu"))


def test_launch_is_on_the_current_stream(events):
    fn, x, stream = torch.compile(lambda x: x * 2, backend="dvm"), torch.ones(3).npu(), torch.npu.Stream()
    fn(x)
    with torch.npu.stream(stream):
        fn(x)
    assert events() == [f"launch {torch.npu.current_stream().npu_stream}", f"launch {stream.npu_stream}"]


def gradients(model, forward, batch):
    loss = forward(**batch).loss
    return [t.cpu() for t in tensors_in(loss, torch.autograd.grad(loss, list(model.parameters())))]


def check_model(name, dtype, backend):
    reference = build_model(name, layers=1, attn_implementation="eager").eval().to(dtype)
    model, batch = copy.deepcopy(reference).npu(), make_batch(name)
    got = gradients(model, torch.compile(model, backend=backend), on_npu(batch))
    want = gradients(reference, reference, batch)
    for part in (slice(1), slice(1, None)):
        assert_each_close(
            got[part], want[part], 2e-5 if dtype == torch.float32 else 4 * torch.finfo(dtype).eps
        )
    return model, on_npu(batch)


@pytest.mark.every_chip
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_model(name, dtype, launches, monkeypatch):
    from dvm_fusion._entry import backend
    from dvm_fusion._planning import support, whole_graph

    loaded, load = [], backend.LoadedPlan
    monkeypatch.setattr(backend, "LoadedPlan", lambda *args: loaded.append(load(*args)) or loaded[-1])
    decisions, decide = [], whole_graph.Support
    monkeypatch.setattr(
        whole_graph, "Support", lambda *args: decisions.append(decide(*args)) or decisions[-1]
    )
    check_model(name, dtype, "dvm")
    built = [kernel for each in loaded for program in each.device_programs for kernel in program.kernels]
    assert set(built) == set(launches)
    assert all("block_dim" in kernel.das() and "BroadcastS.b8" not in kernel.das() for kernel in built)

    def counts(node):
        moves = ("mm.", "matmul", "embedding", "cat", "index", "getitem", "arange", "pad", "slice_backward")
        results = graph.tensors_in(node.type)
        return (
            results and results[0].dtype.is_floating_point and not any(word in str(node.op) for word in moves)
        )

    fused = [
        n for each in decisions for n, role in each.roles.items() if role is support.Role.FUSED and counts(n)
    ]
    missed = [n for each in decisions for n in each.reasons if counts(n)]
    assert len(fused) / (len(fused) + len(missed)) >= 0.8, missed


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_program_under_inductor_npu(name, dynamic, launches):
    fn, _ = PROGRAMS[name]
    assert_like_cpu(
        torch.compile(fn, backend="inductor_npu", dynamic=dynamic), fn, (torch.randn(6, 40), torch.randn(40))
    )
    assert launches


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_model_under_inductor_npu(name, launches):
    inductor_npu.summary(reset=True)
    check_model(name, torch.float32, "inductor_npu")
    assert len(launches) > 10
    assert inductor_npu.summary().lowered.total() > 40


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.uint8, torch.int32, torch.int64], ids=str)
def test_result_that_is_a_mere_number(dtype, launches):
    def fn(count, x):
        return count.zero_(), torch.full_like(count, 3), x * 2 + 1

    assert_like_cpu(torch.compile(fn, backend="dvm"), fn, (torch.tensor(5, dtype=dtype), torch.ones(4)))
    assert launches


def test_random_programs(launches):
    @hypothesis.seed(0)
    @hypothesis.settings(SETTINGS, max_examples=100)
    @hypothesis.given(programs())
    def gives_the_cpus_answer(program):
        # An NPU has no float64, a copy cannot fill an expanded tensor, and the ranges are on the CPU.
        if not any(word in repr(program) for word in ("float64", "expanded", "arange")):
            torch.compiler.reset()
            compiled = torch.compile(program.function(), backend="dvm")
            for call in program.calls:
                assert_like_cpu(compiled, program.function(), program.arguments(call), strides=False)

    gives_the_cpus_answer()
    assert len(launches) > 40


def test_graph_on_two_devices(launches):
    def fn(x, y):
        return (x.exp().cpu() * y).sin().to(x.device) + 1

    x, y = torch.randn(5), torch.randn(5)
    for backend in ("dvm", "inductor_npu"):
        launches.clear()
        torch.testing.assert_close(torch.compile(fn, backend=backend)(x.npu(), y).cpu(), fn(x, y))
        assert len(launches) == 2


BESIDE_TORCH_NPU = """
import os, torch._inductor.scheduler
os.environ["TORCHINDUCTOR_NPU_BACKEND"] = "dvm"
os.environ.pop("CI", None)  # with it, Inductor refuses the fallbacks that torch_npu registers
from dvm_fusion import DvmGraphFusionPatch
from dvm_fusion._targets.ascend.runtime import DeviceKernel
launches, launch = [], DeviceKernel.__call__
DeviceKernel.__call__ = lambda self, *args: launches.append(self) or launch(self, *args)
for who in sys.argv[1:]:
    torch.compiler.reset()
    launches.clear()
    if who != "ours":
        import torch_npu._inductor
        torch._inductor.scheduler.has_triton = lambda: True  # its DVM backend asks, but uses none
    if who == "ours":
        y = torch.compile(fn, backend="inductor_npu")(x)
    elif who == "patched":
        with DvmGraphFusionPatch():
            y = torch.compile(fn, options={"npu_backend": "dvm"})(x)
    else:
        y = torch.compile(fn, options={"npu_backend": "dvm"})(x)
    if who != "theirs":
        torch.testing.assert_close(y.cpu(), fn(x.cpu()))
    print(who, bool(launches), "torch_npu._inductor" in sys.modules)
"""


def test_ours_first_then_torch_npus_own_backend():
    printed = run_python("-c", PRELUDE + BESIDE_TORCH_NPU, "ours", "theirs", "patched").stdout.splitlines()
    assert printed == ["ours True False", "theirs False True", "patched True True"]


def test_torch_npus_own_backend_first_then_ours():
    printed = run_python("-c", PRELUDE + BESIDE_TORCH_NPU, "theirs", "ours", "theirs").stdout.splitlines()
    assert printed == ["theirs False True", "ours True True", "theirs False True"]


@pytest.mark.parametrize("dynamic", [False, True])
def test_arange_and_triangles_are_part_of_a_kernel(dynamic, launches):
    def fn(x):
        return (x * 2).tril().masked_fill(torch.arange(x.size(1), device=x.device) < 2, -1)

    compiled = torch.compile(fn, backend="dvm", dynamic=dynamic)
    for shape in [(6, 40), (9, 3000)][: 1 + dynamic]:
        launches.clear()
        assert_like_cpu(compiled, fn, [torch.randn(shape)])
        assert len(launches) == 1
    assert not dvm.explain(fn, torch.randn(6, 40).npu()).fallbacks


@pytest.mark.parametrize(
    "operand", [lambda x: F.layer_norm(x, x.shape[1:]), lambda x: x * 2, lambda x: x.float().to(x.dtype)]
)
def test_a_matmul_loads_an_operand_that_is_computed_in_half_precision(operand, launches):
    def fn(x, weight):
        return (y := operand(x)) @ weight, y

    compiled = torch.compile(fn, backend="dvm", options={"npu_matmul": True})
    args = torch.randn(32, 48).half(), torch.eye(48).half()
    assert_like_cpu(compiled, fn, args)
    assert [[type(node).__name__ for node in kernel.stage.nodes] for kernel in launches][1] == ["Matmul"]


def test_a_reduction_in_half_precision_is_not_repeated_inside_another(launches):
    def fn(x):
        return (x - x.amax(1, keepdim=True)).sum(0)

    assert_like_cpu(torch.compile(fn, backend="dvm"), fn, [torch.randint(9, (8, 40)).half()])
    assert [sum(type(node).__name__ == "Reduce" for node in each.stage.nodes) for each in launches] == [1, 1]
