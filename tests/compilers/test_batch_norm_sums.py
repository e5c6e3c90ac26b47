"""A large channels-last batch norm in train mode, whose partial sums are epilogues of convolutions."""

import copy
import math

import pytest
import torch
from torch import nn

from dvm_fusion._entry import pipeline
from tests.harness.compilers import assert_same_bits, threads, watch
from tests.harness.model_checks import assert_each_close

pytestmark = pytest.mark.usefixtures("our_contractions")


class Bottleneck(nn.Module):
    def __init__(self, channels, size):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(24, channels, size, padding=size // 2, bias=False),
            nn.BatchNorm2d(channels),
            nn.Tanh(),
            nn.Conv2d(channels, 24, size, padding=size // 2),
        )

    def forward(self, x):
        return self.layers(x) + x


def step(forward, model, x):
    """Returns the result, the running statistics and the gradients."""
    model.layers[1].reset_running_stats()
    y = forward(x)
    gradients = torch.autograd.grad(y, list(model.parameters()), x.cos())
    return [y.detach(), *(buffer.clone() for buffer in model.buffers()), *gradients]


@pytest.fixture
def reducing_epilogues(monkeypatch):
    found, join = [], pipeline.join_neighbours

    def spy(*args, **kwargs):
        plan = join(*args, **kwargs)
        epilogues = filter(None, (getattr(each, "epilogue", None) for each in plan.steps))
        found.extend(each for each in epilogues if any(axis.reduced for axis in each.kernel.axes))
        return plan

    monkeypatch.setattr(pipeline, "join_neighbours", spy)
    return found


@pytest.mark.parametrize(
    ("channels", "size", "shape"),
    [
        (72, 1, (4, 24, 33, 29)),
        (600, 1, (10, 24, 7, 7)),
        (80, 3, (3, 24, 37, 30)),
        (200, 3, (12, 24, 11, 11)),
        (70, 5, (2, 24, 45, 43)),
    ],
)
def test_a_step_has_the_same_bits_with_and_without_epilogues(
    backend, reducing_epilogues, channels, size, shape
):
    model, x = Bottleneck(channels, size), torch.randn(shape)
    wide, compiled = copy.deepcopy(model).double(), torch.compile(model, backend=backend)
    with threads(1):
        got = step(compiled, model, x)
    assert len(reducing_epilogues) == 2
    assert_each_close(got, step(wide, wide, x.double()))
    # Many threads would not each get some groups of rows, so the kernels then run by themselves.
    for count in (2, 3, 64):
        with threads(count):
            assert_same_bits(step(compiled, model, x), got)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_far_from_zero_and_beside_an_infinity(backend, dtype):
    norm, x = nn.BatchNorm2d(48), torch.randn(4, 48, 40, 40) + torch.logspace(0, 2, 48)[:, None, None]
    x[1, 3, 5, 5], x[2, 7, 0, 0] = math.inf, math.nan
    x, wide = x.to(dtype, memory_format=torch.channels_last), copy.deepcopy(norm).double()
    activity = watch(torch.compile(norm, backend=backend), x)
    assert len(activity.kernels) >= 3
    exact = wide(x.double())
    torch.testing.assert_close(
        activity.result.double(), exact, rtol=torch.finfo(dtype).eps, atol=2e-5, equal_nan=True
    )
    torch.testing.assert_close(norm.running_var, wide.running_var.float(), equal_nan=True)


def test_other_sizes_use_the_same_graph(backend):
    model = Bottleneck(40, 1)
    compiled = torch.compile(model, backend=backend, dynamic=True)
    for shape in [(3, 24, 20, 21), (2, 24, 2, 3), (2, 24, 3, 700)]:
        x = torch.randn(shape)
        step(compiled, model, x)
        activity = watch(step, compiled, model, x)
        assert activity.contractions
        assert_each_close(activity.result, step(model, model, x))
