"""Computing once what a graph computes several times from the same operands."""

from typing import Any

from .._ir.graph import Graph, Node, is_on_host
from .._lowering.registry import DVM_OP_REGISTRY
from .._torch import is_pure


def merge_common_subexpressions(graph: Graph) -> Graph:
    """A tensor that the graph returns keeps memory of its own, since the caller may change it."""
    returned = {node.storage for node in graph.output.operands}
    first: dict[Any, Node] = {}
    replacements: dict[Node, Node] = {}
    for node in graph.nodes:
        if (
            node.op in DVM_OP_REGISTRY
            and is_pure(node.op)
            and is_on_host(node.type)
            and node.storage not in returned
        ):
            key = node.structure(), tuple(replacements.get(operand, operand) for operand in node.operands)
            if (earlier := first.setdefault(key, node)) is not node:
                replacements[node] = earlier
    return graph.replace(replacements)
