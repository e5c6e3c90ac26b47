"""`reduce-overhead` on whole models, around what cannot be captured, and for sizes that recur."""

import os

import pytest
import torch
import transformers as hf

from dvm_fusion._targets.ascend import replay
from tests.harness.model_checks import assert_each_close
from tests.harness.models import build_model, make_batch

from .support import on_npu

pytestmark = [
    pytest.mark.skipif(os.environ.get("TASK_QUEUE_ENABLE") == "2", reason="torch_npu refuses to capture"),
    pytest.mark.filterwarnings("error:this graph runs without"),
]


def captured(fn, **settings):
    return torch.compile(fn, backend="dvm", mode="reduce-overhead", **settings)


def kinds_in(events, fn, *args):
    """What reaches CANN in a call, and its result."""
    events()
    result = fn(*args)
    return [event.split()[0] for event in events()], result


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_forward_and_backward_of_a_model(name, events):
    model = build_model(name, layers=1, attn_implementation="eager").eval().npu()
    model.loss_type = "ForCausalLM"  # or GPT-2 logs a warning, which breaks the graph
    compiled = captured(model, fullgraph=True)

    def step(forward, batch):
        loss = forward(**batch, use_cache=False).loss
        return loss, *torch.autograd.grad(loss, list(model.parameters()))

    batches = [on_npu(make_batch(name, seed=seed)) for seed in range(6)]
    for batch in batches:
        kinds, got = kinds_in(events, step, compiled, batch)
        assert_each_close(*([x.cpu() for x in each] for each in (got, step(model, batch))))
    assert [kind for kind in kinds if kind != "capture"] == ["replay"] * 2


@pytest.mark.parametrize("name", ["gpt2", "llama"])
@torch.no_grad()
def test_decoding_with_a_static_cache(name, events):
    model = build_model(name, layers=1, attn_implementation="eager").eval().npu()
    ways = [(forward, hf.StaticCache(model.config, max_cache_len=16)) for forward in (captured(model), model)]
    tokens = [torch.tensor([[token]]).npu() for token in range(3, 10)]
    for _, cache in ways:
        model(torch.tensor([[5, 6, 7]]).npu(), past_key_values=cache)
    for token in tokens:
        (kinds, got), (_, want) = (
            kinds_in(events, lambda f=forward, c=cache, t=token: f(t, past_key_values=c).logits)
            for forward, cache in ways
        )
        assert_each_close([got.cpu()], [want.cpu()])
    assert kinds == ["replay"]


def thrice(x, weight):
    return ((x * 2) @ weight).softmax(-1) @ weight + 1


@pytest.mark.parametrize(
    "between", [lambda y: y.cpu().sort()[0].to(y.device), lambda y: y + y[y > -1e9].sum()]
)
def test_stretches_around_what_cannot_be_captured(between, events):
    def fn(x, weight):
        y = thrice(x, weight)
        return thrice(between(y), weight), y

    compiled, weight = captured(fn, fullgraph=True), torch.randn(6, 6)
    calls, on_device = [(x := torch.randn(4, 6), x.npu()) for _ in range(6)], weight.npu()
    results = [kinds_in(events, compiled, x, on_device) for _, x in calls]
    for (x, _), (_, got) in zip(calls, results, strict=True):
        assert_each_close([y.cpu() for y in got], fn(x, weight))
    assert [kind for kind in results[-1][0] if kind == "replay"] == ["replay"] * 2


def test_each_size_that_recurs_is_captured_into_one_pool(events, monkeypatch):
    monkeypatch.setattr(replay, "MOST_SIZES", 2)
    compiled, weight = captured(lambda x, w: thrice(x, w) * x.size(0), dynamic=True), torch.randn(6, 6)
    inputs, on_device = {rows: torch.empty(rows, 6).npu() for rows in (3, 4, 5, 7)}, weight.npu()
    compiled(inputs.pop(7), on_device)
    for _ in range(4):
        seen = []
        for rows, place in inputs.items():
            kinds, got = kinds_in(events, compiled, place.copy_(x := torch.randn(rows, 6)), on_device)
            torch.testing.assert_close(got.cpu(), thrice(x, weight) * rows)
            seen.append(set(kinds))
    assert seen == [{"replay"}, {"replay"}, {"launch"}]
    pools = [graph.pool() for graph in replay._pools[on_device.device].graphs]
    assert (len(pools) >= 2, len(set(pools))) == (True, 1)


@pytest.mark.parametrize("backend", ["dvm", "inductor_npu"])
def test_inductors_name_for_it(backend, events):
    compiled, x = (
        torch.compile(lambda x: x * 2, backend=backend, options={"triton.cudagraphs": True}),
        torch.ones(4).npu(),
    )
    assert [kinds_in(events, compiled, x)[0] for _ in range(3)][-1] == ["replay"]
