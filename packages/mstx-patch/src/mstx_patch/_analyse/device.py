"""The device's times, and whether it or the host sets the pace.

In some steps, an event is put into the device's queue at both ends of each phase. Its *lag* is how much later
the device reached it than the host did.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from .owners import NO_PHASE, Owners
from .timeline import Timeline

# A device that is this far behind at the end of a phase, as a part of its time in it, was at work throughout.
BEHIND = 0.25
DEVICE_BOUND_SHARE = 0.75
HOST_BOUND_SHARE = 0.5
FEWEST_STEPS = 3


class DeviceTimes(NamedTuple):
    steps: int
    # Microseconds in all of those steps, by owner: on the host, on the device, and with the device idle.
    host: dict[str, float]
    device: dict[str, float]
    idle: dict[str, float]

    @property
    def busy_share(self) -> float:
        return 1 - sum(self.idle.values()) / (sum(self.host.values()) or 1)

    @property
    def bound(self) -> str | None:
        if self.steps < FEWEST_STEPS:
            return None
        busy = self.busy_share
        return "device" if busy >= DEVICE_BOUND_SHARE else "host" if busy < HOST_BOUND_SHARE else "both"


def device_times(timeline: Timeline, owners: Owners) -> DeviceTimes | None:
    moments, lags, steps = timeline.device_marks
    # Each stretch runs from one mark of a step to the next.
    middles = (moments[1:] + moments[:-1]) / 2
    kept = np.flatnonzero((steps[1:] == steps[:-1]) & timeline.steady_stretches().contain(steps[1:]))
    if not len(kept):
        return None
    host, first, last = np.diff(moments)[kept], lags[kept], lags[kept + 1]
    device = np.maximum(host + last - first, 0)
    # Otherwise it is only known to have been at work until it reached the stretch's first mark.
    idle = np.where(last >= BEHIND * device, 0, np.maximum(host - first, 0))
    # A phase's last mark is made within its range. A user's range has no marks, and may lie between two.
    found = owners.at(moments[kept + 1])
    found = np.where(found == owners.names.index(NO_PHASE), owners.at(middles[kept]), found)
    tables = [
        {owners.names[owner]: float(times[found == owner].sum()) for owner in np.unique(found)}
        for times in (host, device, idle)
    ]
    return DeviceTimes(len(np.unique(steps[kept])), *tables)


def pooled(ranks: list[DeviceTimes]) -> DeviceTimes:
    tables: list[dict[str, float]] = [defaultdict(float) for _ in range(3)]
    for rank in ranks:
        for table, own in zip(tables, rank[1:], strict=True):
            for name, time in own.items():
                table[name] += time
    return DeviceTimes(sum(rank.steps for rank in ranks), *tables)


def device_summary(times: DeviceTimes) -> dict[str, Any]:
    return {
        "steps": times.steps,
        "busy_share": times.busy_share,
        "bound": times.bound,
        "phases": {
            name: {
                "device_ms": round(times.device[name] / times.steps / 1e3, 6),
                "host_ms": round(times.host[name] / times.steps / 1e3, 6),
            }
            for name in sorted(times.device, key=lambda name: -times.device[name])
        },
    }
