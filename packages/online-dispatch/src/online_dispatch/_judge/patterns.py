"""Describing an error: where the wrong elements lie, and what they hold."""

import math

import numpy as np
import torch

from .._ops.tensors import Array
from .._records import Output

_MAP_SIDE = 32
_MAX_SAMPLE = 1 << 16
# Some elements of a faulty region come out right by chance, zeros above all.
_FILLED = 0.75


def describe_error(output: Output, wrong: Array, ours: Array, best: Array) -> str:
    """As in "rows 32 to 47, all zero". It also draws the output's map. The arrays are flat."""
    shape = (*(output.shape or (1,)), -1)  # A complex number is two values.
    mask = np.asarray(wrong.reshape(shape).any(-1))
    output.error_map = _map(mask)
    phrases = _where(mask), _what(wrong, ours, best) or _moved(ours.reshape(shape), best.reshape(shape))
    text = ", ".join(filter(None, phrases))
    return text and f": {text}"


def _map(mask: Array) -> tuple[str, ...]:
    """The last axis across, and all others down. A cell is from 0, all right, to 9, all wrong."""
    shares: Array = mask.reshape(-1, mask.shape[-1])
    for axis, size in enumerate(shares.shape):
        edges = np.linspace(0, size, min(size, _MAP_SIDE) + 1).astype(int)
        sums = np.add.reduceat(shares, edges[:-1], axis, dtype=np.float64)
        shares = sums / np.expand_dims(np.diff(edges), 1 - axis)
    return tuple("".join(map(str, row)) for row in np.ceil(np.round(9 * shares, 9)).astype(int))


def _where(mask: Array) -> str:
    count = np.count_nonzero(mask)
    if mask.size == 1:
        return ""
    if count >= _FILLED * mask.size and all(
        len(_hit(mask, axis)) == size for axis, size in enumerate(mask.shape)
    ):
        return "all over"
    if mask.ndim > 1 and count > 2 * mask.shape[-1]:
        for side, other in (("above", np.tril(mask)), ("below", np.triu(mask))):
            if not other.any() and count > mask.size / 8:
                return f"{side} the diagonal"
    phrases, region = [], 1
    for axis, size in enumerate(mask.shape):
        hit = _hit(mask, axis)
        phrase = _indices(hit, size, axis, mask.ndim) if len(hit) < size else ""
        phrases.append(phrase)
        region *= len(hit) if phrase else size
    # A few elements at random also lie in some rows and not in others.
    is_evident = count >= region / 4 or count >= 32
    return ", ".join(filter(None, phrases if is_evident else ())) or "scattered"


def _hit(mask: Array, axis: int) -> Array:
    return np.flatnonzero(mask.any(tuple(other for other in range(mask.ndim) if other != axis)))


def _indices(hit: Array, size: int, axis: int, rank: int) -> str:
    one, many = {1: ("column", "columns"), 2: ("row", "rows")}.get(rank - axis, ("index", "indices"))
    one, many = ("element", "elements") if rank == 1 else (one, many)
    suffix = f" of axis {axis}" if rank - axis > 2 else ""
    first, last, gaps = int(hit[0]), int(hit[-1]), np.unique(np.diff(hit))
    span = last - first + 1
    if span == 1:
        return f"the last {one}{suffix}" if last == size - 1 else f"{one} {first}{suffix}"
    if len(gaps) == 1 and gaps[0] > 1 and len(hit) > 2:
        return f"one {one} in {gaps[0]}{suffix}, from {first} to {last}"
    if len(hit) >= _FILLED * span and span < size:
        if first == 0 or last == size - 1:
            return f"the {'last' if first else 'first'} {span} {many}{suffix}"
        return f"{many} {first} to {last}{suffix}"
    if len(hit) <= 4 < size:
        return f"{many} {', '.join(map(str, hit[:-1]))} and {last}{suffix}"
    return ""


def _what(wrong: Array, ours: Array, best: Array) -> str:
    places = np.flatnonzero(wrong)
    places = places[:: len(places) // _MAX_SAMPLE + 1]
    got, right = ours[places].astype(np.float64), best[places].astype(np.float64)
    if len(places) < 2:
        return ""
    if np.isnan(got).all():
        return "all NaN"
    if (got == got[0]).all():
        return f"all {got[0]:.6g}" if got[0] else "all zero"
    if len(places) < 3 or not (np.isfinite(got).all() and np.isfinite(right).all()):
        return ""
    unit = np.abs(right).max() or 1.0
    got, right = got / unit, right / unit
    error, scale = np.linalg.norm(got - right), got @ right / (right @ right or math.inf)
    misfits = [np.linalg.norm(got - scale * right), np.linalg.norm(got - right - np.mean(got - right))]
    if min(misfits) < 0.15 * min(error, np.linalg.norm(got)):
        if misfits[1] < misfits[0]:
            return f"offset by {np.mean(got - right) * unit:.3g}"
        digits = 3 + max(0, -math.ceil(math.log10(abs(scale - 1) or 1)))
        return "with the wrong sign" if abs(scale + 1) < 1e-3 else f"scaled by {scale:.{digits}g}"
    values = torch.from_numpy(ours[places])
    if values.is_floating_point() and error < 2**-7 * np.linalg.norm(right):
        exact = torch.from_numpy(best[places])
        for dtype in (torch.bfloat16, torch.float16):
            if (values.to(dtype) == values).all() and not (exact.to(dtype) == exact).all():
                return f"rounded to {str(dtype).removeprefix('torch.')}"
    return ""


def _moved(ours: Array, best: Array) -> str:
    """The right values in the wrong places. The last axis holds the parts of a number."""
    if not 4 <= ours.size <= 16 * _MAX_SAMPLE:
        return ""
    close = 0.02 * np.linalg.norm(ours.astype(np.float64) - best)

    def is_like(candidate: Array) -> bool:
        return candidate.shape == ours.shape and bool(
            np.linalg.norm(ours.astype(np.float64) - candidate) < close
        )

    if ours.ndim > 2 and is_like(best.swapaxes(-2, -3)):
        return "transposed"
    for axis in range(ours.ndim - 1):
        for shift in (1, -1):
            if is_like(np.roll(best, shift, axis)):
                return f"shifted by {shift} along axis {axis}"
    return ""
