"""NaN and inf: whether they are in the right places, and where they came from."""

import cmath

import numpy as np
import torch

from .._ops.arguments import leaves
from .._ops.tensors import Array, flat_values, is_inexact
from .._records import FAIL, PASS, WARN, Output, flag
from .expectation import Expectation
from .inexact import may_overflow_midway
from .metrics import format_of, same, statistics
from .patterns import describe_error
from .wording import example_of, share_of

PROPAGATED = "propagated"
"""The kind of a passing output whose NaN or inf came in with the inputs."""


def compare_non_finite(
    expected: Expectation, output: Output, actual: torch.Tensor, ours: Array, best: Array, wide: Array
) -> None:
    form = format_of(actual.dtype)
    # A result beyond the dtype's range may become inf, or saturate as on Ascend 910A.
    edge = form.largest * (1 - 4 * form.eps)
    at_edge = (np.abs(wide) >= edge) & (np.abs(ours) >= edge) & (np.sign(ours) == np.sign(wide))
    involved = ~(np.isfinite(ours) & np.isfinite(best))
    wrong = involved & ~same(ours, best) & ~(at_edge & np.isfinite(wide))
    if (
        expected.op.stem == "pow"
        and isinstance(exponent := expected.evidence.arguments.get("exponent"), float)
        and abs(exponent) == 0.5
        and output.name == "output"
    ):
        # A square root and a general power are both right, and differ at -0.0 and -inf.
        base = flat_values(expected.evidence.tensors["self"].expand(actual.shape))
        wrong &= (base != 0) & ~np.isneginf(base)
    if expected.op.stem == "gelu" and output.name == "output":
        # At an infinity its limit is right, though the reference gives NaN there on some processors.
        x = flat_values(expected.evidence.tensors["self"])
        wrong &= ~(np.isinf(x) & (ours == np.maximum(x, 0)))
    overflowed = involved & np.isfinite(wide) & ~wrong
    if wrong.any():
        example = example_of(output, ours, best, int(wrong.argmax()))
        # The CPU's kernel may be the one under test, so it counts only where the inputs explain the NaN.
        peer = expected.peer_values(output.name, actual) if may_overflow_midway(expected.evidence) else None
        if peer is not None and (~same(peer, best) & (np.isfinite(peer) == np.isfinite(ours)))[wrong].all():
            reason = f"an intermediate leaves the range of {output.dtype}, as on the CPU; {example}"
            flag(output, WARN, "overflow", reason)
        else:
            pattern = describe_error(output, wrong, ours, best)
            reason = f"NaN or inf is misplaced in {share_of(wrong)} values{pattern}; {example}"
            flag(output, FAIL, "non-finite", reason)
    elif overflowed.any():
        output.reference = statistics(wide)
        reached = np.abs(wide[overflowed]).max()
        reason = (
            f"{share_of(overflowed)} values reach {reached:.6g}; {output.dtype} ends at {form.largest:.6g}"
        )
        flag(output, WARN, "overflow", reason)
    else:
        _trace_non_finite(expected, output)


def _trace_non_finite(expected: Expectation, output: Output) -> None:
    """The reference agrees: did this op make the NaN or inf, or only hand it on?"""
    has_nan = has_inf = False
    for name, argument in expected.evidence.arguments.items():
        for _, value in leaves(name, argument):
            if not isinstance(value, torch.Tensor):
                if cmath.isnan(value) or (cmath.isinf(value) and not output.device.nan):
                    return  # Asked for, as in masked_fill(mask, -inf).
            elif is_inexact(value.dtype):
                values = flat_values(value)
                has_nan |= bool(np.isnan(values).any())
                has_inf |= bool(np.isinf(values).any())
    if output.device.nan and not has_nan:
        origin = "inputs that hold inf but no NaN" if has_inf else "finite inputs"
        flag(output, WARN, "nan", f"it makes {output.device.nan:,} NaN from {origin}")
    elif not (has_nan or has_inf):
        flag(output, WARN, "inf", f"it makes {output.device.inf:,} inf from finite inputs")
    elif output.device.nan:
        flag(output, PASS, PROPAGATED, "its inputs already hold NaN")
