"""What is said of an error: where it lies, what it holds, and which calls have it."""

import ast
import re

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from online_dispatch._store.dumps import load_dump
from tests.online_dispatch.devices import Device, aten, scaled
from tests.online_dispatch.faults import after
from tests.online_dispatch.saved import saved_calls

S = slice
F = torch.nn.functional


def within(place, change):
    def edit(y):
        y[place] = change(y[place])
        return y

    return edit


PATTERNS = {
    "rows 32 to 47, all zero": ((64, 40), within(S(32, 48), torch.zeros_like)),
    "the last 3 columns, all NaN": ((64, 40), within((..., S(-3, None)), lambda y: y * torch.nan)),
    "all over, scaled by 0.5": ((64, 40), lambda y: y / 2),
    "all over, scaled by 1.0001": ((64, 40), lambda y: y * 1.0001),
    "all over, with the wrong sign": ((99,), torch.neg),
    "the first 8 rows, columns 16 to 31, offset by 0.25": (
        (64, 40),
        within((S(8), S(16, 32)), lambda y: y + 0.25),
    ),
    "index 1 of axis 0, the last row, all 7": ((3, 5, 8), within((1, -1), lambda y: 7)),
    "one column in 4, from 1 to 37, all zero": ((9, 40), within((..., S(1, None, 4)), torch.zeros_like)),
    "the last element;": ((33,), within(-1, torch.sin)),
    "rows 2 and 9;": ((12, 8), lambda y: y[[0, 1, 9, *range(3, 9), 2, 10, 11]]),
    "above the diagonal, all zero": ((2, 16, 16), torch.tril),
    "all over, transposed": ((16, 16), lambda y: y.T),
    "all over, shifted by 1 along axis 1": ((16, 9), lambda y: y.roll(1, 1)),
    "all over, rounded to bfloat16": ((64, 40), lambda y: y.bfloat16().float()),
    "scattered, all zero": ((64, 40), lambda y: y * (torch.rand(64, 40) > 0.01)),
}


@pytest.mark.parametrize("words", PATTERNS)
def test_where_and_what(checked, words):
    shape, change = PATTERNS[words]
    (call,) = checked(torch.randn(shape).clone, {aten.clone: after(change)}).failures
    assert f": {words}" in call.reason


def test_a_matmul_in_bfloat16_and_integers(checked):
    x = torch.randn(64, 64).bfloat16()
    assert "scaled by 0.5;" in checked(lambda: x @ x, {aten.mm: scaled(0.5)}).failures[0].reason
    assert (
        "all over, offset by 1;"
        in checked(lambda: torch.arange(9), {aten.arange: after(lambda y: y + 1)}).summary()
    )


def test_the_map_is_stored(checked):
    run = checked(torch.rand(64, 8).clone, {aten.clone: after(within((S(32, 47), S(6, None)), torch.neg))})
    expected = ("00000000",) * 16 + ("00000099",) * 7 + ("00000055",) + ("00000000",) * 8
    assert run.failures[0].worst.error_map == saved_calls(run.folder)[0].worst.error_map == expected


@settings(max_examples=60, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    st.lists(st.sampled_from([1, 2, 7, 40]), max_size=3),
    st.sampled_from([torch.float32, torch.float64, torch.bfloat16, torch.complex64, torch.int64, torch.bool]),
    st.sampled_from([0.0, 3.0, 1e300, torch.inf, torch.nan]),
    st.sampled_from([0.02, 0.5, 1.0]),
)
def test_any_wrong_result_is_described_and_fails(checked, shape, dtype, value, share):
    torch.manual_seed(0)
    x = (torch.randn(shape) * 9).to(dtype)
    wrong = torch.where(torch.rand(shape) < share, torch.tensor(value, dtype=torch.float64).to(dtype), x)
    run = checked(x.clone, {aten.clone: lambda op, x: wrong})
    assert [bool(call.worst.error_map) for call in run.failures] == [True] * (not torch.equal(x, wrong))


def wrong_if(condition):
    return lambda op, *args, **kwargs: op(*args, **kwargs) * (2 if condition(*args) else 1)


CONTRASTS = {
    "input 0 is bfloat16": lambda a, b: a.dtype is torch.bfloat16,
    "input 1 is transposed": lambda a, b: not b.is_contiguous(),
    "axis -2 of input 0 is 48 or more (8 to 21 pass)": lambda a, b: len(a) > 32,
    "the last axis of input 1 is no multiple of 16 (7 or 20; every passing size is one)": lambda a, b: (
        b.shape[1] % 16
    ),
    "so it depends on something else": lambda a, b: a[0, 0] > 0,
}


@pytest.mark.parametrize("words", CONTRASTS)
def test_what_separates_the_failing_calls(checked, cli, words):
    def program():
        for rows, columns in ((8, 7), (21, 16), (48, 32), (64, 20), (8, 32), (64, 7)):
            for dtype in (torch.float32, torch.bfloat16):
                a, b = torch.randn(rows, 5).to(dtype), torch.randn(5, columns).to(dtype)
                a @ b, -a @ b, a @ b.T.contiguous().T

    run = checked(program, {aten.mm: wrong_if(CONTRASTS[words])}, ops="mm")
    assert words in run.summary() and words in cli("report", run.folder)[1]


SHRINKING = {
    "a row beyond 32": (
        lambda: torch.randn(64, 64) @ torch.randn(64, 64),
        {aten.mm: after(within(S(32, None), torch.zeros_like))},
        "float32[33, 1], float32[1, 1]",
    ),
    "a layout": (
        lambda: torch.randn(9, 50) @ torch.randn(70, 50).T,
        {aten.mm: wrong_if(lambda a, b: not b.is_contiguous())},
        "float32[1, 2], float32[2, 2]",
    ),
    "one value": (
        lambda: torch.randn(30, 99).index_fill(1, torch.tensor(77), 50).tanh(),
        {aten.tanh: lambda op, x: op(x) * (x < 40)},
        "float32[1, 1]",
    ),
    "a size that is also an argument": (
        lambda: F.layer_norm(torch.randn(4, 9, 96), [96], torch.randn(96)),
        {aten.native_layer_norm: after(lambda y: y * 1.1, 0)},
        "float32[1, 1, 2], float32[2]",
    ),
}


@pytest.mark.parametrize("case", SHRINKING)
def test_shrinking(checked, cli, tmp_path, case):
    program, kernels, smallest = SHRINKING[case]
    (call,) = checked(program, kernels).failures
    with Device(kernels):
        status, printed = cli("replay", call.dump, "--shrink", "--script", tmp_path / "bug.py")
        assert status == 1 and f"Shrunk to {call.op}({smallest})" in printed, printed
        small = re.search(r"Wrote (.*\.npz)", printed)[1]
        assert load_dump(small)[0].describe_inputs()[0] == smallest and cli("replay", small)[0] == 1
    source = (tmp_path / "bug.py").read_text()
    assert ast.parse(source) and len(source) < 9000
    status, printed = cli("replay", call.dump, "--shrink")
    assert status == 0 and "nothing to shrink" in printed
