"""flex_attention on the attention step."""

import math

import pytest
import torch
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention

from tests.harness.compilers import (
    assert_same_bits,
    assert_same_values,
    significant_strides,
    tensors_in,
    threads,
    watch,
)
from tests.harness.contractions import steps_of
from tests.harness.model_checks import assert_each_close
from tests.harness.models import build_model, make_batch

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")

GENERATOR = torch.Generator().manual_seed(0)
SLOPES, TABLE = torch.rand(6, generator=GENERATOR), torch.randn(6, 900, generator=GENERATOR)
DOCUMENTS = torch.randint(4, (2, 400), generator=GENERATOR).sort().values

SCORE_MODS = {
    "none": None,
    "alibi": lambda score, b, h, i, j: score + SLOPES[h] * (j - i) / 8,
    "soft cap": lambda score, b, h, i, j: 3 * (score / 3).tanh(),
    "relative table": lambda score, b, h, i, j: score + TABLE[h, i - j] * (b + 1),
    "past int32": lambda score, b, h, i, j: score + (i * 1103515245 + j * 12345) % 7,
    "constant": lambda score, b, h, i, j: score * torch.tensor([0.5, 2.0])[j % 2],
    "masking": lambda score, b, h, i, j: torch.where(i % 5 == 0, -math.inf, score),
}
MASK_MODS = {
    "none": None,
    "causal": lambda b, h, i, j: i >= j,
    "window": lambda b, h, i, j: (j - i - 150).abs() <= 10 * h,
    "documents": lambda b, h, i, j: DOCUMENTS[b, i] == DOCUMENTS[b, j],
}


def operands(queries, keys, dtype=torch.float32, heads=6, shared=6, key_batch=2):
    q = torch.randn(2, queries, heads, 24, dtype=dtype).transpose(1, 2)
    return q, *(torch.randn(key_batch, shared, keys, size, dtype=dtype) for size in (24, 40))


def attend(q, k, v, score_mod, mask):
    result, aux = flex_attention(q, k, v, score_mod, mask, enable_gqa=True, return_aux=AuxRequest(lse=True))
    return result, aux.lse


def assert_runs_on_the_step(compiled, args, score_mod=None, mask=None):
    compiled(*args, score_mod, mask)
    activity, want = watch(compiled, *args, score_mod, mask), attend(*args, score_mod, mask)
    assert (activity.contractions, activity.aten) == (["dvm::attention"], set())
    for at, (got, eager) in enumerate(zip(activity.result, want, strict=True)):
        exact = lambda at=at: attend(*(x.double() for x in args), score_mod, mask)[at]  # noqa: E731
        assert_same_values(got, eager, exact)
        assert significant_strides(got) == significant_strides(eager)


@pytest.mark.parametrize(
    ("score_mod", "mask_mod"),
    [*zip(SCORE_MODS, [*MASK_MODS, "causal", "none", "window"], strict=True), ("none", "documents")],
)
def test_mods_are_kernels(backend, score_mod, mask_mod):
    """Each size has a last block that is cut short, and the second streams its keys."""
    compiled = torch.compile(attend, backend=backend, fullgraph=True, dynamic=False)
    for queries, keys, block in [(150, 333, (40, 56)), (1, 390, 128)]:
        make = MASK_MODS[mask_mod]
        mask = make and create_block_mask(make, 2, 6, queries, keys, "cpu", block)
        args = operands(queries, keys, shared=2)
        assert_runs_on_the_step(compiled, args, SCORE_MODS[score_mod], mask)
        inside = steps_of(compiled, *args, SCORE_MODS[score_mod], mask)["inside"]
        assert inside == (score_mod != "none") + (mask_mod != "none")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_scores_of_half_precision_are_not_rounded(backend, dtype):
    compiled = torch.compile(attend, backend=backend, fullgraph=True)
    args, mask = (
        operands(70, 90, dtype, key_batch=1),
        create_block_mask(MASK_MODS["causal"], 2, 1, 70, 90, "cpu"),
    )
    assert_runs_on_the_step(compiled, args, lambda score, b, h, i, j: score + 1000 + h, mask)


