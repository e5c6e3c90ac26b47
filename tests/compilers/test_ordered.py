"""Scans, scatters and stacked launches, under any backend."""

import copy
import functools
import itertools

import pytest
import torch
import torch.nn.functional as F

from tests.harness.compilers import assert_same_bits, check, watch, with_threads
from tests.harness.model_checks import assert_each_close


def assert_eagers_bits(backend, fn, *args, kernels=None, dynamic=None):
    """Eager on one thread goes through the elements in order."""
    compiled = torch.compile(fn, backend=backend, fullgraph=True, dynamic=dynamic)
    for count in (1, 3):
        assert_same_bits(with_threads(count, compiled, *args), with_threads(1, fn, *args))
    activity = with_threads(3, functools.partial(watch, compiled), *args)
    assert not activity.aten
    assert len(activity.kernels) == kernels if kernels else activity.kernels


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_scans_give_eagers_bits(backend, dim):
    def fn(x, y):
        z = x * y
        return z.cumsum(dim) + 1, (z / 64 + 1).cumprod(dim), *x.round().cummax(dim), *y.round().cummin(dim)

    x, y = torch.randn(7, 41, 1100), torch.randn(1100, 7, 41).permute(1, 2, 0)
    x[3, 20, 500] = y[2, 5, 9] = torch.nan
    assert_eagers_bits(backend, fn, x, y, kernels=1, dynamic=dim == 1)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.t().flatten().cumsum(0),
        lambda x: x.flip(1).cumsum(1).flip(1),
        lambda x: x.cumsum(0).cumsum(1),
        lambda x: (x > 0).cumsum(1) - 1,
        lambda x: x[:, :1].expand(300, 700).cumsum(1),
        lambda x: (y := (x - x.amax(1, keepdim=True)).cumsum(1)) - y.amin(1, keepdim=True),
        lambda x: x.cumsum_(1) + 1,
    ],
)
def test_scan_among_other_ops(backend, fn):
    assert_eagers_bits(backend, fn, torch.randn(300, 700))


SCATTERS = {
    "index_add of rows": lambda x, y, rows, index: x.index_add(0, rows, y),
    "index_add of columns": lambda x, y, rows, index: (
        x.t().contiguous().index_add(1, rows, y.t().contiguous())
    ),
    "index_put": lambda x, y, rows, index: x.index_put((rows - 50,), y, accumulate=True),
    "two indices": lambda x, y, rows, index: x.index_put((rows[:, None], index), y, accumulate=True),
    "transposed values": lambda x, y, rows, index: x[0].index_put(
        (index.t().contiguous(),), y.t().contiguous(), accumulate=True
    ),
    "scatter_add": lambda x, y, rows, index: x.scatter_add(0, index, y * 2).relu(),
    "scatter along rows": lambda x, y, rows, index: y.scatter(1, index, y + 1),
    "one after the other": lambda x, y, rows, index: (z := x.index_add(0, rows, y)).index_add(
        0, rows, z[rows]
    ),
    "into an input": lambda x, y, rows, index: x.index_put_((rows,), y, accumulate=True) * 2,
}


@pytest.mark.parametrize("name", SCATTERS)
def test_scatters_go_in_eagers_order(backend, name):
    """Each element is hit many times."""
    args = (
        torch.randn(50, 600),
        torch.randn(400, 600),
        torch.randint(50, (400,)),
        torch.randint(50, (400, 600)),
    )
    assert_eagers_bits(backend, SCATTERS[name], *args, dynamic=name.startswith("index_add"))


@pytest.mark.parametrize("wrong", [-1, 5, 2**40])
def test_scatter_out_of_range_raises(backend, wrong):
    compiled = torch.compile(lambda x, rows: x.index_add(0, rows, x[:2]), backend=backend)
    assert watch(compiled, torch.ones(5, 40), torch.tensor([0, 4])).kernels
    with pytest.raises(IndexError, match=f"index {wrong} is out of range for a dimension of size 5"):
        compiled(torch.ones(5, 40), torch.tensor([0, wrong]))


def test_assignment_through_a_mask(backend):
    def fn(x):
        y = x * 2
        y[y > 1] = 0
        y[:, x[0] < 0] = x[1, 1]
        return y

    check(backend, fn, (torch.randn(6, 40),), kernels=1)


IDS = torch.tensor([[0, 3, 3, 1], [3, 5, 1, 0]])
TRAINED = {
    "embedding": lambda x: F.embedding(IDS, x[0, 0], padding_idx=1),
    "embedding by frequency": lambda x: F.embedding(IDS, x[0, 0], scale_grad_by_freq=True),
    "group norm": lambda x: F.group_norm(x, 2, x[0, :, 0, 0], x[1, :, 0, 0]),
    "triangles": lambda x: x.tril(1) * x.triu(-2),
    "nearest": lambda x: F.interpolate(x, scale_factor=2),
}


@pytest.mark.parametrize("name", TRAINED)
def test_forward_and_backward_need_no_aten(backend, name):
    fn, x = TRAINED[name], torch.randn(2, 4, 6, 40, requires_grad=True)
    compiled, weights = torch.compile(fn, backend=backend), torch.randn_like(fn(x))

    def step(function):
        return (y := function(x)), torch.autograd.grad(y, x, weights)

    assert_each_close(step(compiled), step(fn))
    activity = watch(step, compiled)
    assert len(activity.kernels) >= 2
    assert not activity.aten


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear"])
def test_upsampling_in_inference_mode(backend, mode):
    with torch.inference_mode():
        check(
            backend,
            lambda x: F.interpolate(x, scale_factor=1.5, mode=mode).relu(),
            (torch.randn(2, 3, 6, 40),),
        )


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (torch.optim.AdamW, {}),
        pytest.param(torch.optim.Adam, {"foreach": True, "amsgrad": True}, marks=pytest.mark.slow),
        (torch.optim.SGD, {"momentum": 0.9}),
    ],
)
def test_optimizer_step_is_one_launch(backend, kind, settings):
    sizes = [(3,), (70, 900), (40, 40), (), (40, 40), (1,), (300, 500), (5, 2, 3)]
    theirs = [torch.randn(size, requires_grad=True) for size in sizes]
    ours = copy.deepcopy(theirs)
    step, reference = (kind(each, lr=0.01, **settings).step for each in (ours, theirs))
    step = torch.compile(step, backend=backend)
    for _ in range(4):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = b.grad = torch.randn_like(a)
        activity = watch(step)
        reference()
    assert_each_close(ours, theirs)
    assert (len(activity.kernels), activity.aten) == (1, set())


def test_updates_that_depend_on_each_other_are_not_stacked(backend):
    def fn(*tensors):
        for earlier, later in itertools.pairwise(tensors):
            later.add_(earlier[: len(later)].flip(0))

    check(backend, fn, tuple(torch.randn(90_000 - n) for n in range(7)))


def test_error_in_a_stack_is_raised(backend):
    def fn(xs, ys):
        for x, y in zip(xs, ys, strict=True):
            x //= y

    compiled = torch.compile(fn, backend=backend)
    xs, ys = ([torch.full((n,), value) for n in range(2, 8)] for value in (64, 2))
    assert watch(compiled, xs, ys).kernels
    ys[3][1] = 0
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled(xs, ys)
