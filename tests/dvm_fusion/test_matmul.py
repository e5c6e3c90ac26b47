"""Our matmul against ATen's."""

import math
import random

import pytest
import torch

from dvm_fusion import _vm
from dvm_fusion._ir.contractions import MATRIX_ORDER, Matmul, pack
from dvm_fusion._options import MICROKERNELS, Microkernel, Options
from tests.harness.compilers import threads

from .contractions import (
    DTYPES,
    assert_threads_change_no_bit,
    assert_writes_only,
    contract,
    expected,
    loaded_contraction,
    packing,
)
from .test_vm import strided


def multiply(instruction_set, a, b, *bias, out=None):
    out = a.new_empty(*a.shape[:-1], b.shape[-1]) if out is None else out
    return contract(instruction_set, Matmul(), [a, b, *(bias or [None])], [out])[0]


def in_each_order(a, b):
    return [(left, right) for left in (a, a.mT.contiguous().mT) for right in (b, b.mT.contiguous().mT)]


@pytest.mark.parametrize("dtype", DTYPES)
def test_random_shapes_and_strides(instruction_set, dtype):
    """Small whole numbers keep every order of summation exact."""
    rng, sizes = random.Random(str(dtype)), [0, 1, 1, 2, 3, 4, 7, 16, 33, 47, 64, 200, 263, 1100, 9001]
    candidates = [rng.choices(sizes, k=3) for _ in range(150)]
    for rows, k, columns in (s for s in candidates if math.prod(max(size, 8) for size in s) < 5e6):
        batch = rng.choice([(), (), (1,), (3,)])
        biases = [(columns,), (rows, 1), (rows, columns), (*batch, rows, columns), ()]
        shapes = [(*batch, rows, k), (*batch, k, columns), *rng.sample(biases, rng.randrange(2))]
        a, b, *bias = (strided(rng, shape, dtype, may_broadcast=True) for shape in shapes)
        out = strided(rng, (*batch, rows, columns), dtype, may_broadcast=False)
        with assert_writes_only(out):
            multiply(instruction_set, a, b, *bias, out=out)
            assert torch.equal(out, (a.float() @ b.float() + sum(bias)).to(dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_random_batches_of_small_matrices(instruction_set, dtype):
    rng = random.Random(str(dtype))
    for _ in range(150):
        (rows, k, columns), batch = rng.choices([1, 2, 3, 8, 13, 16, 24, 49, 64], k=3), rng.choice([2, 7, 40])
        biases = [(columns,), (batch, rows, 1), (batch, rows, columns)]
        shapes = [(batch, rows, k), (batch, k, columns), *rng.sample(biases, rng.randrange(2))]
        a, b, *bias = (strided(rng, shape, dtype, may_broadcast=True) for shape in shapes)
        out = strided(rng, (batch, rows, columns), dtype, may_broadcast=False)
        with assert_writes_only(out):
            multiply(instruction_set, a, b, *bias, out=out)
            assert torch.equal(out, (a.float() @ b.float() + sum(bias)).to(dtype))


@pytest.mark.parametrize(
    "shapes", [[(20, 4096), (4096, 21)], [(900, 8), (8, 300)], [(500, 9, 30), (500, 30, 7)]]
)
def test_short_matmuls_have_the_same_bits_for_any_number_of_threads(instruction_set, shapes):
    assert_threads_change_no_bit(multiply, instruction_set, *map(torch.randn, shapes))


@pytest.mark.parametrize("dtype", DTYPES)
def test_several_products_scaled_or_packed(instruction_set, dtype):
    rng = random.Random(str(dtype))
    for _ in range(40):
        rows, k = rng.choice([1, 2, 5, 16, 50, 130]), rng.choice([1, 7, 64, 131, 1100, 2500])
        widths = rng.choices([1, 3, 20, 64, 100, 300], k=rng.randint(1, 3))
        layout = packing(instruction_set, dtype) if rng.random() < 0.5 else None
        operation = Matmul(*rng.choice([(1, 1), (1, 1), (0.5, 1), (-2, 0.25)]), layout)
        operands = [strided(rng, (rows, k), dtype, may_broadcast=True)]
        for width in widths:
            b, bias = (strided(rng, shape, dtype, may_broadcast=True) for shape in [(k, width), (width,)])
            operands += [pack(b, layout, MATRIX_ORDER) if layout else b, rng.choice([bias, None])]
        results = [strided(rng, (rows, width), dtype, may_broadcast=False) for width in widths]
        contract(instruction_set, operation, operands, results)
        torch.testing.assert_close(results, expected(operation, operands, results), rtol=0, atol=0)


def test_a_matrix_and_its_transpose_are_packed_apart(instruction_set):
    a, b = torch.randint(-2, 3, (900, 48)).float(), torch.randint(-2, 3, (48, 48)).float()
    results = contract(instruction_set, Matmul(), [a, b, None, b.t(), None], [a.clone(), a.clone()])
    torch.testing.assert_close(results, [a @ b, a @ b.t()], rtol=0, atol=0)


@pytest.mark.parametrize("strides", [(0, 0), (0, 1), (1, 0), (2, 2)])
def test_empty_k_gives_the_bias(instruction_set, strides):
    a, b, bias = torch.empty_strided((40, 0), strides), torch.empty_strided((0, 50), strides), torch.randn(50)
    assert torch.equal(multiply(instruction_set, a, b, bias), bias.expand(40, 50))


def test_more_sums_than_the_scratch_memory_holds(instruction_set):
    a, b = torch.randint(-2, 3, (21_000, 520)).float(), torch.randint(-2, 3, (520, 48)).float()
    assert torch.equal(multiply(instruction_set, a.bfloat16(), b.bfloat16()), (a @ b).bfloat16())


@pytest.mark.parametrize(("rows", "columns"), [(1, 37), (3, 70), (37, 2), (37, 70)])
def test_nan_and_infinity_reach_only_their_own_row_and_column(instruction_set, rows, columns):
    a, b = torch.ones(rows, 45), torch.ones(45, columns)
    multiply(instruction_set, a.new_full((70, 70), math.nan), a.new_full((70, 70), math.nan))  # as leftovers
    a[-1, -1], b[-1, 0], b[0, -1] = math.inf, 0, math.nan
    for left, right in in_each_order(a, b):
        torch.testing.assert_close(multiply(instruction_set, left, right), a @ b, equal_nan=True)


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (1, 32), (4, 5)])
def test_a_million_terms_that_do_not_cancel(instruction_set, rows, columns):
    a, b = torch.rand(rows, 1_000_003), torch.rand(1_000_003, columns)
    exact = a.double() @ b.double()
    torch.testing.assert_close(multiply(instruction_set, a, b).double(), exact, rtol=3e-6, atol=0)


