"""Turning a trace into a graph, in which no tensor changes but the inputs at its end."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch

from ..._ir.graph import COPY_INTO, INPUT, Graph, Node, TensorType, pick, without_unused
from .calls import Effect, Signature
from .trace import Trace


class _View(NamedTuple):
    signature: Signature
    operand: int  # a slot
    position: int | None  # among several results
    source: str


def fill_in(value: Any, operands: Iterator[Any]) -> Any:
    """Puts the operands in place of the types in a nest of arguments."""
    kind = type(value)
    if kind is list or kind is tuple:
        return kind([item if type(item) is int else fill_in(item, operands) for item in value])
    if kind is dict:
        return {name: fill_in(item, operands) for name, item in value.items()}
    return next(operands) if kind is TensorType else value


class _Builder:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.inputs: dict[int, Node] = {}
        self.values: dict[int, Node] = {}  # what each root holds by now
        self.views: dict[int, _View] = {}
        self._made: dict[tuple[Any, Node], Node] = {}  # a view is made again once its root is written

    def add(self, node: Node) -> Node:
        self.nodes.append(node)
        return node

    def root(self, slot: int) -> int:
        while slot in self.views:
            slot = self.views[slot].operand
        return slot

    def value(self, slot: int) -> Node:
        chain = []
        while slot in self.views:
            chain.append(slot)
            slot = self.views[slot].operand
        node = self.values[slot]
        for slot in reversed(chain):
            (op, args, kwargs, result), _, position, source = self.views[slot]
            key = slot - (position or 0), node
            if key not in self._made:
                self._made[key] = self.add(Node(op, (node, *args[1:]), result, kwargs, source, node.storage))
            node = self._made[key]
            if position is not None:
                node = self.add(pick(node, position).but(storage=node.storage))
        return node

    def write(self, slot: int, new: Node) -> None:
        """The recorder defers a write to a view only if that and its root are contiguous, and as large."""
        old = self.values[root := self.root(slot)].type
        if old != new.type:
            args = new, list(old.shape)
            new = self.add(Node(torch.ops.aten.view.default, args, old, {}, new.source, new.storage))
        self.values[root] = new


def to_graph(
    trace: Trace,
    signatures: Sequence[tuple[Signature, list[TensorType]]],
    outputs: Sequence[int],
    examples: Mapping[sympy.Symbol, Any],
) -> tuple[Graph, list[int]]:
    """`signatures` stand for the calls, each with its operands' types, and `outputs` are slots of roots.

    The graph takes the symbols, and then the inputs whose positions in the trace are returned too.
    """
    builder, slots, slot = _Builder(), iter(trace.operands), 0
    sources = trace.sources or [""] * len(signatures)
    for call, (signature, kinds), source in zip(trace.calls, signatures, sources, strict=True):
        op, args, kwargs, result = signature
        operands = [next(slots) for _ in kinds]
        for operand, kind in zip(operands, kinds, strict=True):
            if operand < 0 and operand not in builder.inputs:
                builder.inputs[operand] = builder.values[operand] = Node(INPUT, (), kind)
        positions = range(len(result)) if type(result) is tuple else (None,)
        if call.effect is Effect.VIEW:
            for position in positions:
                builder.views[slot + (position or 0)] = _View(signature, operands[0], position, source)
        else:
            args, kwargs = fill_in((args, kwargs), map(builder.value, operands))
            node = builder.add(Node(op, args, result, kwargs, source))
            if call.effect is Effect.WRITE:
                builder.write(operands[0], node)
            else:
                for position in positions:
                    if position is None or result[position]:
                        builder.values[slot + (position or 0)] = (
                            node if position is None else builder.add(pick(node, position))
                        )
        slot += len(call.results)
    for slot, old in builder.inputs.items():
        if (new := builder.values[slot]) is not old:
            builder.add(Node(COPY_INTO, (old, new), old.type, {}, new.source, old.storage))
    symbols = [Node(INPUT, (), symbol) for symbol in examples]
    results = tuple(builder.values[slot] for slot in outputs)
    whole = Graph.of([*symbols, *builder.inputs.values()], builder.nodes, results)
    return Graph(without_unused(whole.nodes), examples), [~slot for slot in builder.inputs]
