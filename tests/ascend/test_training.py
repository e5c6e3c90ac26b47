"""Compiled training on torch_npu's real kernels, whose results differ from what tracing predicts."""

import contextlib
import functools
import os
import warnings

import pytest
import torch
import torch.nn.functional as F
import torch_npu

from tests.harness.ascend import cann, stubbed
from tests.harness.compilers import tensors_in
from tests.harness.model_checks import assert_each_close
from tests.harness.models import build_model, make_batch
from tests.harness.processes import run_python

from .support import PRELUDE, on_npu
from .test_online_dispatch_kernels import KERNELS

pytestmark = [pytest.mark.every_chip, pytest.mark.parametrize("backend", ["dvm", "inductor_npu"])]


class Values(stubbed.Values):
    @classmethod
    def ignore_compile_internals(cls):
        return True  # or Dynamo would not compile under it


@pytest.fixture
def real_kernels():
    with stubbed.real_kernels() if cann.is_simulated() else contextlib.nullcontext():
        yield


def with_values(fn, *args):
    fn(*args)  # compiling a backward does not work under that mode
    torch.manual_seed(1)
    with Values(KERNELS) if cann.is_simulated() else contextlib.nullcontext():
        return [x.cpu() for x in tensors_in(fn(*args))]


def with_gradient(fn):
    return lambda x: ((y := fn(x)), torch.autograd.grad(y, x, x.detach()))


@pytest.mark.usefixtures("real_kernels")
@pytest.mark.parametrize("dynamic", [False, True])
def test_gradient_through_dropouts_packed_mask(backend, dynamic, launches):
    def fn(x):
        return F.dropout(x * 2, 0.5)

    compiled, x = (
        torch.compile(fn, backend=backend, dynamic=dynamic),
        torch.randn(128, 128).npu().requires_grad_(),
    )
    got, want = (with_values(with_gradient(each), x) for each in (compiled, fn))
    torch.testing.assert_close(got, want)
    assert len(launches) == 4 and 0.4 < (got[1] == 0).float().mean() < 0.6


@pytest.mark.usefixtures("real_kernels")
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("pool", [F.max_pool2d, F.max_pool3d])
def test_kernel_is_not_launched_on_pooling_indices_of_another_dtype(backend, pool, dynamic, launches):
    def fn(x):
        _, indices = pool(x * 2, 2, return_indices=True)
        return indices + indices

    x = torch.randn(2, 4, 8, 8).npu()
    got, want = torch.compile(fn, backend=backend, dynamic=dynamic)(x), fn(x)
    assert (got.dtype, got.shape, len(launches)) == (want.dtype, want.shape, 1)
    assert want.dtype != torch.int64


@torch.library.custom_op("harness::narrower_than_promised", mutates_args=())
def narrower_than_promised(x: torch.Tensor, how: str) -> torch.Tensor:
    return x.half() if how == "dtype" else x[:1].clone()


narrower_than_promised.register_fake(lambda x, how: torch.empty_like(x))


@torch.library.custom_op("harness::other_strides", mutates_args=())
def other_strides(x: torch.Tensor) -> torch.Tensor:
    return x.t().contiguous().t()


other_strides.register_fake(torch.empty_like)


def test_view_of_a_result_with_other_strides_than_were_traced(backend, launches):
    def fn(x):
        return other_strides(x * 2).reshape(-1).sin()

    x = torch.randn(4, 6).npu()
    torch.testing.assert_close(torch.compile(fn, backend=backend)(x).cpu(), fn(x).cpu())
    assert len(launches) == 1


@pytest.mark.parametrize("how", ["dtype", "shape"])
def test_operand_that_is_not_as_traced_gets_eagers_answer(backend, how, launches):
    def fn(x, total):
        y = narrower_than_promised(x * 2, how) * 3
        total += y
        return y

    results = [
        (each(x := torch.ones(4, 6).npu(), x + 1)) for each in (torch.compile(fn, backend=backend), fn)
    ]
    torch.testing.assert_close(*(result.cpu() for result in results))
    total = torch.ones(4, 6).npu()
    torch.compile(fn, backend=backend)(x, total)
    assert total.cpu().unique().tolist() == [7]
    assert [kernel.name for kernel in launches] == ["dvm_mul"] * 2


@pytest.mark.usefixtures("real_kernels")
@pytest.mark.parametrize(
    "loss", [F.binary_cross_entropy_with_logits, functools.partial(F.kl_div, reduction="sum")]
)
def test_a_loss_with_a_gradient_of_torch_npus_own_is_compiled(backend, loss, launches):
    def fn(x, target):
        return loss(x * 2, target * 0.5)

    inputs = [torch.rand(4, 6).npu().requires_grad_() for _ in range(2)]
    gradients = torch.autograd.grad(
        torch.compile(fn, backend=backend, fullgraph=True)(*inputs), inputs, materialize_grads=True
    )
    assert ([x.shape for x in gradients], len(launches) >= 2) == ([(4, 6)] * 2, True)


