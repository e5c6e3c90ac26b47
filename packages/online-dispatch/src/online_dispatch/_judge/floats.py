"""Comparing floats with their reference, within a tolerance."""

import math

import numpy as np
import torch

from .._ops.kinds import Family
from .._ops.tensors import Array, as_tensor, flat_values, is_inexact, same_bytes
from .._records import FAIL, PASS, WARN, Output, flag
from .bias import look_for_bias, may_be_biased
from .expectation import Expectation
from .inexact import excused_error
from .losses import NOTABLE_LOSS, look_for_loss
from .metrics import Format, errors_of, format_of, record_agreement, record_errors, statistics, worst_ratio
from .non_finite import compare_non_finite
from .patterns import describe_error
from .tolerance import Tolerance
from .wording import example_of, share_of


def compare_floats(
    expected: Expectation, output: Output, actual: torch.Tensor, reference: torch.Tensor
) -> None:
    """Errors are measured from the best that the dtype can do: the reference, rounded to it."""
    form = format_of(actual.dtype)
    rounded = reference.type(actual.dtype).contiguous()
    ours = best = flat_values(actual)
    output.device = output.reference = statistics(ours)
    if actual.is_complex() or not same_bytes(actual, rounded):
        best = flat_values(rounded)
        output.reference = statistics(best)
    if output.device.nan or output.device.inf or output.reference.nan or output.reference.inf:
        compare_non_finite(expected, output, actual, ours, best, flat_values(reference))
        finite = np.isfinite(ours) & np.isfinite(best)
        ours, best = np.where(finite, ours, 0), np.where(finite, best, 0)
        # The cosine and the tolerance need the norms of just these elements.
        whole = output.device, output.reference
        output.device, output.reference = statistics(ours), statistics(best)
        _compare_finite(expected, output, actual, ours, best, form)
        output.device, output.reference = whole
    elif ours is best:
        record_agreement(output)
    else:
        _compare_finite(expected, output, actual, ours, best, form)
    if output.status == PASS and expected.wide:
        look_for_loss(expected, output, best, reference, form)


def _compare_finite(
    expected: Expectation, output: Output, actual: torch.Tensor, ours: Array, best: Array, form: Format
) -> None:
    error, magnitude = ours - best, np.abs(best)
    np.abs(error, error)
    errors = errors_of(error, magnitude, form)
    loss = record_errors(output, errors)
    tolerance = Tolerance(expected.evidence, form)
    fixed = expected.fixed_tolerance(actual.dtype)
    if fixed:
        allowed = fixed.allowed(magnitude)
    else:
        allowed = tolerance.quick(magnitude, (output.reference.norm or 0.0) / math.sqrt(best.size))
    output.ratio = worst_ratio(error, allowed)
    is_plainly_right = output.ratio <= 1
    if not (fixed or is_plainly_right):
        quick, reference = allowed, as_tensor(expected.reference[output.name])
        for terms in expected.sensitivity.estimates(output.name):
            allowed = tolerance.measured(quick, magnitude, terms, reference)
            if worst_ratio(error, allowed) <= 1:
                break
        else:
            allowed = allowed + _from_rounded_operands(expected, output.name, best)
            is_beyond = worst_ratio(error, allowed) > 1
            if is_beyond and (more := excused_error(expected, output.name, actual, best, error)) is not None:
                if worst_ratio(error, allowed + more) <= 1 and loss > 16 * form.eps:
                    # The ratio stays that of an ordinary op, so that the size of the error shows.
                    output.ratio = worst_ratio(error, allowed)
                    reason = f"{output.dtype} leaves {_rounding_error(loss)}: this op is inexact by design"
                    flag(output, WARN, "precision", reason)
                    return
                allowed = allowed + more
        output.ratio = worst_ratio(error, allowed)
    if output.ratio > 1:
        worst = int(np.nan_to_num(error / allowed).argmax())
        bound = f"where {allowed[worst]:.2g} is allowed" if allowed[worst] > 1e-37 else "and must be exact"
        example = example_of(output, ours, best, worst)
        wrong = error > allowed
        pattern = describe_error(output, wrong, ours, best)
        reason = f"{share_of(wrong)} values are wrong{pattern}; {example}: off by {error[worst]:.2g} {bound}"
        flag(output, FAIL, "mismatch", reason)
    elif loss > NOTABLE_LOSS and not is_plainly_right:
        reason = f"its terms cancel, and {output.dtype} leaves {_rounding_error(loss)}"
        flag(output, WARN, "cancellation", reason)
    elif not fixed and may_be_biased(output, form):
        look_for_bias(expected, output, ours, best, form)


def _from_rounded_operands(expected: Expectation, name: str, best: Array) -> Array | float:
    """A kernel may round a threshold, an exponent or a bound to the dtype before it computes."""
    if expected.op.family not in (Family.EXACT, Family.POINTWISE):
        return 0.0
    other = expected.values_with_rounded_operands(name)
    if other is None or other.shape != best.shape:
        return 0.0
    return np.nan_to_num(np.abs(other - best), posinf=0.0)  # type: ignore[no-any-return]


def allowed_error(expected: Expectation, name: str) -> Array | None:
    """For each element of a floating-point output, on any device. This reruns the op several times."""
    dtype, reference = expected.right_dtype(name), as_tensor(expected.reference[name])
    if not is_inexact(dtype) or not reference.numel():
        return None
    with np.errstate(all="ignore"):
        magnitude = np.nan_to_num(np.abs(flat_values(reference.to(dtype))), posinf=0.0)
        if fixed := expected.fixed_tolerance(dtype):
            return fixed.allowed(magnitude)
        tolerance = Tolerance(expected.evidence, format_of(dtype))
        quick = tolerance.quick(magnitude, (statistics(magnitude).norm or 0.0) / math.sqrt(magnitude.size))
        *_, terms = expected.sensitivity.estimates(name)
        return tolerance.measured(quick, magnitude, terms, reference)


def _rounding_error(loss: float) -> str:
    return f"an error of {loss:.2g} times the result" if math.isfinite(loss) else "noise in place of zeros"
