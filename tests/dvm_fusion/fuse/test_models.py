"""Whole models under `fuse`: inference, training, new sizes and the module's other methods."""

import copy
import inspect
import pickle

import pytest
import torch
import transformers as hf
from torch import nn

import dvm_fusion
from dvm_fusion._entry.eager import plans
from tests.harness import model_checks
from tests.harness.compilers import fused, watch
from tests.harness.models import MODELS, build_model, make_batch


@pytest.fixture
def planned(monkeypatch):
    """The graphs that are planned during the test."""
    graphs, plan_graph = [], plans.plan_graph
    monkeypatch.setattr(
        plans, "plan_graph", lambda graph, *a, **k: graphs.append(graph) or plan_graph(graph, *a, **k)
    )
    return graphs


@pytest.fixture
def always(monkeypatch):
    """These models are too small for deferring to pay."""
    monkeypatch.setattr(plans.Plans, "must_plan", True)


def llama(layers):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=layers, vocab_size=99, **sizes)).eval()


@pytest.mark.parametrize("name", MODELS)
def test_a_fused_module_under_an_outer_backward(name, always):
    model_checks.check_forward_and_backward(name, "fuse")


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_a_whole_training_step(name, foreach, always, planned):
    first, outcomes = build_model(name, layers=1), []
    for wrap in (lambda step: step, fused):
        model = copy.deepcopy(first)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3, foreach=foreach)

        @wrap
        def step(batch, model=model, optimizer=optimizer):
            optimizer.zero_grad()
            loss = model(**batch).loss
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            return loss

        torch.manual_seed(1)
        losses = [step(make_batch(name, seed=seed)) for seed in range(3)]
        gradients = [p.grad for p in model.parameters()]
        outcomes.append((losses, gradients, copy.deepcopy(list(model.state_dict().values())), torch.rand(2)))
    for want, got in zip(*outcomes, strict=True):
        model_checks.assert_each_close(
            got, want, 1e-4
        )  # Adam multiplies a small gradient's error by lr / eps
    states = [x for state in optimizer.state.values() for x in state.values()]
    assert {type(x) for x in (*losses, *gradients, *states, *model.buffers())} == {torch.Tensor}
    assert {type(p) for p in model.parameters()} == {nn.Parameter}
    for _ in range(2):
        step(make_batch(name))
    planned.clear()  # the step size is new at each step
    kernels = " ".join(watch(step, make_batch(name)).kernels)
    assert ("lerp" in kernels, "backward" in kernels, planned) == (True, True, [])


@pytest.mark.parametrize(
    "settings", [{}, {"do_sample": True}, {"num_beams": 2}, {"cache_implementation": "static"}]
)
def test_generate_needs_no_plan_for_a_new_length(settings, always, planned):
    model = llama(8)
    ours = fused(model)

    def generate(model, length):
        torch.manual_seed(0)
        lengths = {"min_new_tokens": 6, "max_new_tokens": 6}
        return model.generate(
            torch.arange(3, 3 + length)[None], **lengths, **settings, return_dict_in_generate=True
        )

    for length in (5, 9, 17, 26):
        got, want = generate(ours, length), generate(model, length)
        assert torch.equal(got.sequences, want.sequences)
        for layers in zip(got.past_key_values.layers, want.past_key_values.layers, strict=True):
            torch.testing.assert_close(*(layer.keys for layer in layers))
            assert type(layers[0].keys) is torch.Tensor
    planned.clear()
    assert len(watch(generate, ours, 40).contractions) > 6 * 8
    assert not planned


@torch.no_grad()
def test_repeated_layers_are_planned_once(planned):
    model, ids = llama(12), torch.arange(40).view(2, 20)
    activity = watch(fused(model), ids)
    torch.testing.assert_close(activity.result.logits, model(ids).logits)
    assert activity.contractions.count("dvm::attention") == 12
    assert not any(graph.find(torch.ops.aten.mm.default)[16:] for graph in planned)
    assert sum(len(graph.find(torch.ops.aten.silu.default)) for graph in planned) <= 2