def step(model, forward, batch, autocast=False):
    with torch.autocast("npu", torch.bfloat16, enabled=autocast):
        loss = forward(**batch).loss
    return loss, torch.autograd.grad(loss, list(model.parameters()))


def in_train_mode(name):
    rates = {"gpt2": ["resid_pdrop", "embd_pdrop", "attn_pdrop"], "llama": ["attention_dropout"]}[name]
    return build_model(name, layers=1, **dict.fromkeys(rates, 0.1)).train().npu(), on_npu(make_batch(name))


@pytest.mark.usefixtures("real_kernels")
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_model_in_train_mode_with_its_default_attention(backend, name, autocast, launches):
    model, batch = in_train_mode(name)
    got, want = (
        with_values(step, model, each, batch, autocast)
        for each in (torch.compile(model, backend=backend), model)
    )
    for part in (slice(1), slice(1, None)):
        assert_each_close(got[part], want[part], 4 * torch.finfo(torch.bfloat16).eps if autocast else 2e-5)
    assert len(launches) > 10


def steps_under_reduce_overhead(one_step, events):
    """What reached CANN in the last one."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "this graph runs without torch.npu.graph")
        for _ in range(4):
            events()
            one_step()
    assert torch.npu.current_stream() == torch.npu.default_stream()
    return {event.split()[0] for event in events()}


@pytest.mark.usefixtures("real_kernels")
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_reduce_overhead_trains_a_model(backend, name, events):
    model, batch = in_train_mode(name)
    compiled = torch.compile(model, backend=backend, mode="reduce-overhead")
    seen = steps_under_reduce_overhead(lambda: step(model, compiled, batch), events)
    assert ("launch" if os.environ["TASK_QUEUE_ENABLE"] == "2" else "replay") in seen


@pytest.mark.usefixtures("real_kernels")
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_reduce_overhead_around_attention(backend, dropout, events):
    def block(x):
        return F.scaled_dot_product_attention(x * 2, x, x, dropout_p=dropout) + x

    compiled = torch.compile(block, backend=backend, mode="reduce-overhead")
    x = torch.randn(2, 2, 16, 16).half().npu().requires_grad_()
    seen = steps_under_reduce_overhead(lambda: compiled(compiled(x)).sum().backward(), events)
    is_a5 = torch_npu._C._npu_get_soc_version() >= 260
    can_capture = os.environ["TASK_QUEUE_ENABLE"] != "2" and not is_a5 and not dropout
    assert "replay" in seen if can_capture else "launch" in seen


SECOND_DEVICE = """
begin, places = torch.npu.NPUGraph.capture_begin, []
def capture_begin(*args, **kwargs):
    places.append((torch.npu.current_device(), torch.npu.current_stream().device.index))
    begin(*args, **kwargs)
torch.npu.NPUGraph.capture_begin = capture_begin
for device in ("npu:0", "npu:1"):
    compiled = torch.compile(fn, backend=sys.argv[1], mode="reduce-overhead")
    y = torch.empty(4, 6, device=device).copy_(x)
    results = [compiled(y) for _ in range(3)]
    assert {result.device for result in results} == {y.device}
    torch.testing.assert_close(results[-1].cpu(), fn(x.cpu()))
print(places, torch.npu.current_device())
"""


def test_capture_is_made_on_the_tensors_device(backend, events):
    environment = {"SIMULATED_SECOND_DEVICE": "1", "TASK_QUEUE_ENABLE": "0"}
    assert (
        run_python("-c", PRELUDE + SECOND_DEVICE, backend, env=environment).stdout == "[(0, 0), (1, 1)] 0\n"
    )


def test_gelu_has_eagers_formula(backend, launches):
    def fn(x):
        return F.gelu(x)

    x, is_a5 = torch.linspace(-4, 4, 99), torch_npu._C._npu_get_soc_version() >= 260
    for is_compatible in (False, True):  # the second must not find the first in a cache
        torch.compiler.reset()
        torch_npu.npu.use_compatible_impl(is_compatible)
        try:
            got = with_gradient(torch.compile(fn, backend=backend))(x.npu().requires_grad_())
        finally:
            torch_npu.npu.use_compatible_impl(False)
        formula = "none" if is_a5 or is_compatible else "tanh"
        want = with_gradient(torch.nn.GELU(formula))(x.clone().requires_grad_())
        torch.testing.assert_close([t.cpu() for t in tensors_in(got)], tensors_in(want))
    assert len(launches) == 4
