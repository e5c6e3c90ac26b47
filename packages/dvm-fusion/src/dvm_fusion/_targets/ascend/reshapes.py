"""Moving reshapes from a kernel's results to its loads, where they cost nothing."""

import dataclasses
from collections import Counter

from ..._ir import tensor as ir
from ..._ir.sizes import Shape
from ..._ir.tensor import Graph, Node
from .levels import is_loaded


def reshape_loads(graph: Graph) -> Graph:
    """Does elementwise work in the shape that it is reshaped to, since the reshape would end a kernel.

    That is so if nothing else needs the work, and nothing in it is broadcast.
    """
    nodes = graph.nodes()
    if not any(isinstance(node, ir.Reshape) and not is_loaded(node.args[0]) for node in nodes):
        return graph
    uses = Counter(
        [*(arg for node in nodes for arg in node.args), *(output.node for output in graph.outputs)]
    )
    new: dict[Node, Node] = {}
    origins = dict(graph.origins)

    def copy(node: Node, args: list[Node], shape: Shape) -> Node:
        made = dataclasses.replace(node, args=tuple(args), shape=shape)
        origins.update({made: graph.origins[node]} if node in graph.origins else {})
        return made

    def in_shape(value: Node, shape: Shape) -> Node | None:
        leaves = {node for node in nodes if not node.rank or is_loaded(node)}
        work = ir.in_order([value], known=leaves)
        inner = Counter([value, *(arg for node in work for arg in node.args)])
        is_own = all(isinstance(node, ir.Apply | ir.Convert) and inner[node] == uses[node] for node in work)
        if not work or not is_own or any(node.shape not in ((), value.shape) for node in inner):
            return None
        moved = {
            node: ir.reshape(new[node], shape) if node.rank else new[node] for node in leaves & inner.keys()
        }
        for node in work:
            moved[node] = copy(node, [moved[arg] for arg in node.args], shape)
        return moved[value]

    for node in nodes:
        args = [new[arg] for arg in node.args]
        if isinstance(node, ir.Reshape) and (found := in_shape(node.args[0], node.shape)) is not None:
            new[node] = found
        else:
            is_same = all(one is other for one, other in zip(args, node.args, strict=True))
            new[node] = node if is_same else copy(node, args, node.shape)
    outputs = tuple(output._replace(node=new[output.node]) for output in graph.outputs)
    kept = set(ir.in_order(output.node for output in outputs))
    origins = {node: origin for node, origin in origins.items() if node in kept}
    return dataclasses.replace(graph, outputs=outputs, origins=origins, layouts={})
