"""A result that is too large, or too small, all over.

In bfloat16 an element may be off by 1.6%. But rounding errs in both directions, so a kernel that scales its
results by 1% shows in their mean.
"""

import numpy as np

from .._ops.kinds import Family
from .._ops.tensors import Array
from .._records import FAIL, Output, flag
from .expectation import Expectation
from .inexact import SUMMING_IN_THE_DTYPE, excused_error
from .metrics import Format

# Equal values are rounded alike, so it takes this many different ones to tell a bias.
_MIN_VALUES = 16
_MAX_SAMPLE = 1 << 14


def may_be_biased(output: Output, form: Format) -> bool:
    ours, theirs = output.device.norm or 0.0, output.reference.norm or 0.0
    return form.eps > 2.0**-23 and abs(ours - theirs) > form.eps / 2 * theirs


def look_for_bias(expected: Expectation, output: Output, ours: Array, best: Array, form: Format) -> None:
    """For an output whose elements are each within their tolerance."""
    # The larger values, since the smaller may be what is left of terms that cancel.
    sizes = np.abs(best)
    places = np.flatnonzero(sizes > form.smallest_normal)
    places = places[sizes[places] >= np.median(sizes[places])] if len(places) else places
    places = places[:: len(places) // _MAX_SAMPLE + 1]
    if len(np.unique(best[places])) < _MIN_VALUES:
        return
    ratios = ours[places].astype(np.float64) / best[places] - 1
    low, high = np.quantile(ratios, (0.1, 0.9))
    bias, limit = float(ratios.clip(low, high).mean()), form.eps
    if abs(bias) <= limit or low * high <= 0:
        return
    if expected.op.family is Family.POINTWISE:
        # A kernel may round a number such as `alpha` to the dtype, and terms that cancel magnify that.
        *_, terms = expected.sensitivity.estimates(output.name)
        limit *= max(1.0, float(np.median(terms[places] / np.abs(best[places]))) / 2)
    elif expected.op.family is not Family.EXACT and np.abs(ratios - bias).mean() > form.eps:
        return  # More than rounding scatters these, so they are what is left of terms that cancel.
    if expected.op.stem in SUMMING_IN_THE_DTYPE:
        # A running sum stalls, which is a bias by design.
        actual = expected.evidence.outputs[output.name]
        excused = excused_error(expected, output.name, actual, best, np.abs(ours - best))
        limit += 0.0 if excused is None else float(np.median((excused / sizes)[places]))
    if abs(bias) > limit:
        output.ratio = abs(bias) / limit
        reason = f"its values are scaled by {1 + bias:.3f} all over, where rounding explains {limit:.2%}"
        flag(output, FAIL, "mismatch", reason)
