"""Programs that torch's own tracing gets wrong."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensor

from tests.harness.compilers import assert_same_call, check, copied, watch

# ---- Inputs that overlap


def update_then_read(x, y):
    x.add_(1)
    return x + y * 2


def views(first, second):
    memory = torch.arange(12.0)
    return memory[first : first + 4], memory[second : second + 4]


def two_tensors_of_one_array():
    array = np.arange(12, dtype=np.float32)
    return torch.from_numpy(array[:4]), torch.from_numpy(array[1:5])


PLACEMENTS = {
    "separate": lambda: (torch.arange(4.0), torch.arange(4.0)),
    "side by side": lambda: views(0, 4),
    "overlapping": lambda: views(0, 1),
    "overlapping elsewhere": lambda: views(5, 6),
    "overlapping the other way": lambda: views(2, 0),
    "the same memory": lambda: views(3, 3),
    "one array": two_tensors_of_one_array,
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("first", ["separate", "side by side", "overlapping", "one array"])
def test_updated_input_that_overlaps_another_in_any_call(backend, first, dynamic):
    compiled = torch.compile(update_then_read, backend=backend, dynamic=dynamic)
    assert_same_call(compiled, update_then_read, PLACEMENTS[first])
    assert watch(compiled, *PLACEMENTS["separate" if first == "one array" else first]()).kernels
    for make_args in PLACEMENTS.values():
        assert_same_call(compiled, update_then_read, make_args)


def test_updated_input_that_overlaps_in_training(backend):
    def gradient(fn, second):
        leaf = torch.arange(12.0, requires_grad=True)
        memory = leaf * 1
        return torch.autograd.grad(fn(memory[:4], (memory if second else leaf * 1)[1:5]).square().sum(), leaf)

    compiled = torch.compile(update_then_read, backend=backend)
    for overlaps in (False, True):
        torch.testing.assert_close(gradient(compiled, overlaps), gradient(update_then_read, overlaps))
    assert watch(gradient, compiled, False).kernels


# ---- Gradients

OVERLAPPING_RESULTS = {
    "unfold": lambda y: (y.unfold(0, 3, 1),),
    "as_strided": lambda y: (y.as_strided((3, 3), (1, 1)),),
    "pieces": lambda y: (y, *y.unfold(0, 3, 1).split(2)),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", OVERLAPPING_RESULTS)
def test_gradient_through_a_returned_view_whose_elements_overlap(backend, name, dynamic):
    def fn(x):
        return OVERLAPPING_RESULTS[name](x * 2)

    def gradient(fn):
        results = fn(x := torch.arange(6.0, requires_grad=True))
        return torch.autograd.grad(
            results, x, [torch.arange(r.numel()).view(r.shape) ** 2.0 for r in results]
        )

    activity = watch(gradient, torch.compile(fn, backend=backend, dynamic=dynamic))
    torch.testing.assert_close(activity.result, gradient(fn))
    assert activity.kernels


def test_infinite_gradient_of_a_whole_reduction_reaches_the_elements_that_it_does_in_eager(backend):
    def fn(x):
        inner = torch.func.grad(lambda row: row.min().sqrt())(x[0].detach())
        reduced = x[0].max(), x[1].min(), x[2].median(), x[3].nanmedian(), x[4].prod()
        return torch.stack(reduced) + x[:, 0], inner

    def gradient(fn, values, incoming):
        result, inner = fn(x := torch.tensor([values] * 5, requires_grad=True))
        return *torch.autograd.grad(result, x, torch.full((5,), incoming)), inner

    compiled = torch.compile(fn, backend=backend, fullgraph=True)
    for values in ([1.0, 0, 3, 0, 3], [1.0, 0, 3, 2, 4], [1.0, 5, 3, 2, 4], [1.0, math.nan, 3, 0, 0, 7]):
        for incoming in (2.0, math.inf, math.nan):
            activity = watch(gradient, compiled, values, incoming)
            torch.testing.assert_close(activity.result, gradient(fn, values, incoming), equal_nan=True)
            assert activity.kernels


def test_gradient_of_a_region_without_autocast(backend):
    def fn(x, w):
        with torch.autocast("cpu", enabled=False):
            return (x @ w).tanh()

    x, w = torch.randn(40, 40, requires_grad=True), torch.randn(40, 40) / 8
    with torch.autocast("cpu", torch.bfloat16):
        results = torch.compile(fn, backend=backend)(x, w), fn(x, w)
    activity = watch(torch.autograd.grad, results[0].sum(), x)
    torch.testing.assert_close(activity.result, torch.autograd.grad(results[1].sum(), x))
    assert activity.kernels


class LeavesItsCastsToAutocast(torch.autograd.Function):
    @staticmethod
    def forward(context, x, w):
        context.save_for_backward(w)
        return x @ w

    @staticmethod
    def backward(context, grad):
        return grad @ context.saved_tensors[0].T, None


def test_custom_backward_that_is_called_under_autocast(backend):
    def fn(x, w):
        return LeavesItsCastsToAutocast.apply(x, w).float().sum()

    x, w = torch.ones(40, 40, requires_grad=True), torch.randint(-2, 3, (40, 40)).float()
    with torch.autocast("cpu", torch.bfloat16):
        activity = watch(torch.autograd.grad, torch.compile(fn, backend=backend, fullgraph=True)(x, w), x)
        torch.testing.assert_close(activity.result, torch.autograd.grad(fn(x, w), x))
    assert activity.kernels


# ---- Numbers that are read from tensors

UPDATES = {
    "directly": lambda x: x.add_(1),
    "through a view": lambda x: x.view(1).add_(1),
    "through data": lambda x: x.data.add_(1),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.int64])
@pytest.mark.parametrize("update", UPDATES)
def test_item_sees_an_update(backend, update, dtype, mode):
    def fn(x, y, factor):
        before = x.item()
        UPDATES[update](x)
        return y * before * factor, y.clamp(max=x.item())

    memo, compiled = vars(FakeTensor)["item_memo"], torch.compile(fn, backend=backend, fullgraph=True)
    with mode():
        x, y = torch.tensor(1, dtype=dtype), torch.tensor([9.0])
        results = [[r.item() for r in compiled(x, y, factor)] for factor in (1.0, 2.0, 0.5)]
        assert results == [[9, 2], [36, 3], [13.5, 4]]
        assert watch(compiled, x, y, 1.0).kernels
    assert vars(FakeTensor)["item_memo"] is memo


def test_branch_on_an_updated_scalar_is_never_guessed(backend):
    def fn(x):
        x.add_(1)
        return torch.ones(2) * (3 if x.item() > 1.5 else 4)

    with pytest.raises(torch._dynamo.exc.UserError, match="data-dependent"):
        torch.compile(fn, backend=backend, fullgraph=True)(torch.tensor(1.0).double())
    activity = watch(torch.compile(fn, backend=backend), torch.tensor(1.0).double())
    assert (activity.result.tolist(), bool(activity.kernels)) == ([3, 3], True)


def test_nonzero_sees_a_write_through_data(backend):
    def fn(x):
        before = x.nonzero()
        x.data[0] = 0
        return before + 1, x.nonzero() + 1

    check(backend, fn, (torch.ones(3),), aten={"nonzero"})


# ---- Operators that tracing replaces


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("mode", "rank"), [("linear", 3), ("bilinear", 4), ("bicubic", 4), ("trilinear", 5)])
def test_interpolation_beside_an_infinity_and_its_gradient(backend, mode, rank, dynamic):
    def fn(x):
        return F.interpolate(x * 2, scale_factor=2, mode=mode) + 1

    compiled = torch.compile(fn, backend=backend, fullgraph=True, dynamic=dynamic)
    for more in (0, 3)[: 1 + dynamic]:
        x = torch.randn([size + more for size in range(2, 2 + rank)])
        x.view(-1)[9] = math.inf
        x.requires_grad_()
        with torch.compiler.set_stance("fail_on_recompile" if more else "default"):
            activity = watch(compiled, x)
        got, want = (
            (y, *torch.autograd.grad(y, x, torch.ones_like(y).cumsum(-1))) for y in (activity.result, fn(x))
        )
        torch.testing.assert_close(got, want, equal_nan=True)
        assert activity.kernels and want[0].isinf().any()


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_interpolation_of_bytes(backend, mode):
    x = torch.randint(256, (1, 3, 9, 11), dtype=torch.uint8)
    check(backend, lambda x: F.interpolate(x, (20, 17), mode=mode) + 1, (x,), aten={f"upsample_{mode}2d"})


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("loss", "target"), [(F.multilabel_margin_loss, [[0, 2, -1, 1]] * 3), (F.multi_margin_loss, [0, 2, 1])]
)
def test_margin_losses_skip_a_nan(backend, loss, target, dynamic):
    def fn(x, target):
        return loss(x * 2, target)

    x, target = torch.randn(3, 4), torch.tensor(target)
    x[0, 3] = math.nan
    activity = watch(
        torch.compile(fn, backend=backend, fullgraph=True, dynamic=dynamic), x.requires_grad_(), target
    )
    torch.testing.assert_close(*((y, *torch.autograd.grad(y, x)) for y in (activity.result, fn(x, target))))
    assert activity.kernels


def test_dropout_in_eval_returns_its_input(backend):
    check(backend, lambda x: F.dropout(x, training=False).add_(1), (torch.ones(3),), aten={"copy_"})


# ---- Strides


def permuted(*shape):
    return torch.rand(shape[::-1]).permute(*reversed(range(len(shape))))


def channels_last(*shape):
    return torch.rand(shape).to(memory_format=torch.channels_last)


def one_pixel(x, first, second):
    y = F.conv2d(x, first)
    return y, y.relu(), F.conv2d(y.relu(), second, padding=2), F.conv2d(y, second, padding=2)


MISPREDICTED = {
    "index_fill": (lambda i: torch.zeros(3, 8).t()[::2].index_fill(0, i, 1), lambda: [torch.tensor([1])]),
    "then reshape": (
        lambda x, i: ((y := x[::2].index_fill(0, i, 1)), y.reshape(-1).add_(1)),
        lambda: [permuted(8, 3), torch.tensor([1])],
    ),
    "floor division": (
        lambda x, y: x // y,
        lambda: [permuted(5, 6, 4).mT.contiguous().mT, permuted(6, 4) + 1],
    ),
    "then scatter_": (
        lambda x, i: x[1:].index_fill(1, i, 2).scatter_(1, i.expand(7, 1), 1) * 2,
        lambda: [permuted(8, 3), torch.tensor([1])],
    ),
    "an update with gaps": (
        lambda x: x[:, ::2].slice_scatter(x[1:, ::2] * 2, 0, 1).neg_(),
        lambda: [torch.rand(3, 14)],
    ),
    "a broadcast ordered by a dimension of one": (
        lambda x: (y := x * 2).unfold(0, 2, 1) + y,
        lambda: [torch.rand(2, 1)],
    ),
    "xlogy": (torch.xlogy, lambda: [permuted(5, 6, 4), torch.rand(6, 4)]),
    "batch_norm": (lambda x, s: F.batch_norm(x, s, s), lambda: [torch.rand(4, 6, 5).mT, torch.rand(5) + 1]),
    "max_pool1d": (lambda x: F.max_pool1d(x, 2), lambda: [torch.rand(2, 6, 3).mT]),
    "nearest": (lambda x: F.interpolate(x, scale_factor=2), lambda: [torch.rand(3, 2, 4).transpose(0, 1)]),
    "one pixel": (
        one_pixel,
        lambda: [channels_last(2, 8, 3, 3), channels_last(6, 8, 3, 3), torch.rand(5, 6, 3, 3)],
    ),
    "one pixel, 1 x 1": (
        one_pixel,
        lambda: [channels_last(2, 8, 1, 1), torch.rand(6, 8, 1, 1), torch.rand(5, 6, 3, 3)],
    ),
    "an ATen overload": (
        lambda x, mask: torch.ops.aten.native_dropout_backward.default(x, mask, 2.0) + 1,
        lambda: [torch.rand(3, 4, 5).permute(2, 0, 1), torch.rand(4, 3, 5).permute(2, 1, 0) > 0.5],
    ),
    "an ATen operator with a name of its own": (
        lambda x: torch.ops.aten.upsample_nearest1d(x, [7]) + 1,
        lambda: [torch.rand(3, 5, 4).transpose(1, 2)],
    ),
    "an ATen operator": (
        lambda x, y: torch.ops.aten.floor_divide(x, y) + 1,
        lambda: [torch.rand(3, 4, 5).permute(2, 0, 1), torch.rand(5, 3, 4) + 1],
    ),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", MISPREDICTED)
def test_strides_that_tracing_mispredicts(backend, name, dynamic):
    fn, make = MISPREDICTED[name]
    compiled, args = (
        torch.compile(lambda *args: fn(*args), backend=backend, fullgraph=True, dynamic=dynamic),
        make(),
    )
    assert_same_call(compiled, fn, lambda: copied(args), roundings=8)
    activity = watch(compiled, *copied(args))
    torch.testing.assert_close(activity.result, fn(*copied(args)), check_stride=True)
    assert activity.kernels
