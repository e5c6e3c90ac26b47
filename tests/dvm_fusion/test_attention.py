"""Our attention against its reference, and that against ATen's."""

import math
import random

import pytest
import torch

from dvm_fusion import _vm
from dvm_fusion._ir.contractions import Attention

from .contractions import DTYPES, assert_threads_change_no_bit, assert_writes_only, contract, expected
from .test_vm import strided

FLASH = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


def attend(instruction_set, operation, q, k, v, bias=None, keep=None):
    results = [q.new_empty(*q.shape[:-1], v.size(-1)), torch.empty(q.shape[:-1])]
    operands = [q, k, v, bias, keep]
    return contract(instruction_set, operation, operands, results), expected(operation, operands, results)


def random_keep(rng, batch, heads, queries, keys):
    """As models make them: whole blocks are hidden, and at times whole rows."""
    query, key = torch.arange(queries)[:, None], torch.arange(keys)
    return rng.choice(
        [
            key <= query,
            (key <= query) & (key > query - 40),
            key < torch.randint(keys + 1, (batch, 1, 1, 1)),
            key >= torch.randint(keys + 1, (batch, 1, 1, 1)),
            torch.rand(batch, heads, queries, keys) < 0.7,
            (torch.rand(keys, queries) < 0.1).t(),
            query % 3 > 0,
        ]
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_random_attention(instruction_set, dtype):
    rng = random.Random(f"{instruction_set} {dtype}")
    for _ in range(90):
        batch, shared, group = rng.choice([0, 1, 1, 1, 2, 2]), rng.choice([1, 2]), rng.choice([1, 1, 3])
        queries, keys = rng.choices([0, 1, 1, 2, 3, 5, 17, 64, 65, 129, 200, 301], k=2)
        head, value_head = rng.choices([1, 3, 8, 32, 41, 80, 160], k=2)
        shapes = [
            (batch, shared * group, queries, head),
            (batch, shared, keys, head),
            (batch, shared, keys, value_head),
        ]
        q, k, v = (strided(rng, shape, dtype, may_broadcast=True) for shape in shapes)
        scores, hidden = (*shapes[0][:3], keys), rng.choice([-math.inf, -math.inf, -1e4])
        bias = torch.where(random_keep(rng, *scores), rng.choice([0, torch.randn(keys)]), hidden)
        bias = rng.choice([None, bias, bias.to(dtype)])
        keep = rng.choice([None, None, random_keep(rng, *scores)])
        scale = rng.choice([1, 1, 1, -1, 0]) * 2.0 ** -(head.bit_length() // 2 + 2)
        operation = Attention(scale, hidden, rng.random() < 0.3, rng.random() < 0.7)
        results = [strided(rng, (*scores[:3], value_head), dtype, may_broadcast=False), None]
        operands = [q, k, v, bias, keep]
        # Beside -1e4, float32 keeps a score to 1e-3.
        slack = max(4 * torch.finfo(dtype).eps, 5e-3 if hidden == -1e4 else 1e-5)
        with assert_writes_only(results[0]):
            got, want = (
                contract(instruction_set, operation, operands, results),
                expected(operation, operands, results),
            )
            torch.testing.assert_close(got, want, rtol=0, atol=slack, equal_nan=True)


@pytest.mark.parametrize("queries", [2, 150])
@pytest.mark.parametrize("is_causal", [False, True])
def test_hidden_rows_and_log_sums_are_atens(instruction_set, queries, is_causal):
    q, (k, v), bias = torch.randn(2, 4, queries, 24), torch.randn(2, 2, 2, 140, 24), torch.randn(queries, 140)
    bias[1] = bias[:, 100:] = -math.inf
    got, want = attend(instruction_set, Attention(0.2, is_causal=is_causal), q, k, v, bias)
    eager = list(FLASH(q, k, v, 0.0, is_causal, attn_mask=bias, scale=0.2))
    torch.testing.assert_close([got, want], [eager, eager])
    assert not got[0][:, :, 1].any()


@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("operand", [1, 2, 3])
def test_an_added_mask_hides_no_nan(instruction_set, queries, dtype, value, operand):
    """Blocks that it hides are skipped only if that changes nothing."""
    operands = [torch.rand(1, 1, length, 8).to(dtype) for length in (queries, 300, 300)]
    operands.append(torch.zeros(1, 1, queries, 300).index_fill(3, torch.arange(20, 300), -math.inf))
    if queries == 1:  # the keys after the last visible one are an unfilled cache, and are not read
        operands[3][..., -1] = 0
    operands[operand][(0, 0, 0, 290) if operand == 3 else (0, 0, 290, 5)] = value
    (got, _), (want, _) = attend(instruction_set, Attention(1), *operands)
    assert want.isnan().any()
    torch.testing.assert_close(got, want, equal_nan=True)


@pytest.mark.parametrize("hidden", [-math.inf, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("zeroes_hidden_rows", [False, True])
def test_one_query_splits_the_filled_part_of_a_long_cache(instruction_set, hidden, zeroes_hidden_rows):
    """The first sequence has only its last keys, and the second has none."""
    q, (k, v), key = torch.randn(4, 4, 1, 40), torch.randn(2, 4, 2, 3000, 40), torch.arange(3000)
    seen = torch.stack([key > 2900, key < 0, key < 1111, key < 70])[:, None, None]
    operation = Attention(0.3, zeroes_hidden_rows=zeroes_hidden_rows)
    want = attend(instruction_set, operation, q, k, v, torch.where(seen, 0, hidden))[1]
    v[2:, :, 1111:] = math.nan

    def run():
        return attend(instruction_set, operation, q, k, v, torch.where(seen, 0, hidden))[0]

    torch.testing.assert_close(run(), want, equal_nan=True)
    assert_threads_change_no_bit(run)


def test_a_score_can_outweigh_a_finite_mask(instruction_set):
    q, k, v, bias = (
        torch.ones(1, 1, 9, 4),
        torch.zeros(1, 1, 300, 4),
        torch.randn(1, 1, 300, 4),
        torch.zeros(300),
    )
    k[..., 290, :], bias[200:] = 1e4, -1e4
    (got, _), _ = attend(instruction_set, Attention(1), q, k, v, bias)
    assert torch.equal(got, v[..., 290, :].expand_as(got))


@pytest.mark.parametrize("queries", [1, 9])
def test_huge_scores_and_a_million_keys(instruction_set, queries):
    q, (k, v) = torch.rand(1, 1, queries, 4), torch.rand(2, 1, 1, 1_000_003, 4)
    torch.testing.assert_close(*attend(instruction_set, Attention(1), q, k, v), rtol=1e-5, atol=0)
    torch.testing.assert_close(*attend(instruction_set, Attention(1e20), q, k[:, :, :500], v[:, :, :500]))


def test_as_accurate_as_the_library(instruction_set):
    q, k, v = torch.randn(3, 1, 4, 300, 64)
    (got, _), (exact, _) = attend(instruction_set, Attention(0.5), q, k, v)
    assert (got - exact).abs().mean() < 1.5 * (FLASH(q, k, v, scale=0.5)[0] - exact).abs().mean()


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("queries", [3, 130, 450])
def test_same_bits_for_any_number_of_threads(instruction_set, dtype, queries):
    q, (k, v) = torch.randn(1, 1, queries, 40, dtype=dtype), torch.randn(2, 1, 1, 700, 40, dtype=dtype)
    for bias in (None, torch.full((queries, 700), -300.0).triu(50)):
        assert_threads_change_no_bit(
            lambda bias=bias: attend(instruction_set, Attention(0.2), q, k, v, bias)[0]
        )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {"k": x[:, :3]}, "heads of attention do not fall into groups"),
        (lambda x: {"k": x[..., 1:]}, "shapes of attention do not fit"),
        (lambda x: {"v": x[:, :, 1:]}, "shapes of attention do not fit"),
        (lambda x: {"bias": x[..., 1:]}, "shapes of attention do not fit"),
        (lambda x: {"v": x.half()}, "operands of attention differ in dtype"),
    ],
)
def test_wrong_operands_are_refused(change, message):
    x = torch.ones(2, 4, 8, 8)
    operands = {"q": x, "k": x, "v": x, "bias": None, "keep": None} | change(x)
    with pytest.raises(ValueError, match=message):
        contract(_vm.INSTRUCTION_SETS[0], Attention(1), list(operands.values()), [x.clone(), None])
