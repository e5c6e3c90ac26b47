"""Reading how many cores the process may use, and whether it has to wait for them. Only Linux tells."""

import contextlib
import os
import time
from pathlib import Path
from time import perf_counter_ns as now
from typing import NamedTuple

from .._format import CORES, READING, event_head
from .._record.job import Job
from .._record.recorder import ThreadState, recorder

OWN_CGROUPS = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")


class _Totals(NamedTuple):
    """Since some start. Times are in nanoseconds."""

    moment: int
    process_ran: int
    thread_ran: int
    thread_waited: int
    periods: int
    throttled_periods: int
    throttled: int


def _quota(folder: Path) -> float | None:
    """In cores, for either version of cgroups."""
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # "max" is no quota.
            quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
            return quota / period if quota > 0 else None
    return None


def _tightest_cgroup() -> tuple[float, Path] | None:
    """Any group above the process may hold the quota. In a container, the root is the container's own."""
    folders = []
    with contextlib.suppress(OSError):
        for line in OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                own = Path(path.lstrip("/"))
                folders += [CGROUPS / ("cpu" * bool(controllers)) / each for each in (own, *own.parents)]
    return min(((quota, folder) for folder in folders if (quota := _quota(folder))), default=None)


class Cores:
    """For the sampler's thread."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._cgroup = _tightest_cgroup()
        self._last: tuple[ThreadState, _Totals] | None = None

    def read(self, thread: ThreadState) -> None:
        """Record what has happened since the last reading."""
        try:
            last, totals = self._last, self._totals(thread)
            cores = self._cores(thread)
        except OSError:  # The thread has ended, or the system has no such figures.
            return
        self._last = (thread, totals) if recorder.on else None
        if last is None or last[0] is not thread or not recorder.on:
            return
        new = _Totals(*(after - before for before, after in zip(last[1], totals, strict=True)))
        args = {
            "threads": self._job.threads,
            "cores": hex(sum(1 << core for core in cores)),
            "waited": new.thread_waited // 1000,
            "others_ran": max(new.process_ran - new.thread_ran, 0) // 1000,
        }
        if self._cgroup is not None:
            throttled_share = new.throttled_periods / max(new.periods, 1)
            args |= {"quota": self._cgroup[0], "throttled": new.throttled // 1000}
            args |= {"throttled_periods": round(throttled_share, 3)}
        recorder.emit(event_head("M", CORES, READING, args=args), thread.track, last[1].moment, new.moment)

    def _totals(self, thread: ThreadState) -> _Totals:
        with open(f"/proc/self/task/{thread.native_id}/schedstat", "rb", buffering=0) as file:
            ran, waited, _ = map(int, file.read(128).split())
        figures: dict[str, int] = {}
        if self._cgroup is not None:
            words = (self._cgroup[1] / "cpu.stat").read_text().split()
            figures = dict(zip(words[::2], map(int, words[1::2]), strict=True))
        throttled = figures.get("throttled_time", figures.get("throttled_usec", 0) * 1000)
        periods = figures.get("nr_periods", 0), figures.get("nr_throttled", 0)
        return _Totals(now(), time.process_time_ns(), ran, waited, *periods, throttled)

    def _cores(self, thread: ThreadState) -> set[int]:
        cores = os.sched_getaffinity(thread.native_id)
        if len(cores) < self._job.threads:  # OpenMP may have bound each of its threads to a core of its own.
            for other in os.listdir("/proc/self/task"):
                with contextlib.suppress(OSError):
                    cores |= os.sched_getaffinity(int(other))
        return cores
