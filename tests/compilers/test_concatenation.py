"""A part of a concatenation is made in its place in the whole, wherever nothing could tell the difference."""

import random

import pytest
import torch
import torch.nn.functional as F

from tests.harness.compilers import assert_same_call, copied, watch, without_dynamo

pytestmark = pytest.mark.usefixtures("our_contractions")
ORDERS = [torch.contiguous_format, torch.channels_last]


def operands(order=torch.channels_last, count=2):
    """Small whole numbers keep every sum exact."""
    return torch.randint(-2, 3, (count, 16, 8, 12)).float().contiguous(memory_format=order), torch.randint(
        -1, 2, (16, 16, 1, 1)
    ).float()


def skip_connection(x, filters):
    skip = F.conv2d(x, filters).relu()
    return skip, F.interpolate(F.max_pool2d(skip, 2), scale_factor=2, mode="bilinear")


def launches(compiled, fn, *args):
    """Holds it to eager, and gives the names of its kernels."""
    assert_same_call(compiled, fn, lambda: copied(args))
    activity = watch(compiled, *copied(args))
    assert activity.contractions
    return activity.kernels


@pytest.mark.parametrize("order", ORDERS)
def test_a_skip_connection_is_not_copied(backend, order):
    def fn(x, filters):
        return F.conv2d(torch.cat(skip_connection(x, filters), 1), filters.view(8, 32, 1, 1)).sum((2, 3))

    compiled = torch.compile(fn, backend=backend)
    # The second call compiles for any number of images.
    for count in (2, 3, 5):
        kernels = launches(compiled, fn, *operands(order, count))
        assert [name.rpartition("_")[2] for name in kernels] == ["relu", "sum"]


def changed_afterwards(skip, rest):
    whole = torch.cat([skip, rest], 1)
    return F.avg_pool2d(whole, 2), F.avg_pool2d(F.max_pool2d(whole, 1)[:, :16] + skip.mul_(2), 2)


USES = {
    "the whole is returned": lambda a, b: torch.cat([a, b], 1),
    "a part is returned too": lambda a, b: (torch.cat([a, b], 1), a),
    "a part is there twice": lambda a, b: torch.cat([a, b, a], 1),
    "two wholes": lambda a, b: (torch.cat([a, b], 1), torch.cat([b, a], 1)),
    "a whole in a whole": lambda a, b: torch.cat([c := torch.cat([a, b], 1), F.max_pool2d(c, 1)], 1),
    "a part is reshaped": lambda a, b: (
        torch.cat([a, b], 1),
        a.permute(0, 2, 3, 1).reshape(-1, 32) @ b[0, :, :2].reshape(32, 12),
    ),
    "a part is changed afterwards": changed_afterwards,
    "the whole is changed": lambda a, b: (torch.cat([a, b], 1).renorm_(1, 0, 64), F.max_pool2d(a, 2)),
    "some of the whole is replaced": lambda a, b: (
        torch.cat([a, b], 1).index_fill_(3, torch.tensor([1]), 7),
        F.max_pool2d(a, 2),
    ),
    **{f"along {dim}": lambda a, b, dim=dim: F.max_pool2d(torch.cat([a, b], dim), 2) for dim in (0, 2, 3)},
}


@pytest.mark.parametrize("use", USES)
def test_other_uses_of_the_parts_and_the_whole(backend, use):
    def fn(x, filters):
        return USES[use](*skip_connection(x, filters))

    launches(torch.compile(fn, backend=backend), fn, *operands())


STEPS = [
    lambda x, _, filters: F.conv2d(x, filters.repeat(1, x.size(1) // 16, 1, 1)).clamp(-4, 4),
    lambda x, y, filters: F.conv2d(x[:, :16], filters).clamp(-4, 4) + y[:, -16:],
    lambda x, *_: F.max_pool2d(x, 3, 1, 1),
    lambda x, *_: F.interpolate(F.max_pool2d(x, 2), scale_factor=2, mode="bilinear").round(),
    lambda x, *_: -x,
    *[lambda x, y, _: torch.cat([x, y], 1)] * 3,
]


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 6))])
def test_random_programs(seed):
    rng = random.Random(seed)
    for _ in range(15):
        program = [(rng.choice(STEPS), rng.randint(0, at), rng.randint(0, at)) for at in range(7)]

        def fn(x, filters, program=program):
            values = [F.conv2d(x, filters)]
            for step, first, second in program:
                values.append(step(values[first], values[second], filters))
            return tuple(F.avg_pool2d(value, 2) for value in values[-4:])

        args = operands(rng.choice(ORDERS))
        activity = watch(without_dynamo(fn, "dvm"), *args)
        torch.testing.assert_close(activity.result, fn(*args), rtol=0, atol=0)
        assert activity.contractions
