"""The backward of attention and of depthwise convolutions, and grouped matmul, against their references."""

import math
import random

import pytest
import torch

from dvm_fusion._ir.contractions import Attention, AttentionBackward, DepthwiseBackward, GroupedMatmul, Window
from tests.harness.model_checks import assert_each_close

from .contractions import DTYPES, assert_threads_change_no_bit, assert_writes_only, contract, expected
from .test_attention import random_keep
from .test_vm import strided


def assert_as_defined(instruction_set, rng, operation, operands, shapes, dtype):
    """Some of the results are left out."""
    results = [strided(rng, shape, dtype, may_broadcast=False) for shape in shapes]
    want = expected(operation, operands, results)
    kept = [len(shapes) == 1 or rng.random() < 0.8 for _ in shapes]
    with assert_writes_only(results[0]):
        contract(
            instruction_set,
            operation,
            operands,
            [r if k else None for r, k in zip(results, kept, strict=True)],
        )
        for got, exact, is_kept in zip(results, want, kept, strict=True):
            if is_kept and got.numel():
                slack = max(4 * torch.finfo(dtype).eps, 1e-5) * max(exact.abs().max().item(), 1)
                torch.testing.assert_close(got, exact, rtol=0, atol=slack)


def with_forward(operation, q, k, v, bias, grad):
    wide = [x if x is None else x.double() for x in (q, k, v, bias, None)]
    result, log_sums = Attention(operation.scale, is_causal=operation.is_causal).reference((), *wide)
    return [q, k, v, bias, result.float(), log_sums.float(), grad]


