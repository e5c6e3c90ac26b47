"""What torch_npu's own DVM backend fuses, and our tools on `npu` tensors."""

import json
import re

import pytest
import torch
import torch.nn.functional as F
import torch_npu

import dvm_fusion as dvm
import inductor_npu
from dvm_fusion._lowering.promotion import pointwise
from dvm_fusion._targets.ascend.program import AscendProgram
from tests.harness.ascend import cann, eager
from tests.harness.processes import REPOSITORY, run_python

from .support import PRELUDE, assert_like_cpu, on_npu


@pytest.fixture
def aten(events, monkeypatch):
    """The name of each of ATen's ops that the device has run."""
    names = []
    monkeypatch.setattr(eager, "observers", [lambda op, _: names.append(op.overloadpacket.__name__)])
    return names


def rotary(x, y):
    first, second = x.chunk(2, -1)
    return x * y + torch.cat([-second, first], -1) * y[0]


def swap(x, y):
    old = x.clone()
    x.copy_(y.t().reshape(x.shape) + 1), y.copy_(old)


# Each with its launches.
WITHOUT_COPIES = {
    "slices": (lambda x, y: x[:, 2:10] * y[1:2, :8], 1),
    "transposed": (lambda x, y: (x.t() * y.t()).exp(), 1),
    "made contiguous": (lambda x, y: (x + 1).t().contiguous(), 1),
    "rows of a softmax": (lambda x, y: x[:, 4:].softmax(-1), 1),
    "heads": (lambda x, y: (x * y).view(2, -1, 2, 8).transpose(1, 2).flatten(2), 1),
    "cat": (lambda x, y: torch.cat([x * 2, y[:, :3], x.exp()], 1), 1),
    "cat of a cat": (lambda x, y: torch.cat([torch.stack([x, -y], 1).flatten(1), y], 1), 2),
    "pad": (lambda x, y: F.pad(x * y, (2, 3)), 1),
    "rotary": (rotary, 2),
    "var": (lambda x, y: x.var(1), 1),
    "var_mean": (lambda x, y: torch.var_mean(x * y, 1, correction=0, keepdim=True), 1),
    "twice": (lambda x, y: ((z := x * y), z.clone()), 1),
    "in place": (lambda x, y: (x.mul_(2).add_(y), None)[1], 1),
    "crossed updates": (lambda x, y: (x.add_(y[:1]), y.mul_(2), None)[2], 2),
}


@pytest.mark.every_chip
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", WITHOUT_COPIES)
def test_no_copy_is_made(name, dynamic, launches, aten):
    fn, count = WITHOUT_COPIES[name]
    compiled, args = (
        torch.compile(fn, backend="dvm", dynamic=dynamic),
        (torch.randn(6, 16), torch.randn(6, 16)),
    )
    assert_like_cpu(compiled, fn, args)
    given = on_npu(args)
    launches.clear(), aten.clear()
    compiled(*given)
    assert aten == []
    assert len(launches) == count or dynamic


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool], ids=str)
@pytest.mark.parametrize(
    "fn", [swap, lambda x, y: ((x == y).t().contiguous(), x.t().contiguous(), x[:, 1:] != y[:, 1:])]
)
def test_what_no_view_reaches_is_copied(fn, dtype, launches):
    args = torch.randint(2, (2, 6, 16)).to(dtype)
    assert_like_cpu(torch.compile(fn, backend="dvm"), fn, (args[0].clone(), args[1].clone()))
    assert launches


def test_dvm_gets_the_strides_of_each_launch(launches):
    compiled = torch.compile(lambda x: torch.cat([x[:, 1:], x[:, :1]], 1), backend="dvm", dynamic=True)
    for columns in (24, 56):
        compiled(torch.ones(5, columns).npu())
        strides = re.findall(r"view_(?:load|store).*tile_stride\((\d+)", launches[-1].das())
        assert strides and set(strides) == {str(4 * columns)}


def test_npu_dtype_cast(launches, aten):
    def fn(x):
        return torch_npu.npu_dtype_cast(x * 3, torch.float16) * 2

    x, compiled = torch.randn(9).npu().requires_grad_(), torch.compile(fn, backend="dvm")
    seed = torch.ones(9).half().npu()
    aten.clear()
    (gradient,) = torch.autograd.grad(result := compiled(x), x, seed)
    assert (aten, len(launches)) == ([], 2)
    assert torch.equal(result.cpu(), (x.cpu() * 3).half() * 2)
    assert gradient.tolist() == [6] * 9


@pytest.mark.every_chip
def test_optimizers_step_is_one_launch(launches, aten):
    def step(weights, gradients, momenta):
        torch._foreach_mul_(momenta, 0.9)
        torch._foreach_add_(momenta, gradients)
        torch._foreach_add_(weights, momenta, alpha=-0.1)

    args = tuple([torch.randn(1 + n % 3, 5 + n) for n in range(30)] for _ in range(3))
    assert_like_cpu(compiled := torch.compile(step, backend="dvm"), step, args)
    given = on_npu(args)
    launches.clear(), aten.clear()
    compiled(*given)
    assert ([len(kernel.stage.parts) for kernel in launches], aten) == ([30], [])


