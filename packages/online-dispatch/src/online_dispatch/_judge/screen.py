"""The quick way to a pass, which nearly every floating-point output takes.

Checking is bound by memory, so an output is compared in blocks that stay in the cache. Whatever is not
plainly right is left to `floats`, which alone fails or warns.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from .._ops.tensors import Array, dtype_name
from .._records import Output, Stats
from .bias import may_be_biased
from .blocks import BLOCK, blocks_of, rerun_in_blocks
from .expectation import Expectation
from .losses import NOTABLE_LOSS, may_have_lost_update
from .metrics import (
    Errors,
    errors_of,
    format_of,
    joined_errors,
    joined_statistics,
    largest_magnitude,
    peak,
    record_agreement,
    record_errors,
    statistics,
)
from .tolerance import Tolerance

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class _Comparison:
    """The errors of the blocks that have any, against the quick tolerance."""

    def __init__(self, expected: Expectation, dtype: torch.dtype) -> None:
        self._form = format_of(dtype)
        self.tolerance = Tolerance(expected.evidence, self._form)
        self.errors: list[Errors] = []
        self.ratio = self._ulps = 0.0
        self.floor = 0.0
        """The first block's, which `ratio` assumes. The whole output's is known only at the end."""

    def add(self, ours: Array, best: Array, reference: Stats, places: Any) -> None:
        theirs = best[places]
        error, magnitude = ours[places] - theirs, np.abs(theirs)
        errors = errors_of(np.abs(error, error), magnitude, self._form, self._ulps)
        self.errors.append(errors)
        self._ulps, allowed = max(self._ulps, errors.ulps), self.tolerance.relative
        if errors.unbounded < allowed * max(self.ratio, 1 / 16):
            self.ratio = max(self.ratio, errors.unbounded / allowed)
            return
        if not self.floor:
            self.floor = self.tolerance.floor(best, (reference.norm or 0.0) / math.sqrt(best.size))
        if errors.absolute > self.ratio * self.floor:
            magnitude *= allowed
            magnitude += self.floor
            self.ratio = max(self.ratio, peak(np.divide(error, magnitude, error)))


def _best_blocks(expected: Expectation, name: str, dtype: torch.dtype) -> Iterable[Array]:
    """The reference, rounded to the output's dtype."""
    blocks: Iterable[Array]
    if expected.is_in_blocks:
        blocks = rerun_in_blocks(expected.evidence, expected.wide)
    else:
        blocks = blocks_of(expected.reference[name])
    if dtype is torch.float32:
        return (block.astype(np.float32, copy=False) for block in blocks)
    return (torch.from_numpy(block).to(dtype).float().numpy() for block in blocks)


def screen(expected: Expectation, name: str) -> Output | None:
    """A passing output with its figures, or None."""
    actual = expected.evidence.outputs.get(name)
    if (
        type(actual) is not torch.Tensor
        or actual.dtype not in _DTYPES
        or not expected.may_screen(name, actual)
    ):
        return None
    dtype, device, reference, comparison = actual.dtype, [], [], None
    for ours, best in zip(blocks_of(actual), _best_blocks(expected, name, dtype), strict=True):
        device.append((stats := statistics(ours), ours.size))
        if stats.nan or stats.inf:
            return None
        differs = ours != best
        if count := np.count_nonzero(differs):
            stats = statistics(best)
            if stats.nan or stats.inf:
                return None
            comparison = comparison or _Comparison(expected, dtype)
            # A pointwise op is often right to the last bit in nearly every element.
            comparison.add(ours, best, stats, differs.nonzero()[0] if count < ours.size // 8 else slice(None))
        reference.append((stats, ours.size))
    form, stats = format_of(dtype), joined_statistics(device)
    theirs = joined_statistics(reference) if comparison else stats
    if expected.wide and (
        largest_magnitude(theirs) < form.smallest_normal or may_have_lost_update(expected, name, actual)
    ):
        return None
    output = Output(name, dtype_name(dtype), tuple(actual.shape), stats, theirs)
    if comparison is None:
        record_agreement(output)
        return output
    if record_errors(output, joined_errors(comparison.errors)) > NOTABLE_LOSS or may_be_biased(output, form):
        return None
    output.ratio, size = comparison.ratio, actual.numel()
    if comparison.floor and size > BLOCK:
        sample = actual.reshape(-1)[:: size // 61 | 1].float().numpy()
        floor = comparison.tolerance.floor(sample, (theirs.norm or 0.0) / math.sqrt(size))
        output.ratio *= max(comparison.floor / floor, 1)
    return output if output.ratio <= 1 else None
