"""int8 times int8: `_int_mm`, dynamic quantization, and PT2E's static graphs."""

import math
from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import dvm_fusion
from dvm_fusion._checking import checker
from tests.harness.compilers import assert_same_call, copied, watch
from tests.harness.contractions import steps_of
from tests.harness.processes import run_python
from tests.harness.quantized import MODELS, DynamicLinear, StaticLayer, StaticNet, requantized

pytestmark = pytest.mark.usefixtures("our_contractions")
OPS = torch.ops.quantized_decomposed


@pytest.mark.parametrize("is_transposed", [False, True])
def test_int_mm_is_exact(backend, is_transposed):
    """The expected sums are made in int64, since torch's own may saturate on some processors."""
    compiled = torch.compile(lambda a, b: torch._int_mm(a, b) + 1, backend=backend, dynamic=True)
    for m, k, n in [(2, 700, 90), (70, 33, 5), (200, 2100, 130), (1, 64, 40), (5, 0, 7)]:
        a, b = (torch.randint(-256, 256, shape).clamp(-128, 127).to(torch.int8) for shape in [(m, k), (k, n)])
        activity = watch(compiled, a, b.t().contiguous().t() if is_transposed else b)
        assert torch.equal(activity.result, (a.long() @ b.long() + 1).int())
        assert activity.contractions == ["dvm::matmul"]


@pytest.mark.parametrize("freezing", [False, True])
@pytest.mark.parametrize("rows", [1, 12, 100])
def test_layers_of_one_input_quantize_it_once(backend, freezing, rows):
    layers, x = nn.ModuleList(DynamicLinear(96, n) for n in (200, 200)), torch.randn(rows, 96)

    def gated(x):
        return layers[0](x).relu() * layers[1](x)

    compiled = torch.compile(gated, backend=backend, options={"freezing": freezing})
    for _ in range(2):
        torch.testing.assert_close(compiled(x), gated(x))
    assert steps_of(compiled, x) == Counter(alone=1, matmul=1, inside=1)


def test_equal_results_stay_apart(backend):
    def fn(a, b):
        return torch._int_mm(a + 1, b) * 2, a + 1, a + 1, (a - 1).t(), (a - 1).t()

    args = torch.ones(40, 40, dtype=torch.int8), torch.ones(40, 40, dtype=torch.int8)
    assert_same_call(torch.compile(fn, backend=backend), fn, lambda: copied(args))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8])
@pytest.mark.parametrize("source", [torch.float32, torch.bfloat16])
def test_quantize_and_dequantize_give_eagers_bits(backend, dtype, source):
    bounds = torch.iinfo(dtype).min + 1, torch.iinfo(dtype).max, dtype

    def fn(x, scales, zero_points):
        of_tensor = scales[:1], zero_points[:1]
        codes = [
            OPS.quantize_per_tensor(x, 0.0371, 11, *bounds),
            OPS.quantize_per_tensor.tensor(x, *of_tensor, *bounds),
            OPS.quantize_per_channel(x, scales, zero_points, 0, *bounds),
        ]
        return (
            *codes,
            OPS.dequantize_per_tensor(codes[0], 0.0371, 11, *bounds),
            OPS.dequantize_per_tensor.tensor(codes[1], *of_tensor, *bounds),
            OPS.dequantize_per_channel(codes[2], scales, zero_points, 0, *bounds),
        )

    x = torch.randn(7, 3000).to(source) * 3
    x[0, :4] = torch.tensor([math.inf, -math.inf, 0.0371 / 2, 1e30])
    args = x, torch.rand(7) / 9 + 0.01, torch.randint(1, 100, (7,))
    compiled = torch.compile(fn, backend=backend, dynamic=False)
    torch.testing.assert_close(compiled(*args), fn(*args), rtol=0, atol=0)
    assert not watch(compiled, *args).aten


@pytest.mark.parametrize("freezing", [False, True])
@pytest.mark.parametrize(("dtype", "is_symmetric"), [(torch.uint8, True), (torch.int8, False)])
def test_static_net_stays_in_int8(backend, freezing, dtype, is_symmetric):
    net = StaticNet(dtype, is_symmetric)
    compiled = torch.compile(net, backend=backend, options={"freezing": freezing}, fullgraph=True)
    for batch in (1, 3, 2):
        x = torch.randn(batch, 3, 34, 34)
        torch.testing.assert_close(compiled(x), net(x), rtol=0, atol=0, check_stride=True)
    assert not watch(compiled, x).aten
    if backend == "dvm":
        kernels = dvm_fusion.explain(net, x).kernels
        integers, reads = "int8 times int8, summed in int32", "int8 images, dequantized as they are read"
        assert [kernel.quantization for kernel in kernels if kernel.name.startswith("dvm::")] == [
            "not in int8: it has groups, or fewer than 8 channels",
            *[reads, integers] * 3,
        ]


def test_static_convolution_of_one_dimension_after_padding_by_hand(backend):
    layer = StaticLayer(F.conv1d, 20, 16, 3, stride=2)

    def fn(x):
        codes = F.pad(OPS.quantize_per_tensor(x, 1 / 32, 100, 0, 255, torch.uint8), (2, 1))
        return layer(OPS.dequantize_per_tensor(codes, 1 / 32, 100, 0, 255, torch.uint8)), layer(
            requantized(x, 1 / 8, 0)
        )

    x = torch.randn(2, 16, 50)
    activity = watch(torch.compile(fn, backend=backend), x)
    torch.testing.assert_close(activity.result, fn(x), rtol=0, atol=0, check_stride=True)
    assert activity.contractions == ["dvm::convolution"] * 2


@pytest.mark.parametrize("name", MODELS)
def test_check_passes_quantized_steps(backend, name, tmp_path):
    (model, x), folder = MODELS[name](), tmp_path / "failures"
    activity = watch(torch.compile(model, backend=backend, options={"check": folder, "freezing": True}), x)
    torch.testing.assert_close(activity.result, model(x), rtol=1e-4, atol=1e-4)
    assert activity.contractions
    assert not folder.exists()


@pytest.mark.slow
def test_a_failed_check_writes_a_test_that_holds_the_quantized_step(tmp_path, monkeypatch, fresh_compiler):
    def pooled(codes):
        return F.avg_pool2d(OPS.dequantize_per_tensor(codes, 0.5, 3, 0, 255, torch.uint8), 2)

    monkeypatch.setattr(checker, "first_difference", lambda *_: "it differs")
    for fn, x in (MODELS["e4m3"](), (pooled, torch.ones(1, 8, 4, 4, dtype=torch.uint8))):
        with pytest.raises(dvm_fusion.AccuracyError, match="To repeat it, run") as failure:
            torch.compile(fn, backend="dvm", options={"check": tmp_path})(x)
        run_python(str(failure.value).rpartition("run ")[2])
