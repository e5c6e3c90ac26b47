"""torch.compile(backend="inductor_npu") as a user meets it."""

import logging
import re

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._inductor import config

import inductor_npu
from tests.harness import model_checks
from tests.harness.compilers import assert_same_call, check, watch
from tests.harness.models import MODELS, TRANSFORMERS, build_model, make_batch
from tests.harness.processes import run_python

PROGRAMS = {
    "softmax": (lambda x, w: (x * w).softmax(-1), 1),
    "softmax over a middle axis": (lambda x, w: x.softmax(1), None),
    "layer_norm": (lambda x, w: F.layer_norm(x + w, w.shape, w, w), 1),
    "rms_norm": (lambda x, w: F.rms_norm(x, w.shape, w), 1),
    "rotary": (lambda x, w: x * w + torch.cat((-x[..., 12:], x[..., :12]), -1) * w, 1),
    "several outputs": (lambda x, w: ((y := (x + w).exp()).sin(), y.cos(), y.sum(-1)), 1),
    "merged axes": (lambda x, w: (x.transpose(0, 1) * 2).reshape(-1, 24).relu().reshape(-1), 1),
    "axes that strides cannot split": (lambda x, w: (x.transpose(0, 2) * 2).reshape(-1)[5:] + 1, None),
    "long cat": (lambda x, w: torch.cat([x * n for n in range(2, 7)], 1).tanh(), None),
    "pad and flip": (lambda x, w: F.pad(x, (2, -3, 1, 0), value=1.5).flip(1) * 2, 1),
    "gather": (lambda x, w: x.gather(-1, x.argmax(-1, keepdim=True)) - x.amax(-1, keepdim=True), None),
    "small constant": (lambda x, w: x[..., :3] * torch.tensor([1.0, -0.0, 3.0]), 1),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_program(tier, name, dynamic):
    fn, kernels = PROGRAMS[name]
    calls = [(torch.randn(5, 7, 24), torch.randn(24)), (torch.randn(3, 40, 24), torch.randn(24))][
        : 1 + dynamic
    ]
    check("inductor_npu", fn, *calls, kernels=None if dynamic else kernels, dynamic=dynamic)


def test_merged_axes_become_strides_and_not_gathers(kernels):
    check("inductor_npu", PROGRAMS["merged axes"][0], (torch.randn(5, 7, 24), torch.randn(24)))
    assert {value.op for value in kernels[0].spec.kernel.values} == {"load", "constant", "mul", "maximum"}


@pytest.mark.usefixtures("cumsum_in_aten")
@pytest.mark.parametrize(
    ("fn", "aten"),
    [
        (lambda x: (x * 2).cumsum(0).lgamma() + 1, {"cumsum", "lgamma"}),
        (lambda x: (x * 3).index_put((x[0] < 2,), x * 2) + 1, {"index_put_"}),
        (lambda x: (x + 1).as_strided((3, 3), (2, 5), 4) * 2, set()),
        (lambda x: F.avg_pool1d(x + 1, 2).sort().values * 2, {"sort"}),
        (lambda x: (x + 1).to(torch.float8_e4m3fn).t().reshape(-1), {"_to_copy", "clone"}),
        (lambda x: (x[None, :1] @ x[None]).relu(), set()),
    ],
)
def test_op_that_no_kernel_expresses(fn, aten):
    x, compiled = torch.rand(6, 6), torch.compile(fn, backend="inductor_npu", fullgraph=True)
    torch.testing.assert_close(compiled(x).float(), fn(x).float())
    activity = watch(compiled, x)
    assert activity.kernels
    assert activity.aten >= aten


@pytest.mark.usefixtures("cumsum_in_aten")
def test_summary(caplog):
    inductor_npu.summary(reset=True)
    with caplog.at_level(logging.INFO, "inductor_npu"):
        torch.compile(lambda x: (x * 2).cumsum(0) * 3, backend="inductor_npu")(torch.ones(3))
    summary = inductor_npu.summary()
    assert summary.lowered == {"aten.mul.Tensor": 2}
    assert summary.fallbacks == {("aten.cumsum.default", "not in DVM_OP_REGISTRY"): 1}
    assert "Fallback 1x aten.cumsum.default  # reason: not in DVM_OP_REGISTRY" in str(summary)
    assert str(summary) in caplog.messages


@pytest.mark.parametrize("name", MODELS)
def test_model(tier, name):
    model_checks.check_forward_and_backward(name, "inductor_npu", model_checks.SIZES[:1])


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_model_at_several_sizes(tier, name):
    model_checks.check_forward_and_backward(name, "inductor_npu")


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_training(tier, name):
    model_checks.check_training(name, "inductor_npu")


@pytest.mark.slow
def test_pretrained_model_generates_the_same_tokens(tier):
    model_checks.generates_the_same_tokens("inductor_npu")


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_share_of_lowered_ops(name):
    inductor_npu.summary(reset=True)
    torch.compile(build_model(name, layers=1), backend="inductor_npu")(**make_batch(name)).loss.backward()
    summary = inductor_npu.summary()
    model_checks.assert_mostly_fused(summary.lowered.total(), [op for op, _ in summary.fallbacks.elements()])


def test_needs_no_import_and_runs_no_program():
    script = """
import sys, torch
sys.addaudithook(lambda event, args: event == "subprocess.Popen" and print("ran", args[1]))
x = torch.randn(8, 8, requires_grad=True)
torch.compile(lambda x: (x @ x).softmax(-1).square().sum(), backend="inductor_npu")(x).backward()
print("inductor_npu._runtime" in sys.modules, "torch_npu" in sys.modules)
"""
    assert run_python("-c", script, env={"INDUCTOR_NPU_TIER": "auto"}).stdout == "True False\n"


PUTS_AND_MATMULS = [
    getattr(torch.ops.aten, name).default for name in ("index_put", "index_put_", "mm", "sin")
]


def inductors_tables():
    from torch._inductor import lowering, scheduler
    from torch._inductor.codegen import common

    classes = (
        scheduler.Scheduler,
        scheduler.BaseScheduling,
        scheduler.SchedulerNode,
        scheduler.BaseSchedulerNode,
    )
    common.init_backend_registration()
    tables = common.device_codegens, {op: lowering.lowerings[op] for op in PUTS_AND_MATMULS}
    return [*(dict(vars(each)) for each in classes), *map(dict, tables)]


def test_lives_beside_stock_inductor():
    def fn(x):
        return (x * 3).sin().sum()

    def compiled(backend):
        torch.compiler.reset()
        return torch.compile(fn, backend=backend)

    x, before = torch.randn(9, requires_grad=True), (inductors_tables(), config.get_config_copy())
    counters.clear()
    losses = [(name, compiled(name)(x)) for name in ("inductor", "inductor_npu", "inductor", "inductor_npu")]
    for name, loss in losses:  # each backward is compiled only now
        activity = watch(torch.autograd.grad, loss, x)
        torch.testing.assert_close(activity.result[0], (x * 3).cos() * 3)
        assert bool(activity.kernels) == (name == "inductor_npu")
    assert (counters["inductor"]["fxgraph_cache_miss"], counters["inductor"]["fxgraph_cache_hit"]) == (4, 4)
    assert (inductors_tables(), config.get_config_copy()) == before


@pytest.mark.parametrize(
    ("variable", "value"),
    [("NPU_MATMUL", "1"), ("CPU_MATMUL", "1"), ("ISA", "baseline"), ("ARENA_MB", "1"), ("CHECK", "unused")],
)
def test_every_setting_is_in_the_graph_caches_key(variable, value, monkeypatch):
    monkeypatch.setenv("DVM_FUSION_CPU_MATMUL", "0")
    counters.clear()
    for is_set in (False, False, True):
        if is_set:
            monkeypatch.setenv(f"DVM_FUSION_{variable}", value)
        torch.compiler.reset()
        assert watch(torch.compile(torch.sin, backend="inductor_npu"), torch.ones(3)).kernels
    assert (counters["inductor"]["fxgraph_cache_miss"], counters["inductor"]["fxgraph_cache_hit"]) == (2, 1)


@torch.compiler.nested_compile_region
def region(x):
    return x.sin() + 1


def with_a_body_and_a_constant(x):
    return region(region(x * torch.tensor([1.0, -0.0, 3.0])))


@pytest.mark.parametrize(
    "fn", [with_a_body_and_a_constant, lambda x: (x * 2 * 1j).abs() + 1], ids=["all data", "not all data"]
)
def test_plan_from_the_graph_cache_gives_the_same_answer(fn):
    counters.clear()
    for _ in range(2):
        torch.compiler.reset()
        compiled, x = (
            torch.compile(fn, backend="inductor_npu", fullgraph=True, dynamic=True),
            torch.rand(5, 3),
        )
        torch.testing.assert_close(compiled(x), fn(x))
        assert watch(compiled, x).kernels
    assert counters["inductor"]["fxgraph_cache_hit"] == 1


@torch.library.custom_op("inductor_npu_tests::double_", mutates_args=("x",))
def double_(x: torch.Tensor) -> None:
    SEEN_AT.append(x.data_ptr())
    x.mul_(2)


SEEN_AT = []


def test_mutating_custom_op_works_in_place():
    def fn(x):
        before = x + 1
        double_(x)
        double_(y := before.sin())
        return before * x + y

    compiled, x = torch.compile(fn, backend="inductor_npu", fullgraph=True), torch.randn(5)
    assert_same_call(compiled, fn, lambda: (x.clone(),))
    assert watch(compiled, x).kernels
    assert SEEN_AT[-2] == x.data_ptr()


def test_changed_float_is_not_replayed_from_a_cache():
    def fn(x, limit):
        return F.hardtanh(x, -limit, limit) * limit

    for limits in ([0.5, 1.5], [0.25, 2.5]):
        torch.compiler.reset()
        compiled, x = torch.compile(fn, backend="inductor_npu"), torch.randn(40) * 3
        for limit in limits:
            activity = watch(compiled, x, limit)
            torch.testing.assert_close(activity.result, fn(x, limit))
            assert activity.kernels


def test_options_reach_inductor_and_a_users_pass_runs_first():
    seen = []
    options = {"post_grad_custom_post_pass": lambda graph: seen.append((str(graph), config.max_fusion_size))}
    options["max_fusion_size"] = 7
    check("inductor_npu", lambda x: (x.sin(), x.cos()), (torch.randn(5),), kernels=1, options=options)
    ((graph, setting),) = seen
    assert ("aten.sin" in graph, setting) == (True, 7)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"tier": "fast"}}, "the option 'tier' must be one of auto, vm, native, not 'fast'"),
        ({"options": {"check_layout": "no"}}, "the option 'check_layout' must be True or False"),
        ({"options": {"teir": "vm"}}, "'teir' is not an option. Did you mean 'tier'?"),
        ({"options": {"fx_graph_cash": False}}, "Did you mean 'fx_graph_cache'?"),
        ({"options": {"cpp_wrapper": True}}, "needs the setting 'cpp_wrapper' to be False"),
        ({"options": {"debug_log": "/no/such/folder/log"}}, "No such file or directory"),
    ],
)
def test_bad_setting(settings, message):
    with pytest.raises(Exception, match=re.escape(message)):
        torch.compile(torch.sin, backend="inductor_npu", **settings)(torch.ones(2))


def test_bad_tier_in_the_environment(monkeypatch):
    monkeypatch.setenv("INDUCTOR_NPU_TIER", "VM ")
    with pytest.raises(Exception, match="INDUCTOR_NPU_TIER must be one of"):
        torch.compile(torch.sin, backend="inductor_npu")(torch.ones(2))