def test_new_lengths_and_captured_values_need_no_new_graph(backend):
    offset, compiled = torch.tensor(0), torch.compile(attend, backend=backend, fullgraph=True, dynamic=True)
    for number, (queries, keys) in enumerate([(300, 390), (270, 400), (260, 385)]):
        offset.add_(30)
        mask = create_block_mask(lambda b, h, i, j: i + offset >= j, None, None, queries, keys, "cpu")
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            got = compiled(*(args := operands(queries, keys)), SCORE_MODS["alibi"], mask)
        assert_each_close(got, attend(*args, SCORE_MODS["alibi"], mask))
    assert watch(compiled, *args, SCORE_MODS["alibi"], mask).contractions


@pytest.mark.parametrize("queries", [2, 256])
def test_blocks_that_are_not_listed_are_not_read(backend, queries):
    """Uncompiled, torch goes by the mask_mod alone."""
    q, k, v = operands(queries, 512)
    counts, columns = torch.full((1, 1, 2), 2), torch.tensor([2, 1, 0, 3]).expand(1, 1, 2, 4)
    mask = BlockMask.from_kv_blocks(counts.int(), columns.int(), seq_lengths=(queries, 512))
    want = attend(q, k[:, :, 128:384].clone(), v[:, :, 128:384].clone(), None, None)
    for tensor in (k, v):
        tensor[:, :, :128] = tensor[:, :, 384:] = math.nan
    assert_each_close(torch.compile(attend, backend=backend)(q, k, v, None, mask), want)


def test_small_blocks_hide_scores_that_the_mask_mod_would_keep(backend):
    args, chequered = operands(50, 150), lambda b, h, i, j: (i // 5 + j // 3 + h) % 2 == 0
    full = create_block_mask(chequered, 1, 6, 50, 150, "cpu", (5, 3))
    mask = BlockMask.from_kv_blocks(full.full_kv_num_blocks, full.full_kv_indices, BLOCK_SIZE=(5, 3))
    assert_each_close(torch.compile(attend, backend=backend)(*args, None, mask), attend(*args, None, full))


def test_threads_change_no_bit(backend):
    compiled, args = torch.compile(attend, backend=backend), operands(400, 400, heads=1, shared=1)
    mask, results = create_block_mask(MASK_MODS["documents"], 2, 1, 400, 400, "cpu"), []
    for count in (1, 3):
        with threads(count):
            results.append(compiled(*args, SCORE_MODS["alibi"], mask))
    assert_same_bits(*results)


def test_score_mod_that_reads_out_of_range_raises(backend):
    compiled = torch.compile(attend, backend=backend)
    with pytest.raises(IndexError, match="index 6 is out of range for a dimension of size 6"):
        compiled(*operands(20, 7), lambda score, b, h, i, j: score + SLOPES[j], None)


@pytest.mark.parametrize(
    ("score_mod", "dtype"),
    [
        (lambda score, b, h, i, j: score + (TABLE[i] * TABLE[j]).sum(), torch.float32),
        (lambda score, b, h, i, j: (score.abs() + 1).lgamma(), torch.float32),
        (SCORE_MODS["soft cap"], torch.float64),
    ],
    ids=["reduction", "unfused", "float64"],
)
def test_all_else_is_left_to_torch(backend, score_mod, dtype):
    def fn(q, k, v):
        return flex_attention(q * 2, k, v, score_mod)

    activity = watch(torch.compile(fn, backend=backend, fullgraph=True), *(args := operands(5, 6, dtype)))
    torch.testing.assert_close(activity.result, fn(*args))
    assert activity.kernels
    assert not activity.contractions


def test_gradient_of_a_captured_tensor(backend):
    slopes, args = SLOPES.clone().requires_grad_(), operands(30, 40)

    def step(fn):
        result, _ = fn(*args, lambda score, b, h, i, j: score * slopes[h], None)
        return result, torch.autograd.grad(result.square().sum(), slopes)

    activity = watch(step, torch.compile(attend, backend=backend, fullgraph=True))
    assert_each_close(activity.result, step(attend))
    assert activity.contractions


@torch.no_grad()
@pytest.mark.slow
def test_llama(backend):
    flexible, plain = (
        build_model("llama", attn_implementation=kind).eval() for kind in ("flex_attention", "eager")
    )
    ids = make_batch("llama", length=150)["input_ids"]
    compiled = torch.compile(flexible, backend=backend)
    compiled(ids)
    activity = watch(compiled, ids)
    assert_each_close(tensors_in(activity.result.logits), plain(ids).logits)
    assert activity.contractions.count("dvm::attention") == 2
