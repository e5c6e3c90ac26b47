"""More threads than cores, in one rank or in all of a host's; and a cgroup that throttles."""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ..recording import Recording, name_ranks
from ..timeline import Timeline
from .verdict import Verdict, verdict, where, worst

# Settings alone are no fault: the threads must also be in use, and the training thread must have waited.
OTHERS_RAN_SHARE = 0.10
WAITED_SHARE = 0.05
THROTTLED_SHARE = 0.10
THROTTLED_PERIODS = 0.20
SHORTEST_US = 200_000


class CoreUse(NamedTuple):
    """A rank's, after its first step. Times are shares of the wall clock's."""

    threads: int
    cores: int
    waited: float
    others_ran: float
    quota: float | None
    throttled: float
    throttled_periods: float


def core_use(timeline: Timeline) -> CoreUse | None:
    readings = [
        each
        for each in timeline.cores
        if each.start + each.duration > timeline.steady_start and each.start < timeline.extent[1]
    ]
    if (whole := sum(each.duration for each in readings)) < SHORTEST_US:
        return None
    worst_reading = max(readings, key=lambda each: each.waited)
    return CoreUse(
        worst_reading.threads,
        worst_reading.cores,
        min(sum(each.waited for each in readings) / whole, 1),
        sum(each.others_ran for each in readings) / whole,
        readings[-1].quota,
        sum(each.throttled for each in readings) / whole,
        sum(each.throttled_periods * each.duration for each in readings) / whole,
    )


def _cores(count: float) -> str:
    return f"{count:g} core{'s' * (count != 1)}"


def _threads(count: float) -> str:
    count = max(math.floor(count), 1)
    return f"torch.set_num_threads({count}) or OMP_NUM_THREADS={count}"


def oversubscribed(recording: Recording) -> Iterator[Verdict]:
    hosts: dict[str, dict[int, CoreUse]] = defaultdict(dict)
    for rank, timeline in recording.ranks.items():
        if use := core_use(timeline):
            hosts[timeline.process.host][rank] = use
    # Hosts are mostly alike, so each cause is told once.
    causes: dict[str, Verdict] = {}
    for ranks in hosts.values():
        found = _throttled(ranks, recording) or _crowded(ranks, recording)
        if found and (first := causes.setdefault(found["cause"], found)) is not found:
            first["ranks"] += found["ranks"]
    yield from causes.values()


def _throttled(ranks: dict[int, CoreUse], recording: Recording) -> Verdict | None:
    shares = {
        rank: use.throttled_periods
        for rank, use in ranks.items()
        if use.quota and use.throttled >= THROTTLED_SHARE and use.throttled_periods >= THROTTLED_PERIODS
    }
    if not shares:
        return None
    use = ranks[worst(shares)]
    assert use.quota is not None
    remedy = "Try a larger CPU limit, or fewer workers for the loader."
    if use.threads > max(use.quota / len(shares), 1):
        remedy = (
            f"torch does not see the quota: try {_threads(use.quota / len(shares))}, or a larger CPU limit."
        )
    message = (
        f"Oversubscribed{where(shares, recording)}: the job's cgroup allows it {_cores(use.quota)}, "
        f"and stopped it in {use.throttled_periods:.0%} of its periods. "
        f"torch's number of threads is {use.threads}. {remedy}"
    )
    return verdict("oversubscribed", shares, message, cause="cgroup", threads=use.threads, cores=use.quota)


def _crowded(ranks: dict[int, CoreUse], recording: Recording) -> Verdict | None:
    shares = {rank: use.waited for rank, use in ranks.items() if use.waited >= WAITED_SHARE}
    for rank in sorted(shares, key=lambda each: -shares[each]):
        use = ranks[rank]
        sharing = {other: each for other, each in ranks.items() if each.cores & use.cores}
        cores = functools.reduce(operator.or_, (each.cores for each in sharing.values())).bit_count()
        threads = sum(each.threads if each.others_ran >= OTHERS_RAN_SHARE else 1 for each in sharing.values())
        if threads <= cores or not cores:
            continue
        waits = f"and the training thread spent {use.waited:.0%} of the time waiting for one"
        if len(sharing) == 1:
            cause, facts = "threads", f"torch runs {threads} threads on {_cores(cores)}"
            remedy = f"Try {_threads(cores)}."
        else:
            cause, facts = "ranks", f"{name_ranks(sharing)} together run {threads} threads on {_cores(cores)}"
            remedy = f"Try {_threads(cores / len(sharing))} in each rank."
            if len(sharing) > cores:
                remedy = "Try fewer ranks on this host, with one thread each."
        message = (
            f"Oversubscribed{where(sharing, recording) * (cause == 'threads')}: {facts}, {waits}. {remedy}"
        )
        shares = {other: each.waited for other, each in sharing.items()}
        return verdict("oversubscribed", shares, message, cause=cause, threads=threads, cores=cores)
    return None
