"""Matmul, convolution and attention in compiled graphs."""

import math
import random
from collections import Counter

import pytest
import torch
import torch.nn.functional as F

from tests.harness import opinfo
from tests.harness.compilers import assert_same_bits, assert_same_call, copied, watch
from tests.harness.contraction_programs import check_contraction_program, random_contraction_program
from tests.harness.contractions import check_steps, randn, small_cnn, steps_of
from tests.harness.operator_checks import check_extreme_values, check_samples

pytestmark = pytest.mark.usefixtures("our_contractions")


@pytest.mark.parametrize("name", opinfo.CONTRACTIONS)
@pytest.mark.parametrize("limit", [11, pytest.param(63, marks=pytest.mark.slow)])
def test_torchs_own_samples(backend, name, limit):
    for dtype in [torch.float32, torch.bfloat16, torch.float16][: 1 if limit < 20 else 3]:
        counts = check_samples(backend, name, opinfo.samples(name, dtype, limit=limit))
        counts += check_extreme_values(backend, name, dtype) if limit > 20 else {}
        counts += check_samples(
            backend, name, opinfo.samples(name, dtype, limit=limit // 2, requires_grad=True)
        )
        assert counts["contractions"]


EPILOGUES = {
    "activation": lambda y, other: F.gelu(y),
    "residual": lambda y, other: F.silu(y) + other,
    "cast": lambda y, other: y.abs().add(1).double().log(),
    "several results": lambda y, other: (y.tanh(), y * other, y),
    "by position": lambda y, other: y + other[0] + other[:, :, :1] + torch.arange(y.size(-1)),
    "update of an input": lambda y, other: other.add_(y.sigmoid()).sum(-1) * 0 + 1,
    "norm": lambda y, other: F.layer_norm(y + other, y.shape[-1:]),
    "softmax": lambda y, other: y.softmax(-1),
}


@pytest.mark.parametrize("name", EPILOGUES)
def test_any_kernel_is_an_epilogue(backend, name):
    def fn(x, weight, bias, other):
        return EPILOGUES[name](F.linear(x, weight, bias), other)

    check_steps(backend, fn, *randn((3, 211, 40), (72, 40), (72,), (3, 211, 72)), matmul=1, inside=1)


@pytest.mark.parametrize("dynamic", [False, True])
def test_epilogue_for_every_cut_of_the_result(backend, dynamic):
    def fn(x, weight, other):
        return (F.linear(x, weight) + other).relu()

    compiled = torch.compile(fn, backend=backend, dynamic=dynamic)
    for rows, depth, columns in [(2, 300, 1001), (19, 64, 2000), (130, 2500, 300), (1500, 33, 40)][
        :: 3 - 2 * dynamic
    ]:
        args = [
            torch.randint(-2, 3, shape).float()
            for shape in [(rows, depth), (columns, depth), (rows, columns)]
        ]
        assert_same_bits([compiled(*args), compiled(*args)], [fn(*args)] * 2)
        assert steps_of(compiled, *args) == Counter(matmul=1, inside=1)


@pytest.mark.parametrize(
    "after",
    [
        lambda y: y.softmax(0),
        lambda y: y.t().contiguous().sin(),
        lambda y: y * y.t(),
        lambda y: y.flip(1).sin(),
    ],
)
def test_kernel_that_reads_across_blocks_runs_afterwards(backend, after):
    check_steps(backend, lambda x, w: after(x @ w), *randn((300, 40), (40, 300)), matmul=1, alone=1)


@pytest.mark.usefixtures("cumsum_in_aten")
def test_epilogue_overwrites_no_operand_of_its_matmul(backend):
    def fn(x, weight):
        x = x.cumsum(0)
        return ((x @ weight).double() + 1).float().mul(x).cumsum(0)

    args = [torch.randint(-1, 2, shape).float() for shape in [(20, 1100), (1100, 1100)]]
    check_steps(backend, fn, *args, aten=["cumsum"], matmul=1, inside=1)

    def update(x, weight):
        x.add_(x @ weight)

    check_steps(backend, update, *args, matmul=1, alone=1)


def test_error_in_an_epilogue(backend):
    compiled = torch.compile(lambda x, w, table, at: x @ w + table[at], backend=backend)
    args = [*randn((100, 40), (40, 48), (5, 48)), torch.zeros(100, dtype=torch.int64)]
    compiled(*args)
    assert steps_of(compiled, *args) == Counter(matmul=1, inside=1)
    args[3][77] = 5
    with pytest.raises(IndexError, match="index 5 is out of range"):
        compiled(*args)


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("is_linear", [True, False])
def test_prologue_makes_the_weights_a_block_at_a_time(backend, rows, is_linear):
    def fn(x, codes, scales):
        weight = codes.float() / scales  # the matmul itself would read a product
        return F.linear(x, weight) if is_linear else x @ weight

    shape = (900, 700) if is_linear else (700, 900)
    codes, scales = torch.randint(-9, 9, shape, dtype=torch.int8), 2.0 ** torch.randint(3, (shape[0], 1))
    place = "alone" if rows == 1 and not is_linear else "inside"
    check_steps(backend, fn, torch.randint(-2, 3, (rows, 700)).float(), codes, scales, matmul=1, **{place: 1})


@pytest.mark.parametrize("rows", [2, 50, 700])
def test_matmuls_of_one_operand_are_one_step(backend, rows):
    def fn(x, gate, up, narrow):
        return F.linear(x, narrow), F.silu(F.linear(x, gate)) * F.linear(x, up)

    check_steps(backend, fn, *randn((rows, 64), (200, 64), (200, 64), (40, 64)), matmul=1, inside=1)


@pytest.mark.parametrize(("alpha", "beta"), [(1, 1), (0.5, 2), (-3, 0)])
def test_alpha_and_beta(backend, alpha, beta):
    def fn(c, a, b):
        return torch.baddbmm(c, a, b, alpha=alpha, beta=beta), torch.addmm(
            c, a[0], b[1], alpha=alpha, beta=beta
        )

    c, a, b = randn((40, 50), (3, 40, 33), (3, 33, 50))
    c[0, 0] = math.nan
    check_steps(backend, fn, c, a, b, matmul=2)


@pytest.mark.parametrize(("depth", "columns"), [(1, 9), (16, 1)])
def test_batch_of_tiny_products_is_a_loop_kernel(backend, depth, columns):
    check_steps(
        backend, lambda a, b: (a.abs() @ b).tanh(), *randn((20, 30, depth), (20, depth, columns)), alone=1
    )


# ---- Convolution


@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
def test_convolutions_take_their_norms_and_activations(backend, order):
    model, x = small_cnn().to(memory_format=order), torch.randn(2, 3, 27, 27).to(memory_format=order)
    compiled = torch.compile(model, backend=backend)
    torch.testing.assert_close([compiled(x), compiled(x)], [model(x)] * 2)
    steps = steps_of(compiled, x)
    assert (steps["convolution"], steps["pooling"], watch(compiled, x).aten) == (4, 2, set())
    assert steps["inside"] >= 4


@pytest.mark.parametrize("dynamic", [False, True])
def test_convolution_of_one_dimension(backend, dynamic):
    def fn(x, weight, bias):
        return F.gelu(F.conv1d(x, weight, bias, stride=2, padding=2, dilation=2, groups=2))

    check_steps(
        backend, fn, *randn((2, 12, 301), (20, 6, 3), (20,)), dynamic=dynamic, convolution=1, inside=1
    )


@pytest.mark.parametrize("widths", [(0, 1, 0, 1), (5, 0), (2, 2, 1, 9), (0, 0, 0, 0)])
@pytest.mark.parametrize("groups", [1, 12])
def test_padding_by_hand_costs_no_copy(backend, widths, groups):
    def fn(x, weight):
        return F.conv2d(F.pad(x, widths), weight, stride=2, padding=(0, 1), groups=groups)

    check_steps(backend, fn, *randn((2, 12, 10, 11), (12, 12 // groups, 3, 3)), convolution=1)


def test_padding_after_the_image_with_a_filter_of_one_pixel(backend):
    compiled = torch.compile(lambda x, w: F.conv1d(F.pad(x, (0, 2)), w), backend=backend)
    args = torch.arange(1.0, 7).view(1, 2, 3), torch.ones(1, 2, 1)
    assert compiled(*args).tolist() == [[[5, 7, 9, 0, 0]]]
    assert steps_of(compiled, *args) == Counter(convolution=1)
    args = randn((2, 12, 5, 6), (20, 12, 1, 1))
    check_steps(backend, lambda x, w: F.conv2d(F.pad(x, (0, 0, 0, 3)), w), *args, convolution=1)


@pytest.mark.parametrize(("rows", "columns"), [(0, 40), (3, 0)])
def test_int8_weights_and_an_empty_result(backend, rows, columns):
    compiled = torch.compile(lambda x, w: (F.linear(x, w.float()), w.abs()), backend=backend)
    assert compiled(torch.ones(rows, 40), torch.ones(columns, 40, dtype=torch.int8))[0].shape == (
        rows,
        columns,
    )


@pytest.mark.parametrize("first", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (40, 80))])
def test_random_programs_around_contractions(backend, first):
    counts = Counter()
    for seed in range(first, first + 40):
        program = random_contraction_program(random.Random(seed))
        print(seed, program)
        counts += check_contraction_program(program, backend)
    assert counts["with contractions"] > 20 and counts["frozen"] > 5


@pytest.mark.parametrize(("widths", "value"), [((1, 1), 0.5), ((-1, 2), 0), ((0, 0, 0, 0, 1, -1), 0)])
def test_other_padding_is_done_first(backend, widths, value):
    def fn(x, weight):
        return F.conv2d(F.pad(x, widths, value=value), weight)

    compiled, args = torch.compile(fn, backend=backend), randn((2, 12, 10, 11), (12, 12, 3, 3))
    assert_same_call(compiled, fn, lambda: copied(args), zeros=False, roundings=8)
    assert steps_of(compiled, *args)["alone"]


def test_convolutions_that_stay_with_the_library(backend):
    def fn(x, weight):
        pooled, places = F.max_pool2d(F.conv_transpose2d(x, weight, groups=2), 2, return_indices=True)
        return pooled, places, F.conv_transpose3d(x[None], weight[None, :1, :2])

    compiled, args = torch.compile(fn, backend=backend), randn((1, 4, 6, 6), (4, 4, 3, 3))
    assert_same_call(compiled, fn, lambda: copied(args))
    assert watch(compiled, *args).aten == {"convolution", "max_pool2d_with_indices"}


# ---- Attention


def heads(x, count):
    return x.unflatten(-1, (count, -1)).transpose(1, 2)


def repeated(x, times):
    return x[:, :, None].expand(-1, -1, times, -1, -1).flatten(1, 2)


def causal(q):
    return torch.ones(q.size(-2), q.size(-2), dtype=torch.bool).tril()


ATTENTIONS = {
    "sdpa": lambda q, k, v, bias: F.scaled_dot_product_attention(q, k, v, bias),
    "sdpa of copies": lambda q, k, v, bias: F.scaled_dot_product_attention(
        q.contiguous(), k.contiguous(), v.contiguous(), is_causal=True
    ),
    "written": lambda q, k, v, bias: (q @ k.mT / math.sqrt(q.size(-1)) + bias).softmax(-1) @ v,
    "written with dropout": lambda q, k, v, bias: (
        F.dropout(F.softmax(bias + q @ k.mT * 0.3, -1, dtype=torch.float32).to(q.dtype), 0.1, False) @ v
    ),
}


@pytest.mark.parametrize("name", ATTENTIONS)
@pytest.mark.parametrize("group", [1, 3])
def test_attention_copies_no_head(backend, name, group):
    def fn(q, k, v, bias, weight):
        k, v = (repeated(heads(x, 6 // group), group) if group > 1 else heads(x, 6) for x in (k, v))
        mixed = ATTENTIONS[name](heads(q, 6), k, v, bias)
        return mixed.transpose(1, 2).contiguous().view(q.shape) @ weight

    args = randn((2, 70, 96), (2, 70, 96 // group), (2, 70, 96 // group), (2, 1, 70, 70), (96, 32))
    check_steps(backend, fn, *args, attention=1, matmul=1)


@pytest.mark.parametrize("fill", [-math.inf, -1e9, 0.5])
@pytest.mark.parametrize("batch", [(), (3,), (2, 3)])
def test_written_attention_with_a_boolean_mask(backend, fill, batch):
    def fn(q, k, v, keep):
        return torch.where(keep, q @ k.mT, fill).mul(0.5).softmax(-1) @ v

    q, k, v = randn((*batch, 40, 8), (*batch, 50, 8), (*batch, 50, 12))
    keep = torch.rand(40, 50) < 0.7
    keep[3], keep[:, 7], k[..., 7, 0] = False, False, math.nan
    check_steps(backend, fn, q, k, v, keep, attention=1)


@pytest.mark.parametrize("beta", [1, 0, 0.5])
@pytest.mark.parametrize("shape", [(3, 40, 50), (3, 1, 50), (50,)])
def test_written_attention_with_the_bias_in_its_product(backend, shape, beta):
    def fn(q, k, v, bias):
        return torch.baddbmm(bias, q, k.mT, alpha=0.3, beta=beta).softmax(-1) @ v

    args = randn((3, 40, 8), (3, 50, 8), (3, 50, 12), shape)
    check_steps(backend, fn, *args, **({"matmul": 2, "inside": 1} if beta == 0.5 else {"attention": 1}))


def test_written_attention_of_any_length(backend):
    def fn(q, k, v):
        return (q @ k.mT).masked_fill(~causal(q), -math.inf).softmax(-1) @ v

    compiled = torch.compile(fn, backend=backend)
    for length in (9, 33, 2, 140):
        args = randn(*[(2, 3, length, 8)] * 3)
        assert_same_call(compiled, fn, lambda args=args: copied(args), zeros=False)
        assert steps_of(compiled, *args)["attention"] == 1


@pytest.mark.parametrize(
    "weights_of",
    [
        lambda s, bias: s.softmax(-2),
        lambda s, bias: (s.tanh() + bias).softmax(-1),
        lambda s, bias: ((s + bias) * 2).softmax(-1),
        lambda s, bias: (s.masked_fill(bias > 0, -9) + bias).softmax(-1),
        lambda s, bias: s.mT.softmax(-1),
        lambda s, bias: s.softmax(-1) * bias,
        lambda s, bias: s.half().float().softmax(-1),
    ],
)
def test_other_arithmetic_is_not_taken_for_attention(backend, weights_of):
    def fn(q, k, v, bias):
        return weights_of(q @ k.mT, bias) @ v

    compiled = torch.compile(fn, backend=backend)
    args = [torch.randint(-2, 3, shape) / 4 for shape in [*[(2, 40, 32)] * 3, (40, 40)]]
    assert_same_call(compiled, fn, lambda: copied(args), zeros=False)
    assert steps_of(compiled, *args)["matmul"] == 2


def test_training_uses_our_attention_and_convolution_forward(backend):
    def fn(x, filters):
        y = F.conv1d(x, filters, padding=1).mT.unflatten(-1, (2, -1)).transpose(1, 2).contiguous()
        return F.scaled_dot_product_attention(y, y * 2, y + 1, is_causal=True).square().sum()

    args = [x.requires_grad_() for x in randn((2, 5, 90), (16, 5, 3))]
    compiled = torch.compile(fn, backend=backend)
    ours, eager = (torch.autograd.grad(each(*args), args) for each in (compiled, fn))
    torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-4)
    assert {"attention", "convolution"} < steps_of(compiled, *args).keys()