def test_stack_has_no_more_parts_than_the_chip_has_cores(launches):
    def fn(*xs):
        return [x + 1 for x in xs]

    assert_like_cpu(torch.compile(fn, backend="dvm"), fn, tuple(torch.randn(n + 2) for n in range(90)))
    assert len(launches) == 2


@pytest.mark.every_chip
@pytest.mark.parametrize(
    ("mask", "kinds"),
    [((2, 3, 16, 16), ["mix"]), ((2, 1, 16, 16), ["mix", "vector"]), ((16,), ["mix", "vector"])],
)
def test_epilogue_is_not_broadcast_over_the_batch(mask, kinds, launches):
    def fn(q, k, mask):
        return q @ k.mT * 2 + mask

    args = tuple(torch.randint(-2, 3, shape).half() for shape in [(2, 3, 16, 32), (2, 3, 16, 32), mask])
    assert_like_cpu(torch.compile(fn, backend="dvm", options={"npu_matmul": True}), fn, args)
    assert [kernel.stage.kind for kernel in launches] == kinds


def test_private_format_is_converted(launches, request):
    torch.npu.config.allow_internal_format = True
    request.addfinalizer(lambda: setattr(torch.npu.config, "allow_internal_format", False))
    x, fn = torch.randn(32, 48).half(), lambda x: x[1:].t() * 2
    tiled = eager.in_fractal_nz(x) if cann.is_simulated() else torch_npu.npu_format_cast(x.npu(), 29)
    assert torch_npu.get_npu_format(tiled) == torch_npu.Format.FRACTAL_NZ
    compiled = torch.compile(fn, backend="dvm")
    for given in (x.npu(), tiled):
        assert torch.equal(compiled(given).cpu(), fn(x))
    double = dvm.kernel()(lambda k: k.store(k.mul(k.load([16, 48], dvm.float16), 2)))
    assert torch.equal(double(tiled[16:]).cpu(), x[16:] * 2)
    assert len(launches) == 3


@pytest.mark.parametrize(("group_type", "list_type"), [(0, 0), (0, 1), (2, 0)])
def test_grouped_matmul(group_type, list_type, launches):
    shapes = [[64, 64], [3, 32, 64][bool(group_type) :], [3, 32]]

    @dvm.kernel("mix")
    def fn(k):
        a, b, bias = (k.load(shape, dvm.float16) for shape in shapes)
        groups = k.load([3], dvm.int64)
        k.store(
            k.maximum(
                k.grouped_matmul(
                    a, b, False, True, None if group_type else bias, groups, group_type, list_type
                ),
                0,
            )
        )

    args = (
        *(torch.randint(-2, 3, s).half() for s in shapes),
        torch.tensor([16, 0, 48] if list_type else [16, 16, 64]),
    )
    assert torch.equal(fn(*on_npu(args)).cpu(), fn(*args))
    assert [kernel.stage.kind for kernel in launches] == ["mix"]


def test_no_more_kernels_and_copies_than_torch_npus_backend(events, tmp_path):
    models = "gpt2", "bert", "llama"

    def counts(backend):  # torch_npu's writes traced_graph_cache/ into the working directory.
        done = run_python("-m", "tests.harness.ascend.counts", backend, *models, cwd=tmp_path)
        return json.loads(done.stdout.splitlines()[-1])

    ours, theirs = counts("dvm"), counts("torch_npu")
    for name in models:
        assert ours[name]["dvm"] + ours[name]["aten"] <= theirs[name]["dvm"] + theirs[name]["aten"]
        assert ours[name]["copies"] <= theirs[name]["copies"]
    if torch_npu.__version__.startswith("2.13.0"):
        rows = re.findall(
            r"^\| (?:GPT-2|BERT|Llama) \| (.*) \|$", (REPOSITORY / "docs/ascend.md").read_text(), re.M
        )
        assert rows == [
            " | ".join(str(n) for each in (ours, theirs) for n in each[name].values()) for name in models
        ]


def fn(x, total):
    total += 1
    return (x * 2).exp().softmax(-1)


@pytest.fixture
def broken_exp(monkeypatch):
    op = torch.ops.aten.exp.default
    monkeypatch.setitem(dvm.DVM_OP_REGISTRY, op, dvm.DVM_OP_REGISTRY[op])
    pointwise("exp.default")(lambda x: x)


def test_check_passes_and_then_writes_a_test(tmp_path, request, launches):
    def call():
        torch.compiler.reset()
        return torch.compile(fn, backend="dvm", options={"check": tmp_path})(
            torch.rand(4, 6).npu(), torch.ones(2).npu()
        )

    call()
    assert launches
    request.getfixturevalue("broken_exp")
    with pytest.raises(dvm.AccuracyError, match="elements of result 0 are wrong"):
        call()
    (test,) = tmp_path.glob("*/test_*.py")
    assert "'npu:0'" in test.read_text()
    run_python("-c", PRELUDE + f"import runpy; runpy.run_path({str(test)!r}, run_name='__main__')")


