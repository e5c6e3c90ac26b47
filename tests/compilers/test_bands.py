"""Layers that run together over bands of rows give what they give one after the other."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dvm_fusion._planning import bands
from tests.harness.compilers import assert_same_bits, threads, watch, without_dynamo
from tests.harness.model_checks import assert_each_close
from tests.harness.quantized import StaticLayer, requantized

pytestmark = pytest.mark.usefixtures("our_contractions")
# Bands are used only for images that do not fit into the threads' caches.
WIDTH = 301 * max(torch.cpu.get_capabilities().get("l2_cache_size", 0) >> 20, 1)


@pytest.fixture(autouse=True)
def _inference_on_two_threads():
    with torch.no_grad(), threads(2):
        yield


def images(count, channels, height, dtype=torch.float32):
    return torch.randn(count, height, WIDTH, channels, dtype=dtype).movedim(-1, 1)


def normalized(convolution, *activation):
    norm = nn.BatchNorm2d(convolution.out_channels)
    for statistic in (norm.running_mean, norm.running_var, norm.weight, norm.bias):
        statistic.uniform_(0.5, 1.5)
    return nn.Sequential(convolution, norm, *activation).eval()


class InvertedResidual(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            normalized(nn.Conv2d(16, 64, 1), nn.ReLU6()),
            normalized(nn.Conv2d(64, 64, 3, padding=1, groups=64), nn.SiLU()),
            normalized(nn.Conv2d(64, 16, 1)),
        )

    def forward(self, x):
        return x + self.layers(x)


def run(backend, fn, *args, **settings):
    compiled = torch.compile(fn, backend=backend, fullgraph=True, **settings)
    compiled(*args)
    return watch(compiled, *args)


@pytest.mark.parametrize("freezing", [False, True])
def test_inverted_residuals(backend, freezing):
    model = nn.Sequential(
        normalized(nn.Conv2d(3, 16, 3, 2, 1), nn.ReLU()), InvertedResidual(), InvertedResidual()
    )
    x = torch.randn(2, 3, 70, 2 * WIDTH)
    activity = run(backend, model, x, options={"freezing": freezing})
    assert_each_close(activity.result, model(x))
    assert (activity.bands, len(activity.contractions), activity.aten) == (2, 7, set())


def test_other_sizes_and_threads_give_the_same_bits(backend):
    model, x = InvertedResidual(), images(3, 16, 50)
    compiled = torch.compile(model, backend=backend, dynamic=True)
    whole = compiled(x)
    for count, rows, is_banded in [(1, 50, 1), (3, 50, 1), (64, 50, 0), (2, 5, 0), (2, 37, 1)]:
        part = x[:, :, :rows].contiguous(memory_format=torch.channels_last)
        with threads(count):
            compiled(part)
            activity = watch(compiled, part)
        assert activity.bands == is_banded
        assert_same_bits(activity.result[:, :, : rows - 1], whole[:, :, : rows - 1])


def test_a_value_that_is_needed_again_stays_whole(backend):
    block = InvertedResidual().layers

    def fn(x):
        expanded = block[0](x)
        return block[2](block[1](expanded)), expanded

    activity = run(backend, fn, x := images(1, 16, 64))
    assert_each_close(activity.result, fn(x))
    assert activity.bands == 1


def test_the_first_layers_images_may_be_updated_by_the_last(backend):
    block = InvertedResidual().layers
    x = images(1, 16, 64)
    compiled, got = torch.compile(lambda x: x.add_(block(x)), backend=backend), x.clone()
    assert len(watch(compiled, got).contractions) == 3
    assert_each_close(got, x + block(x))


def test_an_index_out_of_range_in_a_layers_epilogue_is_reported(backend):
    block, table = InvertedResidual().layers, torch.randn(9)

    def fn(x, index):
        return block[1](block[0](x) + table[index]).relu()

    x, index = images(1, 16, 64), torch.zeros(1, 64, WIDTH, 64, dtype=torch.long).movedim(-1, 1)
    compiled = torch.compile(fn, backend=backend)
    compiled(x, index)
    assert watch(compiled, x, index).bands == 1
    index[0, 3, 60, 5] = 9
    with pytest.raises(IndexError, match="index 9 is out of range"):
        compiled(x, index)


def test_int8_layers_run_one_after_the_other(backend):
    first, second = StaticLayer(F.conv2d, 64, 16, 1, 1), StaticLayer(F.conv2d, 16, 64, 3, 3, padding=1)

    def fn(x):
        return requantized(
            second(requantized(first(requantized(x, 1 / 16, 128)).relu(), 1 / 32, 0)), 1 / 8, 120
        )

    activity = run(backend, fn, x := images(1, 16, 64))
    assert_same_bits(activity.result, fn(x))
    assert (activity.bands, activity.contractions) == (0, ["dvm::convolution"] * 2)


def random_layer(rng, channels, is_first):
    """Returns it with its output channels. Only the first keeps the size, so that some image is large."""
    size, outputs = rng.choice([1, 2, 3, 3, 3, 5]), 48 if is_first else rng.choice([2, 16, 24, 48])
    stride, dilation = 1 if is_first else rng.choice([1, 1, 2, 3]), rng.choice([1, 1, 1, 2])
    kind = "dense" if is_first else rng.choice(["dense", "dense", "depthwise", "groups", "max", "average"])
    if kind in ("max", "average"):
        pool = nn.MaxPool2d if kind == "max" else nn.AvgPool2d
        return pool(size, stride, rng.choice([0, size // 2]), ceil_mode=rng.random() < 0.5), channels
    groups, outputs = {"dense": (1, outputs), "groups": (2, outputs), "depthwise": (channels, channels)}[kind]
    layer = nn.Conv2d(channels, outputs, size, stride, rng.choice([0, 1, 4]), dilation, groups)
    before = [nn.ZeroPad2d((0, 1, 0, 1))] * (rng.random() < 0.2)
    return nn.Sequential(*before, layer, *[nn.ReLU()] * (rng.random() < 0.7)), outputs


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 5))])
def test_random_chains(monkeypatch, seed, dtype):
    rng, banded = random.Random(f"{seed} {dtype}"), 0
    monkeypatch.setattr(bands, "MOST_WORK", 1 << 30)
    monkeypatch.setattr(bands, "SMALLEST_IMAGES", 0)
    for _ in range(12):
        x = images(rng.choice([1, 1, 2]), channels := rng.choice([3, 16]), rng.choice([77, 90]), dtype)
        x[0, 0, rng.randrange(77), 5] = torch.inf
        model = nn.Sequential()
        for at in range(rng.choice([2, 3, 4])):
            layer, channels = random_layer(rng, channels, not at)
            model.append(layer.to(dtype))
        weights = dict(model.named_parameters())

        def fn(x, *given, model=model, weights=weights):
            return torch.func.functional_call(model, dict(zip(weights, given, strict=True)), x)

        compiled = without_dynamo(fn, "dvm")
        with threads(64):
            in_turn = watch(compiled, x, *weights.values())
        activity = watch(compiled, x, *weights.values())
        assert not in_turn.bands
        assert_same_bits(activity.result, in_turn.result)
        banded += activity.bands
    assert banded >= 8
