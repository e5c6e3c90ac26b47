"""Lowering a tensor graph to loop kernels, with torch calls between them."""

from typing import NamedTuple

from .._ir import loop
from .._ir.sizes import Index
from .._ir.tensor import Graph, Node, Scatter
from .emit import Emitter
from .fuse import Cluster, axes_taken, fuse
from .indexing import splitting_axes
from .jobs import Buffer, Work, find_work


class Launch(NamedTuple):
    kernel: loop.Kernel
    buffers: tuple[Buffer, ...]
    nodes: tuple[Node, ...]  # those that it computes


class Call(NamedTuple):
    node: Node  # a matmul or a reshape
    buffers: tuple[Buffer, ...]  # the operands, then the result


class Schedule(NamedTuple):
    inputs: list[Buffer]
    steps: list[Launch | Call]
    results: list[Buffer]


def _emit(cluster: Cluster, axes: list[loop.Axis], work: Work, needed: set[Buffer]) -> Launch:
    builder = loop.Builder(axes)
    arguments: dict[Buffer, int] = {}
    computed: dict[Buffer, int] = {}

    def argument(buffer: Buffer) -> int:
        if buffer not in arguments:
            arguments[buffer] = builder.tensor(buffer.dtype, buffer.shape)
        return arguments[buffer]

    def read(buffer: Buffer, index: Index, clipped: bool = False) -> int:
        return (
            computed[buffer] if buffer in computed else builder.load(argument(buffer), index, clipped=clipped)
        )

    def fetch(node: Node, index: Index, clipped: bool) -> int | None:
        return read(work.buffers[node], index, clipped) if node in work.buffers else None

    emitter = Emitter(builder, fetch)
    for job in cluster.jobs:
        index = emitter.space.index_over(axes_taken(axes, job.axes), job.loop_shape)
        value = read(job.copies.buffer, index) if job.copies else job.evaluate(emitter, index)
        if job.is_whole and job.overwrites is None:
            computed[job.buffer] = value
        if job.buffer.visible or job.buffer in needed:
            op = job.node.op if isinstance(job.node, Scatter) and job.scatters else ""
            builder.store(argument(job.buffer), job.position(emitter, index), value, op)
    return Launch(builder.finish(), tuple(arguments), tuple(emitter.computed))


def _lower(cluster: Cluster, work: Work, needed: set[Buffer]) -> Launch | Call:
    job = cluster.jobs[0]
    if job.is_call:
        return Call(job.node, (*(work.buffers[arg] for arg in job.node.args), job.buffer))
    return splitting_axes(cluster.axes, lambda axes: _emit(cluster, axes, work, needed))


def schedule(graph: Graph) -> Schedule:
    work = find_work(graph)
    needed: set[Buffer] = set()
    steps = []
    for cluster in reversed(fuse(work.jobs)):  # a buffer is stored only if a later step reads it
        step = _lower(cluster, work, needed)
        needed.update(step.buffers)
        steps.append(step)
    return Schedule([work.buffers[node] for node in graph.inputs], steps[::-1], work.results)
