"""The launch path under torch_npu's task queue, profiler and stream capture."""

import gc
import os

import pytest
import torch
import torch_npu
from torch import nn

import dvm_fusion as dvm
from dvm_fusion._targets.ascend import runtime
from dvm_fusion._targets.ascend.program import AscendProgram
from tests.harness.ascend import cann, eager
from tests.harness.model_checks import assert_each_close
from tests.harness.processes import run_python

from .support import PRELUDE, on_npu

pytestmark = pytest.mark.every_chip
BACKENDS = ("dvm", "inductor_npu")
captures = pytest.mark.skipif(
    os.environ.get("TASK_QUEUE_ENABLE") == "2", reason="torch_npu refuses to capture"
)


def kinds_of(events):
    return [event.split()[0] for event in events()]


DROPPED = """
import gc, dvm_fusion as dvm
from tests.harness.ascend import cann
for dynamic in (False, True):
    kernel = dvm.kernel(dyn_shape=dynamic)(lambda k: k.store(k.exp(k.load([4, 6], dvm.float32))))
    kernel(x)
    before = cann.launches()
    cann.hold_back(0.5)
    kernel(x), kernel(x)
    del kernel
    gc.collect()
    litter = [bytearray(b"\\xff" * size) for size in range(16, 4096, 16) for _ in range(20)]
    print(cann.launches() - before)
kernel = dvm.kernel()(lambda k: k.store(k.exp(k.load([4, 6], dvm.float32))))
cann.hold_back(0.5)
kernel(x), kernel(x)  # and the process ends
"""


def test_kernel_outlives_its_queued_launches(events):
    assert run_python("-c", PRELUDE + DROPPED, env={"MALLOC_PERTURB_": "165"}).stdout.split() == ["2", "2"]


def exponential(dynamic=False):
    return dvm.kernel(dyn_shape=dynamic)(lambda k: k.store(k.exp(k.load([4], dvm.float32))))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_launch_is_worked_out_once_for_each_kind_of_tensor(dynamic, monkeypatch):
    def build(k):
        x, y = (k.load([16, 32], dvm.float16) for _ in "xy")
        k.store(k.mul(k.sub(x, y), k.scalar() if dynamic else 2.0))

    recorded, record = [], AscendProgram._record
    monkeypatch.setattr(AscendProgram, "_record", lambda *args: recorded.append(1) or record(*args))
    kernel, (a, b) = dvm.kernel(dyn_shape=dynamic)(build), torch.randint(9, (2, 16, 32)).half()
    same, wide = a.npu(), torch.cat([a, b], 1).npu()
    calls = [(same, same, 1), (same, b.npu(), 1), (wide[:, :32], same, 2), (wide[:, 32:], same, 2)]
    values = [a - a, a - b, a - a, b - a]
    if cann.is_simulated():
        calls, values = [*calls, (eager.in_fractal_nz(b), same, 3)], [*values, b - a]
    for number, ((x, y, count), value) in enumerate(zip(calls, values, strict=True)):
        scale = number + 0.5 if dynamic else 2.0
        assert torch.equal(kernel(x, y, *[scale] * dynamic).cpu(), value * scale)
        assert len(recorded) == count


