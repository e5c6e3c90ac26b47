"""Gathering jobs into kernels.

A job joins a kernel if it runs over the kernel's whole space, over its rows, or once; if it needs
only those of the kernel's results that belong to the same point; and if no cycle comes of it.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from .. import _vm
from .._ir.loop import Axis
from .._ir.sizes import Size, common_factors, product
from .._ir.tensor import Node, Reshape
from .jobs import Job, Signature, signature

MAX_KERNEL_LENGTH = 256  # values; beyond it the registers leave the L1 cache
UNRELATED_CANDIDATES = 4  # recent kernels that a job tries although it needs nothing from them
CYCLE_SEARCH_LIMIT = 200  # kernels; a longer search assumes the worst, and fusion stays linear


@dataclass(eq=False)
class Cluster:
    number: int
    axes: list[Axis]
    jobs: list[Job] = field(default_factory=list)
    length: int = 0
    followers: dict[Cluster, None] = field(default_factory=dict)


def elements(axes: Iterable[Axis]) -> Size:
    return product(axis.size for axis in axes)


def _parallel(axes: Sequence[Axis]) -> list[Axis]:
    return [axis for axis in axes if not axis.reduced]


def _refined(axes: Sequence[Axis], other: Sequence[Axis], *, rows_only: bool) -> list[Axis] | None:
    """`axes`, cut wherever `other` is, and reduced wherever either is."""
    own = [1 if rows_only and reduced else size for size, reduced in axes]
    factors = common_factors(own, [axis.size for axis in other])
    if factors is None:
        return None
    result = []
    for a, axis in enumerate(axes):
        pieces = [Axis(f.size, axis.reduced or other[f.right].reduced) for f in factors if f.left == a]
        result += pieces or [axis]
    return result if len(result) <= _vm.MAX_AXES else None


def _shared_space(ours: list[Axis], theirs: list[Axis]) -> list[Axis] | None:
    """Axes that serve two loops at once, each in its own row-major order."""
    if not ours or not theirs:
        return ours or theirs
    we_reduce, they_reduce = (any(axis.reduced for axis in axes) for axes in (ours, theirs))
    if we_reduce and they_reduce and signature(ours) != signature(theirs):
        return None
    if elements(ours) == elements(theirs):
        return _refined(ours, theirs, rows_only=False)
    if we_reduce == they_reduce:
        return None
    return _refined(ours, theirs, rows_only=True) if we_reduce else _refined(theirs, ours, rows_only=True)


def axes_taken(space: Sequence[Axis], own: Sequence[Axis]) -> list[int]:
    """The axes of a shared space that a loop of its own runs over: all, the parallel ones, or none."""
    whole = elements(own) == elements(space)
    return [a for a, axis in enumerate(space) if own and (whole or not axis.reduced)]


def _is_same_point(space: list[Axis], reader: Job, node: Node, read: Signature | None) -> bool:
    """Whether a read gets the element of `node` that belongs to the reader's place in the space."""
    count = product(node.shape)
    if count == 1:
        return True
    if count == elements(reader.axes):
        return read == (Axis(count),)
    return read == signature(space) and count == elements(_parallel(space))


def _reaches(start: Cluster, goals: set[Cluster]) -> bool:
    seen, pending = {start}, [start]
    while pending and goals:
        for follower in pending.pop().followers:
            if follower in goals or len(seen) > CYCLE_SEARCH_LIMIT:
                return True
            if follower not in seen:
                seen.add(follower)
                pending.append(follower)
    return False


class _Fuser:
    def __init__(self) -> None:
        self.clusters: list[Cluster] = []
        self.home: dict[Job, Cluster] = {}
        self.providers: dict[Node, list[Job]] = defaultdict(list)
        self.readers: dict[Node, list[tuple[Job, Signature | None]]] = defaultdict(list)
        self.reshaped_from: dict[Node, Node] = {}

    def add(self, job: Job) -> None:
        # For each kernel that must not run later, the reads that a fusion with it would make internal.
        before: dict[Cluster, list[tuple[Job, Node, Signature | None] | None]] = defaultdict(list)
        for node, read in job.reads:
            for provider in self.providers[node]:
                before[self.home[provider]].append((job, node, read) if provider.is_whole else None)
            self.readers[node].append((job, read))
            while node in self.reshaped_from:  # the same memory, under another name
                node = self.reshaped_from[node]
                self.readers[node].append((job, None))
        if job.copies and job.overwrites is not None:
            before.setdefault(self.home[job.copies], [])
            for reader, read in self.readers[job.overwrites]:
                before[self.home[reader]].append((reader, job.overwrites, read))

        if job.scatters:
            before.setdefault(self.home[self.providers[job.node][0]], [])

        cluster = None if job.is_call or job.scatters else self._join(job, before)
        if cluster is None:
            self.clusters.append(cluster := Cluster(len(self.clusters), job.axes))
        cluster.jobs.append(job)
        cluster.length += job.length
        self.home[job] = cluster
        for earlier in before:
            if earlier is not cluster:
                earlier.followers[cluster] = None
        if job.provides is not None:
            self.providers[job.provides].append(job)
        if job.is_call and isinstance(job.node, Reshape):
            self.reshaped_from[job.node] = job.node.args[0]

    def _join(
        self, job: Job, before: dict[Cluster, list[tuple[Job, Node, Signature | None] | None]]
    ) -> Cluster | None:
        related = sorted(
            before, key=lambda c: (elements(c.axes) == elements(job.axes), c.number), reverse=True
        )
        recent = [c for c in reversed(self.clusters[-UNRELATED_CANDIDATES:]) if c not in before]
        for cluster in related[: 2 * UNRELATED_CANDIDATES] + recent:
            first = cluster.jobs[0]
            if first.is_call or first.scatters or cluster.length + job.length > MAX_KERNEL_LENGTH:
                continue
            space = _shared_space(cluster.axes, job.axes)
            if (
                space is not None
                and all(read and _is_same_point(space, *read) for read in before.get(cluster, ()))
                and not _reaches(cluster, before.keys() - {cluster})
            ):
                cluster.axes = space
                return cluster
        return None

    def in_running_order(self) -> list[Cluster]:
        waiting_for = [0] * len(self.clusters)
        for cluster in self.clusters:
            for follower in cluster.followers:
                waiting_for[follower.number] += 1
        ready = [number for number, count in enumerate(waiting_for) if not count]
        order = []
        while ready:
            order.append(cluster := self.clusters[heapq.heappop(ready)])
            for follower in cluster.followers:
                waiting_for[follower.number] -= 1
                if not waiting_for[follower.number]:
                    heapq.heappush(ready, follower.number)
        assert len(order) == len(self.clusters), "fusion made a cycle"
        return order


def fuse(jobs: Iterable[Job]) -> list[Cluster]:
    fuser = _Fuser()
    for job in jobs:
        fuser.add(job)
    return fuser.in_running_order()
