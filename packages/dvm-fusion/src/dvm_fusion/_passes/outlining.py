"""Making one graph of a stretch of nodes that repeats, as a model's layers do, so that it is planned once.

Nothing fuses across the cuts, and each call of the stretch costs a few microseconds. That is the right price
for `fuse`, whose users wait for every plan, and not for a compiled function.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch

from .._ir.graph import INPUT, OUTPUT, PICK, Graph, Node, TensorType, pick
from .._lowering.contractions import is_contraction
from .._lowering.registry import is_view
from .._torch import is_pure

_FEWEST_NODES = 400  # a smaller graph is planned quickly as it is
_FEWEST_REPEATS = 4
_SHORTEST_STRETCH = 16
CALL = torch.ops.higher_order.invoke_subgraph


def _is_view(node: Node) -> bool:
    return is_view(node.args[0].op if node.op is PICK else node.op)


def _base(node: Node) -> Node:
    while _is_view(node):
        node = node.operands[0]
    return node


def _cuts(nodes: Sequence[Node], kinds: Sequence[int]) -> list[int]:
    """Where the repeats begin. `kinds` are equal for nodes that do the same to operands of the same types."""
    places: dict[Any, list[int]] = defaultdict(list)
    for position in range(len(nodes) - 1):
        places[kinds[position - 1], kinds[position], kinds[position + 1]].append(position)
    position_of = {node: position for position, node in enumerate(nodes)}
    last_use = {_base(x): position for position, node in enumerate(nodes) for x in node.operands}

    def merit(cuts: list[int]) -> tuple[int, ...]:
        stretches = Counter(tuple(kinds[start:end]) for start, end in pairwise(cuts))
        saved = sum(
            (count - 1) * len(each) for each, count in stretches.items() if len(each) >= _SHORTEST_STRETCH
        )
        if not saved:
            return (0,)
        # Among cuts that save about as much, the best is crossed by few values and takes no epilogue away.
        cut = cuts[len(cuts) // 2]
        crossing = [node for node, end in last_use.items() if position_of.get(node, cut) < cut <= end]
        bare = sum(is_contraction(node.op) or node.op is PICK for node in crossing)
        return 1 + 5 * saved // len(nodes), -len(crossing) - bare, is_contraction(nodes[cut].op), saved

    candidates = ([at for at in cuts if nodes[at].op is not PICK] for cuts in places.values())
    best = max((cuts for cuts in candidates if len(cuts) >= _FEWEST_REPEATS), key=merit, default=[])
    return best if best and merit(best)[0] else []


class _Stretch:
    """Some nodes, with the views that they read through, and with all that they take from outside."""

    def __init__(self, nodes: Sequence[Node], kind_of: dict[Node, int], needed: set[Node]) -> None:
        self.inputs: list[Node] = []
        self.members: list[Node] = []
        numbers: dict[Node, int] = {}
        parts: list[Any] = []

        def number(node: Node, *, is_own: bool = False) -> int:
            if node not in numbers:
                if is_own or _is_view(node):
                    parts.append((kind_of[node], *map(number, node.operands)))
                    self.members.append(node)
                else:
                    parts.append(node.type)
                    self.inputs.append(node)
                numbers[node] = len(numbers)
            return numbers[node]

        for node in nodes:
            number(node, is_own=True)
        self.outputs = [node for node in nodes if node in needed]
        self.structure = tuple(parts), tuple(map(numbers.__getitem__, self.outputs))

    def body(self, symbols: Sequence[Node], examples: Any) -> Graph:
        new = {node: Node(INPUT, (), node.type, storage=node.storage) for node in (*symbols, *self.inputs)}
        for node in self.members:
            new[node] = node.with_operands(new.__getitem__)
        return Graph.of((), new.values(), tuple(map(new.__getitem__, self.outputs)), examples)


def outline_repeats(graph: Graph) -> Graph:
    """The graph's symbols must be its first inputs."""
    # Convolutions agree on a layout across layers, and updates are fused with what computes them.
    has_effects = not all(op in (INPUT, OUTPUT, PICK) or is_pure(op) for op in graph.ops)
    if (
        len(graph.nodes) < _FEWEST_NODES
        or has_effects
        or len(graph.find(torch.ops.aten.convolution.default)) > 4
    ):
        return graph
    numbers: dict[Any, int] = {}
    kind_of = {
        node: numbers.setdefault(node.structure(), len(numbers))
        for node in graph.nodes
        if node.op not in (INPUT, OUTPUT)
    }
    nodes = [node for node in kind_of if not _is_view(node)]
    cuts = _cuts(nodes, [kind_of[node] for node in nodes])
    parts = [nodes[start:end] for start, end in pairwise(cuts)]
    part_of = {node: number for number, part in enumerate(parts) for node in part}
    needed = {
        base
        for node in (*nodes, graph.output)
        for base in map(_base, node.operands)
        if part_of.get(base) != part_of.get(node)
    }
    stretches = [_Stretch(part, kind_of, needed) for part in parts]
    counts = Counter(stretch.structure for stretch in stretches)
    symbols = [node for node in graph.inputs if not isinstance(node.type, TensorType)]
    bodies: dict[Any, Graph] = {}
    replacements: dict[Node, Any] = {}
    before: dict[Node, list[Node]] = {}
    for part, stretch in zip(parts, stretches, strict=True):
        ends = (*stretch.inputs, *stretch.outputs)
        if counts[stretch.structure] > 1 and all(isinstance(node.type, TensorType) for node in ends):
            if stretch.structure not in bodies:
                bodies[stretch.structure] = stretch.body(symbols, graph.examples)
            args = bodies[stretch.structure], "", *symbols, *stretch.inputs
            call = Node(CALL, args, tuple(node.type for node in stretch.outputs))
            picks = [pick(call, at) for at in range(len(stretch.outputs))]
            replacements.update(zip(stretch.outputs, picks, strict=True))
            before[part[0]] = picks
    return graph.replace(replacements, before)
