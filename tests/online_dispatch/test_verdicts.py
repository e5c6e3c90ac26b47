"""What is a warning rather than a failure, what is neither, and the figures that are reported."""

import math
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import online_dispatch
from online_dispatch._judge import verdict
from online_dispatch._judge.blocks import BLOCK
from tests.online_dispatch.devices import OTHER_ROUNDING, aten, scaled
from tests.online_dispatch.saved import saved_calls

F = torch.nn.functional
half = torch.float16


def full(value, dtype=torch.float32):
    return torch.tensor([value] * 8, dtype=dtype)


WARNINGS = {
    "overflow": (lambda: full(300.0, half).square(), "aten.pow.Tensor_Scalar", "overflow", "reach 90000"),
    "overflow in a cast": (lambda: full(1e5).half(), "aten._to_copy.default", "overflow", "ends at 65504"),
    "overflow in float32": (lambda: full(100.0).exp(), "aten.exp.default", "overflow", "2.68812e+43"),
    "overflow on the way": (
        lambda: full(1e30).norm(),
        "aten.linalg_vector_norm.default",
        "overflow",
        "intermediate",
    ),
    "underflow": (lambda: full(1e-4, half) * 1e-4, "aten.mul.Tensor", "underflow", "at most 1e-08"),
    "NaN from numbers": (lambda: full(-1.0).sqrt(), "aten.sqrt.default", "nan", "8 NaN from finite inputs"),
    "NaN from a full mask": (lambda: full(-math.inf).softmax(0), "aten._softmax.default", "nan", "hold inf"),
    "inf from numbers": (lambda: full(0.0).log(), "aten.log.default", "inf", "8 inf from finite inputs"),
    "NaN in the data": (lambda: full(math.nan).exp().sin(), "aten.exp.default", "nan", "no checked op made"),
    "lost update": (
        lambda: full(1.0, torch.bfloat16).add_(full(1e-3)),
        "aten.add_.Tensor",
        "precision",
        "100%",
    ),
    "lost foreach update": (
        *(lambda: torch._foreach_add_([full(2048.0, half)], [full(0.5, half)]), "aten._foreach_add_.List"),
        *("precision", "too small for float16"),
    ),
    "cancellation": (
        lambda: torch.tensor([1e8, 1.0, -1e8]).sum(),
        "aten.sum.default",
        "cancellation",
        "cancel",
    ),
    "accumulation by design": (
        lambda: torch.zeros(1, 2, dtype=half).index_put_(
            (torch.zeros(9000).long(),), torch.ones(9000, 2).half(), True
        ),
        *("aten.index_put_.default", "precision", "inexact by design"),
    ),
}


@pytest.mark.parametrize("case", WARNINGS)
def test_what_the_dtype_cannot_hold_is_a_warning(checked, case):
    program, op, kind, words = WARNINGS[case]
    run = checked(program)
    assert not run.failures, run.summary()
    assert [(call.op, call.kind) for call in run.warnings] == [(op, kind)]
    assert words in run.warnings[0].reason


def test_the_first_nan_is_named_and_those_that_follow_are_not(checked):
    x = full(200.0, half)
    run = checked(lambda: ((x * x * x - x * x * x).exp() + 1).sum())
    assert [call.kind for call in run.warnings] == ["overflow", "overflow", "nan"]
    assert "First NaN or inf: aten.mul.Tensor" in run.summary()


def test_an_inf_that_was_asked_for_is_no_finding(checked):
    run = checked(lambda: (torch.randn(4, 4) + torch.full((4, 4), -math.inf).triu(1)).softmax(1))
    assert not run.warnings and not run.failures


def test_an_overflow_does_not_hide_an_error_beside_it(checked):
    x = torch.tensor([88.9, 1.0, 2.0])
    (call,) = checked(x.exp, {aten.exp.default: scaled(1.001)}).failures
    assert call.worst.cosine == pytest.approx(1) and call.worst.max_rel_error == pytest.approx(1e-3, rel=1e-3)


def test_a_device_may_saturate_where_the_cpu_overflows(checked):
    run = checked(lambda: full(300.0, half) * 300, {aten.mul.Tensor: lambda op, *ab: op(*ab).nan_to_num()})
    assert not run.failures and [call.kind for call in run.warnings] == ["overflow"]


