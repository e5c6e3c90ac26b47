"""Weight-only quantization: matmuls read the codes, whatever their layout."""

import math
import random
from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import dvm_fusion
from dvm_fusion._passes.quantized import weights as weights_pass
from tests.harness.compilers import assert_same_values, watch
from tests.harness.contraction_programs import check_contraction_program
from tests.harness.contractions import steps_of
from tests.harness.quantized import FORMATS, PackedLinear, QuantizedLinear
from tests.harness.quantized_programs import random_quantized_program

pytestmark = pytest.mark.usefixtures("our_contractions")
SLOW = pytest.mark.slow


def assert_like_eager(compiled, layer, x):
    def exact():
        wide = {
            name: t.double() if t.element_size() > 1 and t.is_floating_point() else t
            for name, t in layer.named_buffers()
        }
        return torch.func.functional_call(layer, wide, x.double())

    assert_same_values(compiled(x), layer(x), exact)


def notes(fn, *args):
    return [
        kernel.quantization
        for kernel in dvm_fusion.explain(fn, *args).kernels
        if kernel.name.startswith("dvm::")
    ]


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((1,), torch.float32),
        pytest.param((2, 40), torch.float32, marks=SLOW),
        pytest.param((7,), torch.bfloat16, marks=SLOW),
    ],
)
def test_format(backend, name, shape, dtype):
    layer, x = QuantizedLinear(name, 256, 72, dtype), torch.randn(*shape, 256, dtype=dtype)
    compiled = torch.compile(layer, backend=backend, fullgraph=True)
    assert_like_eager(compiled, layer, x)
    activity = watch(compiled, x)
    assert (activity.contractions, activity.aten) == (["dvm::matmul"], set())
    if backend == "dvm":
        assert notes(layer, x) == [layer.description]


@pytest.mark.parametrize("first", [0, *(pytest.param(first, marks=SLOW) for first in (20, 40))])
def test_random_dequantizations(backend, first, monkeypatch):
    counts, rewrite = Counter(), weights_pass.quantized_contraction
    monkeypatch.setattr(
        weights_pass, "quantized_contraction", lambda *a, **k: counts.update(read=1) or rewrite(*a, **k)
    )
    for seed in range(first, first + 20):
        counts += check_contraction_program(random_quantized_program(random.Random(seed)), backend)
    assert counts["with contractions"] >= counts["read"] >= 4


@pytest.mark.parametrize("name", ["halves", "int8 with zero points", "e4m3", "GPTQ"])
def test_matmuls_of_one_input_are_one_step_with_an_epilogue(backend, name):
    layers = nn.ModuleList(QuantizedLinear(name, 128, 72) for _ in range(2))

    def gated(x):
        return F.silu(layers[0](x)) * layers[1](x)

    compiled = torch.compile(gated, backend=backend, dynamic=True)
    for rows in (2, 9, 70):
        x = torch.randn(rows, 128)
        torch.testing.assert_close(compiled(x), gated(x), rtol=1e-4, atol=1e-4)
        assert steps_of(compiled, x) == Counter(matmul=1, inside=1)


@pytest.mark.parametrize("name", ["halves", "AWQ", "GPTQ in activation order"])
@pytest.mark.parametrize("freezing", [False, True])
def test_each_change_of_the_weights_is_seen(backend, name, freezing):
    layer, other, x = QuantizedLinear(name, 128, 40), QuantizedLinear(name, 128, 40), torch.randn(3, 128)
    compiled = torch.compile(layer, backend=backend, options={"freezing": freezing})
    assert_like_eager(compiled, layer, x)
    for key, buffer in other.named_buffers():
        getattr(layer, key).data.copy_(buffer)
        assert_like_eager(compiled, layer, x)
    assert not watch(compiled, x).aten


@pytest.mark.parametrize("rows", [1, 40])
def test_gptq_with_uneven_groups_or_one_out_of_range(backend, rows):
    layer, x = QuantizedLinear("GPTQ in activation order", 256, 40), torch.randn(rows, 256)
    compiled = torch.compile(layer, backend=backend)
    layer.groups.random_(-4, 3)
    assert_like_eager(compiled, layer, x)
    assert watch(compiled, x).contractions == ["dvm::matmul"]
    layer.groups[7] = 4
    with pytest.raises(IndexError):
        compiled(x)


