import inspect

import pytest
import torch

from dvm_fusion import DVM_OP_REGISTRY, explain, register_dvm_op
from tests.harness.compilers import check

aten = torch.ops.aten


@torch.library.custom_op("dvm_tests::gate", mutates_args=())
def gate(x: torch.Tensor, scale: float) -> torch.Tensor:
    return x.softmax(-1) * x * scale


gate.register_fake(lambda x, scale: torch.empty_like(x))


@pytest.fixture(autouse=True)
def restore_registry():
    before = dict(DVM_OP_REGISTRY)
    yield
    DVM_OP_REGISTRY.clear()
    DVM_OP_REGISTRY.update(before)


def gated(x):
    return gate(x + 1, 0.5).tanh()


@pytest.mark.parametrize("dynamic", [False, True])
def test_own_op_fuses_with_its_neighbours(dynamic):
    register_dvm_op(torch.ops.dvm_tests.gate)(lambda x, scale: x.softmax(-1) * x * scale)
    check("dvm", gated, (torch.randn(3, 9),), (torch.randn(5, 4),), kernels=1, dynamic=dynamic)


@pytest.mark.usefixtures("cumsum_in_aten")
@pytest.mark.parametrize(
    ("decomposition", "rule", "reason"),
    [
        (lambda x, scale: x, lambda x, scale: f"{x.shape[-1]} is odd", "9 is odd"),
        (
            lambda x, scale: x.cumsum(0),
            None,
            "its decomposition calls aten.cumsum.default: not in DVM_OP_REGISTRY",
        ),
        (lambda x, scale: x.double(), None, "its decomposition returns float64[3, 9], not float32[3, 9]"),
        (gate, None, "its decomposition calls the operator itself"),
    ],
)
def test_own_op_is_refused_with_a_reason(decomposition, rule, reason):
    register_dvm_op(torch.ops.dvm_tests.gate.default, rule=rule)(decomposition)
    (fallback,) = explain(gated, torch.randn(3, 9)).fallbacks
    assert (fallback.op, fallback.reason) == ("dvm_tests.gate.default", reason)


def test_bad_registration():
    with pytest.raises(TypeError, match=r"expected an operator from torch\.ops"):
        register_dvm_op(torch.sin)
    with pytest.raises(ValueError, match="leave its arguments unchanged"):
        register_dvm_op(aten.add_.Tensor)


def test_deleted_op_runs_in_aten():
    del DVM_OP_REGISTRY[aten.sin.default]
    check("dvm", lambda x: (x + 1).sin() * 2, (torch.randn(4),), kernels=2, aten={"sin"})


def example(x, y):
    z = (x * y + 1).relu()
    return z.cumsum(0)


@pytest.mark.usefixtures("cumsum_in_aten")
def test_explain():
    report = explain(example, torch.randn(1000), y=torch.randn(1000))
    first_line = inspect.getsourcelines(example)[1]
    (kernel,), (fallback,) = report.kernels, report.fallbacks
    assert (kernel.name, kernel.phase) == ("dvm_mul_add_relu", "forward")
    assert kernel.ops == ("aten.mul.Tensor", "aten.add.Tensor", "aten.relu.default")
    assert kernel.sources == (f"{__file__}:{first_line + 1}",)
    assert (kernel.bytes_moved, kernel.bytes_unfused, report.bytes_saved) == (12_000, 28_000, 16_000)
    assert (fallback.op, fallback.source) == ("aten.cumsum.default", f"{__file__}:{first_line + 2}")
    assert str(report).startswith("3 ops fused into 1 kernels, 1 left to ATen; 16 kB of memory traffic saved")


@pytest.mark.parametrize("setting", ["0", "1"])
def test_explain_says_who_runs_a_matmul(setting, monkeypatch):
    monkeypatch.setenv("DVM_FUSION_CPU_MATMUL", setting)
    report = explain(lambda x: x @ x, torch.randn(40, 40))
    ours, atens = [(k.name, *k.ops) for k in report.kernels], [(f.op, f.reason) for f in report.fallbacks]
    assert ours == [("dvm::matmul", "aten.mm.default")] * (setting == "1")
    assert atens == [("aten.mm.default", "a library kernel is used")] * (setting == "0")


@pytest.mark.usefixtures("cumsum_in_aten")
def test_explain_can_be_repeated_without_end():
    assert all(explain(example, torch.ones(n), torch.ones(n)).kernels for n in range(2, 14))


def test_explain_sees_every_graph_and_the_backward():
    def fn(x):
        y = x.sin()
        torch._dynamo.graph_break()
        return y * torch.rand(3)

    report = explain(fn, torch.randn(3, requires_grad=True))
    assert [kernel.phase for kernel in report.kernels] == ["forward", "backward"] * 2
    assert "random numbers stay in ATen" in str(report)


@pytest.mark.usefixtures("cumsum_in_aten")
def test_kernels_appear_in_the_profiler():
    compiled, x = torch.compile(example, backend="dvm"), torch.ones(3)
    compiled(x, x)
    with torch.profiler.profile() as profile:
        compiled(x, x)
    assert "dvm_mul_add_relu" in [event.key for event in profile.key_averages()]


def test_explain_names_a_function_that_dynamo_skips():
    lstm = torch.nn.LSTM(4, 4)
    for _ in range(2):  # Dynamo remembers what it has skipped
        report = explain(lstm, torch.ones(3, 4))
        assert [(each.skips_function, each.source) for each in report.breaks] == [(True, "")]
        assert "1x skipped function: Dynamo does not support RNN, GRU, or LSTM" in str(report)


def test_explain_lists_each_graph_break_with_its_line():
    def fn(x):
        print(end="")
        y = x.sin()
        return y * 2 if y.sum() > 0 else y

    report, first = explain(fn, torch.ones(3)), fn.__code__.co_firstlineno
    branch, printing = report.breaks
    assert (branch.reason, branch.source) == ("it branches on a tensor's value", f"{__file__}:{first + 3}")
    assert "`print`" in printing.reason
    assert "Graph breaks: 2. Functions that Dynamo skipped: 0." in str(report)
    assert not explain(lambda x: x.sin(), torch.ones(3)).breaks
