"""Our convolution and pooling against their references, and those against ATen."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

from dvm_fusion import _vm
from dvm_fusion._ir.contractions import (
    AverageBackward,
    Convolution,
    FilterGradient,
    Fold,
    Pooling,
    Window,
    filter_order,
    pack,
)
from tests.harness.compilers import against_a_wall, assert_same_bits

from .contractions import (
    DTYPES,
    assert_threads_change_no_bit,
    assert_writes_only,
    contract,
    expected,
    packing,
)
from .test_vm import strided

PLAIN = Window((1, 1), (1, 1), (1, 1), (3, 3))


def laid_out(rng, shape, dtype, *, is_result=False):
    """Mostly in one of the two usual orders. Small whole numbers keep every order of summation exact."""
    if not is_result and rng.random() < 0.2:
        return strided(rng, shape, dtype, may_broadcast=True)
    spare = rng.choice([0, 0, 3])  # channels that lie between ours
    whole = torch.randint(-2, 3, (shape[0], shape[1] + spare, *shape[2:])).to(dtype)
    return (whole.movedim(1, -1).contiguous().movedim(-1, 1) if rng.random() < 0.6 else whole)[:, : shape[1]]


def random_window(rng, rank, *, most_padding=lambda taps: 4):
    taps = rng.choice([(1, 1), (3, 3), (3, 3), (2, 2), (1, 5), (7, 2), (9, 10)])
    steps, dilation = (tuple(rng.choices([1, 1, 1, 2, 3], k=2)) for _ in range(2))
    padding = tuple(
        rng.choice([0, min(count // 2, most_padding(count)), most_padding(count)]) for count in taps
    )
    fields = zip((steps, padding, dilation, taps), (1, 0, 1, 1), strict=True)
    return Window(*(field if rank == 2 else (neutral, field[1]) for field, neutral in fields))


def random_convolutions(rng, dtype, count):
    while count:
        rank, groups = rng.choice([1, 2, 2]), rng.choice([1, 1, 1, 2, 5, 37, 80])
        inputs, outputs = rng.choices([1, 1, 2] if groups > 5 else [1, 3, 8, 17, 32, 70, 150], k=2)
        if groups > 1 and rng.random() < 0.4:
            inputs = outputs = rng.choice([2, 4, 8, 16])
        window, sizes = random_window(rng, rank), rng.choices([1, 2, 7, 14, 33, 70, 600], k=rank)
        steps, padding, dilation, taps = (field[-rank:] for field in window)
        axes = zip(sizes, steps, padding, dilation, taps, strict=True)
        places = [(size + 2 * p - d * (t - 1) - 1) // s + 1 for size, s, p, d, t in axes]
        images = rng.choice([0, 1, 1, 1, 2, 3])
        if min(places) < 1 or groups * inputs * math.prod([*sizes, *taps]) * (outputs + 30) > 3e7:
            continue
        count -= 1
        x = laid_out(rng, (images, groups * inputs, *sizes), dtype)
        filters = laid_out(rng, (groups * outputs, inputs, *taps), dtype)
        bias = rng.choice([None, strided(rng, (groups * outputs,), dtype, may_broadcast=True)])
        out = laid_out(rng, (images, groups * outputs, *places), dtype, is_result=True)
        convolve = (F.conv1d, F.conv2d)[rank - 1]
        # In float64, because oneDNN crashes on some windows that lie wholly in the padding.
        wide = x.double(), filters.double(), bias if bias is None else bias.double()
        eager = convolve(*wide, steps, padding, dilation, groups)
        yield Convolution(window, groups), [x, filters, bias], out, eager.to(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_random_convolutions(instruction_set, dtype):
    rng = random.Random(f"{instruction_set} {dtype}")
    for operation, operands, out, eager in random_convolutions(rng, dtype, 120):
        if operation.groups == 1 and rng.random() < 0.3 and (layout := packing(instruction_set, dtype)):
            operation = operation._replace(packing=layout)
            operands[1] = pack(operands[1], layout, filter_order(out.dim()))
        with assert_writes_only(out):
            contract(instruction_set, operation, operands, [out])
            assert torch.equal(out, eager), (operation, [(t.shape, t.stride()) for t in (*operands[:2], out)])


@pytest.mark.parametrize("dtype", DTYPES)
def test_random_stems(instruction_set, dtype):
    rng = random.Random(f"{instruction_set} {dtype}")
    for _ in range(40):
        rank, inputs, outputs = (
            rng.choice([1, 2, 2]),
            rng.choice([1, 3, 4]),
            rng.choice([16, 32, 48, 112, 560]),
        )
        window = random_window(rng, rank)
        window = window._replace(stride=(window.stride[0], rng.choice([1, 2])))
        x = laid_out(rng, (rng.choice([1, 2]), inputs, *rng.choices([1, 9, 40], k=rank)), dtype)
        filters = laid_out(rng, (outputs, inputs, *window.kernel_size[-rank:]), dtype)
        bias = rng.choice([None, strided(rng, (outputs,), dtype, may_broadcast=True)])
        operation, operands = Convolution(window), [*against_a_wall([x], at_end=True), filters, bias]
        sizes = [rng.choice([1, 5, 11]), rng.choice([12, 13, 24, 31])][-rank:]
        out = torch.empty(len(x), *sizes, outputs + 1, dtype=dtype)[..., 1:].movedim(-1, 1)
        with assert_writes_only(out):
            contract(instruction_set, operation, operands, [out])
            assert torch.equal(out, *expected(operation, operands, [out])), (window, x.shape, out.shape)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_random_depthwise_convolutions_in_place(instruction_set, dtype):
    rng = random.Random(instruction_set)
    for _ in range(100):
        taps = rng.choice([1, 3, 4]), rng.choice([3, 5, 7])
        window = Window(
            (rng.choice([1, 2, 3]), rng.choice([1, 2])),
            tuple(rng.choices([0, 1, 3, 9], k=2)),
            (rng.choice([1, 2]), 1),
            taps,
        )
        images, channels, (height, width) = (
            rng.choice([1, 2]),
            rng.choice([16, 48, 560]),
            rng.choices([1, 7, 8, 15, 30], k=2),
        )
        x = torch.randint(-2, 3, (images, height, width, channels)).to(dtype).movedim(-1, 1)
        filters, bias = (
            laid_out(rng, (channels, 1, *taps), dtype),
            rng.choice([None, (torch.arange(channels) / 2).to(dtype)]),
        )
        operation, operands = (
            Convolution(window, channels),
            [*against_a_wall([x], at_end=rng.random() < 0.5), filters, bias],
        )
        out = torch.empty(images, *rng.choices([1, 6, 7, 8, 14, 17], k=2), channels + 1, dtype=dtype)[
            ..., 1:
        ].movedim(-1, 1)
        with assert_writes_only(out):
            contract(instruction_set, operation, operands, [out])
            assert torch.equal(out, *expected(operation, operands, [out])), (window, x.shape, out.shape)


@pytest.mark.parametrize("dtype", DTYPES)
def test_random_filter_gradients(instruction_set, dtype):
    rng = random.Random(f"{instruction_set} {dtype}")
    for forward, (x, filters, _), out, _ in random_convolutions(rng, dtype, 80):
        operation = FilterGradient(forward.window, forward.groups)
        operands, result = [laid_out(rng, out.shape, dtype), x], filters.new_empty(filters.shape)
        result = result.movedim(1, -1).contiguous().movedim(-1, 1) if rng.random() < 0.4 else result
        got = contract(instruction_set, operation, operands, [result.fill_(math.nan)])
        assert torch.equal(*got, *expected(operation, operands, got)), (operation, x.shape, x.stride())


@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("size", "stride", "inputs"), [(3, 1, 20), (3, 1, 70), (3, 2, 3), (1, 1, 9), (1, 2, 40)]
)
def test_filter_gradient_over_many_pixels(instruction_set, order, size, stride, inputs):
    operation = FilterGradient(Window((stride,) * 2, (size // 2,) * 2, (1, 1), (size,) * 2))
    shapes = (3, 24, 99 // stride + stride - 1, 70 // stride), (3, inputs, 99, 70)
    operands = [torch.randint(-2, 3, shape).float().to(memory_format=order) for shape in shapes]

    def run():
        return contract(instruction_set, operation, operands, [torch.empty(24, inputs, size, size)])

    assert torch.equal(*run(), *expected(operation, operands, run()))
    operands[0].normal_()
    assert_threads_change_no_bit(run)


@pytest.mark.parametrize("dtype", DTYPES)
def test_random_folds(instruction_set, dtype):
    rng = random.Random(f"{instruction_set} {dtype}")
    for _ in range(60):
        rank, channels, images = rng.choice([1, 2, 2]), rng.choice([1, 3, 16, 37]), rng.choice([0, 1, 1, 3])
        window = random_window(rng, rank)
        windows, sizes = (rng.choices([1, 2, 7, 30], k=rank) for _ in range(2))
        values = torch.randint(-2, 3, (images, *windows, channels * math.prod(window.kernel_size)))
        operands = [
            values.float().movedim(-1, 1),
            rng.choice([None, strided(rng, (channels,), dtype, may_broadcast=True)]),
        ]
        out = laid_out(rng, (images, channels, *sizes), dtype, is_result=True)
        with assert_writes_only(out):
            contract(instruction_set, Fold(window), operands, [out])
            assert torch.equal(out, *expected(Fold(window), operands, [out])), (
                window,
                values.shape,
                out.shape,
            )


@pytest.mark.parametrize("dtype", DTYPES)
def test_random_gradients_of_averages(instruction_set, dtype):
    rng = random.Random(f"{instruction_set} {dtype}")
    for _ in range(40):
        window = random_window(rng, 2, most_padding=lambda taps: taps // 2)._replace(dilation=(1, 1))
        operation = AverageBackward(window, rng.random() < 0.5, rng.choice([0, 0, 3]))
        x = torch.zeros(rng.choice([1, 2]), rng.choice([1, 16, 37]), *rng.choices([10, 13, 40], k=2)).double()
        settings = (
            window.kernel_size,
            *window[:2],
            rng.random() < 0.5,
            operation.counts_padding,
            operation.divisor or None,
        )
        grad = laid_out(rng, F.avg_pool2d(x, *settings).shape, dtype)
        if grad.is_contiguous():
            grad[0, 0, 0, 0] = math.inf
        eager = torch.ops.aten.avg_pool2d_backward(grad.double(), x, *settings).to(dtype)
        out = laid_out(rng, x.shape, dtype, is_result=True)
        with assert_writes_only(out):
            torch.testing.assert_close(contract(instruction_set, operation, [grad], [out]), [eager])
        torch.testing.assert_close(expected(operation, [grad], [out]), [eager])


def test_reference_convolution_is_atens():
    for operation, operands, out, eager in random_convolutions(random.Random(0), torch.float32, 40):
        assert torch.equal(expected(operation, operands, [out])[0], eager)


@pytest.mark.parametrize("dtype", DTYPES)
def test_random_poolings(instruction_set, dtype):
    rng = random.Random(f"{instruction_set} {dtype}")
    for _ in range(80):
        window = random_window(rng, 2, most_padding=lambda taps: taps // 2)
        shape = (
            rng.choice([1, 2]),
            rng.choice([1, 3, 16, 40, 100]),
            rng.choice([28, 31]),
            rng.choice([28, 33, 90]),
        )
        x, hangs_over = laid_out(rng, shape, dtype), rng.random() < 0.5
        x[0, 0, 3, 3], x[0, -1, 9, 20] = math.nan, -math.inf
        if rng.random() < 0.5:
            operation = Pooling(window)
            eager = F.max_pool2d(x, window.kernel_size, *window[:3], hangs_over)
        else:
            operation = Pooling(
                window._replace(dilation=(1, 1)), True, rng.random() < 0.5, rng.choice([0, 0, 3])
            )
            eager = F.avg_pool2d(
                x.float(),
                window.kernel_size,
                *window[:2],
                hangs_over,
                operation.counts_padding,
                operation.divisor or None,
            ).to(dtype)
        out = laid_out(rng, eager.shape, dtype, is_result=True)
        with assert_writes_only(out):
            assert_same_bits(contract(instruction_set, operation, [x], [out]), [eager])
        torch.testing.assert_close(expected(operation, [x], [out]), [eager], equal_nan=True)


def test_maximum_keeps_the_first_of_two_zeros(instruction_set):
    x, window = torch.tensor([0.0, -0.0, -0.0, 0.0]).view(1, 1, 1, 4), Window((1, 2), (0, 0), (1, 1), (1, 2))
    got = contract(instruction_set, Pooling(window), [x], [torch.empty(1, 1, 1, 2)])
    assert_same_bits(got, [F.max_pool2d(x, (1, 2))])


@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("groups", [1, 5, 20])
def test_nan_and_infinity_reach_only_their_own_windows(instruction_set, order, groups):
    x, filters = torch.ones(2, 20, 9, 9).to(memory_format=order), torch.ones(20, 20 // groups, 3, 3)
    x[0, 19, 0, 8], x[1, 0, 4, 0] = math.inf, math.nan
    operation, operands, results = Convolution(PLAIN, groups), [x, filters, None], [torch.empty_like(x)]
    assert_same_bits(
        contract(instruction_set, operation, operands, results), expected(operation, operands, results)
    )


@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
def test_a_million_terms_that_do_not_cancel(instruction_set, order):
    x, filters = torch.rand(1, 111_112, 3, 4).to(memory_format=order), torch.rand(2, 111_112, 3, 3)
    operation = Convolution(PLAIN._replace(padding=(0, 0)))
    (got,) = contract(instruction_set, operation, [x, filters, None], [torch.empty(1, 2, 1, 2)])
    torch.testing.assert_close(got.double(), F.conv2d(x.double(), filters.double()), rtol=3e-6, atol=0)


@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("groups", "dtype"), [(1, torch.float32), (1, torch.bfloat16), (2, torch.float32), (160, torch.float32)]
)
def test_same_bits_for_any_number_of_threads(instruction_set, order, groups, dtype):
    x = torch.randn(1, 160, 17, 19, dtype=dtype).to(memory_format=order)
    operands = [x, torch.randn(160, 160 // groups, 3, 3, dtype=dtype), torch.randn(160, dtype=dtype)]
    assert_threads_change_no_bit(
        lambda: contract(instruction_set, Convolution(PLAIN, groups), operands, [torch.empty_like(x)])
    )


@pytest.mark.parametrize(
    ("operation", "shapes", "message"),
    [
        (Convolution(PLAIN), [(1, 4, 5, 5), (4, 3, 3, 3), (4,), (1, 4, 5, 5)], "filters do not fit"),
        (Convolution(PLAIN), [(1, 4, 5, 5), (4, 4, 3, 2), (4,), (1, 4, 5, 5)], "filters do not fit"),
        (Convolution(PLAIN, 3), [(1, 4, 5, 5), (4, 4, 3, 3), (4,), (1, 4, 5, 5)], "filters do not fit"),
        (Convolution(PLAIN), [(1, 4, 5, 5), (4, 4, 3, 3), (3,), (1, 4, 5, 5)], "shapes of a convolution"),
        (Convolution(PLAIN), [(1, 4, 5, 5), (4, 4, 3, 3), (4,), (2, 4, 5, 5)], "result does not fit"),
        (
            Pooling(PLAIN._replace(stride=(1, 2**30))),
            [(1, 4, 5, 5), (1, 4, 5, 5)],
            "windows are empty, or reach over",
        ),
        (
            Convolution(PLAIN),
            [(1, 4, 5, 5), (4, 4, 3), (4,), (1, 4, 5, 5)],
            "three dimensions, or all have four",
        ),
        (
            Convolution(PLAIN, 1, packing(_vm.INSTRUCTION_SETS[0], torch.float32)),
            [(1, 4, 5, 5), (1, 5), (4,), (1, 4, 5, 5)],
            "shapes of packed weights",
        ),
        (FilterGradient(PLAIN), [(1, 4, 5, 5), (1, 6, 5, 5), (4, 5, 3, 3)], "filters do not fit"),
        (FilterGradient(PLAIN), [(1, 4, 5, 5), (1, 6, 5, 5), (5, 6, 3, 3)], "filters do not fit"),
        (Fold(PLAIN), [(1, 36, 5, 5), (4,), (1, 4, 5, 5)], "channels-last"),
        (Fold(PLAIN), [(1, 35, 1, 1), (4,), (1, 4, 5, 5)], "a set for each filter position"),
        (Pooling(PLAIN), [(1, 4, 5, 5), (1, 5, 5, 5)], "result does not fit"),
        (Pooling(PLAIN._replace(stride=(0, 1))), [(1, 4, 5, 5), (1, 4, 5, 5)], "a number is out of range"),
    ],
)
def test_wrong_operands_are_refused(operation, shapes, message):
    *operands, out = map(torch.ones, shapes)
    with pytest.raises(ValueError, match=message):
        contract(_vm.INSTRUCTION_SETS[0], operation, operands, [out])
