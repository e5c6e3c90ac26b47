"""Transposed and 3-D convolutions, the gradients of dense ones, and whole nets in channels-last order."""

import itertools
import math
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.harness.compilers import check, significant_strides, watch
from tests.harness.contractions import backward_of, check_steps, randn
from tests.harness.model_checks import assert_each_close

pytestmark = pytest.mark.usefixtures("our_contractions")
DYNAMIC = [False, pytest.param(True, marks=pytest.mark.slow)]


def names(activity):
    return Counter(name.removeprefix("dvm::") for name in activity.contractions)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("shape", "size", "settings"),
    [
        ((2, 8, 5, 6), 4, {"stride": 2, "padding": 1}),
        ((2, 8, 21), 5, {"stride": 3, "padding": 2, "output_padding": 2, "dilation": 2}),
        ((1, 8, 5, 6), 3, {"padding": 1}),
        ((1, 8, 9, 9), 3, {"padding": 3}),
    ],
)
def test_transposed_convolution(backend, shape, size, settings, dtype):
    def fn(x, filters, bias):
        return (F.conv_transpose2d if x.dim() == 4 else F.conv_transpose1d)(
            x, filters, bias, **settings
        ).relu()

    args = randn(shape, (8, 6, *[size] * (len(shape) - 2)), (6,), dtype=dtype)
    compiled = torch.compile(fn, backend=backend, fullgraph=True)
    compiled(*args)
    activity = watch(compiled, *args)
    want = fn(*(x.double() for x in args))
    torch.testing.assert_close(activity.result, want.to(dtype))
    assert activity.result.stride() == fn(*args).stride()
    assert (names(activity), activity.aten) == (Counter(convolution=1, fold=1), set())


@pytest.mark.parametrize("dynamic", DYNAMIC)
@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last_3d])
def test_convolution_of_three_dimensions(backend, order, dynamic):
    model = nn.Sequential(
        nn.Conv3d(5, 16, 3, (2, 1, 1), (2, 1, 0), (2, 1, 1)), nn.Tanh(), nn.Conv3d(16, 7, (2, 3, 3))
    )
    x = torch.randn(2, 5, 9, 10, 11).to(memory_format=order)
    with torch.no_grad():
        compiled = torch.compile(model, backend=backend, dynamic=dynamic)
        compiled(x)
        activity = watch(compiled, x)
        assert_each_close(activity.result, want := model(x))
    assert (names(activity), activity.aten, activity.result.stride()) == (
        Counter(convolution=2),
        set(),
        want.stride(),
    )


LAYERS = {
    "3 x 3": (lambda: nn.Conv2d(16, 24, 3, padding=1), (2, 16, 12, 11), 0),
    "1 x 1": (lambda: nn.Conv2d(16, 24, 1, bias=False), (2, 16, 12, 11), 0),
    "strided": (lambda: nn.Conv2d(3, 24, 5, 2, 2), (2, 3, 12, 11), 1),
    "1 x 1, strided": (lambda: nn.Conv2d(16, 24, 1, 2), (2, 16, 12, 11), 1),
    "groups": (lambda: nn.Conv2d(16, 24, 3, dilation=2, groups=4), (2, 16, 12, 11), 0),
    "1-D": (lambda: nn.Conv1d(16, 24, 7, 3, 3), (2, 16, 50), 1),
    "3-D": (lambda: nn.Conv3d(4, 6, 3, padding=1), (2, 4, 5, 6, 7), 1),
    "3-D, strided": (lambda: nn.Conv3d(4, 6, 3, 2, (2, 1, 0), (2, 1, 1)), (2, 4, 8, 6, 7), 2),
    "transposed": (lambda: nn.ConvTranspose2d(16, 24, 4, 2, 1), (2, 16, 5, 6), 0),
}


@pytest.mark.parametrize("dynamic", DYNAMIC)
@pytest.mark.parametrize("name", LAYERS)
def test_gradients(backend, name, dynamic):
    make, shape, folds = LAYERS[name]
    layer, x = make(), torch.randn(shape, requires_grad=True)
    activity = backward_of(backend, layer, x, dynamic=dynamic, parameters=[*layer.parameters()])
    assert names(activity) == Counter(convolution=1, filter_gradient=1, fold=folds)
    assert not activity.aten


