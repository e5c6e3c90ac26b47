"""Winograd's convolution and its filters' gradient: their rounding, and values that must not spread."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

from dvm_fusion._ir.contractions import Convolution, FilterGradient, filter_order, pack
from tests.harness.compilers import matmul_precision

from .contractions import (
    DTYPES,
    assert_threads_change_no_bit,
    assert_writes_only,
    contract,
    loaded_contraction,
    packing,
)
from .test_convolution import PLAIN, laid_out

ORDERS = [torch.contiguous_format, torch.channels_last]


def convolved(instruction_set, x, filters, bias=None):
    out = torch.empty(len(x), len(filters), *x.shape[2:], dtype=x.dtype, memory_format=torch.channels_last)
    return contract(instruction_set, Convolution(PLAIN), [x, filters, bias], [out])[0]


def filter_gradient(instruction_set, grad, x):
    return contract(
        instruction_set, FilterGradient(PLAIN), [grad, x], [torch.empty(grad.size(1), x.size(1), 3, 3)]
    )[0]


def worst(got, exact):
    return (got - exact).abs().max() / exact.abs().max()


@pytest.mark.parametrize("precision", ["highest", "high"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_random_shapes(instruction_set, dtype, precision):
    rng = random.Random(f"{instruction_set} {dtype} {precision}")
    for _ in range(20):
        inputs, outputs = rng.choices([24, 33, 64, 70, 150, 290], k=2)
        images, height, width = rng.choice([1, 1, 3]), *rng.choices([3, 6, 7, 13, 30], k=2)
        window = PLAIN._replace(padding=tuple(rng.choices([0, 1, 1, 2, 5], k=2)))
        x, filters = (
            laid_out(rng, shape, dtype)
            for shape in [(images, inputs, height, width), (outputs, inputs, 3, 3)]
        )
        if rng.random() < 0.3:
            x = x.index_fill(2, torch.tensor(1), 0)  # the tiles beside blank pixels are computed directly
        bias = rng.choice([None, torch.randint(-2, 3, (outputs,)).to(dtype)])
        exact = F.conv2d(
            x.double(), filters.double(), bias if bias is None else bias.double(), 1, window.padding
        )
        operation, out = Convolution(window), laid_out(rng, exact.shape, dtype, is_result=True)
        if rng.random() < 0.4 and (layout := packing(instruction_set, dtype)):
            operation, filters = operation._replace(packing=layout), pack(filters, layout, filter_order(4))
        with matmul_precision(precision), assert_writes_only(out):
            contract(instruction_set, operation, [x, filters, bias], [out])
            if precision == "highest":
                assert torch.equal(out, exact.to(dtype))  # these tiles keep whole numbers exact
            else:
                bound = 1e-5 * exact.abs().max().item()
                torch.testing.assert_close(out.double(), exact, rtol=torch.finfo(dtype).eps / 2, atol=bound)


@pytest.mark.parametrize("channels", [16, 64, 256])
def test_by_default_it_rounds_no_more_than_eager(instruction_set, channels):
    x, filters = torch.randn(1, channels, 20, 20).relu(), torch.randn(channels, channels, 3, 3)
    exact = F.conv2d(x.double(), filters.double(), padding=1)
    allowed = worst(F.conv2d(x, filters, padding=1), exact) + 2 * torch.finfo().eps
    assert worst(convolved(instruction_set, x, filters), exact) <= allowed


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_rounded_once(instruction_set, dtype):
    x, filters = torch.randn(2, 64, 28, 28).relu().to(dtype), torch.randn(64, 64, 3, 3).to(dtype)
    exact = F.conv2d(x.double(), filters.double(), padding=1)
    got, bound = convolved(instruction_set, x, filters).double(), 1e-5 * exact.abs().max().item()
    torch.testing.assert_close(got, exact, rtol=torch.finfo(dtype).eps / 2, atol=bound)


def test_each_call_follows_the_precision_of_its_time(instruction_set):
    operands, out = [torch.randn(1, 32, 24, 24), torch.randn(32, 32, 3, 3), None], torch.empty(1, 32, 24, 24)
    exact, errors = F.conv2d(*(x.double() for x in operands[:2]), padding=1), {}
    loaded = loaded_contraction(instruction_set, Convolution(PLAIN), operands, [out])
    for precision in ("highest", "high", "highest", "medium"):
        with matmul_precision(precision):
            loaded(*operands, out)
        assert errors.setdefault(precision, worst(out, exact)) == worst(out, exact)
    assert 2 * errors["highest"] < errors["high"] == errors["medium"] < 5e-6


@pytest.mark.parametrize("precision", ["highest", "high"])
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("spoiled", ["pixels", "filters", "sums"])
def test_nan_and_infinity_reach_eagers_outputs(instruction_set, spoiled, order, precision):
    x, filters = torch.rand(2, 40, 13, 14).to(memory_format=order) + 1, torch.rand(48, 40, 3, 3) + 1
    if spoiled == "pixels":
        x[0, 39, 0, 8], x[0, 3, 6, 6], x[0, 3, 7, 7], x[1, 0, 4, 0] = math.inf, math.inf, -math.inf, math.nan
    elif spoiled == "filters":
        filters[1, 2, 1, 1], filters[40, 0, 1, 1] = -math.inf, math.nan
    else:  # only the transforms overflow
        x, filters = x * 1.5e38, filters * 1e-30
    with matmul_precision(precision):
        got = convolved(instruction_set, x, filters)
    exact = F.conv2d(x.double(), filters.double(), padding=1)
    torch.testing.assert_close(got.double(), exact, rtol=1e-5, atol=0, equal_nan=True)


@pytest.mark.parametrize("precision", ["highest", "high"])
@pytest.mark.parametrize("huge", [1e3, 1e6, 1e30])
@pytest.mark.parametrize("others", [0, 1])
def test_a_huge_pixel_does_not_spoil_its_neighbours(instruction_set, huge, others, precision):
    x, filters = (torch.rand(1, 32, 18, 18) + 1) * others, torch.zeros(32, 32, 3, 3)
    # With one filter position, even the pixels beside it do not depend on it.
    x[0, 5, 9, 8], filters[..., 1, 1] = huge, torch.rand(32, 32) + 1
    with matmul_precision(precision):
        got = convolved(instruction_set, x, filters)
    torch.testing.assert_close(
        got.double(), F.conv2d(x.double(), filters.double(), padding=1), rtol=5e-6, atol=0
    )


@pytest.mark.parametrize("precision", ["highest", "high"])
@pytest.mark.parametrize(("channels", "size"), [(32, 40), (200, 9)])
def test_same_bits_for_any_number_of_threads(instruction_set, channels, size, precision):
    x, filters = torch.randn(2, channels, size, size), torch.randn(channels, channels, 3, 3)
    x[0, 0, 3, 3], filters[-1, 0, 0, 0] = 1e9, math.inf
    with matmul_precision(precision):
        assert_threads_change_no_bit(convolved, instruction_set, x, filters)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("value", [1e30, math.inf, math.nan])
def test_a_pixel_reaches_only_the_filter_positions_that_saw_it(instruction_set, order, value):
    grad, x = (torch.rand(2, 24, 12, 12).to(memory_format=order) + 1 for _ in range(2))
    x[0, 3, 0, 0] = x[1, 7, 11, 0] = value
    (exact,) = FilterGradient(PLAIN).reference([(24, 24, 3, 3)], grad.double(), x.double())
    torch.testing.assert_close(
        filter_gradient(instruction_set, grad, x).double(), exact, rtol=1e-5, atol=0, equal_nan=True
    )


@pytest.mark.parametrize(("channels", "size"), [(24, 64), (150, 10)])
def test_gradient_rounds_no_more_than_eager_on_any_number_of_threads(instruction_set, channels, size):
    grad, x = torch.randn(2, 2, channels, size, size)
    exact, eager = (
        torch.nn.grad.conv2d_weight(a, (channels, channels, 3, 3), b, padding=1)
        for a, b in [(x.double(), grad.double()), (x, grad)]
    )
    assert (
        worst(filter_gradient(instruction_set, grad, x), exact) <= worst(eager, exact) + 2 * torch.finfo().eps
    )
    assert_threads_change_no_bit(filter_gradient, instruction_set, grad, x)
