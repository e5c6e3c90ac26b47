"""Faults in the CPU's own kernels, which must be neither their own reference nor their own excuse."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

from online_dispatch._judge.second_opinion import products
from tests.online_dispatch.saved import saved_calls

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*[Oo]verrid")
aten = torch.ops.aten
DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


@contextlib.contextmanager
def overridden(ops, spoil, dtypes=DTYPES):
    """The first result of each op's CPU kernel is spoilt, in these dtypes."""
    if not hasattr(torch.library, "get_kernel"):
        pytest.skip("this torch cannot wrap a kernel that it replaces")

    def wrong(right):
        def kernel(keys, *args, **kwargs):
            result = right.call_boxed(keys, *args, **kwargs)
            first = result[0] if isinstance(result, tuple) else result
            if next(arg for arg in args if isinstance(arg, torch.Tensor)).dtype not in dtypes:
                return result
            values = (first.double() if first.is_floating_point() else first).detach().numpy()
            spoilt = torch.as_tensor(spoil(values))
            spoilt = spoilt.to(first.dtype) if spoilt.dtype is torch.float64 else spoilt
            return (spoilt, *result[1:]) if isinstance(result, tuple) else spoilt

        return kernel

    with torch.library._scoped_library("aten", "IMPL") as library:
        for op in ops:
            library.impl(op, wrong(torch.library.get_kernel(op, "CPU")), "CPU", with_keyset=True)
        yield


PROGRAMS = {
    aten.native_layer_norm.default: lambda x: F.layer_norm(x, [64]),
    aten.mm.default: lambda x: x @ x.T,
    aten.addmm.default: lambda x: F.linear(x, x[:8], x[0, :8]),
    aten.bmm.default: lambda x: x.view(4, -1, 64) @ x.view(4, 64, -1),
    aten._softmax.default: lambda x: x.softmax(-1),
    aten._log_softmax.default: lambda x: x.log_softmax(-1),
    aten.silu.default: F.silu,
    aten.gelu.default: F.gelu,
    aten.tanh.default: torch.tanh,
    aten.sigmoid.default: torch.sigmoid,
    aten.exp.default: torch.exp,
    aten.mul.Tensor: lambda x: x * x[0],
    aten.add.Tensor: lambda x: x + x[0],
    aten.sum.dim_IntList: lambda x: x.sum(1),
    aten.mean.dim: lambda x: x.mean(1),
    aten.mish.default: F.mish,
    aten.native_group_norm.default: lambda x: F.group_norm(x.view(4, 24, 64), 3),
    aten.native_batch_norm.default: lambda x: F.batch_norm(x, None, None, training=True),
    aten._scaled_dot_product_flash_attention_for_cpu.default: lambda x: F.scaled_dot_product_attention(
        *x.view(3, 1, 2, 16, 64)
    ),
}


def blamed(checked, ops, dtype, spoil, dtypes=DTYPES):
    x = torch.randn(96, 64).to(dtype)
    with overridden(ops, spoil, dtypes):
        run = checked(lambda: [PROGRAMS[op](x) for op in ops])
    return {call.op for call in run.failures}


@pytest.mark.parametrize("factor", [1.01, 1.05, 1.2, 100, 0, float("nan")])
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_kernels_that_are_wrong_in_one_dtype_fail(checked, dtype, factor):
    assert blamed(checked, PROGRAMS, dtype, lambda y: y * factor, [dtype]) == set(map(str, PROGRAMS))


@pytest.mark.parametrize("factor", [1.01, 0])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_kernels_that_are_wrong_in_every_dtype_fail(checked, dtype, factor):
    for op in PROGRAMS:
        assert blamed(checked, [op], dtype, lambda y: y * factor) == {str(op)}
    assert blamed(checked, PROGRAMS, dtype, lambda y: y * factor) == set(map(str, PROGRAMS))


def test_a_wrong_kernel_is_not_blamed_on_an_op_that_decomposes_into_it(checked):
    x = torch.randn(50)
    with overridden([aten.tanh.default, aten.exp.default, aten.mul.Tensor], lambda y: y * 1.01):
        run = checked(lambda: F.mish(x))
    assert run.counts["pass"] == 1 and "second opinion" not in run.summary()


