"""Phrases that the reasons for a verdict share."""

import math

import numpy as np

from .._ops.tensors import Array
from .._records import Output


def share_of(mask: Array) -> str:
    return f"{np.count_nonzero(mask):,} of {mask.size:,}"


def example_of(output: Output, ours: Array, theirs: Array, position: int) -> str:
    parts_per_element = ours.size // max(math.prod(output.shape), 1)
    index = [int(axis) for axis in np.unravel_index(position // parts_per_element, output.shape)]
    return f"{index or 'it'} is {ours[position]!s}, not {theirs[position]!s}"
