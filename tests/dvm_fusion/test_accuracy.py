"""Each vector function against the ULP bound that docs/correctness.md states for it."""

import re

import numpy as np
import pytest
import torch

from dvm_fusion._ir.primitives import ELEMENTWISE
from tests.harness.processes import REPOSITORY

from .test_vm import launch, vector_kernel

FUNCTIONS = [op for op, each in ELEMENTWISE.items() if each.cost >= 10 and torch.float32 in each.dtypes]
# The other functions of doubles are libm's.
IN_FLOAT64 = {
    **{name: getattr(np, name) for name in "exp exp2 expm1 log log2 log1p sin cos tanh".split()},
    "sigmoid": lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-abs(x))),
}


def stated_bound(op, column):
    page = (REPOSITORY / "docs" / "correctness.md").read_text()
    (row,) = re.findall(rf"^\|[^|]*`{op}`[^|]*\| ([\d.]+) \| ([\d.]+|libm) \|$", page, re.MULTILINE)
    assert float(row[column]) <= 4
    return float(row[column])


def compute(op, inputs):
    kernel, output = vector_kernel(lambda builder, *args: builder.apply(op, *args), inputs, inputs[0].dtype)
    launch(kernel, *inputs, output)
    return output


def worst_error(op, inputs):
    """In units of the last place of the exact result, in the operands' own dtype."""
    got, limits = compute(op, inputs), torch.finfo(inputs[0].dtype)
    exact = ELEMENTWISE[op].meaning(*(x.double() for x in inputs))
    finite = exact.to(got.dtype).isfinite()
    torch.testing.assert_close(got[~finite], exact.to(got.dtype)[~finite], equal_nan=True)
    ulp = exact.abs().clamp(min=limits.tiny).log2().floor().exp2() * limits.eps
    return ((got - exact).abs() / ulp)[finite].max().item()


def with_second_operand(op, x):
    """Half are near 1, and half are of any size."""
    if ELEMENTWISE[op].arity == 1:
        return [x]
    moderate = (torch.randn(len(x)) * 4).to(x.dtype)
    return [x, x[torch.randperm(len(x))].where(torch.rand(len(x)) < 0.5, moderate)]


def float32_error(op, stride, first=0):
    """Every `stride`th bit pattern: as many subnormals and huge values as of any other size."""
    sweep = torch.arange(first - 2**31, 2**31, stride).int().view(torch.float32)
    x = torch.cat([sweep, torch.randn(50_000), torch.randn(50_000) * 30])
    inputs = with_second_operand(op, x)
    if op == "fmod":  # torch's vector code, the reference here, gives NaN where the quotient overflows
        inputs = [each[(inputs[0].double() / inputs[1]).abs() < 1e300] for each in inputs]
    return worst_error(op, inputs)


@pytest.mark.parametrize("op", FUNCTIONS)
def test_float32(op, instruction_set):
    assert float32_error(op, 16411) <= stated_bound(op, 0)


@pytest.mark.slow
@pytest.mark.parametrize("op", FUNCTIONS)
def test_float32_densely(op, instruction_set):
    assert max(float32_error(op, 8192, first) for first in range(1, 8192, 257)) <= stated_bound(op, 0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("op", FUNCTIONS)
def test_every_half_precision_value(op, dtype, instruction_set):
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    assert worst_error(op, with_second_operand(op, every)) <= 0.501


@pytest.mark.parametrize("op", IN_FLOAT64)
def test_float64(op, instruction_set):
    assert np.finfo(np.longdouble).eps < 1e-18
    anywhere = torch.randint(-(2**63), 2**63 - 1, (30_000,)).view(torch.float64)
    x = torch.cat([anywhere, *(torch.randn(30_000, dtype=torch.float64) * scale for scale in (1, 20, 400))])
    got = compute(op, [x]).numpy()
    with np.errstate(all="ignore"):
        exact = IN_FLOAT64[op](x.numpy().astype(np.longdouble))
        rounded = exact.astype(np.float64)
        finite = np.isfinite(rounded)
        errors = abs(got - exact) / np.spacing(abs(rounded))
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    assert errors[finite].max() <= stated_bound(op, 1)