PADDED = {
    "3 x 3": (lambda: nn.Conv2d(16, 16, 3, padding=1), (2, 16, 12, 11)),
    "no padding": (lambda: nn.Conv2d(4, 6, (2, 5)), (2, 4, 12, 11)),
    "groups": (lambda: nn.Conv1d(8, 12, 3, dilation=2, groups=4), (2, 8, 30)),
    "depthwise": (lambda: nn.Conv2d(8, 8, 5, padding=2, groups=8), (2, 8, 12, 11)),
    "depthwise, strided": (lambda: nn.Conv1d(8, 8, 5, 2, groups=8), (2, 8, 30)),
    "3-D": (lambda: nn.Conv3d(4, 6, 3, padding=1), (2, 4, 5, 6, 7)),
    "strided": (lambda: nn.Conv2d(4, 6, 3, 2), (2, 4, 12, 12)),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 4, 2, 1), (2, 4, 5, 6)),
}


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", PADDED)
def test_an_infinity_reaches_the_same_results_and_gradients_as_in_float64(backend, name, dtype):
    """Whether eager multiplies the padding's zeros in float32 depends on the sizes and on the processor."""
    make, shape = PADDED[name]
    layer = make()

    def forward(x, weight):
        return torch.func.functional_call(layer, {"weight": weight, "bias": None}, x * 2)

    def step(fn, x, weight, grad):
        x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
        return (result := fn(x, weight)), *torch.autograd.grad(result, (x, weight), grad)

    compiled = torch.compile(forward, backend=backend, fullgraph=True)
    shapes = shape, layer.weight.shape, layer(torch.zeros(shape)).shape
    for spoiled, corner in itertools.product(range(3), (0, -1)):
        args = [torch.randint(1, 3, each).to(dtype) for each in shapes]
        args[spoiled].view(-1)[corner] = math.inf
        activity = watch(step, compiled, *args)
        assert activity.contractions
        wanted = [*step(forward, *(x.double() for x in args))]
        # With such a filter, this gradient is left to eager's own kernel, and so has eager's NaNs.
        if spoiled == 1 and not layer.transposed and max(layer.stride) == 1:
            wanted[1] = step(forward, *args)[1]
        for got, want in zip(activity.result, wanted, strict=True):
            torch.testing.assert_close(got, want.to(dtype), equal_nan=True)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 16, 5, 2, 2), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
        )
        self.block = nn.Sequential(
            nn.Conv2d(16, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.Hardswish()
        )
        self.down = nn.Sequential(nn.Conv2d(16, 8, 3, 2), nn.AvgPool2d(2))

    def forward(self, x):
        y = self.stem(x)
        z = self.block(y) + y
        # The backward views and multiplies a saved image, which needs its traced strides again.
        gram = z.flatten(2) @ z.flatten(2).mT / 1000
        return self.down(z), gram, z


@pytest.mark.parametrize("dynamic", DYNAMIC)
def test_training_runs_channels_last_and_keeps_eagers_strides(backend, dynamic):
    model, x = Residual(), torch.randn(3, 3, 40, 44, requires_grad=True)
    leaves = [x, *(weight for weight in model.parameters() if weight is not model.stem[0].bias)]

    def step(forward):
        results = forward(x)
        return results, torch.autograd.grad(results, leaves, [each.detach().cos() for each in results])

    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=dynamic)
    got, want = step(compiled), step(model)
    assert_each_close(got, want)
    for ours, theirs in zip(got, want, strict=True):
        assert [*map(significant_strides, ours)] == [*map(significant_strides, theirs)]
    with torch.profiler.profile(record_shapes=True) as profile:
        step(compiled)
    operands = [
        event.structured_input_strides for event in profile.events() if event.name == "dvm::filter_gradient"
    ]
    assert [(grad[1] == 1, image[1] == 1) for grad, image in operands[1:]] == [(True, True), (True, False)]


@pytest.mark.parametrize("dynamic", DYNAMIC)
def test_gradients_of_inputs_and_of_averages_stay_channels_last(backend, dynamic):
    layers = (
        nn.Conv2d(3, 16, 3),
        nn.Tanh(),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True),
        nn.Conv2d(16, 24, 3),
        nn.Tanh(),
    )
    model, x = nn.Sequential(*layers, nn.Conv2d(24, 8, 1)), torch.randn(2, 3, 20, 22)
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=dynamic)

    def gradients(forward):
        return torch.autograd.grad(forward(x).square().sum(), [*model.parameters()])

    assert_each_close(gradients(compiled), gradients(model))
    with torch.profiler.profile(record_shapes=True) as profile:
        gradients(compiled)
    (strides,) = (
        e.structured_input_strides[0] for e in profile.events() if e.name == "dvm::average_backward"
    )
    assert strides[1] == 1


@pytest.mark.parametrize(
    "view",
    [
        lambda y: y.as_strided((30, 7), (9, 2), 3),
        lambda y: y.view(-1, 6),
        lambda y: y.view(torch.int32).float(),
    ],
)
def test_the_backward_can_view_a_saved_image_again(backend, view):
    def fn(x, first, second):
        y = F.conv2d(x, first)
        return F.conv2d(y, second).square().mean() * view(y).clamp(-1, 1).square().mean()

    args = randn((2, 3, 8, 8), (8, 3, 3, 3), (4, 8, 3, 3))
    assert names(backward_of(backend, fn, *(x.requires_grad_() for x in args)))["filter_gradient"] == 2