@pytest.mark.parametrize("name", ["halves", "int8 with zero points", "with a minimum"])
@pytest.mark.parametrize("rows", [1, 2, 5, 40])
def test_infinite_and_extreme_activations(backend, name, rows):
    layer = QuantizedLinear(name, 128, 40)
    compiled = torch.compile(layer, backend=backend)
    for value, size in ((math.inf, 1), (math.nan, 1), (1e34, 1e30), (1e-33, 1e-33)):
        x = torch.randn(rows, 128) * size
        x[-1, 77] = value
        layer.bias.zero_()
        torch.testing.assert_close(compiled(x) / size, layer(x) / size, equal_nan=True, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    "weights",
    [
        lambda m: m.codes.to(torch.int8).t().contiguous().view(40, 35) * 0.5,
        lambda m: torch.stack([m.codes & 15, m.codes >> 4], 2).view(80, 35) * 0.5,
    ],
    ids=["a cast that wraps around", "rows that begin inside a byte"],
)
def test_odd_layouts(backend, weights):
    model = nn.Module()
    model.register_buffer("codes", torch.randint(256, (35, 40), dtype=torch.uint8))
    x = torch.randint(-3, 4, (5, 35)).float()
    activity = watch(torch.compile(lambda x: F.linear(x, weights(model)), backend=backend), x)
    assert torch.equal(activity.result, F.linear(x, weights(model)))
    assert activity.contractions


def test_a_bias_that_beta_leaves_out(backend):
    def fn(bias, x, codes):
        return torch.addmm(bias, x, codes.float().t(), beta=0)

    args = torch.full([40], math.nan), torch.ones(3, 64), torch.ones(40, 64, dtype=torch.int8)
    activity = watch(torch.compile(fn, backend=backend), *args)
    assert (activity.result.unique().tolist(), activity.contractions) == ([64], ["dvm::matmul"])


def test_weights_in_half_precision_are_rounded_as_in_eager(backend):
    """A checkpoint's scales are often float16, even in a float32 model."""
    layer, x = QuantizedLinear("GPTQ", 128, 40, torch.float16), torch.eye(128)[:9]

    def fn(x):
        return F.linear(x, layer.weights(layer, torch.float16).float())

    activity = watch(torch.compile(fn, backend=backend), x)
    assert torch.equal(activity.result, fn(x))
    assert activity.contractions == ["dvm::matmul"]


@pytest.mark.parametrize("name", ["halves", "AWQ"])
def test_training_an_adapter_beside_quantized_weights(backend, name):
    layer, adapter = QuantizedLinear(name, 128, 128), nn.Linear(128, 128)

    def loss(x):
        return layer(adapter(x) + layer(x)).square().mean()

    x, compiled = torch.randn(40, 128), torch.compile(loss, backend=backend)
    activity = watch(lambda: torch.autograd.grad(compiled(x), adapter.weight))
    torch.testing.assert_close(
        activity.result, torch.autograd.grad(loss(x), adapter.weight), rtol=1e-4, atol=1e-4
    )
    assert activity.contractions


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("rows", "dtype"), [(1, torch.float32), (30, torch.float32), (4, torch.bfloat16)])
def test_torchs_packed_operators(backend, bits, rows, dtype):
    layer, x = PackedLinear(bits, 256, 80, dtype), torch.randn(rows, 256, dtype=dtype)
    compiled = torch.compile(layer, backend=backend)
    slack = 1e-4 if dtype == torch.float32 else 2e-2
    torch.testing.assert_close(compiled(x), layer(x), rtol=slack, atol=slack)
    activity = watch(compiled, x)
    assert (activity.contractions, activity.aten) == (["dvm::matmul"], set())


@pytest.mark.parametrize(
    ("weights", "reason"),
    [
        (
            lambda w, s: (w.view(40, 8, 16) * s[..., None]).flatten(1),
            "its groups of 16 are no multiple of 32",
        ),
        (lambda w, s: w / s[:, :1], "its weights come from div, which is no part of a known format"),
        (lambda w, s: s[0][w.long() & 7], "its weights come from index, which is no part of a known format"),
    ],
)
def test_explain_says_why_a_matmul_reads_no_codes(weights, reason):
    args = torch.randn(40, 128), torch.ones(40, 128, dtype=torch.int8), torch.rand(40, 8)
    assert notes(lambda x, w, s: F.linear(x, weights(w, s)), *args) == [f"not read as quantized: {reason}"]
    assert reason in str(dvm_fusion.explain(lambda x, w, s: F.linear(x, weights(w, s)), *args))