@pytest.mark.parametrize(
    "shape", [(300, 700, 200), (20, 1100, 500), (1, 1100, 900), (3, 700, 1000), (40, 9000, 50)]
)
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_same_bits_for_any_number_of_threads(instruction_set, shape, dtype):
    a, b, bias = (torch.randn(sizes, dtype=dtype) for sizes in (shape[:2], shape[1:], shape[2:]))
    for operands in in_each_order(a, b):
        assert_threads_change_no_bit(multiply, instruction_set, *operands, bias)


@pytest.mark.parametrize("dtype", DTYPES)
def test_long_k_is_split(instruction_set, dtype):
    rng = random.Random(str(dtype))
    for _ in range(20):
        batch, (m, n) = rng.choice([(), (1,), (3,)]), rng.choices([1, 2, 5, 33, 70], k=2)
        k, operation = rng.choice([4096, 4097, 8191, 33_001]), Matmul(*rng.choice([(1, 1), (-2, 0.25)]))
        shapes = (*batch, m, k), (*batch, k, n), rng.choice([(n,), (m, 1), (*batch, m, n)])
        a, b, bias = (strided(rng, shape, dtype, may_broadcast=True) for shape in shapes)
        operands, out = (
            [a, b, rng.choice([bias, None])],
            strided(rng, (*batch, m, n), dtype, may_broadcast=False),
        )
        with assert_writes_only(out):
            contract(instruction_set, operation, operands, [out])
            torch.testing.assert_close([out], expected(operation, operands, [out]), rtol=0, atol=0)


