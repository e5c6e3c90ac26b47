"""The figures of a comparison, from flat NumPy arrays.

This is the checker's inner loop. It stays in float32 wherever the values allow, and makes as few passes
as it can. Callers silence NumPy's floating-point warnings.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from .._ops.tensors import Array
from .._records import Output, Stats

LARGEST = 1e300
"""Figures are capped at this, since JSON has no infinity."""

_ONES = np.ones(1 << 17, np.float32)
_EXPONENT_BITS: dict[int, Any] = {4: np.uint32(0x7F80_0000), 8: np.uint64(0x7FF0_0000_0000_0000)}


@dataclass(frozen=True)
class Format:
    """A floating-point dtype's limits."""

    eps: float
    smallest_normal: float
    largest: float

    @property
    def smallest_step(self) -> float:
        return self.eps * self.smallest_normal


@cache
def format_of(dtype: torch.dtype) -> Format:
    info = torch.finfo(dtype)
    return Format(info.eps, info.smallest_normal, info.max)


def peak(ratios: Array) -> float:
    """The maximum, passing over the NaN of 0 / 0."""
    found: float = ratios.item(ratios.argmax())  # Quicker than max().
    return found if found == found else max(0.0, float(np.fmax.reduce(ratios)))


def norm(values: Array, largest: float) -> float:
    if 1e-15 < largest < 1e14:  # The squares fit in float32.
        return math.sqrt(values.dot(values))
    if largest == 0:
        return 0.0
    if largest <= 1e-15 and largest > 1e-32 and values.itemsize == 4:  # Adam's squares, and their errors.
        raised = values * np.float32(2.0**60)
        return math.sqrt(raised.dot(raised)) * 2.0**-60
    scaled = values.astype(np.float64) / largest
    return min(largest * math.sqrt(np.einsum("i,i", scaled, scaled)), LARGEST)


def statistics(values: Array) -> Stats:
    if not values.size:
        return Stats()
    if values.size == 1 and math.isfinite(value := values.item()):
        return Stats(value, value, value, min(abs(value), LARGEST))
    high, low = values.item(values.argmax()), values.item(values.argmin())
    if not (math.isfinite(high) and math.isfinite(low)):
        finite = values[np.isfinite(values)]
        stats = statistics(finite)
        stats.nan = int(np.count_nonzero(np.isnan(values)))
        stats.inf = values.size - finite.size - stats.nan
        return stats
    largest = max(high, -low)
    if largest >= 1e14:
        mean = float((values.astype(np.float64) / largest).mean()) * largest
    elif values.size <= _ONES.size and values.itemsize == 4:
        mean = float(values.dot(_ONES[: values.size])) / values.size  # Twice as fast as sum().
    else:
        mean = float(values.sum()) / values.size
    return Stats(high, low, mean, norm(values, largest))


def largest_magnitude(stats: Stats) -> float:
    return max(stats.max or 0.0, -(stats.min or 0.0))


def typical_magnitude(values: Array, rms: float) -> float:
    """The root mean square, unless a few huge values (an attention mask, say) are all that it shows."""
    sample = np.abs(values[:: values.size // 61 | 1])
    sample.sort()
    zeros = sample.size - np.count_nonzero(sample)
    if zeros == sample.size:
        return rms
    cap = 256 * float(sample[zeros + (sample.size - zeros) // 16])
    return rms if rms <= cap else float(sample[sample <= cap].mean())


def record_agreement(output: Output) -> None:
    output.ratio = output.max_abs_error = output.max_rel_error = output.max_ulps = 0.0
    output.cosine = 1.0


class Errors(NamedTuple):
    """The largest errors of some elements, and the norm of all their errors."""

    absolute: float
    relative: float
    """Leaving out the zeros of the reference."""
    unbounded: float
    """The same, but infinite if there is an error at a zero."""
    ulps: float
    norm: float


def errors_of(error: Array, magnitude: Array, form: Format | None, known_ulps: float = 0.0) -> Errors:
    """From the errors' and the reference's absolute values. `known_ulps` were found in other elements."""
    absolute = min(peak(error), LARGEST)
    scratch = error / magnitude
    relative = unbounded = peak(scratch)
    if math.isinf(relative):
        nonzero = magnitude > 0
        relative = float(np.max(error[nonzero].astype(np.float64) / magnitude[nonzero], initial=0.0))
    if form is None:
        ulps = absolute
    elif 2 * unbounded <= known_ulps * form.eps:  # A value is less than twice the power of two below it.
        ulps = known_ulps
    else:
        ulps = _max_ulps(error, magnitude, scratch, form)
    return Errors(absolute, min(relative, LARGEST), unbounded, ulps, norm(error, absolute))


def joined_errors(parts: Sequence[Errors]) -> Errors:
    if len(parts) == 1:
        return parts[0]
    absolute, relative, unbounded, ulps, norms = zip(*parts, strict=True)
    return Errors(max(absolute), max(relative), max(unbounded), max(ulps), math.hypot(*norms))


def joined_statistics(parts: Sequence[tuple[Any, int]]) -> Stats:
    """From the figures and the size of each block of finite values."""
    if len(parts) == 1:
        return parts[0][0]  # type: ignore[no-any-return]
    return Stats(
        max(part.max for part, _ in parts),
        min(part.min for part, _ in parts),
        sum(part.mean * size for part, size in parts) / sum(size for _, size in parts),
        math.hypot(*(part.norm for part, _ in parts)),
    )


def record_errors(output: Output, errors: Errors) -> float:
    """Fill in the figures. Returns the error's norm over the reference's."""
    output.max_abs_error, output.max_rel_error, output.max_ulps = (
        errors.absolute,
        errors.relative,
        errors.ulps,
    )
    theirs = output.reference.norm
    output.cosine = _cosine(output.device.norm, theirs, errors.norm)
    return errors.norm / theirs if theirs else math.inf if errors.norm else 0.0


def _cosine(ours: float | None, theirs: float | None, apart: float) -> float:
    """From three norms, by the law of cosines: near 1 that is far more accurate than a dot product."""
    if not (ours and theirs):
        return float(ours == theirs)
    gap = ours - theirs
    return max(-1.0, min(1.0, 1 - (apart - gap) / ours * ((apart + gap) / theirs) / 2))


def _max_ulps(error: Array, magnitude: Array, scratch: Array, form: Format) -> float:
    # Clearing the mantissa leaves the power of two below each value, to which its ULP is proportional.
    mask = _EXPONENT_BITS[scratch.itemsize]
    np.bitwise_and(magnitude.view(mask.dtype), mask, scratch.view(mask.dtype))
    if scratch.item(scratch.argmin()) < form.smallest_normal:
        np.maximum(scratch, form.smallest_normal, out=scratch)
    return min(peak(np.divide(error, scratch, scratch)) / form.eps, LARGEST)


def same(ours: Array, theirs: Array) -> Array:
    """Where they are equal, or both NaN."""
    equal: Array = (ours == theirs) | ((ours != ours) & (theirs != theirs))
    return equal


def worst_ratio(error: Array, allowed: Array) -> float:
    """The largest error over its tolerance, where no error at no tolerance counts as 0."""
    return min(peak(error / allowed), LARGEST)
