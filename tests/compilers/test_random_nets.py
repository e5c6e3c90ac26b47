"""Seeded random convolutional nets, whose layouts are chosen across layers and from forward to backward."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map

from tests.harness.compilers import significant_strides, speed_up, watch
from tests.harness.model_checks import assert_each_close

pytestmark = pytest.mark.usefixtures("our_contractions")

# These have no kink, at which rounding would decide a gradient. Each may also take an earlier value.
FUNCTIONS = [
    lambda x, _: F.silu(x),
    lambda x, _: x.tanh() * x,
    lambda x, earlier: x + earlier if earlier.shape == x.shape else x * 2,
    lambda x, earlier: torch.cat([earlier, x], 1) if earlier.shape[2:] == x.shape[2:] else x,
    lambda x, _: x * x.mean((2, 3), keepdim=True).sigmoid(),
    lambda x, _: F.max_pool2d(x + torch.rand(x.shape), 3, 2, 1),
    lambda x, _: F.avg_pool2d(x, 2, ceil_mode=True),
    lambda x, _: F.adaptive_avg_pool2d(x, 4),
    lambda x, _: F.interpolate(x, scale_factor=2.0),
    lambda x, _: F.interpolate(x, (9, 7), mode="bilinear"),
    lambda x, _: F.pad(x, (0, 1, 1, 0)),
    lambda x, _: F.layer_norm(x.permute(0, 2, 3, 1), x.shape[1:2]).permute(0, 3, 1, 2),
    lambda x, _: x.flatten(2).softmax(-1).view(x.shape) * 9,
    lambda x, _: x[:, : x.size(1) // 2 + 1].mT,
    lambda x, _: F.pixel_shuffle(x, 2) if x.size(1) % 4 == 0 else x,
]


def random_layer(rng, x):
    inputs, outputs, size = x.size(1), rng.choice([3, 16, 24, 40]), rng.choice([1, 3, 3, 3, 5])
    return rng.choice(
        [
            *[nn.Conv2d(inputs, outputs, size, rng.choice([1, 1, 2]), size // 2)] * 12,
            nn.Conv2d(inputs, inputs, 3, rng.choice([1, 2]), 1, groups=inputs),
            nn.ConvTranspose2d(inputs, outputs, rng.choice([2, 3, 4]), 2),
            nn.GroupNorm(rng.choice([1, 1 + (inputs % 2 == 0)]), inputs),
            *[nn.BatchNorm2d(inputs, eps=0.1)] * 4,
            *FUNCTIONS,
        ]
    )


class RandomNet(nn.Module):
    def __init__(self, rng, x):
        super().__init__()
        self.steps, values = [], [x]
        for number in range(rng.randint(4, 8)):
            layer = random_layer(rng, values[-1]) if number else nn.Conv2d(x.size(1), 16, 3, padding=1)
            self.steps.append((f"layer{number}", rng.randrange(len(values))))
            setattr(self, f"layer{number}", layer)
            values.append(self.step(*self.steps[-1], values))
        self.also_returned = rng.randrange(1, len(values))

    def step(self, name, earlier, values):
        layer = getattr(self, name)
        return layer(values[-1]) if isinstance(layer, nn.Module) else layer(values[-1], values[earlier])

    def forward(self, x):
        values = [x]
        for name, earlier in self.steps:
            values.append(self.step(name, earlier, values))
        return values[-1], values[self.also_returned]


def check_random_net(backend, seed):
    rng, _ = random.Random(seed), torch.manual_seed(seed)
    order = rng.choice([torch.contiguous_format] * 3 + [torch.channels_last])
    x = torch.randn(rng.choice([2, 3]), rng.choice([3, 16]), *rng.choices([8, 12, 17], k=2)).to(
        memory_format=order
    )
    model, trains = RandomNet(rng, x), rng.random() < 0.7
    model.train(trains)
    print(seed, model, trains)

    def run(x, wrap=lambda model: model, learns=trains):
        torch.manual_seed(0)
        own, x = copy.deepcopy(model).to(x.dtype).requires_grad_(learns), x.detach().requires_grad_(trains)
        results, leaves = wrap(own)(x), [x, *(own.parameters() if learns else ())]
        weights = [torch.empty_like(y).copy_(torch.arange(y.numel()).view(y.shape).cos()) for y in results]
        gradients = torch.autograd.grad(results, leaves, weights) if trains else ()
        return [*results, *gradients[:1]], torch.cat([each.flatten() for each in (x, *gradients[1:])])

    torch.compiler.reset()
    options = {"freezing": rng.random() < 0.5}
    activity = watch(run, x, lambda model: speed_up(model, backend, options=options))
    # oneDNN's gradient of some strided 1 x 1 filters is wrong, or never ends, so eager gives only the
    # strides.
    exact, eager = tree_map(torch.Tensor.float, run(x.double())), run(x, learns=False)[0]
    assert_each_close(activity.result, exact)
    assert [*map(significant_strides, activity.result[0])] == [*map(significant_strides, eager)]
    assert activity.contractions


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(n, marks=pytest.mark.slow) for n in range(6, 40))]
)
def test_random_nets(backend, seed):
    check_random_net(backend, seed)
