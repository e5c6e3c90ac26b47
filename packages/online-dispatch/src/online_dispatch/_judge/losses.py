"""What a dtype loses although the kernel is right: tiny values, and small updates."""

import numpy as np
import torch

from .._ops.evidence import Evidence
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
    elif (old := _sample_before(expected, output.name, reference)) is not None:
        _look_for_lost_update(expected.evidence, output, old, best, reference)


def _look_for_underflow(output: Output, best: Array, reference: torch.Tensor, form: Format) -> None:
    wide = flat_values(reference)
    exact = statistics(wide)
    if exact.norm and (statistics(wide - best).norm or 0.0) > NOTABLE_LOSS * exact.norm:
        output.reference = exact
        largest = largest_magnitude(exact)
        reason = f"its values are at most {largest:.3g}; {output.dtype} steps by {form.smallest_step:.3g}"
        flag(output, WARN, "underflow", reason)


def _spacing(size: int) -> int:
    return size // 251 | 1


def _sample_before(expected: Expectation, name: str, after: torch.Tensor) -> Array | None:
    """Some of the values that the call updates, if it is an update. Adding an epsilon is not."""
    tensors = expected.evidence.tensors
    if expected.op.stem not in _UPDATES or len(tensors) < 2:
        return None
    before = tensors.get(name.replace("output", "self"))
    if before is None or before.shape != after.shape or before.is_complex() != after.is_complex():
        return None
    return _sample(before)


def _sample(values: torch.Tensor) -> Array:
    if values.dtype is torch.float32 or values.is_complex():
        flat = flat_values(values)
        return flat[:: _spacing(flat.size)]
    return flat_values(values.reshape(-1)[:: _spacing(values.numel())])


def _notable(evidence: Evidence, old: Array) -> float:
    # Out of place, a small term often vanishes beside a large one, as in GELU's polynomial.
    return old.size * (0.5 if evidence.op.written else 0.99)


def may_have_lost_update(expected: Expectation, name: str, actual: torch.Tensor) -> bool:
    old = _sample_before(expected, name, actual)
    return old is not None and bool(
        np.count_nonzero(_sample(actual) == old) > _notable(expected.evidence, old)
    )


def _look_for_lost_update(
    evidence: Evidence, output: Output, old: Array, best: Array, reference: torch.Tensor
) -> None:
    lost = np.count_nonzero((best[:: _spacing(best.size)] == old) & (_sample(reference) != old))
    if lost > _notable(evidence, old):
        share = f"{lost / old.size:.0%} of the values"
        flag(output, WARN, "precision", f"the update is too small for {output.dtype}: {share} stay unchanged")
