"""DvmGraphFusionPatch, under stock Inductor."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config
from torch.fx.experimental.proxy_tensor import make_fx

from dvm_fusion import DvmGraphFusionPatch, is_fx_dynamic
from tests.harness.compilers import check, watch
from tests.harness.processes import run_python


@pytest.fixture(autouse=True)
def empty_caches(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))


def block(x, weight):
    return F.gelu(x @ weight).softmax(-1) * x.sum(-1, keepdim=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_groups_are_opaque_calls(dynamic):
    calls = [(torch.randn(rows, 8), torch.randn(8, 6)) for rows in (5, 9)[: 1 + dynamic]]
    with DvmGraphFusionPatch():
        check("inductor", block, *calls, aten={"mm"}, dynamic=dynamic)


def test_is_fx_dynamic():
    x = torch.randn(3, 4)
    assert is_fx_dynamic(make_fx(lambda x: x + 1, tracing_mode="symbolic")(x))
    assert not is_fx_dynamic(make_fx(lambda x: x + 1, tracing_mode="fake")(x))


def test_group_takes_the_strides_that_inductor_passes():
    def fn(x, weight):
        return (F.conv2d(x, weight) * 2).relu()

    args = torch.randn(2, 16, 9, 9), torch.randn(16, 16, 3, 3)
    with DvmGraphFusionPatch(), config.patch(force_layout_optimization=True):
        activity = watch(torch.compile(fn), *args)
    torch.testing.assert_close(activity.result, fn(*args), rtol=1e-4, atol=1e-4, check_stride=True)
    assert activity.kernels == ["dvm_mul_relu"]


def test_chains_a_users_pass_and_undoes():
    seen = []

    def users_pass(graph):
        seen.append({str(node.target) for node in graph.nodes})

    with config.patch(post_grad_custom_post_pass=users_pass):
        with DvmGraphFusionPatch():
            check("inductor", lambda x: x.sin() + 1, (torch.randn(4),), kernels=1)
        assert config.post_grad_custom_post_pass is users_pass
    assert len(seen) == 1
    assert "aten.sin.default" in seen[0]


def test_nests_and_survives_errors():
    before = config.get_config_copy(), torch._functorch.config.get_config_copy()
    DvmGraphFusionPatch.enable()
    with pytest.raises(KeyError), DvmGraphFusionPatch():
        assert len(config.post_grad_custom_post_pass) == 1
        raise KeyError
    check("inductor", lambda x: x.cos() * 2, (torch.randn(4),), kernels=1)
    DvmGraphFusionPatch.disable()
    DvmGraphFusionPatch.disable()
    assert (config.get_config_copy(), torch._functorch.config.get_config_copy()) == before


def test_pass_added_meanwhile_is_kept():
    with config.patch(post_grad_custom_post_pass=None):
        with DvmGraphFusionPatch():
            config.post_grad_custom_post_pass = [*config.post_grad_custom_post_pass, print]
        assert config.post_grad_custom_post_pass == [print]


def test_mutated_input():
    def fn(x, y):
        x.add_(y.exp())
        return x * 2

    x, y = torch.randn(5), torch.randn(5)
    expected_x = x.clone()
    with DvmGraphFusionPatch():
        activity = watch(torch.compile(fn), x, y)
    torch.testing.assert_close((activity.result, x), (fn(expected_x, y), expected_x))
    assert activity.kernels


def test_backward_that_runs_after_the_patch_is_gone():
    args = torch.randn(5, 8, requires_grad=True), torch.randn(8, 6, requires_grad=True)
    with DvmGraphFusionPatch():
        result = torch.compile(block)(*args)
    activity = watch(torch.autograd.grad, result, args, result.detach())
    torch.testing.assert_close(activity.result, torch.autograd.grad(block(*args), args, result.detach()))
    assert activity.kernels


SCRIPT = """
import contextlib, sys, torch
from torch._dynamo.utils import counters
from tests.harness.compilers import watch

def patch(when):
    if sys.argv[1] != when:
        return contextlib.nullcontext()
    from dvm_fusion import DvmGraphFusionPatch
    return DvmGraphFusionPatch()

def fn(x):
    return (x @ x).softmax(-1)

def step():
    with patch("forward"):
        y = compiled(x)
    with patch("backward"):
        return y, torch.autograd.grad(y, x, x)

x = torch.randn(6, 6, requires_grad=True)
compiled = torch.compile(fn)
step()
activity = watch(step)
torch.testing.assert_close(activity.result, (fn(x), torch.autograd.grad(fn(x), x, x)))
print(bool(activity.kernels), counters["aot_autograd"]["autograd_cache_hit"])
"""


@pytest.mark.slow
def test_second_process_uses_inductors_cache():
    assert [run_python("-c", SCRIPT, "forward").stdout.strip() for _ in range(2)] == ["True 0", "True 1"]


@pytest.mark.slow
def test_unpatched_process_never_gets_a_patched_graph():
    runs = [run_python("-c", SCRIPT, when).stdout.strip() for when in ("forward", "backward", "never")]
    assert runs == ["True 0", "False 0", "False 1"]
