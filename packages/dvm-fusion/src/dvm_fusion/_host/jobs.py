"""Choosing the nodes that get a loop of their own. All others are computed where they are used."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeAlias

import torch

from .._ir import loop
from .._ir.primitives import ELEMENTWISE, REDUCTIONS
from .._ir.sizes import Affine, Index, Shape, Size, canonical, contiguous_strides, flatten, product
from .._ir.tensor import Graph, Node
from .emit import Emitter
from .indexing import NotAffine, SplitAxis

RECOMPUTED_COST = 3  # up to this, computing a value again beats storing it
MAX_INLINED_NODES = 100  # bounds a kernel's length, and the emitter's recursion
MAX_MASKED_PARTS = 3  # a masked cat computes every part for every element

# An iteration space with neighbouring axes of one kind merged.
Signature: TypeAlias = tuple[loop.Axis, ...]


def signature(axes: Iterable[loop.Axis]) -> Signature:
    merged: list[loop.Axis] = []
    for size, reduced in axes:
        if merged and merged[-1].reduced == reduced:
            size = canonical(size * merged.pop().size)
        merged.append(loop.Axis(size, reduced))
    return tuple(merged)


@dataclass(eq=False)
class Buffer:
    shape: Shape
    dtype: torch.dtype
    strides: Shape | None  # None: it is given, or a torch call makes it
    visible: bool = False  # an input or an output


@dataclass(eq=False)
class Job:
    """Computes one node and stores it."""

    node: Node
    buffer: Buffer
    provides: Node | None  # what its readers know the buffer as
    corner: tuple[int, Size] | None = None  # a part of a cat: the dimension, and where the part starts
    overwrites: Node | None = None
    copies: Job | None = None  # the job whose result this one merely moves
    axes: list[loop.Axis] = field(default_factory=list)
    # Each read's signature: the job's axes, with those that the read ignores marked as reduced.
    # None if it does not run through the tensor in order.
    reads: list[tuple[Node, Signature | None]] = field(default_factory=list)
    length: int = 0

    @property
    def is_call(self) -> bool:
        """Torch does the work: a matmul, or a reshape of a tensor in memory."""
        return self.buffer.strides is None and self.overwrites is None

    @property
    def reduces(self) -> bool:
        return self.node is self.provides and self.node.op in REDUCTIONS

    @property
    def loop_shape(self) -> Shape:
        return self.node.args[0].shape if self.reduces else self.node.shape

    def evaluate(self, emitter: Emitter, index: Index) -> int:
        return (emitter.compute if self.node is self.provides else emitter.value)(self.node, index)


def _broadcasts(user: Node, arg: Node) -> bool:
    if user.op == "view":
        used = {dim for affine in user.attribute for dim, _ in affine.terms}
        return any(size != 1 and dim not in used for dim, size in enumerate(user.shape))
    if user.op == "gather" and arg is user.args[0]:
        return False
    return (user.op in ELEMENTWISE or user.op == "gather") and product(arg.shape) != product(user.shape)


def choose_roots(graph: Graph, nodes: list[Node], forced: set[Node]) -> set[Node]:
    """The nodes that are stored rather than computed at each use, inputs included."""
    roots = forced | set(graph.inputs)
    for node in nodes:
        if node.op == "matmul":
            roots.update((node, *node.args))
        elif node.op in REDUCTIONS or (node.op == "cat" and len(node.args) > MAX_MASKED_PARTS):
            roots.add(node)

    # A node is repeated if it has several users or is broadcast, directly or through its views.
    uses: dict[Node, int] = defaultdict(int)
    for output in graph.outputs:
        uses[output.node] += 1
    for user in reversed(nodes):
        passed_on = uses[user] if user.op in ("view", "reshape") and user not in roots else 1
        for arg in set(user.args):
            uses[arg] += passed_on + (any(size != 1 for size in arg.shape) and _broadcasts(user, arg))

    cost: dict[Node, int] = {}
    length: dict[Node, int] = {}
    streams: dict[Node, frozenset[Node]] = {}  # the tensors of its own size that a node reads
    for node in nodes:
        args = set(node.args)
        own_cost = ELEMENTWISE[node.op].cost if node.op in ELEMENTWISE else 2 * (node.op in ("cat", "gather"))
        cost[node] = own_cost + sum(cost[arg] for arg in args)
        length[node] = 1 + sum(length[arg] for arg in args)
        streams[node] = frozenset().union(*(streams[arg] for arg in args if not _broadcasts(node, arg)))
        cheap = cost[node] <= RECOMPUTED_COST and len(streams[node]) <= 1
        is_view = node.op in ("view", "reshape")
        if length[node] > MAX_INLINED_NODES or (uses[node] > 1 and not cheap and not is_view):
            roots.add(node)
        if node in roots:
            cost[node], length[node], streams[node] = 0, 1, frozenset([node])
    return roots


def _read_signature(axes: list[loop.Axis], node: Node, index: Index) -> Signature | None:
    position = flatten(index, node.shape)
    used = [axis for axis, _ in position.terms]
    if any(axis < 0 for axis in used):
        return None
    sizes = [axes[axis].size for axis in used]
    in_order = Affine(tuple(zip(used, contiguous_strides(sizes), strict=True)))
    if position != in_order or product(sizes) != product(node.shape):
        return None
    return signature(loop.Axis(size, axis not in used) for axis, (size, _) in enumerate(axes))


def _study(job: Job, roots: set[Node]) -> None:
    """Find a job's axes and reads, by emitting it into a kernel that is thrown away."""
    reduced = job.node.attribute if job.reduces else ()
    job.axes = [loop.Axis(size, dim in reduced) for dim, size in enumerate(job.loop_shape) if size != 1]

    def fetch(node: Node, index: Index, clipped: bool) -> int | None:
        if node not in roots:
            return None
        job.reads.append((node, _read_signature(job.axes, node, index)))
        return builder.load(builder.tensor(node.dtype, ()), ())

    while True:
        job.reads = []
        builder = loop.Builder(job.axes)
        emitter = Emitter(builder, fetch)
        try:
            job.evaluate(emitter, emitter.space.index_over(range(len(job.axes)), job.loop_shape))
        except SplitAxis as split:
            job.axes = split.applied_to(job.axes)
        else:
            job.length = len(builder.values)
            return


