"""What a dtype loses although the kernel is right: tiny values, and small updates."""

import numpy as np
import torch

from .._intercept.evidence import Evidence
from .._ops.kinds import names
from .._ops.tensors import Array, flat_values
from .._records import WARN, Output, flag
from .expectation import Expectation
from .metrics import Format, largest_magnitude, statistics

# Beyond this share of the result's norm, rounding is reported as lost precision.
NOTABLE_LOSS = 0.1
_UPDATES = names("add sub addcmul addcdiv lerp")


def look_for_loss(
    expected: Expectation, output: Output, best: Array, reference: torch.Tensor, form: Format
) -> None:
    """`best` is the reference, rounded to the output's dtype."""
    if largest_magnitude(output.reference) < form.smallest_normal:
        _look_for_underflow(output, best, reference, form)
    elif (
        expected.op.stem in _UPDATES and len(expected.evidence.tensors) > 1
    ):  # Adding an epsilon is no update.
        _look_for_lost_update(expected.evidence, output, best, reference)


def _look_for_underflow(output: Output, best: Array, reference: torch.Tensor, form: Format) -> None:
    wide = flat_values(reference)
    exact = statistics(wide)
    if exact.norm and (statistics(wide - best).norm or 0.0) > NOTABLE_LOSS * exact.norm:
        output.reference = exact
        largest = largest_magnitude(exact)
        reason = f"its values are at most {largest:.3g}; {output.dtype} steps by {form.smallest_step:.3g}"
        flag(output, WARN, "underflow", reason)


def _look_for_lost_update(evidence: Evidence, output: Output, best: Array, reference: torch.Tensor) -> None:
    before = evidence.tensors.get(output.name.replace("output", "self"))
    if before is None or before.shape != output.shape or before.dtype.is_complex != reference.is_complex():
        return
    spacing = best.size // 251 | 1
    old = flat_values(before)[::spacing]
    unchanged = best[::spacing] == old
    # Out of place, a small term often vanishes beside a large one, as in GELU's polynomial.
    notable = old.size * (0.5 if evidence.op.written else 0.99)
    if np.count_nonzero(unchanged) > notable:
        lost = np.count_nonzero(unchanged & (flat_values(reference)[::spacing] != old))
        if lost > notable:
            share = f"{lost / old.size:.0%} of the values"
            reason = f"the update is too small for {output.dtype}: {share} stay unchanged"
            flag(output, WARN, "precision", reason)
