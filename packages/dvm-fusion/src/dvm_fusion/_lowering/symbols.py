"""Where in a graph each symbol's value can be read."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import sympy

from .._ir.graph import Graph, Node, is_strided
from .registry import info_of


class Binding(NamedTuple):
    node: Node
    method: str | None = None  # "size" or "stride"; None if the node is the number itself
    dim: int = 0


def readable_symbols(node: Node) -> Iterator[tuple[sympy.Symbol, Binding]]:
    """Yields the symbols that can be read from the node's result. A fused result may never exist."""
    kind = node.type
    if isinstance(kind, sympy.Symbol) and not info_of(node.op):
        yield kind, Binding(node)
    elif is_strided(kind) and sympy.Symbol in map(type, kind.shape + kind.strides) and not info_of(node.op):
        for method, numbers in (("size", kind.shape), ("stride", kind.strides)):
            for dim, number in enumerate(numbers):
                if isinstance(number, sympy.Symbol):
                    yield number, Binding(node, method, dim)


class Symbols:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.bindings: dict[sympy.Symbol, Binding] = {}
        for node in graph.nodes:
            for symbol, binding in readable_symbols(node):
                self.bindings.setdefault(symbol, binding)

    def unknown(self, numbers: Iterable[Any], node: Node, *, after: bool = False) -> list[sympy.Symbol]:
        """The symbols in `numbers` that cannot be read before the node runs, or right `after` it has run."""
        symbols = [
            symbol for number in numbers if isinstance(number, sympy.Basic) for symbol in number.free_symbols
        ]
        if not symbols:
            return []
        position = self._graph.position
        here = position[node] + after
        return [s for s in symbols if s not in self.bindings or position[self.bindings[s].node] >= here]
