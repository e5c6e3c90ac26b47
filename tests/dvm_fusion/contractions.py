"""Running one contraction on tensors of any strides, and what it should give."""

import contextlib

import torch

from dvm_fusion._ir.contractions import Packing, name_of
from dvm_fusion._ir.plan import Contraction, External, Origin, Plan
from dvm_fusion._loader import LoadedPlan
from dvm_fusion._options import Options
from tests.harness.compilers import assert_same_bits, threads

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def contraction_plan(operation, operands, results):
    """It takes the operands and then the results. Only their dtypes count here."""
    tensors = [*operands, *results]
    numbers = tuple(None if tensor is None else number for number, tensor in enumerate(tensors))
    dtypes = tuple(getattr(tensor, "dtype", torch.float32) for tensor in tensors)
    step = Contraction(
        operation, numbers[: len(operands)], numbers[len(operands) :], dtypes, Origin(name_of(operation))
    )
    return Plan(len(tensors), (External(),) * len(tensors), (), (step,), ())


def loaded_contraction(instruction_set, operation, operands, results):
    return LoadedPlan(contraction_plan(operation, operands, results), Options(isa=instruction_set))


def contract(instruction_set, operation, operands, results):
    loaded_contraction(instruction_set, operation, operands, results)(*operands, *results)
    return results


def expected(operation, operands, results):
    """The reference's results in float64, rounded once."""
    wide = [each.double() if each is not None and each.is_floating_point() else each for each in operands]
    exact = operation.reference([result.shape for result in results if result is not None], *wide)
    return [
        None if result is None else each.to(result.dtype) for each, result in zip(exact, results, strict=True)
    ]


def packing(instruction_set, dtype):
    """None where weights are not packed in advance."""
    row = Options(isa=instruction_set).microkernel(dtype)
    return Packing(row.nr, row.kr) if row.dtype == dtype else None


@contextlib.contextmanager
def assert_writes_only(result):
    frame = torch.empty(0, dtype=result.dtype).set_(result.untyped_storage()).fill_(0.5)
    yield
    result.fill_(0.5)
    assert (frame == 0.5).all()


def assert_threads_change_no_bit(fn, *args):
    results = []
    for count in (1, 2, 3, 96):
        with threads(count):
            results.append(fn(*args))
    assert_same_bits(results[1:], results[:1] * 3)