@pytest.mark.parametrize(
    ("op", "program", "spoil", "kind"),
    [
        (aten.argmax.default, lambda x: x.argmax(1), lambda y: y // 2, "mismatch"),
        (aten.gt.Scalar, lambda x: x > 0.1, lambda y: ~y, "mismatch"),
        (aten.cos.default, torch.cos, lambda y: y.astype("float16"), "dtype"),
        (aten.cos.default, torch.cos, lambda y: y[:-1], "shape"),
    ],
    ids=["indices", "bools", "dtype", "shape"],
)
@pytest.mark.parametrize("dtypes", [DTYPES[:1], DTYPES], ids=["float32", "all"])
def test_nor_does_a_kernel_vouch_for_its_integers_dtype_or_shape(checked, op, program, spoil, kind, dtypes):
    x = torch.randn(8, 8)
    with overridden([op], spoil, dtypes):
        assert [call.kind for call in checked(lambda: program(x)).failures] == [kind]


def test_an_op_that_is_inexact_by_design_fails_beyond_its_bound(checked):
    grad, indices = torch.randn(64, 8).bfloat16(), torch.arange(64) // 2
    with overridden([aten.embedding_dense_backward.default], lambda y: y * 1.05, [torch.bfloat16]):
        assert checked(lambda: aten.embedding_dense_backward(grad, indices, 32, -1, False)).failures


def test_the_summary_counts_the_calls_that_are_their_own_reference(checked, cli):
    x = torch.rand(5, 5)
    run = checked(lambda: (x.sort(), x.sort(), x.exp()))
    words = "2 calls had no second opinion: the reference was the very CPU kernel under test"
    assert words in run.summary() and "(aten.sort.default)" in run.summary()
    assert [call.self_checked for call in saved_calls(run.folder)] == [True, True, False]
    assert words in cli("report", run.folder)[1]


def test_one_wrong_element_of_a_large_product_is_not_taken_on_trust():
    def spoil(y):
        y[7, 7] *= 1.001
        return y

    left, right = torch.randn(2, 128, 128, dtype=torch.float64).numpy()
    with overridden([aten.mm.default], spoil):
        torch.testing.assert_close(products.product(left, right), left @ right, rtol=1e-9, atol=1e-9)


LAYERS = {
    "embedding": lambda r: F.embedding(torch.randint(3, (4000,)), r(3, 16)),
    "embedding bag": lambda r: F.embedding_bag(torch.randint(5, (4, 900)), r(5, 8)),
    "index": lambda r: r(3, 8)[torch.randint(3, (4000,))],
    "index_select": lambda r: r(3, 8).index_select(0, torch.randint(3, (4000,))),
    "gather": lambda r: r(3, 8).gather(0, torch.randint(3, (2000, 8))),
    "layer norm": lambda r: F.layer_norm(r(4000, 32), [32], r(32), r(32)),
    "group norm": lambda r: F.group_norm(r(32, 8, 16, 16), 2, r(8), r(8)),
    "batch norm": lambda r: F.batch_norm(r(32, 8, 16, 16), None, None, r(8), r(8), True),
    "rms norm": lambda r: F.rms_norm(r(4000, 32), [32], r(32)),
    "linear": lambda r: F.linear(r(4000, 48), r(24, 48), r(24)),
    "convolution": lambda r: F.conv2d(r(64, 4, 12, 12), r(6, 4, 3, 3), r(6), 2, 1),
    "depthwise": lambda r: F.conv2d(r(8, 6, 20, 20), r(6, 1, 7, 7), r(6), 1, 3, groups=6),
    "transposed": lambda r: F.conv_transpose2d(r(16, 6, 9, 9), r(6, 4, 4, 4), r(4), 2, 1, 1),
    "dilated": lambda r: F.conv1d(r(16, 32, 90), r(6, 32, 5), r(6), dilation=3),
    "sharp softmax": lambda r: (r(3000, 6) * 30).softmax(1),
    "softmax down": lambda r: r(3000, 9).softmax(0),
    "cross entropy": lambda r: F.cross_entropy(r(3000, 50) * 4, torch.randint(50, (3000,))),
    "cross entropy of pixels": lambda r: F.cross_entropy(r(4, 20, 30, 30), torch.randint(20, (4, 30, 30))),
    "bce": lambda r: F.binary_cross_entropy(
        r(3000).sigmoid(), torch.rand(3000).to(r(1).dtype), reduction="none"
    ),
    "bce with logits": lambda r: F.binary_cross_entropy_with_logits(r(3000) * 4, r(3000).sigmoid()),
    "mse": lambda r: F.mse_loss(r(3000, 9), r(3000, 9)),
    "average pool": lambda r: F.avg_pool2d(r(2, 3, 30, 30), 7, 1, 3),
    "adaptive pool": lambda r: F.adaptive_avg_pool2d(r(2, 3, 64, 64), 3),
    "max pool": lambda r: F.max_pool2d(r(2, 3, 30, 30), 9, 1, 4),
    **{
        mode: lambda r, mode=mode: F.interpolate(r(2, 3, 7, 9), (100, 111), mode=mode)
        for mode in ("nearest", "bilinear", "bicubic")
    },
    "attention": lambda r: F.scaled_dot_product_attention(
        r(1, 2, 600, 16), r(1, 2, 600, 16), r(1, 2, 600, 16)
    ),
    "cumsum": lambda r: r(3000, 4).cumsum(0),
    "variance": lambda r: (r(3000, 4) + 5).var(0),
    "norm": lambda r: r(300, 400).norm(),
    "power": lambda r: (r(3000).abs() * 50).pow(0.3) + F.hardshrink(r(3000), 0.3) + r(3000).clamp(0.1, 0.7),
    "activations": lambda r: F.mish(r(3000) * 9) + F.softplus(r(3000) * 9) + F.elu(r(3000)) + F.glu(r(6000)),
}


@pytest.mark.parametrize(
    "dtype",
    [torch.bfloat16, *(pytest.param(d, marks=pytest.mark.slow) for d in DTYPES if d is not torch.bfloat16)],
    ids=str,
)
@pytest.mark.parametrize("layer", LAYERS)
def test_long_sums_in_the_cpus_right_kernels_raise_no_alarm(checked, layer, dtype):
    def program():
        for offset in (0, 1):
            result = LAYERS[layer](lambda *shape: torch.randn(shape, dtype=dtype, requires_grad=True))
            result.backward(torch.randn_like(result) / 8 + offset)

    run = checked(program, skip_ops="rand*")
    assert not run.failures, run.summary()


SPECIAL = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    -2.5,
    3.0,
    1e-30,
    -1e-42,
    20.0,
    -20.0,
    100.0,
    -100.0,
    800.0,
    -800.0,
    3e38,
    -3e38,
]
UNARY = """abs sqrt exp expm1 exp2 log log2 log10 log1p sin cos tan tanh floor ceil trunc neg reciprocal
    rsqrt relu sigmoid silu gelu mish softplus elu erf hardswish log_sigmoid"""
