"""A run's processes, read, with the one that trains for each rank."""

from collections.abc import Iterable
from pathlib import Path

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


def name_ranks(ranks: Iterable[int]) -> str:
    return name_numbers("rank", list(ranks))


def name_numbers(noun: str, numbers: list[int], count: int | None = None) -> str:
    count = len(numbers) if count is None else count
    return f"{noun}{'s' * (count != 1)} {', '.join(map(str, numbers[:8]))}" + f" and {count - 8} more" * (
        count > 8
    )
