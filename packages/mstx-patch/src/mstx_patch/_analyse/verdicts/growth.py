"""Memory that keeps growing from step to step."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..._format import GENERATE, MEMORY, PHASE
from ..recording import Recording
from ..timeline import Timeline
from .verdict import Verdict, verdict, where, worst

# The run is cut into parts, and the least memory in each must exceed that of the one before. So neither
# caches that fill and then stay full, nor memory that comes and goes, count as growth.
PARTS = 5
FEWEST_STEPS = 6
PART_OF_AN_EVEN_RISE = 0.4
GROWTH_BYTES = 100e6

_REMEDY = (
    "Look for tensors that are kept from each step, such as losses or outputs in a list: "
    "keep .item() or a detached copy of the little that you need."
)


class _Growth(NamedTuple):
    first: float
    last: float
    steps: int


def _growth(timeline: Timeline, place: str) -> _Growth | None:
    moments, sizes = timeline.readings[MEMORY, place]
    places = np.arange(np.searchsorted(moments, timeline.steady_start + 1), len(moments))
    if timeline.by_calls and len(generations := timeline.intervals(PHASE, GENERATE)):
        # A generation's cache grows with each token, and is meant to.
        places = np.intersect1d(places, np.searchsorted(moments, generations.starts))
    if len(places) < FEWEST_STEPS:
        return None
    floors = [part[sizes[part].argmin()] for part in np.array_split(places, PARTS)]
    rises = np.diff(sizes[floors])
    if rises.sum() < GROWTH_BYTES / 2 or rises.min() < PART_OF_AN_EVEN_RISE * rises.mean():
        return None
    first, last = places[0], places[-1]
    grown = _Growth(float(sizes[first]), float(sizes[last]), int(last - first))
    return grown if grown.last - grown.first >= GROWTH_BYTES else None


def memory_growth(recording: Recording) -> Iterator[Verdict]:
    for place in ("host", "device"):
        found = {rank: growth for rank, each in recording.ranks.items() if (growth := _growth(each, place))}
        if not found:
            continue
        shares = {rank: 1 - growth.first / growth.last for rank, growth in found.items()}
        first, last, steps = found[worst(shares)]
        rate = (last - first) / steps / 1e6
        message = (
            f"Memory grows{where(shares, recording)}: the {place}'s rose from {first / 1e6:.0f} MB to "
            f"{last / 1e6:.0f} MB in {steps} steps, by {float(f'{rate:.3g}'):g} MB a step. {_REMEDY}"
        )
        yield verdict("memory_growth", shares, message, memory=place, mb_per_step=rate)
