"""Choosing the nodes that get a loop of their own. All others are computed where they are used."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeAlias

import torch

from .._ir import loop
from .._ir import tensor as ir
from .._ir.primitives import ELEMENTWISE
from .._ir.sizes import (
    ZERO,
    Affine,
    Index,
    Shape,
    Size,
    canonical,
    channels_last_strides,
    contiguous_strides,
    flatten,
    product,
)
from .._ir.tensor import Graph, Node, with_size
from .emit import Emitter
from .indexing import NotAffine, splitting_axes

RECOMPUTED_COST = 3  # up to this, computing a value again beats storing it
MAX_INLINED_NODES = 100  # bounds a kernel's length, and the emitter's recursion
MAX_MASKED_PARTS = 3  # a masked cat computes every part for every element

_VIEWS = (ir.View, ir.Reshape)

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
    slice_start: tuple[int, Size] | None = None  # if it fills a slice of its buffer: the dimension, and where
    extent: Size | None = None  # it computes only that slice of its node, which is this long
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
    def scatters(self) -> bool:
        return self.node is self.provides and isinstance(self.node, ir.Scatter)

    @property
    def is_whole(self) -> bool:
        """Whether each value that it computes is the buffer's last word on that element."""
        return not self.slice_start and not isinstance(self.provides, ir.Scatter)

    @property
    def reduced_dims(self) -> tuple[int, ...]:
        match self.node if self.node is self.provides else None:
            case ir.Reduce(dims=dims):
                return dims
            case ir.Scan(dim=dim):
                return (dim,)
            case ir.Scatter(dims=kept, args=(_, values, *_)):
                return tuple(dim for dim in range(values.rank) if dim not in kept)
        return ()

    @property
    def loop_shape(self) -> Shape:
        if self.slice_start and self.extent is not None:
            return with_size(self.node.shape, self.slice_start[0], self.extent)
        if self.scatters:
            return self.node.args[1].shape
        return self.node.args[0].shape if self.reduced_dims else self.node.shape

    def position(self, emitter: Emitter, index: Index) -> Index:
        """Where in the buffer this point of the loop is stored."""
        if isinstance(self.node, ir.Scatter) and self.scatters:
            return emitter.indexed(self.node, index)
        if isinstance(self.node, ir.Reduce) and self.reduced_dims:
            return tuple(ZERO if dim in self.reduced_dims else i for dim, i in enumerate(index))
        dim, start = self.slice_start or (None, 0)
        return tuple(i.shifted(start) if d == dim else i for d, i in enumerate(index))

    def evaluate(self, emitter: Emitter, index: Index) -> int:
        index = index if self.extent is None else self.position(emitter, index)
        return (emitter.compute if self.node is self.provides else emitter.value)(self.node, index)


def _broadcasts(user: Node, arg: Node) -> bool:
    if isinstance(user, ir.View):
        used = {dim for affine in user.index for dim, _ in affine.terms}
        return any(size != 1 and dim not in used for dim, size in enumerate(user.shape))
    if isinstance(user, ir.Gather) and arg is user.args[0]:
        return False
    if isinstance(user, ir.Scatter):
        return arg in user.args[2:] and product(arg.shape) != product(user.args[1].shape)
    if arg.shape == user.shape or not isinstance(user, ir.Apply | ir.Gather):
        return False
    return bool(product(arg.shape) != product(user.shape))


def _cost(node: Node) -> int:
    if isinstance(node, ir.Apply):
        return ELEMENTWISE[node.op].cost
    if isinstance(node, ir.Convert):  # AVX2 makes an int64 of a float one element at a time
        return 4 * (node.dtype == torch.int64 and node.args[0].dtype.is_floating_point)
    return 2 * isinstance(node, ir.Cat | ir.Gather)


def _choose_roots(graph: Graph, nodes: list[Node], forced: set[Node]) -> set[Node]:
    """The nodes that are stored rather than computed at each use, inputs included."""
    roots = forced | set(graph.inputs)
    for node in nodes:
        if isinstance(node, ir.Matmul):
            roots.update((node, *node.args))
        elif isinstance(node, (ir.Reduce, ir.Scan, ir.Scatter)) or (
            isinstance(node, ir.Cat) and len(node.args) > MAX_MASKED_PARTS
        ):
            roots.add(node)

    # A node is repeated if it has several users or is broadcast, directly or through its views.
    uses: dict[Node, int] = defaultdict(int)
    for output in graph.outputs:
        uses[output.node] += 1
    for user in reversed(nodes):
        passed_on = uses[user] if isinstance(user, _VIEWS) and user not in roots else 1
        for arg in set(user.args):
            uses[arg] += passed_on + (_broadcasts(user, arg) and product(arg.shape) != 1)

    # What a use of each node costs, its length, and the tensors of its own size that it reads.
    inlined: dict[Node, tuple[int, int, frozenset[Node]]] = {}
    nothing: frozenset[Node] = frozenset()
    for node in nodes:
        cost, length, streams = _cost(node), 1, nothing
        for arg in set(node.args):
            own_cost, own_length, own_streams = inlined[arg]
            cost, length = cost + own_cost, length + own_length
            if not own_streams <= streams and not _broadcasts(node, arg):
                streams |= own_streams
        cheap = (cost <= RECOMPUTED_COST and len(streams) <= 1) or isinstance(node, _VIEWS)
        if length > MAX_INLINED_NODES or (uses[node] > 1 and not cheap):
            roots.add(node)
        inlined[node] = (0, 1, frozenset([node])) if node in roots else (cost, length, streams)
    return roots


