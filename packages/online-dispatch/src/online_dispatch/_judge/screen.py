"""The quick way to a pass, which nearly every floating-point output takes.

Checking is bound by memory, so an output is compared block by block, in buffers that stay in the cache. A
pointwise op's reference is computed in those blocks too. Whatever is not plainly right is left to `floats`,
which alone fails or warns.
"""

import math
import threading
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
import torch

from .._ops.tensors import Array, dtype_name, same_memory
from .._records import Output, Stats
from .expectation import Expectation
from .losses import NOTABLE_LOSS, may_have_lost_update
from .metrics import Format, cosine_of, format_of, peak, record_agreement
from .reference import rerun_in_blocks
from .tolerance import Tolerance

BLOCK = 1 << 15
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_ONES = np.ones(BLOCK, np.float32)
_EXPONENT_BITS = np.uint32(0x7F80_0000)
# Within these, sums of squares fit in float32.
_SMALLEST, _LARGEST = 1e-15, 1e14


class _Buffers(threading.local):
    def __init__(self) -> None:
        self._memory = np.empty((4, BLOCK), np.float32)
        self.of_size = lru_cache(maxsize=256)(self._of_size)

    def _of_size(self, size: int) -> tuple[Array, ...]:
        return *self._memory[:, :size], _ONES[:size]


_buffers = _Buffers()


class _Tally:
    """The figures of one side, over the blocks so far."""

    high, low, total, squares = -math.inf, math.inf, 0.0, 0.0

    def add(self, high: float, low: float, total: float, squares: float) -> None:
        self.high, self.low = max(self.high, high), min(self.low, low)
        self.total += total
        self.squares += squares

    def stats(self, size: int) -> Stats:
        return Stats(self.high, self.low, self.total / size, math.sqrt(self.squares))


def _figures(values: Array, ones: Array) -> tuple[float, float, float, float]:
    high, low = values.item(values.argmax()), values.item(values.argmin())
    return high, low, float(values.dot(ones)), _squares(values, max(high, -low))


def _squares(values: Array, largest: float) -> float:
    if largest > _SMALLEST or not largest:
        return float(values.dot(values))
    scaled = values * np.float32(2.0**60)
    return float(scaled.dot(scaled)) * 2.0**-120


class _Errors:
    def __init__(self, tolerance: Tolerance, form: Format) -> None:
        self.tolerance, self._form = tolerance, form
        self.absolute = self.relative = self.ulps = self.squares = self.ratio = 0.0
        self.floor = 0.0
        """The largest that `ratio` has assumed. The true one is known only at the end."""

    def add(
        self, ours: Array, best: Array, squares: float, error: Array, magnitude: Array, scratch: Array
    ) -> None:
        np.abs(np.subtract(ours, best, error), error)
        np.abs(best, magnitude)
        largest = error.item(error.argmax())
        self.absolute = max(self.absolute, largest)
        self.squares += _squares(error, largest)
        relative = bounded = peak(np.divide(error, magnitude, scratch))
        if relative == math.inf:
            bounded = float(np.max(scratch, where=magnitude > 0, initial=0.0))
        self.relative = max(self.relative, bounded)
        form, allowed = self._form, self.tolerance.relative
        if 2 * relative > self.ulps * form.eps:
            # Clearing the mantissa leaves the power of two below each value, which sets its ULP.
            np.bitwise_and(magnitude.view(np.uint32), _EXPONENT_BITS, scratch.view(np.uint32))
            if scratch.item(scratch.argmin()) < form.smallest_normal:
                np.maximum(scratch, form.smallest_normal, out=scratch)
            self.ulps = max(self.ulps, peak(np.divide(error, scratch, scratch)) / form.eps)
        if relative < allowed * max(self.ratio, 0.25):
            self.ratio = max(self.ratio, relative / allowed)
            return
        if not self.floor:
            self.floor = self.tolerance.floor(magnitude, math.sqrt(squares / best.size))
        np.add(np.multiply(magnitude, allowed, scratch), self.floor, scratch)
        self.ratio = max(self.ratio, peak(np.divide(error, scratch, scratch)))


def _blocks(values: torch.Tensor) -> Iterator[torch.Tensor]:
    return iter(values.reshape(-1).split(BLOCK) if values.numel() > BLOCK else (values,))


def _pairs(expected: Expectation, name: str, actual: torch.Tensor) -> Iterator[tuple[Array, Array]]:
    """Each block of the output, and of the reference, rounded to the output's dtype."""
    if expected.is_in_blocks:
        references = rerun_in_blocks(expected.evidence, expected.wide, BLOCK)
    else:
        references = _blocks(expected.reference[name])
    if actual.dtype is not torch.float32:
        for block, wide in zip(_blocks(actual), references, strict=True):
            yield block.float().numpy().ravel(), wide.to(actual.dtype).float().numpy().ravel()
        return
    values = actual.numpy().ravel()
    for start, wide in zip(range(0, values.size, BLOCK), references, strict=True):
        ours, best = values[start : start + BLOCK], wide.numpy().ravel()
        if best.itemsize != ours.itemsize:
            rounded = _buffers.of_size(ours.size)[0]
            rounded[...], best = best, rounded
        yield ours, best


def screen(expected: Expectation, name: str) -> Output | None:
    """A passing output with its figures, or None."""
    actual = expected.evidence.outputs.get(name)
    if (
        type(actual) is not torch.Tensor
        or actual.dtype not in _DTYPES
        or not expected.may_screen(name, actual)
    ):
        return None
    form, device, reference, errors = format_of(actual.dtype), _Tally(), _Tally(), None
    for ours, best in _pairs(expected, name, actual):
        _, error, magnitude, scratch, ones = _buffers.of_size(ours.size)
        figures = _figures(ours, ones)
        if not -_LARGEST < figures[1] <= figures[0] < _LARGEST:
            return None
        device.add(*figures)
        if not same_memory(ours, best):
            figures = _figures(best, ones)
            if not -_LARGEST < figures[1] <= figures[0] < _LARGEST:
                return None
            errors = errors or _Errors(Tolerance(expected.evidence, form), form)
            errors.add(ours, best, figures[3], error, magnitude, scratch)
        reference.add(*figures)
    if expected.wide and (
        max(reference.high, -reference.low) < form.smallest_normal
        or may_have_lost_update(expected, name, actual)
    ):
        return None
    size, stats = actual.numel(), device.stats(actual.numel())
    output = Output(name, dtype_name(actual.dtype), tuple(actual.shape), stats, stats)
    if errors is None:
        record_agreement(output)
        return output
    if errors.squares > NOTABLE_LOSS**2 * reference.squares:
        return None
    output.ratio = errors.ratio
    if errors.floor and size > BLOCK:
        sample = np.abs(actual.reshape(-1)[:: size // 61 | 1].float().numpy())
        output.ratio *= max(
            errors.floor / errors.tolerance.floor(sample, math.sqrt(reference.squares / size)), 1
        )
    output.reference = reference.stats(size)
    output.max_abs_error, output.max_rel_error, output.max_ulps = (
        errors.absolute,
        errors.relative,
        errors.ulps,
    )
    output.cosine = cosine_of(stats.norm, output.reference.norm, math.sqrt(errors.squares))
    return output if output.ratio <= 1 and errors.relative + errors.ulps < math.inf else None