def test_a_cast_out_of_an_integer_range_may_give_anything(checked):
    x = torch.tensor([1.0, 1e20])
    run = checked(x.int, {aten._to_copy.default: lambda op, x, **kwargs: op(x.clamp(max=1e9), **kwargs)})
    assert not run.failures and [call.kind for call in run.warnings] == ["overflow"]


def test_a_threshold_may_be_rounded_to_the_dtype(checked):
    assert checked(lambda: full(0.1, torch.bfloat16) > 0.1).counts["pass"] == 1


def from_the_end(op, x, *args, **kwargs):
    """Breaks ties the other way."""
    result = op(x.flip(list(range(x.dim()))), *args, **kwargs)
    dim = 1 if op is not aten.argmax.default or args else None
    indices = result if isinstance(result, torch.Tensor) else result[1]
    indices = x.numel() - 1 - indices if dim is None else (x.shape[1] - 1 - indices).flip(0)
    return indices if isinstance(result, torch.Tensor) else (result[0].flip(0), indices)


TIES = {
    "argmax": (aten.argmax.default, lambda x: x.argmax(1)),
    "argmax of all": (aten.argmax.default, lambda x: x.argmax()),
    "argmin kept": (aten.argmin.default, lambda x: x.argmin(1, keepdim=True)),
    "max": (aten.max.dim, lambda x: x.max(1)),
    "topk": (aten.topk.default, lambda x: x.topk(5, 1)),
    "unsorted topk": (aten.topk.default, lambda x: x.topk(9, 1, sorted=False)),
    "sort": (aten.sort.default, lambda x: x.sort(1)),
    "median": (aten.median.dim, lambda x: x.median(1)),
}


@pytest.mark.parametrize("case", TIES)
def test_ties_may_be_broken_either_way(checked, case):
    op, program = TIES[case]
    x, results = torch.randint(3, (6, 20)).float(), []
    run = checked(lambda: results.append(program(x)), {op: from_the_end})
    ours, theirs = (result[1] if isinstance(result, tuple) else result for result in (program(x), *results))
    assert not torch.equal(ours, theirs)
    assert run.counts["pass"] == 1 and not run.failures, run.summary()


def test_ties_in_pooling(checked):
    def last_of_the_window(op, x, *args):
        values, indices = op(x, *args)
        return values, indices + x.shape[-1] + 1

    image = torch.ones(1, 2, 4, 4)
    run = checked(lambda: F.max_pool2d(image, 2), {aten.max_pool2d_with_indices.default: last_of_the_window})
    assert run.counts["pass"] == 1 and not run.failures


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, half], ids=str)
def test_random_ops_pass(checked, dtype):
    x, weights = torch.empty(30_000, dtype=dtype), torch.rand(200, 50)
    draws = [x.normal_, x.uniform_, x.exponential_, x.bernoulli_, x.log_normal_, x.random_, x.cauchy_]
    draws += [lambda: torch.bernoulli(weights), lambda: weights.multinomial(20), lambda: torch.randperm(999)]
    draws += [lambda: torch.poisson(weights), lambda: torch.native_dropout(weights, 0.3, True)]
    run = checked(lambda: [draw() for draw in draws])
    assert run.counts["pass"] == len(draws), run.summary()


def test_the_reference_is_wider_and_gets_copies_with_the_same_strides(checked):
    seen = []

    def reference(x):
        seen.append((x.dtype, x.stride(), x.data_ptr()))
        return x.sin()

    base = torch.randn(6, 8)
    inputs = [base.t(), base[::2, 1::3], base[:1].expand(5, 8), base.half(), base.bfloat16(), base.cfloat()]
    online_dispatch.register_reference(aten.sin.default, reference)
    try:
        calls = [(seen.clear(), checked(x.sin), seen[0]) for x in inputs]
    finally:
        online_dispatch.register_reference(aten.sin.default, None)
    wider = [torch.float64] * 3 + [torch.float32] * 2 + [torch.complex128]
    for x, dtype, (_, run, (seen_dtype, strides, address)) in zip(inputs, wider, calls, strict=True):
        assert (seen_dtype, strides) == (dtype, x.stride())
        assert address != x.data_ptr() and run.counts["pass"] == 1


def test_the_tolerance_grows_with_the_depth_of_the_sum(checked):
    deep, shallow = torch.rand(2, 60_000), torch.rand(2, 4)
    kernels = {aten.sum.dim_IntList: scaled(1 + 2e-5)}
    assert not checked(lambda: deep.sum(1), kernels).failures
    assert checked(lambda: shallow.sum(1), kernels).failures


