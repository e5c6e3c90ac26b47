"""Each kind of fault is caught, and blamed on its own op and no other."""

import pytest
import torch

from tests.online_dispatch.devices import OTHER_ROUNDING, scaled
from tests.online_dispatch.faults import MM, SMALL_FAULTS, TRAINING_FAULTS
from tests.online_dispatch.training import make_trainer


def assert_blamed(run, op, kind):
    assert {call.op for call in run.failures} == {str(op)}, run.summary()
    assert run.failures[0].kind == kind, run.summary()


@pytest.mark.parametrize("fault", TRAINING_FAULTS)
def test_a_fault_in_training(checked, fault):
    name, precision, op, kind, kernel = TRAINING_FAULTS[fault]
    _, step = make_trainer(name, precision, layers=1)
    assert_blamed(checked(step, {op: kernel}), op, kind)


def test_a_fault_stands_out_among_kernels_that_round_differently(checked):
    _, step = make_trainer("gpt2", layers=1)
    assert_blamed(checked(step, OTHER_ROUNDING | {MM: scaled(1.0001)}), MM, "mismatch")


@pytest.mark.parametrize("fault", SMALL_FAULTS)
def test_a_fault_in_one_op(checked, fault):
    program, op, kind, kernel = SMALL_FAULTS[fault]
    assert not checked(program).failures
    assert_blamed(checked(program, {op: kernel}), op, kind)


@pytest.mark.filterwarnings("ignore:(?s).*[Oo]verrid")
def test_a_fault_in_the_cpus_own_kernel(checked):
    """It cannot be excused by being no worse than the CPU's kernel."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("tanh", lambda x: (2 * (2 * x).sigmoid() - 1) * (x.dtype == torch.float64), "CPU")
        assert_blamed(checked(torch.randn(50).tanh), "aten.tanh.default", "mismatch")
