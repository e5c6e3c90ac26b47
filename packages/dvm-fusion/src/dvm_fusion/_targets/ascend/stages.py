"""Cutting a tensor graph into launches of DVM, and saying where each value is stored.

DVM's own `split` kernels are not used: they cannot write into a given tensor, and reach the profiler without
their name.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..._ir import tensor as ir
from ..._ir.sizes import Shape, Size, canonical, contiguous_strides, product
from ..._ir.tensor import Graph, Node
from .levels import Levels, is_joined, is_loaded

_SMALL = 1 << 16  # elements
_CORES_OF_A_LARGE_PART = 8  # at least, among which DVM then shares out the rest


class Buffer(NamedTuple):
    dtype: torch.dtype
    shape: Shape
    strides: Shape


class Place(NamedTuple):
    """Where a value lies in a buffer. The first buffers are the inputs, which are written whole."""

    buffer: int
    strides: Shape = ()
    offset: Size = 0


class Store(NamedTuple):
    node: Node
    place: Place


@dataclass
class Part:
    """A kernel, or one of a stack."""

    stores: list[Store]
    nodes: list[Node]  # operands first
    loads: list[Node]

    @property
    def reduces(self) -> bool:
        return any(isinstance(node, ir.Reduce) for node in self.nodes)

    @property
    def kind(self) -> str:
        """The most restricted of DVM's kernel types that can hold it, or "torch"."""
        if any(isinstance(node, ir.Matmul) for node in self.nodes):
            return "mix"
        if not self.nodes and self.loads[0].dtype == torch.int64:  # DVM cannot copy it
            return "torch"
        reductions = {node for node in self.nodes if isinstance(node, ir.Reduce)}
        reused = any(arg in reductions for node in self.nodes for arg in node.args)
        return (
            "spec"
            if reductions and (reused or any(s.node not in reductions for s in self.stores))
            else "vector"
        )

    @property
    def cores(self) -> int:
        counts = [product(node.shape) for node in (*self.loads, *(store.node for store in self.stores))]
        return (
            1 if all(type(count) is int and count <= _SMALL for count in counts) else _CORES_OF_A_LARGE_PART
        )


@dataclass(eq=False)
class Stage:
    """One launch."""

    parts: list[Part]
    joins: list[Node] = field(default_factory=list)  # the cats that it fills

    @property
    def kind(self) -> str:
        return "parallel" if len(self.parts) > 1 else self.parts[0].kind

    @property
    def nodes(self) -> list[Node]:
        return [*(node for part in self.parts for node in part.nodes), *self.joins]

    @property
    def loads(self) -> list[Node]:
        return [node for part in self.parts for node in part.loads]

    @property
    def stores(self) -> list[Store]:
        return [store for part in self.parts for store in part.stores]


def _strides_of_source(node: Node, strides: Shape) -> Shape | None:
    """If the node only rearranges its operand: how that must lie for the node to have these strides."""
    if isinstance(node, ir.Reshape):
        dims = zip(node.shape, strides, contiguous_strides(node.shape), strict=True)
        return contiguous_strides(node.args[0].shape) if all(n == 1 or a == b for n, a, b in dims) else None
    if not isinstance(node, ir.View):
        return None
    found, taken = [], []
    for size, (terms, offset) in zip(node.args[0].shape, node.index, strict=True):
        if size != 1 and (offset != 0 or [(node.shape[dim], step) for dim, step in terms] != [(size, 1)]):
            return None
        found.append(strides[terms[0][0]] if terms else 1)
        taken += [dim for dim, _ in terms]
    return tuple(found) if sorted(taken) == [d for d, size in enumerate(node.shape) if size != 1] else None


def _inputs_behind(node: Node) -> set[Node]:
    if isinstance(node, ir.Input) or not is_loaded(node) or is_joined(node):
        return {node}
    return set().union(*map(_inputs_behind, node.args))


