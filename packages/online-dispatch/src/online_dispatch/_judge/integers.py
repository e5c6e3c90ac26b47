"""Comparing integers and bools, which must be exact."""

import numpy as np
import torch

from .._ops.kinds import CASTS
from .._ops.tensors import Array, flat_values
from .._records import FAIL, WARN, Output, flag
from .expectation import Expectation
from .metrics import errors_of, record_agreement, record_errors, statistics
from .patterns import describe_error
from .wording import example_of, share_of


def compare_integers(
    expected: Expectation, output: Output, actual: torch.Tensor, reference: torch.Tensor
) -> None:
    ours, theirs = flat_values(actual), flat_values(reference)
    output.device = statistics(ours.astype(np.float64))
    wrong = ours != theirs
    if wrong.any() and (rounded := expected.values_with_rounded_operands(output.name)) is not None:
        theirs = np.where(ours == rounded, rounded, theirs) if rounded.shape == ours.shape else theirs
        wrong = ours != theirs
    if not wrong.any():
        output.reference = output.device
        record_agreement(output)
        return
    output.reference = statistics(theirs.astype(np.float64))
    # Above 2**53 a difference of one is lost in float64.
    error = np.maximum(np.abs(ours.astype(np.float64) - theirs), wrong)
    record_errors(output, errors_of(error, np.abs(theirs.astype(np.float64)), None))
    if expected.op.stem in CASTS and not (wrong & _fits_integer(expected, actual)).any():
        reason = f"{output.dtype} cannot hold {share_of(wrong)} of the values cast to it"
        flag(output, WARN, "overflow", reason)
    else:
        example = example_of(output, ours, theirs, int(wrong.argmax()))
        reason = f"{share_of(wrong)} values differ{describe_error(output, wrong, ours, theirs)}; {example}"
        flag(output, FAIL, "mismatch", reason)


def _fits_integer(expected: Expectation, actual: torch.Tensor) -> Array:
    """Casting a float that is out of range gives what each device likes."""
    source = [*expected.evidence.tensors.values()][-1 if expected.op.stem == "copy" else 0]
    if actual.dtype == torch.bool or not source.is_floating_point():
        return np.ones(actual.numel(), bool)
    values, limits = flat_values(source.double().expand(actual.shape)), torch.iinfo(actual.dtype)
    fits: Array = (values > limits.min - 1.0) & (values < limits.max + 1.0)
    return fits