@dataclass
class Work:
    jobs: list[Job]  # each after those it reads
    buffers: dict[Node, Buffer]  # of the inputs, and of what the jobs provide
    results: list[Buffer]


def _make_jobs(graph: Graph, nodes: list[Node], reshapes: set[Node]) -> Work:
    buffers = {node: Buffer(node.shape, node.dtype, None, visible=True) for node in graph.inputs}
    results, final_jobs = [], []
    for node, strides, into in graph.outputs:
        if into is None:
            results.append(buffer := Buffer(node.shape, node.dtype, strides, visible=True))
            if 0 in node.shape:
                continue
            if node in buffers or node in reshapes or node.op == "matmul":
                final_jobs.append(Job(node, buffer, None))
            else:
                buffers[node] = buffer

    # An overwritten input may still be read, so its new value is a job of its own first.
    overwrites = [(node, graph.inputs[into]) for node, _, into in graph.outputs if into is not None]
    overwrites = [(node, target) for node, target in overwrites if 0 not in node.shape]
    staged = [
        Job(node, Buffer(node.shape, node.dtype, contiguous_strides(node.shape)), None)
        for node, _ in overwrites
    ]
    final_jobs += staged
    for stage, (node, target) in zip(staged, overwrites, strict=True):
        final_jobs.append(Job(node, buffers[target], None, overwrites=target, copies=stage))

    sources = {reshape.args[0] for reshape in reshapes}
    roots = choose_roots(graph, nodes, {*buffers, *reshapes, *sources})
    jobs = []
    for node in nodes:
        if node not in roots or node.op == "input":
            continue
        if node not in buffers:
            layout = None if node in sources else graph.layouts.get(node)
            by_torch = node in reshapes or node.op == "matmul"
            buffers[node] = Buffer(
                node.shape, node.dtype, None if by_torch else layout or contiguous_strides(node.shape)
            )
        if node.op == "cat":
            start = 0
            for part in node.args:
                jobs.append(Job(part, buffers[node], node, (node.attribute, start)))
                start = canonical(start + part.shape[node.attribute])
        else:
            jobs.append(Job(node, buffers[node], node))
    return Work(jobs + final_jobs, buffers, results)


def plan_work(graph: Graph) -> Work:
    nodes = graph.nodes()
    reshapes: set[Node] = set()
    while True:
        work, known = _make_jobs(graph, nodes, reshapes), len(reshapes)
        roots = set(work.buffers)
        for job in work.jobs:
            if job.is_call:
                job.reads = [(arg, None) for arg in job.node.args]
            elif job.copies:
                job.axes = job.copies.axes
            else:
                try:
                    _study(job, roots)
                except NotAffine as problem:
                    assert problem.reshape is not None
                    reshapes.add(problem.reshape)
        if len(reshapes) == known:
            return work