@pytest.mark.parametrize("groups", [1, 4, 16])
def test_group_norm_and_upsampling_stay_channels_last(backend, groups):
    layers = (
        nn.Conv2d(3, 16, 3),
        nn.GroupNorm(groups, 16),
        nn.SiLU(),
        nn.Upsample(scale_factor=2),
        nn.Conv2d(16, 3, 3),
    )
    model, x = nn.Sequential(*layers).requires_grad_(False), torch.randn(2, 3, 12, 13) + 30
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    assert_each_close(compiled(x), model(x))
    with torch.profiler.profile(record_shapes=True) as profile:
        compiled(x)
    assert [
        e.structured_input_strides[0][1] == 1 for e in profile.events() if e.name == "dvm::convolution"
    ] == [False, True]


@pytest.mark.parametrize("dynamic", DYNAMIC)
@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("factors", [2.0, (1.0, 4.0), (8.0, 2.0)])
def test_nearest_upsampling_and_its_gradient(backend, order, factors, dynamic):
    fn = nn.Sequential(nn.Upsample(scale_factor=factors), nn.Tanh())
    x = torch.randn(2, 5, 6, 8).to(memory_format=order)
    check(backend, fn, (x,), dynamic=dynamic)
    assert not backward_of(backend, fn, x.requires_grad_(), dynamic=dynamic).aten


@pytest.mark.parametrize("pool", [F.adaptive_avg_pool2d, F.adaptive_max_pool2d])
@pytest.mark.parametrize("size", [(4, 3), (5, 3)])
def test_adaptive_pooling_with_equal_windows_is_ours(backend, pool, size):
    compiled, x = torch.compile(lambda x: pool(x, size).relu(), backend=backend), torch.randn(2, 24, 12, 15)
    for _ in range(2):
        assert_each_close(compiled(x), pool(x, size).relu())
    assert names(watch(compiled, x))["pooling"] == (size == (4, 3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
def test_adaptive_average_with_unequal_windows(backend, order, dtype):
    def fn(x):
        return [F.adaptive_avg_pool2d(x, size) * 2 for size in [(6, 6), (1, 5), (40, 19)]]

    compiled = torch.compile(fn, backend=backend, dynamic=True)
    for shape in [(2, 24, 13, 17), (3, 5, 31, 64), (2, 32, 4, 3)]:
        x = torch.randn(shape).to(dtype, memory_format=order)
        x[0, 1, 2, 2], x[1, 0, 0, 0] = math.nan, math.inf
        compiled(x)
        activity = watch(compiled, x)
        assert (names(activity), activity.aten) == (Counter(adaptive_average=3), set())
        for got, exact, eager in zip(activity.result, fn(x.double()), fn(x), strict=True):
            torch.testing.assert_close(got, exact.to(dtype), equal_nan=True)
            assert significant_strides(got) == significant_strides(eager)


@pytest.mark.parametrize("dynamic", DYNAMIC)
def test_the_librarys_pooling_gets_channels_last_images(backend, dynamic):
    def fn(x):
        pooled, places = F.max_pool2d(x, 3, 2, 1, return_indices=True)
        return pooled, places, F.adaptive_max_pool2d(x, 5)

    x = torch.randint(-2, 3, (2, 16, 13, 14)).float()  # with ties
    x[0, 1, 2:4, 2], x[1, 0] = math.nan, -math.inf
    check(backend, fn, (x,), aten={"max_pool2d_with_indices", "adaptive_max_pool2d"}, dynamic=dynamic)
    compiled = torch.compile(fn, backend=backend, dynamic=dynamic)
    compiled(x)
    with torch.profiler.profile(record_shapes=True) as profile:
        compiled(x)
    assert [e.structured_input_strides[0][1] for e in profile.events() if "pool2d" in e.name] == [1, 1]


@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
def test_a_batch_of_small_images_takes_its_epilogue(backend, order):
    x, filters = randn((5, 16, 4, 6), (4, 16, 1, 1))
    args = x.to(memory_format=order), filters
    check_steps(backend, lambda x, w: F.conv2d(x, w).tanh(), *args, convolution=1, inside=1)


def test_pooling_of_integers_is_left_to_aten(backend):
    x = torch.randint(-9, 9, (1, 2, 6, 6), dtype=torch.int32)
    check_steps(backend, lambda x: F.max_pool2d(x, 2) + 1, x, aten={"max_pool2d_with_indices"}, alone=1)
