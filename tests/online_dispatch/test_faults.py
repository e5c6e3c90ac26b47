"""Each kind of fault is caught, and blamed on its own op and no other."""

import pytest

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