BINARY = """add sub rsub mul div maximum minimum pow eq lt ge tanh_backward sigmoid_backward silu_backward
    gelu_backward"""


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "more", [[], [float("inf"), -float("inf"), float("nan")]], ids=["finite", "not finite"]
)
def test_the_second_opinion_agrees_with_right_kernels_on_special_values(checked, dtype, more):
    values = torch.tensor(SPECIAL + more).to(dtype)
    values = values if more else values[values.isfinite()]
    x, y = torch.cartesian_prod(values, values).T.contiguous()
    rows = torch.stack((x, y, torch.ones_like(x)), 1)

    def program():
        for _ in range(2):  # The second call of a pointwise op is checked in blocks.
            for name in UNARY.split():
                getattr(aten, name)(x)
            for name in BINARY.split():
                getattr(aten, name)(x, y)
            for number in (0, 2, 3, 0.5, -0.5, -1, 0.3):
                x.pow(number), x.lerp(y, number), x.add(y, alpha=number), x.addcmul(y, y, value=number)
                x.addcdiv(x, y, value=number), x / number, x * number
        for name in ("softmax", "log_softmax", "sum", "mean", "amax", "argmax", "cumsum", "var", "logsumexp"):
            getattr(rows, name)(1)
        rows.norm(dim=1), F.layer_norm(rows, [3]), rows @ rows[:9].T, F.gelu(x, approximate="tanh")

    run = checked(program)
    assert not run.failures and "error in online-dispatch" not in run.summary(), run.summary()
