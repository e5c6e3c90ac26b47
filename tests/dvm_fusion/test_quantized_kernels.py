"""The kernels for quantized operands, against their references. Small whole numbers keep every sum exact."""

import random

import pytest
import torch

from dvm_fusion._ir.contractions import MATRIX_ORDER, Convolution, Matmul, Packing, Window, filter_order, pack
from dvm_fusion._ir.quantization import Quantization
from dvm_fusion._options import MICROKERNELS

from .contractions import DTYPES, assert_threads_change_no_bit, assert_writes_only, contract, expected
from .test_vm import strided

FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2]


def random_bytes(rng, shape, dtype, **settings):
    """Half of them are the least or the greatest, on which a saturating product would fail."""
    tensor, limits = strided(rng, shape, dtype, **settings), torch.iinfo(dtype)
    memory = torch.empty(0, dtype=dtype).set_(tensor.untyped_storage())
    memory.copy_(
        torch.randint(limits.min - 128, limits.max + 129, memory.shape).clamp(limits.min, limits.max)
    )
    return tensor


def random_weights(rng, how, k, n, dtype):
    """The codes, a bias, the three factors and the groups."""
    per_row = k * how.bits // 8
    memory = torch.randint(256, (n, per_row + rng.choice([0, 0, 8])), dtype=torch.uint8)
    if how.bits == 8:
        memory = (memory % 16 - 8 * how.is_signed).to(torch.int8).view(torch.uint8)
    codes = memory[:, :per_row]
    codes = codes.view(torch.int32) if per_row % 4 == 0 and rng.random() < 0.3 else codes
    groups = -(-k // how.group) if how.group else 1

    def factors(dtypes):
        shape = rng.choice([(groups, n)] * 4 + [(1, n), (1, 1)])
        made = strided(rng, shape, rng.choice(dtypes), may_broadcast=True)
        return made.clamp(0, 4) if made.dtype == torch.uint8 else made

    bias = rng.choice([None, strided(rng, (n,), dtype, may_broadcast=True)])
    scales, offsets = (factors(DTYPES) if rng.random() < chance else None for chance in (0.8, 0.3))
    return [
        codes.t(),
        bias,
        scales,
        factors([*DTYPES, torch.int8, torch.uint8]) if rng.random() < 0.3 else None,
        offsets,
        torch.randint(groups, (k,)).int() if rng.random() < 0.1 else None,
    ]


@pytest.mark.parametrize("dtype", DTYPES)
def test_random_quantized_weights(instruction_set, dtype):
    rng = random.Random(str(dtype))
    for _ in range(120):
        bits, group = rng.choice([4, 8]), rng.choice([0, 32, 32, 96, 128])
        rows, k = rng.choice([*range(1, 18), 40, 130]), rng.choice([32, 96, 576, 1152, 2304, 8448])
        k -= rng.choice([0, 0, 1, 27]) * (bits == 8)
        how = Quantization(bits, rng.random() < 0.4, group, rng.choice([0, 0, 8, 3]))
        widths = rng.choices([1, 5, 16, 37, 100], k=rng.randint(1, 2))
        batch = rng.choice([(), (), (), (2,)])
        operands = [strided(rng, (*batch, rows, k), dtype, may_broadcast=True)]
        operands += [each for n in widths for each in random_weights(rng, how, k, n, dtype)]
        results = [strided(rng, (*batch, rows, n), dtype, may_broadcast=False) for n in widths]
        with assert_writes_only(results[0]):
            contract(instruction_set, Matmul(quantization=how), operands, results)
            exact = expected(Matmul(quantization=how), operands, results)
            torch.testing.assert_close(results, exact, rtol=0, atol=0)


@pytest.mark.parametrize("rows", [1, 8, 32])
@pytest.mark.parametrize("rounding", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("dtype", [*FLOAT8, torch.int8, torch.uint8])
def test_each_code_gives_eagers_very_weight(instruction_set, dtype, rounding, rows):
    """Each output has one code that is not zero, so NaN and infinity must reach that output alone."""
    codes = torch.zeros(256, 32, dtype=torch.uint8)
    codes[:, 5] = torch.arange(256)
    codes, scales, a = codes.view(dtype), torch.rand(1, 256), torch.eye(32)[5].expand(rows, 32)
    operation = Matmul(quantization=Quantization(is_signed=dtype.is_signed, rounding=rounding))
    (result,) = contract(
        instruction_set, operation, [a, codes.t(), None, scales, None, None, None], [torch.empty(rows, 256)]
    )
    weights = (codes[:, 5].float() * scales).to(getattr(torch, rounding)).float()
    torch.testing.assert_close(result, weights.expand(rows, 256), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("rows", "n"), [(1, 9000), (7, 700), (90, 700)])
def test_quantized_weights_give_the_same_bits_for_any_number_of_threads(instruction_set, rows, n):
    codes = torch.randint(256, (n, 640), dtype=torch.uint8).t()
    operands = [torch.randn(rows, 1280), codes, None, torch.rand(n, 40).t(), None, None, None]
    operation = Matmul(quantization=Quantization(4, False, 32, 8))
    assert_threads_change_no_bit(
        lambda: contract(instruction_set, operation, operands, [torch.empty(rows, n)])
    )
    exact = expected(operation, operands, [torch.empty(rows, n)])
    torch.testing.assert_close(
        contract(instruction_set, operation, operands, [torch.empty(rows, n)]), exact, rtol=0, atol=3e-4
    )


@pytest.fixture(params=["int8", "int8_dot" if "neon" in MICROKERNELS else "int8_vnni"])
def integer_row(request, instruction_set, monkeypatch):
    """Makes that row the only one for integers, and returns its packing."""
    rows = MICROKERNELS[instruction_set]
    kept = tuple(row for row in rows if row.dtype != torch.int8 or row.name == request.param)
    if not (own := [row for row in kept if row.dtype == torch.int8]):
        pytest.skip("this processor has no dot product of bytes")
    monkeypatch.setitem(MICROKERNELS, instruction_set, kept)
    return Packing(own[0].nr, own[0].kr)


def random_zero_points(rng, dtype, n):
    limits = torch.iinfo(dtype)
    of_weights = rng.choice([None, None, torch.zeros(n).int(), torch.randint(-128, 128, (n,)).int()])
    return rng.choice([0, 0, limits.min, limits.max, rng.randint(limits.min, limits.max)]), of_weights


def test_random_integer_matmuls(instruction_set, integer_row):
    rng, sizes = random.Random(0), [1, 2, 3, 4, 7, 16, 17, 33, 64, 200]
    for _ in range(200):
        m, k, dtype = (
            rng.choice(sizes),
            rng.choice([0, *sizes, 263, 2100, 9001]),
            rng.choice([torch.int8, torch.uint8]),
        )
        widths, layout = (
            rng.choices(sizes, k=rng.randint(1, 2)),
            integer_row if k and rng.random() < 0.3 else None,
        )
        operands = [random_bytes(rng, (m, k), dtype, may_broadcast=True)]
        for n in widths:
            b = random_bytes(rng, (k, n), torch.int8, may_broadcast=True)
            b = b.t().contiguous().t() if rng.random() < 0.4 else b
            zero_point, of_weights = random_zero_points(rng, dtype, n) if rng.random() < 0.6 else (0, None)
            operands += [pack(b, layout, MATRIX_ORDER) if layout else b, of_weights]
        operation = Matmul(packing=layout, zero_point=zero_point)
        results = [strided(rng, (m, n), torch.int32, may_broadcast=False) for n in widths]
        contract(instruction_set, operation, operands, results)
        torch.testing.assert_close(results, expected(operation, operands, results), rtol=0, atol=0)


@pytest.mark.parametrize("rows", [1, 40])
def test_no_integer_sum_saturates(instruction_set, integer_row, rows):
    a, b = (
        torch.full((rows, 100_000), -128, dtype=torch.int8),
        torch.full((40, 100_000), -128, dtype=torch.int8),
    )
    (result,) = contract(
        instruction_set, Matmul(), [a, b.t(), None], [torch.empty(rows, 40, dtype=torch.int32)]
    )
    assert result.unique().tolist() == [100_000 * 128 * 128]


def test_random_integer_convolutions(instruction_set, integer_row):
    rng = random.Random(0)
    for _ in range(100):
        channels, n = rng.choice([1, 3, 8, 21, 64, 128, 300]), rng.choice([1, 9, 16, 70])
        size, stride, padding, dilation = (
            rng.choices(each, k=2) for each in ([1, 1, 3, 4], [1, 1, 2], [0, 1, 2], [1, 1, 2])
        )
        shape = rng.choice([1, 2]), channels, rng.randint(7, 12), rng.randint(7, 20)
        dtype, filters = (
            rng.choice([torch.int8, torch.uint8]),
            random_bytes(rng, (n, channels, *size), torch.int8, may_broadcast=False),
        )
        x = random_bytes(rng, shape, dtype, may_broadcast=False)
        x = x.contiguous(memory_format=torch.channels_last) if rng.random() < 0.8 else x
        zero_point, of_weights = random_zero_points(rng, dtype, n)
        shifted = filters.double() - (0 if of_weights is None else of_weights.view(-1, 1, 1, 1))
        exact = torch.conv2d(x.double() - zero_point, shifted, None, stride, padding, dilation).int()
        layout = integer_row if rng.random() < 0.5 else None
        filters = (
            pack(filters, layout, filter_order(4))
            if layout
            else filters.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
        )
        operation = Convolution(Window(*map(tuple, (stride, padding, dilation, size))), 1, layout, zero_point)
        order = rng.choice([torch.channels_last, torch.contiguous_format])
        results = contract(
            instruction_set,
            operation,
            [x, filters, of_weights],
            [torch.empty_like(exact, memory_format=order)],
        )
        torch.testing.assert_close(
            results + expected(operation, [x, filters, of_weights], results), [exact] * 2, rtol=0, atol=0
        )


BYTES = torch.ones(64, 64, dtype=torch.int8)


@pytest.mark.parametrize(
    ("how", "codes", "scales", "message"),
    [
        (Quantization(4), BYTES.t(), None, "do not fit"),
        (Quantization(3), BYTES.t(), None, "integers of 4 or 8 bits"),
        (Quantization(), BYTES, None, "side by side"),
        (Quantization(group=16), BYTES.t(), None, "whole blocks"),
        (Quantization(group=32), BYTES.t(), torch.ones(3, 64), "do not fit"),
        (Quantization(), BYTES.t(), torch.ones(1, 64).double(), "scales and zero points are"),
        (Quantization(), BYTES.t().half(), None, "integers of 4 or 8 bits"),
    ],
)
def test_wrong_quantized_weights_are_refused(instruction_set, how, codes, scales, message):
    with pytest.raises((TypeError, ValueError), match=message):
        contract(
            instruction_set,
            Matmul(quantization=how),
            [BYTES.float(), codes, None, scales, None, None, None],
            [BYTES.float()],
        )


@pytest.mark.parametrize(
    ("operation", "zero_points", "dtype", "message"),
    [
        (Matmul(), None, torch.float32, "takes float32"),
        (Matmul(), BYTES[0], torch.int32, "gives int32"),
        (Matmul(), BYTES.int(), torch.int32, "too many dimensions"),
        (Matmul(alpha=2), None, torch.int32, "cannot be scaled"),
        (Matmul(zero_point=128), None, torch.int32, "out of range"),
    ],
)
def test_wrong_integer_operands_are_refused(instruction_set, operation, zero_points, dtype, message):
    with pytest.raises((TypeError, ValueError), match=message):
        contract(instruction_set, operation, [BYTES, BYTES, zero_points], [BYTES.to(dtype)])
