"""Batch norms, skip connections and clamps that a contraction applies to its sums in registers."""

import copy
import math
import random

import pytest
import torch
from torch import nn

from dvm_fusion import _loader
from dvm_fusion._targets.host.output_stage import as_output_stage
from tests.harness.compilers import assert_same_bits, threads, watch

pytestmark = pytest.mark.usefixtures("our_contractions")
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
# Each is the input channels, the output channels, the kernel size, the groups and the images' sizes.
LAYERS = {
    "pointwise": (24, 144, 1, 1, (2, 9, 11)),
    "ragged": (40, 27, 1, 1, (1, 13, 5)),
    "few pixels": (200, 330, 1, 1, (1, 3, 3)),
    "single pixels": (8, 70, 1, 1, (2, 1, 1)),
    "narrow groups": (24, 24, 3, 12, (1, 7, 9)),
    "long sum": (1300, 80, 1, 1, (1, 8, 9)),
    "windows": (32, 48, 5, 1, (2, 7, 8)),
    "groups": (64, 96, 3, 2, (2, 6, 5)),
    "winograd": (40, 72, 3, 1, (2, 15, 18)),
    "depthwise": (48, 48, 3, 48, (2, 9, 19)),
    "wide depthwise": (608, 608, 5, 608, (1, 6, 6)),
    "stem": (3, 32, 3, 1, (2, 9, 21)),
}


class Block(nn.Module):
    def __init__(self, layer, norm, has_residual, activation):
        super().__init__()
        inputs, outputs, size, groups, _ = LAYERS[layer]
        self.convolution = nn.Conv2d(inputs, outputs, size, padding=size // 2, groups=groups)
        self.norm, self.has_residual, self.activation = norm(outputs), has_residual, activation
        for vector in (*self.norm.parameters(), *filter(torch.is_floating_point, self.norm.buffers())):
            vector.data.uniform_(0.5, 1.5)

    def forward(self, x, residual):
        y = self.norm(self.convolution(x))
        return self.activation(residual + y if self.has_residual else y)


def operands(layer, dtype):
    inputs, outputs, _, _, (images, *sizes) = LAYERS[layer]
    return [torch.randn(images, *sizes, count).to(dtype).movedim(-1, 1) for count in (inputs, outputs)]


@pytest.fixture
def stages(monkeypatch):
    """What each epilogue that was loaded has been taken for."""
    found = []
    monkeypatch.setattr(
        _loader, "as_output_stage", lambda *args: found.append(as_output_stage(*args)) or found[-1]
    )
    with torch.no_grad():
        yield found


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layer", LAYERS)
def test_each_kernel_rounds_once_on_any_number_of_threads(backend, stages, layer, dtype):
    rng = random.Random(f"{layer} {dtype}")
    for has_residual in (True, False):
        norm = rng.choice([nn.BatchNorm2d, lambda count: nn.BatchNorm2d(count, affine=False), nn.Identity])
        activation = rng.choice([nn.ReLU(), nn.ReLU6(), nn.Hardtanh(-0.5, 0.25)])
        block = Block(layer, nn.BatchNorm2d if has_residual else norm, has_residual, activation)
        block, args = block.eval().to(dtype), operands(layer, dtype)
        exact = copy.deepcopy(block).double()(*(x.double() for x in args))
        compiled = torch.compile(block, backend=backend)
        compiled(*args)
        with threads(1):
            activity = watch(compiled, *args)
        assert len(activity.contractions) == 1
        assert stages[-1] is not None
        # An epilogue on the VM would start from rounded sums, and miss this bound in half precision.
        torch.testing.assert_close(
            activity.result.double(), exact, rtol=torch.finfo(dtype).eps / 2, atol=2e-5
        )
        for count in (2, 7):
            with threads(count):
                assert_same_bits(compiled(*args), activity.result)


@pytest.mark.parametrize("freezing", [False, True])
@pytest.mark.parametrize("layer", ["pointwise", "winograd", "depthwise"])
def test_nan_and_infinity_go_through_as_in_eager(backend, stages, layer, freezing):
    block, (x, residual) = (
        Block(layer, nn.BatchNorm2d, True, nn.ReLU()).eval(),
        operands(layer, torch.float32),
    )
    x[0, 1, 2, 3], x[1, 0, 6, 6], residual[0, :3, 7, 7] = math.nan, math.inf, torch.tensor([0, 1, -1]) / 0
    activity = watch(torch.compile(block, backend=backend, options={"freezing": freezing}), x, residual)
    assert activity.contractions
    assert stages[-1].residual >= 0
    torch.testing.assert_close(activity.result, block(x, residual), equal_nan=True)


@pytest.mark.parametrize(
    "epilogue",
    [
        lambda y, other: (y + other).relu(),
        lambda y, other: y + other[:, :1],  # one value for each row
        lambda y, other: y * other[0, :1],  # one for all
        lambda y, other: y + other.flip(0),
        lambda y, other: y * other[-1] + other[len(y) // 2],  # vectors with an offset
        lambda y, other: y + other.view(y.size(1), -1)[:, 0],  # a vector with a stride
        lambda y, other: y + other.t().contiguous().t(),
        lambda y, other: other[0] - y,
        lambda y, other: (y + other.half()).clamp(max=0.5).clamp(min=0.75),
        lambda y, other: y.clamp(1, -1),
        lambda y, other: y.clamp(math.nan, 1),
        lambda y, other: (y * (other[0] > 0)).relu(),
        lambda y, other: (y.relu(), y),
    ],
)
@pytest.mark.parametrize(("rows", "columns"), [(48, 48), (1, 48), (48, 1)])
def test_epilogues_that_only_resemble_a_stage(backend, stages, epilogue, rows, columns):
    def fn(x, weights, other):
        return epilogue(x @ weights, other)

    args = torch.randn(rows, 20), torch.randn(20, columns), torch.randn(rows, columns)
    activity = watch(torch.compile(fn, backend=backend), *args)
    assert activity.contractions
    torch.testing.assert_close(activity.result, fn(*args), equal_nan=True)