def test_a_short_last_part_of_k_is_packed_anew(instruction_set):
    """All parts of an expanded operand start at one address."""
    a, b = torch.randint(-2, 3, (2, 50, 4130)).float(), torch.arange(50.0).expand(2, 4130, 50)
    with threads(1):
        for left, right in ((a, b), (b.mT, a.mT)):
            assert torch.equal(multiply(instruction_set, left, right), left @ right)


def test_the_parts_of_a_long_k_are_summed_apart(instruction_set):
    """In one sum, 2^24 would swallow each later chunk's 1."""
    a, b = torch.zeros(8, 4096), torch.ones(4096, 8)
    a[:, 0], a[:, 2048], a[:, 4095] = 2**24, 1, 1
    assert multiply(instruction_set, a, b).unique().tolist() == [2**24 + 2]


def test_a_prepared_step_follows_its_operands_strides_and_threads(instruction_set):
    run = loaded_contraction(instruction_set, Matmul(), [torch.ones(1), torch.ones(1), None], [torch.ones(1)])
    rng = random.Random(0)
    for _ in range(40):
        m, k, n = rng.choice([(70, 300, 90), (70, 300, 1), (40, 33, 90)])
        a, b, out = (
            strided(rng, shape, torch.float32, may_broadcast=False) for shape in [(m, k), (k, n), (m, n)]
        )
        for count in rng.choices([1, 2], k=2):
            with threads(count):
                run(a.neg_(), b, None, out)
            assert torch.equal(out, a @ b)
        with pytest.raises(ValueError, match="do not fit"):
            run(a, b[1:], None, out)


def test_as_accurate_as_the_library(instruction_set):
    a, b = torch.randn(300, 700), torch.randn(700, 200)
    exact = a.double() @ b.double()
    assert (multiply(instruction_set, a, b) - exact).abs().max() < 2 * (a @ b - exact).abs().max()


@pytest.mark.parametrize(
    ("isa", "features", "precision", "setting", "expected"),
    [
        ("avx2", "", "bf16", None, DTYPES),
        ("avx512", "avx512_bf16", "ieee", None, DTYPES),
        ("avx2", "avx512_bf16", "ieee", None, DTYPES[::2]),
        ("avx512", "avx512_bf16", "bf16", None, DTYPES[1:]),
        ("avx512", "avx512_bf16 amx_bf16", "ieee", None, DTYPES[::2]),
        ("avx512", "avx512_bf16 amx_bf16 amx_fp16", "ieee", None, DTYPES[:1]),
        ("avx512", "avx512_bf16 amx_bf16", "bf16", True, DTYPES),
        ("avx512", "avx512_bf16", "ieee", False, []),
        ("neon", "", "ieee", None, DTYPES),
        ("baseline", "", "ieee", None, []),
        ("baseline", "", "ieee", True, DTYPES),
    ],
)
def test_who_multiplies(isa, features, precision, setting, expected, monkeypatch):
    monkeypatch.setitem(MICROKERNELS, "avx512", (Microkernel("bfloat16", torch.bfloat16, 64, 2),))
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(features.split(), True))
    monkeypatch.setattr("sys.platform", "linux")
    library = torch.backends.mkldnn.matmul
    before, library.fp32_precision = library.fp32_precision, precision
    try:
        assert list(Options(isa=isa, cpu_matmul=setting).matmul_dtypes) == expected
    finally:
        library.fp32_precision = before


@pytest.mark.parametrize(
    ("operands", "error", "message"),
    [
        (lambda x: (x, x[1:]), ValueError, "shapes of a matmul do not fit"),
        (lambda x: (x, x, x[1:]), ValueError, "shapes of a matmul do not fit"),
        (lambda x: (x, x.half()), ValueError, "operands of a matmul differ in dtype"),
        (lambda x: (x.double(), x.double()), TypeError, "takes float32, bfloat16 or float16"),
        (lambda x: (x[None, None], x), ValueError, "an operand of a matmul has too many dimensions"),
        (lambda x: (x, x, x.bool()), TypeError, "takes float32, bfloat16 or float16"),
        (lambda x: (x, x, x, x), ValueError, "wrong number of operands or results"),
    ],
)
def test_wrong_operands_are_refused(operands, error, message):
    with pytest.raises(error, match=message):
        multiply(_vm.INSTRUCTION_SETS[0], *operands(torch.ones(40, 40)))