@settings(max_examples=30, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(st.sampled_from([torch.float32, torch.float64]), st.integers(-25, 25), st.integers(0, 99))
def test_the_figures_are_those_of_their_definitions(checked, dtype, exponent, seed):
    torch.manual_seed(seed)
    right = (torch.randn(300, dtype=torch.float64) * 10.0**exponent).to(dtype)
    wrong = right * (1 + torch.randn(300, dtype=dtype) / 10)
    (call,) = checked(right.clone, {aten.clone.default: lambda op, x: wrong}).failures
    (output,) = call.outputs
    ours, theirs = wrong.double().numpy(), right.double().numpy()
    error = np.abs(ours - theirs)
    expected = {
        "cosine": ours @ theirs / np.linalg.norm(ours) / np.linalg.norm(theirs),
        "max_abs_error": error.max(),
        "max_rel_error": (error / np.abs(theirs)).max(),
        "max_ulps": (error / np.spacing(right.abs().numpy())).max(),
    }
    assert {name: getattr(output, name) for name in expected} == pytest.approx(expected, rel=1e-5, abs=0)
    for stats, values in ((output.device, ours), (output.reference, theirs)):
        assert (stats.max, stats.min) == (values.max(), values.min())
        assert stats.mean == pytest.approx(values.mean(), abs=1e-6 * 10.0**exponent)


def test_ulps_are_those_of_the_real_dtype(checked):
    x = full(1.0, torch.bfloat16)
    (call,) = checked(x.clone, {aten.clone.default: lambda op, x: x + 3 * 2**-7}).failures
    assert (call.worst.dtype, call.worst.max_ulps) == ("bfloat16", 3)


PROGRAMS = {
    "pointwise": lambda a, b: torch.lerp(a, b, 0.3),
    "in place": lambda a, b: a.clone().addcmul_(b, b, value=0.1),
    "matmul": lambda a, b: a @ b[:200].T,
    "sum": lambda a, b: (a * b).sum(1),
}


@settings(max_examples=15, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    st.sampled_from(list(PROGRAMS)),
    st.sampled_from([torch.float32, torch.bfloat16]),
    st.integers(-12, 3),
    st.integers(1, 400),
)
def test_blocks_give_the_figures_of_the_whole(checked, name, dtype, exponent, rows):
    torch.manual_seed(rows)
    a, b = (torch.randn(2, rows, 257) * 10.0**exponent).to(dtype)

    def outputs():
        run = checked(lambda: [PROGRAMS[name](a, b) for _ in range(2)], OTHER_ROUNDING)
        return [output for call in saved_calls(run.folder) for output in call.outputs]

    with mock.patch.object(verdict, "screen", lambda *_: None):
        wholes = outputs()
    for ours, whole in zip(outputs(), wholes, strict=True):
        assert (ours.status, ours.kind) == (whole.status, whole.kind) and ours.ratio <= 1
        for figure in ("cosine", "max_abs_error", "max_rel_error", "max_ulps"):
            assert getattr(ours, figure) == pytest.approx(getattr(whole, figure), rel=1e-6, abs=0)
        for side, other in ((ours.device, whole.device), (ours.reference, whole.reference)):
            assert (side.max, side.min, side.norm) == pytest.approx(
                (other.max, other.min, other.norm), rel=1e-4, abs=0
            )
            assert side.mean == pytest.approx(other.mean, abs=1e-5 * other.norm)


@pytest.mark.parametrize("place", [0, BLOCK - 1, BLOCK, 3 * BLOCK + 4])
@pytest.mark.parametrize("wrong", [lambda y: y * 1.0001, lambda y: math.nan])
def test_one_wrong_element_is_found_in_any_block(checked, place, wrong):
    def kernel(op, *args):
        result = op(*args)
        result[place] = wrong(result[place])
        return result

    x = torch.rand(3 * BLOCK + 5) + 1
    assert checked(lambda: (x * x, x.clone().mul_(x))).counts["pass"] == 3
    run = checked(lambda: (x * x, x.clone().mul_(x)), {aten.mul: kernel, aten.mul_: kernel})
    assert [f"[{place}] is" in call.reason for call in run.failures] == [True, True]
