"""A run's processes, read, with the one that trains for each rank."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from .device import DeviceTimes, device_times
from .hotspots import Hotspot, hotspots, merged
from .intervals import Intervals
from .owners import Owners
from .runs import find_run
from .timeline import Timeline


class Recording:
    def __init__(self, path: Path, tail_bytes: int | None = None) -> None:
        self.run = find_run(path)
        share = tail_bytes and tail_bytes // self.run.world_size
        processes = self.run.processes
        if tail_bytes is not None:  # Loaders' workers come and go by the thousand.
            parents = {process.rank for process in processes if not process.forked}
            processes = [process for process in processes if not (process.forked and process.rank in parents)]
        self.timelines = [Timeline(process, share) for process in processes]
        # The last process that took steps, or else the first to start. An update counts for more than a call.
        self.ranks: dict[int, Timeline] = {}
        for timeline in self.timelines:
            known = self.ranks.setdefault(timeline.process.rank, timeline)
            if len(timeline.steps) and (not timeline.by_calls or known.by_calls or not len(known.steps)):
                self.ranks[timeline.process.rank] = timeline
        self.owners = {rank: Owners(timeline) for rank, timeline in self.ranks.items()}

    def hotspots(self, rank: int, stretches: Intervals) -> list[Hotspot]:
        return hotspots(self.ranks[rank], self.owners[rank], stretches)

    def step_hotspots(self, rank: int, first: int = 0, stop: int | None = None) -> list[Hotspot]:
        """Of the mean of the rank's steady steps between these places."""
        timeline = self.ranks[rank]
        count = len(timeline.steady_steps[first:stop])
        return merged(self.hotspots(rank, timeline.steady_stretches(first, stop)), 1 / max(count, 1))

    @cached_property
    def all_hotspots(self) -> list[Hotspot]:
        """Of the whole recording, summed over the ranks."""
        return merged(row for rank, each in self.owners.items() for row in self.hotspots(rank, each.whole))

    @cached_property
    def steady_hotspots(self) -> dict[int, list[Hotspot]]:
        """Of the mean steady step of each rank that has one."""
        return {rank: self.step_hotspots(rank) for rank, each in self.ranks.items() if len(each.steady_steps)}

    @cached_property
    def mean_step(self) -> list[Hotspot]:
        ranks = self.steady_hotspots.values()
        return merged((row for rows in ranks for row in rows), 1 / max(len(ranks), 1))

    @cached_property
    def devices(self) -> dict[int, DeviceTimes]:
        return {
            rank: times
            for rank, each in self.ranks.items()
            if (times := device_times(each, self.owners[rank]))
        }

    def is_device_bound(self, rank: int) -> bool:
        """The host's times then show where it waits for the device, and not what is slow."""
        return rank in self.devices and self.devices[rank].bound == "device"

    def is_running(self) -> bool:
        ranks = self.ranks.values()
        starting = len(ranks) < self.run.world_size and not any(each.status.closed for each in ranks)
        return starting or any(not each.status.closed and each.process.may_be_alive() for each in ranks)


def name_ranks(ranks: Iterable[int]) -> str:
    return name_numbers("rank", list(ranks))


def name_numbers(noun: str, numbers: list[int], count: int | None = None) -> str:
    count = len(numbers) if count is None else count
    return f"{noun}{'s' * (count != 1)} {', '.join(map(str, numbers[:8]))}" + f" and {count - 8} more" * (
        count > 8
    )