@functools.lru_cache(maxsize=256)  # a job reads most of its tensors alike
def _read_signature(axes: tuple[loop.Axis, ...], shape: Shape, index: Index) -> Signature | None:
    position = flatten(index, shape)
    used = [axis for axis, _ in position.terms]
    if any(axis < 0 for axis in used):
        return None
    sizes = [axes[axis].size for axis in used]
    in_order = Affine(tuple(zip(used, contiguous_strides(sizes), strict=True)))
    if position != in_order or product(sizes) != product(shape):
        return None
    return signature(loop.Axis(size, axis not in used) for axis, (size, _) in enumerate(axes))


def _study(job: Job, roots: set[Node]) -> None:
    """Find a job's axes and reads, by emitting it into a kernel that is thrown away."""

    def fetch(builder: loop.Builder, node: Node, index: Index, clipped: bool) -> int | None:
        if node not in roots:
            return None
        job.reads.append((node, _read_signature(builder.axes, node.shape, index)))
        return builder.load(builder.tensor(node.dtype, ()), ())

    def length_over(axes: list[loop.Axis]) -> int:
        job.axes, job.reads, builder = axes, [], loop.Builder(axes)
        emitter = Emitter(builder, functools.partial(fetch, builder))
        index = emitter.space.index_over(range(len(axes)), job.loop_shape)
        job.evaluate(emitter, index)
        job.position(emitter, index)
        return len(builder.values)

    reduced = job.reduced_dims
    axes = [loop.Axis(size, dim in reduced) for dim, size in enumerate(job.loop_shape) if size != 1]
    job.length = splitting_axes(axes, length_over)


@dataclass
class Work:
    jobs: list[Job]  # each after those it reads
    buffers: dict[Node, Buffer]  # of the inputs, and of what the jobs provide
    results: list[Buffer]


def _cat_of_equal_parts(root: Node, roots: set[Node]) -> ir.Cat | None:
    """One that this elementwise root reads in step with its own elements, as a rotary embedding does."""
    pending = [root]
    seen: set[Node] = set()
    while pending:
        node = pending.pop()
        if isinstance(node, ir.Cat) and len({part.shape[node.dim] for part in node.args}) == 1:
            return node
        if isinstance(node, ir.Apply | ir.Convert):
            pending += [arg for arg in node.args if arg not in roots and arg not in seen]
            seen.update(node.args)
    return None


def _make_jobs(graph: Graph, nodes: list[Node], reshapes: set[Node]) -> Work:
    buffers: dict[Node, Buffer] = {
        node: Buffer(node.shape, node.dtype, None, visible=True) for node in graph.inputs
    }
    results, final_jobs = [], []
    for node, strides, into in graph.outputs:
        if into is None:
            results.append(buffer := Buffer(node.shape, node.dtype, strides, visible=True))
            if 0 in node.shape:
                continue
            if node in buffers or node in reshapes or isinstance(node, ir.Matmul):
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
    roots = _choose_roots(graph, nodes, {*buffers, *reshapes, *sources})
    jobs, read = [], {arg for node in nodes for arg in node.args}
    for node in nodes:
        if node not in roots or isinstance(node, ir.Input):
            continue
        if node not in buffers:
            layout = None if node in sources else graph.layouts.get(node)
            if isinstance(node, ir.Reduce) and node.is_channels_last:
                layout = channels_last_strides(node.shape)
            by_torch = node in reshapes or isinstance(node, ir.Matmul)
            buffers[node] = Buffer(
                node.shape, node.dtype, None if by_torch else layout or contiguous_strides(node.shape)
            )
        if isinstance(node, ir.Cat):
            start = 0
            for part in node.args:
                jobs.append(Job(part, buffers[node], node, (node.dim, start)))
                start = canonical(start + part.shape[node.dim])
        elif isinstance(node, ir.Scatter):
            jobs += [Job(node.args[0], buffers[node], node), Job(node, buffers[node], node)]
        elif node not in read and (cat := _cat_of_equal_parts(node, roots)) is not None:
            # One loop over a part's shape then serves them all, with no masks.
            dim, extent = cat.dim + node.rank - cat.rank, cat.args[0].shape[cat.dim]
            jobs += [
                Job(node, buffers[node], node, (dim, canonical(n * extent)), extent)
                for n in range(len(cat.args))
            ]
        else:
            jobs.append(Job(node, buffers[node], node))
    return Work(jobs + final_jobs, buffers, results)


def find_work(graph: Graph) -> Work:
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