def test_cpu_kernels_reach_torch_npus_profiler(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    compiled, x = torch.compile(lambda x: (x * 2).tanh(), backend="dvm"), torch.ones(9)
    compiled(x)
    with torch_npu.profiler.profile(activities=[torch_npu.profiler.ProfilerActivity.CPU]):
        compiled(x)
    assert any(b"dvm_mul_tanh" in path.read_bytes() for path in tmp_path.glob("**/torch.op_range"))


def test_dropped_kernels_are_freed_in_the_end():
    for _ in range(5):
        gc.collect()
        exponential()(torch.ones(4).npu())
    gc.collect()
    assert len(runtime._retired) == 1


def test_dynamic_kernel_behind_a_backlog_is_checked(events, monkeypatch):
    x, static = torch.ones(4).npu(), exponential()
    static(x)
    monkeypatch.setattr(runtime, "_MISSING_INSTRUCTION", "Exp")
    dynamic = exponential(dynamic=True)
    for _ in range(2):
        cann.hold_back(0.3)
        static(x)
        with pytest.raises(RuntimeError, match="DVM cannot run dvm_exp: an instruction is missing"):
            dynamic(x)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("backend", BACKENDS)
def test_each_launch_reaches_the_profiler_once(backend, dynamic, events, tmp_path, monkeypatch):
    def fn(x):
        return (x * 2).softmax(-1).t() + 1

    def seen():
        events()
        cann.hold_back(0.1)
        compiled(x)
        return [
            word for event in events() for word in event.replace(":", " ").split()[:: 2 - ("report" in event)]
        ]

    monkeypatch.chdir(tmp_path)
    compiled, x = torch.compile(fn, backend=backend, dynamic=dynamic), torch.ones(4, 6).npu()
    compiled(x)
    assert seen() == ["launch"] * 2
    with torch_npu.profiler.profile():
        assert " ".join(seen()) == (
            "launch report dvm_mul_softmax input 4x6 output 4x6 launch report dvm_add input 6x4 output 6x4"
        )
    assert seen() == ["launch"] * 2


@captures
def test_static_graph_in_torchs_capture(events):
    def fn(x, weight):
        return (x.t() * 2 @ weight).softmax(-1).sin()

    compiled, graph = torch.compile(fn, backend="dvm"), torch.npu.NPUGraph()
    args = on_npu((torch.zeros(6, 4), torch.randn(6, 5)))
    compiled(*args)
    events()
    with torch.npu.graph(graph):
        result = compiled(*args)
    torch.compiler.reset()
    del compiled
    args[0].copy_(x := torch.randn(6, 4))
    graph.replay()
    assert kinds_of(events) == ["capture", "capture", "replay"]
    torch.testing.assert_close(result.cpu(), fn(x, args[1].cpu()))


@captures
def test_dynamic_graph_says_why_it_cannot_be_captured():
    compiled, x = torch.compile(lambda x: x * 2, backend="dvm", dynamic=True), torch.ones(4, 6).npu()
    compiled(x)
    with torch.npu.graph(torch.npu.NPUGraph()), pytest.raises(RuntimeError, match="Pass dynamic=False"):
        compiled(x)


@pytest.mark.parametrize("backend", BACKENDS)
@captures
def test_reduce_overhead_replays_and_keeps_earlier_results(backend, events):
    def fn(x, weight, total):
        total += x.sum(0)
        y = (x @ weight).tanh()
        return y, y.t(), x[1:]

    compiled = torch.compile(fn, backend=backend, mode="reduce-overhead")
    weight, calls = torch.randn(6, 5), [(torch.randn(5, 6)[1:], torch.ones(6)) for _ in range(5)]
    on_device, kept, results = weight.npu(), [(x._base.npu()[1:], total.npu()) for x, total in calls], []
    for number, (x, total) in enumerate(kept):
        if number == 4:  # a weight that moves
            old, on_device = on_device, on_device.clone()
            old.zero_()
        events()
        results.append(compiled(x, on_device, total))
        assert set(kinds_of(events)) == {0: {"launch"}, 2: {"replay"}, 3: {"replay"}}.get(
            number, {"capture", "replay"}
        )
    for (x, total), (given, updated), result in zip(calls, kept, results, strict=True):
        assert_each_close([t.cpu() for t in (*result, updated)], [*fn(x, weight, total), total])
        assert (result[0].data_ptr(), result[2].data_ptr()) == (result[1].data_ptr(), given[1:].data_ptr())


@captures
def test_reduce_overhead_trains(events):
    losses = []
    for device in ("cpu", "npu"):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 16), nn.GELU("tanh"), nn.LayerNorm(16)).to(device)
        forward = model if device == "cpu" else torch.compile(model, backend="dvm", mode="reduce-overhead")
        optimizer, steps = torch.optim.SGD(model.parameters(), 0.1, foreach=False), []
        for _ in range(6):
            optimizer.zero_grad()
            events()
            # The second call must not spoil what the first has saved.
            steps.append(sum(forward(torch.randn(4, 8).to(device))[:, 0].square().mean() for _ in range(2)))
            steps[-1].backward()
            optimizer.step()
        losses.append([loss.cpu() for loss in steps])
    assert_each_close(*losses[::-1])
    assert [kind for kind in kinds_of(events) if kind != "capture"] == ["replay"] * 4


