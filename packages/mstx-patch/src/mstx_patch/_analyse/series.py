"""A rank's figures along the run, in few enough points to draw."""

from typing import NamedTuple

import numpy as np

from .._format import MEMORY
from .intervals import Intervals
from .recording import Recording


class Group(NamedTuple):
    """Steps that follow one another, drawn as one."""

    first: int
    last: int
    # The mean for a step, by owner.
    milliseconds: dict[str, float]
    longest_ms: float
    # The most at the end of any of the steps, by place.
    megabytes: dict[str, float]


def along_the_run(recording: Recording, rank: int, groups: int) -> list[Group]:
    """The first step is left out where there are others, as it would dwarf them."""
    timeline = recording.ranks[rank]
    steps, numbers = timeline.steady_steps, timeline.steady_numbers
    if not len(steps):
        steps, numbers = timeline.steps, timeline.step_numbers
    if not len(steps):
        return []
    firsts = np.arange(0, len(steps), -(-len(steps) // groups))
    lasts = np.append(firsts[1:], len(steps)) - 1
    starts, ends = steps.starts[firsts], steps[lasts].ends
    spent = recording.owners[rank].spent(Intervals(starts, ends - starts))
    found = []
    for index, (first, last) in enumerate(zip(firsts, lasts, strict=True)):
        times = {
            name: float(each[index] / (last - first + 1) / 1e3) for name, each in spent.items() if each[index]
        }
        sizes = {}
        for place in ("host", "device"):
            moments, readings = timeline.readings[MEMORY, place]
            # A step's reading is at its very end, give or take a rounding.
            if len(some := readings[slice(*np.searchsorted(moments, [starts[index] + 1, ends[index] + 1]))]):
                sizes[place] = float(some.max() / 1e6)
        longest = float(steps.durations[first : last + 1].max() / 1e3)
        found.append(Group(int(numbers[first]), int(numbers[last]), times, longest, sizes))
    return found
