"""Each lowering against eager, on PyTorch's own samples."""

import collections

import pytest
import torch

from tests.harness import opinfo
from tests.harness.operator_checks import (
    BACKWARD_IN_ATEN,
    LEFT_TO_ATEN,
    UNTRACEABLE,
    check_entry,
    check_extreme_values,
    check_samples,
    main_dtype,
)

OF_ONE_DTYPE = (
    "heaviside",
    "isclose",
    "ldexp",
)  # eager refuses mixed ones, or our lowering does


@pytest.mark.parametrize("name", opinfo.ENTRIES)
def test_operator(name):
    dtype = main_dtype(name)
    counts = check_samples("dvm", name, opinfo.samples(name, dtype, limit=4))
    counts += check_extreme_values("dvm", name, dtype)
    assert bool(counts["checked"]) is (name not in UNTRACEABLE)
    assert (counts["fused"] < counts["checked"]) is (name in LEFT_TO_ATEN)


@pytest.mark.parametrize("name", [n for n in opinfo.BINARY if n not in (*LEFT_TO_ATEN, *OF_ONE_DTYPE)])
def test_wider_scalar_operand(name):
    counts = check_samples("dvm", name, opinfo.wider_scalar_samples(name), extreme=True)
    assert counts["fused"] == counts["checked"] > 0


def test_ldexp_with_an_integer_exponent():
    exponents = torch.tensor([-(2**31), -277, -150, -1, 0, 3, 128, 276, 2**31 - 1], dtype=torch.int32)
    x = opinfo.extreme_values(torch.float32)[:, None]
    counts = check_samples("dvm", "ldexp", [opinfo.Sample(torch.ldexp, [x, exponents], "")], extreme=True)
    assert counts["fused"] == counts["checked"] == 1


def test_share_of_entries_with_no_aten_arithmetic():
    """`test_operator` holds each entry to this list."""
    names = [name for name in (*opinfo.ELEMENTWISE, *opinfo.REDUCTIONS) if not name.startswith("special.")]
    fused = collections.Counter(
        name not in LEFT_TO_ATEN for name in names if main_dtype(name) == torch.float32
    )
    assert fused[True] / fused.total() >= 0.85


@pytest.mark.parametrize("name", [n for n in opinfo.ENTRIES if n not in (*LEFT_TO_ATEN, *UNTRACEABLE)])
def test_gradient(name):
    samples = opinfo.samples(name, torch.float32, limit=2, requires_grad=True)
    counts = check_samples("dvm", name, samples)
    assert counts["checked"] == counts["fused"] >= bool(samples)
    assert bool(counts["backward_in_aten"]) is (name in BACKWARD_IN_ATEN)


@pytest.mark.slow
@pytest.mark.parametrize("name", opinfo.ENTRIES)
def test_operator_in_every_dtype(name, record_property):
    record_property("samples", check_entry("dvm", name, limit=12))