@pytest.mark.parametrize("dtype", DTYPES)
def test_random_attention_backward(instruction_set, dtype):
    rng = random.Random(f"{instruction_set} {dtype}")
    for _ in range(30):
        batch, shared, group = rng.choice([0, 1, 1, 2]), rng.choice([1, 2]), rng.choice([1, 1, 3])
        queries, keys = rng.choices([1, 2, 5, 17, 64, 65, 128, 129, 200, 301], k=2)
        head, value_head = rng.choices([1, 3, 8, 32, 41, 80], k=2)
        heads = (batch, shared * group, queries)
        shapes = [(*heads, head), (batch, shared, keys, head), (batch, shared, keys, value_head)]
        q, k, v, grad = (strided(rng, s, dtype, may_broadcast=True) for s in (*shapes, (*heads, value_head)))
        # Each query sees the first key, since autograd gives NaN for one that sees none.
        keep = random_keep(rng, *heads, keys) | (torch.arange(keys) == 0)
        bias = rng.choice([None, torch.where(keep, torch.randn(keys), -math.inf)])
        operation = AttentionBackward(2.0 ** -(head.bit_length() // 2 + 2), rng.random() < 0.4)
        assert_as_defined(
            instruction_set, rng, operation, with_forward(operation, q, k, v, bias, grad), shapes, dtype
        )


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("queries", "keys", "group"), [(300, 300, 1), (140, 390, 3), (390, 140, 2)])
def test_attention_backward_has_the_same_bits_when_threads_share_a_head(
    instruction_set, queries, keys, group, is_causal
):
    (q, grad), (k, v) = torch.randn(2, 1, 2 * group, queries, 40), torch.randn(2, 1, 2, keys, 40)
    operation = AttentionBackward(0.125, is_causal)
    operands = with_forward(operation, q, k, v, None, grad)
    assert_threads_change_no_bit(
        lambda: contract(
            instruction_set, operation, operands, [torch.full_like(x, math.nan) for x in (q, k, v)]
        )
    )


def test_attention_backward_of_hidden_rows_is_atens(instruction_set):
    q, k, v, grad = torch.randn(4, 1, 2, 40, 8)
    bias = torch.zeros(40, 40).index_fill(0, torch.tensor([3, 39]), -math.inf)
    forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=bias, scale=0.5)
    want = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
        grad, q, k, v, *forward, 0, False, attn_mask=bias, scale=0.5
    )
    operands = [q, k, v, bias, *forward, grad]
    assert_each_close(
        contract(instruction_set, AttentionBackward(0.5), operands, [*torch.empty(3, *q.shape)]), want
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_random_depthwise_backward(instruction_set, dtype):
    rng = random.Random(f"{instruction_set} {dtype}")
    for _ in range(80):
        rank, images, channels = rng.choice([1, 2, 2]), rng.choice([0, 1, 2, 3]), rng.choice([1, 3, 20])
        steps, padding, dilation, taps = (
            (neutral if rank == 1 else rng.choice(pool), rng.choice(pool))
            for pool, neutral in (([1, 1, 2, 3], 1), ([0, 1, 3], 0), ([1, 1, 2], 1), ([1, 2, 3, 7], 1))
        )
        sizes = [d * (t - 1) + rng.choice([1, 2, 7, 19, 40]) for d, t in zip(dilation, taps, strict=True)]
        axes = zip(sizes, padding, dilation, taps, steps, strict=True)
        places = [(size + 2 * p - d * (t - 1) - 1) // step + 1 for size, p, d, t, step in axes]
        shapes = [(images, channels, *sizes[-rank:]), (channels, 1, *taps[-rank:]), (channels,)]
        operands = [
            strided(rng, s, dtype, may_broadcast=True)
            for s in ((images, channels, *places[-rank:]), *shapes[:2])
        ]
        operation = DepthwiseBackward(Window(steps, padding, dilation, (0, 0)))
        assert_as_defined(instruction_set, rng, operation, operands, shapes, dtype)


def test_pixel_that_is_infinite_spoils_only_the_taps_that_see_it(instruction_set):
    x, operation = torch.ones(1, 1, 5, 5), DepthwiseBackward(Window((1, 1), (0, 0), (1, 1), (0, 0)))
    x[..., 2, 4] = math.inf
    operands = [torch.ones(1, 1, 3, 3), x, torch.ones(1, 1, 3, 3)]
    _, got, _ = contract(instruction_set, operation, operands, [None, torch.empty(1, 1, 3, 3), None])
    assert got[0, 0].tolist() == [[9, 9, math.inf]] * 3


@pytest.mark.parametrize("dtype", DTYPES)
def test_random_grouped_matmul(instruction_set, dtype):
    rng = random.Random(f"{instruction_set} {dtype}")
    for _ in range(60):
        groups, cuts_rows = rng.choice([1, 2, 9]), rng.random() < 0.5
        rows, depth, columns = rng.choices([0, 1, 3, 17, 64, 150], k=3)
        ends = sorted(rng.randint(0, rows if cuts_rows else depth) for _ in range(groups))
        a, b = (
            strided(rng, s, dtype, may_broadcast=True)
            for s in [(rows, depth), (groups, depth, columns)[not cuts_rows :]]
        )
        operands = [a, b, torch.tensor(ends, dtype=rng.choice([torch.int32, torch.int64]))]
        assert_as_defined(
            instruction_set, rng, GroupedMatmul(), operands, [(groups, rows, columns)[cuts_rows:]], dtype
        )


@pytest.mark.parametrize(
    ("ends", "message"), [([3, 2], "1 ends at 2, which is not from 3 to 4"), ([5, 5], "0 ends at 5")]
)
def test_groups_that_do_not_fit_are_refused(ends, message):
    with pytest.raises(ValueError, match=message):
        contract(
            "baseline",
            GroupedMatmul(),
            [torch.ones(4, 2), torch.ones(2, 2, 3), torch.tensor(ends)],
            [torch.empty(4, 3)],
        )


def test_threads_change_no_bit(instruction_set):
    x, attention = torch.randn(3, 8, 150, 32), AttentionBackward(0.2, True)
    filters, ends = torch.randn(8, 1, 3, 3), torch.tensor([1, 700, 3000])
    for operation, operands, shapes in [
        (attention, with_forward(attention, x, x.cos(), x.sin(), None, x), [x.shape] * 3),
        (
            DepthwiseBackward(Window((1, 1), (1, 1), (1, 1), (0, 0))),
            [x, x, filters],
            [x.shape, filters.shape, (8,)],
        ),
        (GroupedMatmul(), [x.view(-1, 32), x[:, 0].mT, ends], [(3600, 150)]),
    ]:
        assert_threads_change_no_bit(
            lambda *step: contract(instruction_set, *step[:2], [torch.empty(s) for s in step[2]]),
            operation,
            operands,
            shapes,
        )