def test_explain_names_each_launch(launches):
    report = dvm.explain(fn, torch.rand(4, 6).npu(), torch.ones(2).npu())
    assert [kernel.name for kernel in report.kernels] == [kernel.name for kernel in launches] != []
    assert report.bytes_saved > 0


SAVING = """
if sys.argv[1] == "save":
    compiled = torch.compile(fn, backend=sys.argv[2], fullgraph=True)
    compiled.aot_compile(((x,), {})).save_compiled_function("saved")
else:
    from tests.harness.ascend import cann
    with open("saved", "rb") as file:
        loaded = torch.compiler.load_compiled_function(file)
    torch.testing.assert_close(loaded(x).cpu(), fn(x.cpu()))
    print(cann.launches())
"""


@pytest.mark.parametrize("backend", ["dvm", "inductor_npu"])
def test_saved_plan_runs_in_another_process(backend, events, tmp_path):
    (script := tmp_path / "job.py").write_text(PRELUDE + SAVING)
    run_python(script, "save", backend, cwd=tmp_path)
    assert run_python(script, "load", cwd=tmp_path).stdout.split() == ["1"]


@pytest.mark.parametrize("dynamic", [False, True])
def test_inductor_npus_checks_log_and_summary(dynamic, tmp_path, launches):
    inductor_npu.summary(reset=True)
    options = {"check_layout": True, "check_accuracy": True, "debug_log": tmp_path / "log"}
    compiled = torch.compile(fn, backend="inductor_npu", options=options, dynamic=dynamic)
    assert_like_cpu(compiled, fn, (torch.rand(6, 4).t(), torch.ones(2)))
    (line,) = (tmp_path / "log").read_text().splitlines()
    assert line == f"{'+'.join(kernel.name for kernel in launches)}(float32[2], float32[4, 6]) on npu:0"
    assert inductor_npu.summary().lowered["aten.exp.default"] == 1


def test_check_accuracy_finds_a_wrong_kernel(monkeypatch):
    run = AscendProgram.__call__
    monkeypatch.setattr(AscendProgram, "__call__", lambda *args: tuple(y + 0.01 for y in run(*args)))
    compiled = torch.compile(fn, backend="inductor_npu", options={"check_accuracy": True})
    with pytest.raises(
        inductor_npu.AccuracyError, match=r"dvm_mul_exp_softmax.* \(from .*test_parity.py.*24 of the 24"
    ):
        compiled(torch.rand(4, 6).npu(), torch.ones(2).npu())


@torch.library.custom_op("ascend_tests::lying", mutates_args=())
def lying(x: torch.Tensor) -> torch.Tensor:
    return x.t().contiguous().t()


lying.register_fake(torch.empty_like)


def test_check_layout_finds_other_strides():
    compiled = torch.compile(lambda x: lying(x) * 2, backend="inductor_npu", options={"check_layout": True})
    with pytest.raises(inductor_npu.FusedLayoutContractError, match=r"strides \(1, 4\), but was compiled"):
        compiled(torch.rand(4, 6).npu())


DOCTOR = """
import runpy
if sys.argv.pop(1) == "broken":
    from tests.harness.ascend import kernels
    kernels._FLOAT_OPS["floor"] = kernels._FLOAT_OPS["ceil"]
runpy.run_module("dvm_fusion", run_name="__main__")
"""


@pytest.mark.every_chip
def test_doctor(events, tmp_path):
    done = run_python("-c", PRELUDE + DOCTOR, "broken", "doctor", "--no-timing", cwd=tmp_path, check=False)
    report = (tmp_path / "dvm-fusion-doctor.txt").read_text()
    assert done.returncode == 1, done.stderr
    assert (
        re.search("^chip: A[235]$", done.stdout, re.M) and f"torch-npu {torch_npu.__version__[:4]}" in report
    )
    assert set(re.findall("^(.*?),.*FAILED", report, re.M)) == {"floor"}
    right, failed = map(int, re.search(r"On npu:0: (\d+) ok, (\d+) failed", done.stdout).groups())
    assert (right > 180, failed) == (True, 4)


TIMING = """
from dvm_fusion._entry import timing
from tests.harness.ascend import cann, stubbed
from dvm_fusion._targets.ascend import runtime
runtime.dvm_module = lambda: torch_npu._C.dvm  # the numbers would only take time
with stubbed.real_kernels():
    print(*timing.timings("npu:0"), sep="")
"""


def test_doctor_times_each_way(events, tmp_path):
    printed = run_python("-c", PRELUDE + TIMING, cwd=tmp_path, env={"TASK_QUEUE_ENABLE": "1"}).stdout
    ways = re.findall(r"^(.*?), .*: [\d.]+ us, [\d.]+x eager$", printed, re.M)
    names = "dvm", "dvm with npu_matmul", "dvm under reduce-overhead", "torch_npu's dvm"
    assert ways == [name for name in names for _ in range(6)], printed