@pytest.mark.parametrize("inference", [torch.no_grad, torch.inference_mode])
def test_freezing_sees_a_changed_weight(inference, always):
    model, pixels = build_model("resnet").eval(), make_batch("resnet", length=32)["pixel_values"]
    ours = fused(model, {"freezing": True})
    for _ in range(2):
        with inference():
            for _ in range(2):
                activity = watch(ours, pixels)
                torch.testing.assert_close(activity.result.logits, model(pixels).logits)
        assert activity.contractions
        assert not [name for name in activity.kernels if "batch_norm" in name]
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.data += tensor.is_floating_point() and 0.01


@torch.no_grad()
def test_torchs_own_encoder_and_what_is_patched_for_it():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 2).eval()
    x, padding, original = (
        torch.randn(2, 40, 32),
        torch.arange(40) > torch.tensor([[9], [30]]),
        torch.overrides.has_torch_function,
    )
    for mask in (None, padding):
        activity = watch(fused(lambda x, mask: model(x * 2, src_key_padding_mask=mask) + 1), x, mask)
        torch.testing.assert_close(activity.result, model(x * 2, src_key_padding_mask=mask) + 1)
        assert activity.kernels
        assert bool(activity.contractions) is (mask is None)
        torch.testing.assert_close(fused(model)(x, None, mask), model(x, None, mask))
    assert fused(lambda: torch.overrides.has_torch_function)() is original
    assert type(torch.overrides) is type(pytest)


@torch.no_grad()
@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention_takes_eagers_path_for_a_sequence_that_sees_nothing(need_weights):
    module, x = nn.MultiheadAttention(64, 4, batch_first=True).eval(), torch.randn(3, 40, 64)
    arguments = x, x, x, torch.arange(40) >= torch.tensor([[40], [25], [0]]), need_weights
    ours = fused(module)
    for _ in range(2):
        activity = watch(ours, *arguments)
        torch.testing.assert_close(activity.result, module(*arguments), equal_nan=True)
        assert activity.result[0][2].isnan().all()
        assert "dvm::matmul" in activity.contractions


class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(40, 40), nn.Dropout(), nn.GELU())

    def forward(self, x, scale=2):
        return self.inner(x) * scale

    def decode(self, x):
        return self.inner(x).tanh()


def test_a_fused_module_is_the_same_module():
    model, x = Coder(), torch.randn(40, 40)
    ours = dvm_fusion.fuse(model)
    assert isinstance(ours, Coder)
    assert (repr(ours), str(type(ours))) == (repr(model), str(Coder))
    assert list(ours.state_dict()) == list(model.state_dict())
    assert inspect.signature(ours.forward) == inspect.signature(model.forward)
    model.eval().double()
    ours.float()
    for each in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)), dvm_fusion.fuse(ours)):
        for method in ("__call__", "forward", "decode"):
            activity, eager = (watch(getattr(module, method), x) for module in (each, model))
            torch.testing.assert_close(activity.result, eager.result)
            assert (bool(activity.kernels), eager.kernels) == (True, [])
    assert copy.deepcopy(ours).inner[0].weight is not model.inner[0].weight


def test_as_a_decorator():
    class Scaler:
        @dvm_fusion.fuse
        def plain(self, x):
            return x * 2

        @dvm_fusion.fuse(options={"arena_mb": 0})
        def with_options(self, x):
            return x * 2

    for method in (Scaler().plain, Scaler().with_options):
        activity = watch(method, torch.ones(3))
        assert (activity.result.tolist(), activity.kernels) == ([2, 2, 2], ["dvm_mul"])


def test_bad_arguments():
    with pytest.raises(TypeError, match="a function or a module, not Tensor"):
        dvm_fusion.fuse(torch.ones(3))
    with pytest.raises(TypeError, match="generator"):
        dvm_fusion.fuse(lambda: (yield))
    with pytest.raises(ValueError, match="Did you mean 'freezing'"):
        dvm_fusion.fuse(torch.sin, {"freeze": True})
