"""Where in a graph each symbol's value can be read."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from .._lowering.registry import info_of
from .._torch import SYMBOLIC, expression, is_strided, tree_leaves


class Binding(NamedTuple):
    node: fx.Node
    method: str | None = None  # "size" or "stride"; None if the node is the number itself
    dim: int = 0


def _readable(node: fx.Node) -> Iterable[tuple[Any, Binding]]:
    value = node.meta.get("val")
    if isinstance(value, SYMBOLIC):
        yield value, Binding(node)
    elif is_strided(value):
        for method in ("size", "stride"):
            for dim, number in enumerate(getattr(value, method)()):
                yield number, Binding(node, method, dim)


class Symbols:
    def __init__(self, graph: fx.Graph) -> None:
        self.position = {node: number for number, node in enumerate(graph.nodes)}
        self.bindings: dict[sympy.Symbol, Binding] = {}
        for node in graph.nodes:
            if node.op == "output" or info_of(node.target):  # it may never be computed
                continue
            for number, binding in _readable(node):
                if isinstance(number, SYMBOLIC) and (expr := expression(number)).is_Symbol:
                    self.bindings.setdefault(expr, binding)

    def read(self, symbol: sympy.Symbol) -> fx.Node:
        """A node with the symbol's value, inserted at the graph's insertion point if need be."""
        node, method, dim = self.bindings[symbol]
        if method is None:
            return node
        number = node.graph.call_function(getattr(torch.ops.aten, f"sym_{method}").int, (node, dim))
        number.meta["val"] = getattr(node.meta["val"], method)(dim)
        return number

    def unknown(self, symbols: Iterable[sympy.Symbol], node: fx.Node) -> list[sympy.Symbol]:
        """Those that cannot be read before `node`."""
        here = self.position[node]
        return [s for s in symbols if s not in self.bindings or self.position[self.bindings[s].node] >= here]

    def known_for(self, numbers: Iterable[Any], node: fx.Node) -> bool:
        symbolic = (expression(number) for number in numbers if isinstance(number, SYMBOLIC))
        return not any(self.unknown(expr.free_symbols, node) for expr in symbolic)


def is_fx_dynamic(gm: fx.GraphModule) -> bool:
    """Whether a traced graph has a symbolic size or number."""
    values = (leaf for node in gm.graph.nodes for leaf in tree_leaves(node.meta.get("val")))
    numbers = (n for value in values for n in (value.shape if isinstance(value, torch.Tensor) else [value]))
    return any(isinstance(number, SYMBOLIC) and expression(number).free_symbols for number in numbers)