@captures
def test_reduce_overhead_says_why_it_does_not_capture(launches):
    def fn(x):
        return (x * 2).cpu() + 1

    compiled, x = torch.compile(fn, backend="dvm", mode="reduce-overhead"), torch.randn(4, 6)
    with pytest.warns(UserWarning, match="runs without torch.npu.graph, since it has tensors on the CPU"):
        results = [compiled(x.npu()).cpu() for _ in range(3)]
    torch.testing.assert_close(results, [fn(x)] * 3)
    assert len(launches) == 3


def test_reduce_overhead_runs_under_a_queue_that_allows_no_capture(monkeypatch, launches):
    monkeypatch.setenv("TASK_QUEUE_ENABLE", "2")
    compiled = torch.compile(lambda x: x * 2, backend="dvm", mode="reduce-overhead")
    with pytest.warns(UserWarning, match="TASK_QUEUE_ENABLE=2"):
        assert [compiled(torch.ones(1).npu()).item() for _ in range(3)] == [2] * 3
    assert len(launches) == 3


EXTREMES = """
import math, resource, dvm_fusion as dvm
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (2 << 30),) * 2)
FLOATS = [0.0, -0.0, 1e-45, 2e9, -2e9, 2.0**31, 3e9, -3e9, 3e38, 1e300, math.inf, -math.inf, math.nan]
INTEGERS = [0, -1, 2**31 - 1, -(2**31), 2**31, 2**63 - 1, -(2**63)]
ORDERED = "add sub equal not_equal less less_equal greater greater_equal".split()
ran = refused = 0
for dtype, numbers, methods in [
    (torch.float32, FLOATS + INTEGERS, [*ORDERED, "mul", "div", "pow", "maximum", "minimum", "full"]),
    (torch.int32, INTEGERS[:4], [*ORDERED, "mul", "maximum", "minimum", "full"]),
    (torch.int64, INTEGERS, ORDERED),
]:
    x = torch.tensor([0.0, 0.5, 1, -1, 3]).to(dtype)
    for method in methods:
        for order in (1, -1):
            def apply(k, number):
                tensor = k.load([5], dtype)
                number = k.scalar() if number is None else number
                operands = (number, [5], dtype) if method == "full" else (tensor, number)[::order]
                k.store(getattr(k, method)(*operands))
            dynamic = dvm.kernel(dyn_shape=True)(lambda k: apply(k, None))
            for number in numbers:
                for kernel, rest in (dvm.kernel()(lambda k: apply(k, number)), ()), (dynamic, (number,)):
                    try:
                        got = kernel(x.npu(), *rest).cpu()
                    except ValueError as error:
                        assert any(why in str(error) for why in ("exponent", "32 bits", "no int64")), error
                        refused += 1
                        continue
                    case = f"{method} {number} {rest}"
                    torch.testing.assert_close(got, kernel(x, *rest), equal_nan=True, msg=case)
                    ran += 1
for exponent in (math.inf, 3e9):
    x = torch.tensor([0.5, 1, 2])
    assert "exponent" in dvm.explain(lambda x: x**exponent, x.npu()).fallbacks[0].reason
    assert torch.compile(lambda x: x**exponent, backend="dvm")(x.npu()).tolist() == [0, 1, math.inf]
torch.npu.synchronize()
print(ran, refused)
"""


def test_every_scalar_operand_at_its_extremes():
    ran, refused = map(int, run_python("-c", PRELUDE + EXTREMES).stdout.split())
    assert ran > 1000 and refused >= 9


def test_simulation_holds_a_launch_back_only_with_a_queue(events):
    cann.hold_back(0.5)
    kernel, x = exponential(), torch.ones(4).npu()
    gc.collect()
    before = cann.launches()
    kernel(x)
    assert cann.launches(wait=False) - before == (os.environ["TASK_QUEUE_ENABLE"] == "0")