class Schedule:
    def __init__(self, graph: Graph, cores: int) -> None:
        """A stack has no more parts than the chip has vector `cores`."""
        self.buffers = [Buffer(node.dtype, node.shape, ()) for node in graph.inputs]
        self.results: list[int] = []  # buffers
        self.homes: dict[Node, Place] = {}  # from which later levels load
        self._graph, self._levels = graph, Levels(nodes := graph.nodes())
        self._stores: dict[int, list[Store]] = defaultdict(list)  # by level
        self._cats: dict[Store, Node] = {}
        for node, strides, into in graph.outputs:
            if into is None:
                self.results.append((place := self._new(node, strides)).buffer)
                self._put(node, place)
        for node in reversed(nodes):
            if node not in self.homes and (node in self._levels.stored or is_joined(node)):
                self._put(node, self._new(node))
        for node, _, into in graph.outputs:
            if into is not None and 0 not in node.shape:
                self._stores[self._levels.level[node]].append(Store(node, Place(into)))
        parts = [self._parts(level, self._stores[level]) for level in sorted(self._stores)]
        parts.append(self._delay_overwrites(parts))
        self.stages = [stage for each in parts for stage in self._stacked(each, cores)]

    def _new(self, node: Node, strides: Shape | None = None) -> Place:
        self.buffers.append(Buffer(node.dtype, node.shape, strides or contiguous_strides(node.shape)))
        return Place(len(self.buffers) - 1, self.buffers[-1].strides)

    def _put(self, node: Node, place: Place, cat: Node | None = None) -> None:
        if 0 in node.shape:
            return
        source, strides = node, place.strides
        while is_loaded(source) and (deeper := _strides_of_source(source, strides)) is not None:
            source, strides = source.args[0], deeper
        if not is_loaded(source) or (is_joined(source) and source not in self.homes):
            node, place = source, place._replace(strides=strides)
        if isinstance(node, ir.Cat) and is_joined(node) and node not in self.homes:
            self.homes[node] = place
            for part in node.args:
                self._put(part, place, node)
                place = place._replace(
                    offset=canonical(place.offset + part.shape[node.dim] * place.strides[node.dim])
                )
            return
        if not is_loaded(node):
            self.homes.setdefault(node, place)
        self._stores[self._levels.level[node]].append(store := Store(node, place))
        if cat is not None:
            self._cats[store] = cat

    def _part(self, level: int, stores: list[Store]) -> Part:
        values = [store.node for store in stores]
        nodes = self._levels.computed_for(values, level)
        operands, computed = (*(arg for node in nodes for arg in node.args), *values), set(nodes)
        return Part(stores, nodes, list(dict.fromkeys(node for node in operands if node not in computed)))

    def _parts(self, level: int, stores: list[Store]) -> list[Part]:
        """Stores join if they have one space and share a value. One without a space goes where it is made."""
        spaces, leaders = self._levels.space, dict[Any, Any]()
        computers: dict[Node, Store] = {}

        def leader(key: Any) -> Any:
            while key in leaders:
                key = leaders[key]
            return key

        for store in sorted(stores, key=lambda store: spaces[store.node] is None):
            alone, space = self._part(level, [store]), spaces[store.node]
            if space is None and store.node in computers:
                leaders[store] = computers[store.node]
            elif alone.kind != "torch":
                shared = [node for node in (*alone.nodes, *alone.loads) if product(node.shape) != 1]
                for value in (
                    *shared,
                    *[None] * (not shared),
                ):  # single numbers cost nothing to take together
                    if (other := leader((space or store.node.shape, value))) != leader(store):
                        leaders[leader(store)] = other
                computers |= {node: store for node in alone.nodes if space and node.shape in space.shapes}
        groups: dict[Any, list[Store]] = defaultdict(list)
        for store in stores:
            groups[leader(store)].append(store)
        return [self._part(level, group) for group in groups.values()]

    def _delay_overwrites(self, levels: list[list[Part]]) -> list[Part]:
        """A part may write an input that nothing else still reads, if it reads only where it writes.

        Other new values wait in buffers, and the parts that are returned copy them.
        """
        inputs, copies = self._graph.inputs, list[Part]()
        reads: dict[Node, set[tuple[int, Node]]] = defaultdict(set)
        for parts in reversed(levels):
            for part in parts:
                for load in part.loads:
                    for source in _inputs_behind(load):
                        reads[source].add((id(part), load))
            for part in parts:
                is_plain = part.kind == "vector" and not part.reduces
                for number, (node, place) in enumerate(part.stores):
                    if place.buffer >= len(inputs):
                        continue
                    if reads[x := inputs[place.buffer]] <= ({(id(part), x)} if is_plain else set()):
                        continue
                    waiting = ir.Input((), node.shape, node.dtype, -1)
                    self.homes[waiting] = self._new(node)
                    part.stores[number] = Store(node, self.homes[waiting])
                    copies.append(Part([Store(waiting, place)], [], [waiting]))
        return copies

    def _stacked(self, parts: Iterable[Part], cores: int) -> list[Stage]:
        stages, stack, used = [], Stage([]), cores
        for part in parts:
            if part.kind != "vector":
                stages.append(Stage([part]))
                continue
            if used + part.cores > cores:
                stages.append(stack := Stage([]))
                used = 0
            stack.parts.append(part)
            used += part.cores
        for stage in stages:
            stage.joins += [self._cats[store] for store in stage.stores if store in self._cats]
        return stages
