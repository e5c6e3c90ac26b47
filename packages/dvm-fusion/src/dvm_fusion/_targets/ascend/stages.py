"""Cutting a tensor graph into DVM kernels.

DVM's reshapes and permutations work only in some kernels, so none is asked of it. A value that is
viewed is stored, torch makes the view, and a later kernel loads it.
"""

from dataclasses import dataclass

import torch

from ..._ir import tensor as ir
from ..._ir.tensor import Graph, Node


@dataclass(frozen=True)
class Stage:
    nodes: list[Node]  # operands first
    loads: list[Node]
    stores: list[Node]

    @property
    def kind(self) -> str:
        """The most restricted of DVM's kernel types that can hold it."""
        shapes = {node.shape for node in self.stores}
        matmuls = [node for node in self.nodes if isinstance(node, ir.Matmul)]
        reductions = [node for node in self.nodes if isinstance(node, ir.Reduce)]
        if matmuls:
            return "mix" if len(matmuls) == 1 and not reductions and shapes == {matmuls[0].shape} else "split"
        if not reductions:
            return "vector" if len(shapes) == 1 else "split"
        spaces = {(node.args[0].shape, node.shape) for node in reductions}
        if len(spaces) > 1 or not shapes <= set(*spaces):
            return "split"
        reused = any(arg in reductions for node in self.nodes for arg in node.args)
        return "vector" if not reused and set(self.stores) <= set(reductions) else "spec"


def is_broadcast(node: Node) -> bool:
    if not isinstance(node, ir.View) or node.dtype == torch.int64:
        return False
    (source,) = node.args
    extra = node.rank - source.rank
    aligned = extra >= 0 and all(a in (1, b) for a, b in zip(source.shape, node.shape[extra:], strict=True))
    padded = (1,) * extra + source.shape
    return aligned and list(node.index) == ir.identity_index(padded)[extra:]


def is_made_by_torch(node: Node) -> bool:
    """Whether it is a tensor that a kernel loads rather than computes."""
    return isinstance(node, ir.Input | ir.Reshape | ir.Cat | ir.Gather) or (
        isinstance(node, ir.View) and not is_broadcast(node)
    )


def into_stages(graph: Graph) -> list[Stage]:
    nodes = graph.nodes()
    level: dict[Node, int] = {}  # the first stage that can use a node
    repeatable: set[Node] = set()  # cheaper to compute in each stage than to store
    stored = {output.node: None for output in graph.outputs if 0 not in output.node.shape}
    for node in nodes:
        needs_memory = is_made_by_torch(node) or isinstance(node, ir.Matmul)
        level[node] = max(
            (level[arg] + (needs_memory and not is_made_by_torch(arg)) for arg in node.args), default=0
        )
        moves = isinstance(node, ir.Convert | ir.View)
        if not needs_memory and all(
            arg in repeatable or (moves and is_made_by_torch(arg)) for arg in node.args
        ):
            repeatable.add(node)
        for arg in node.args:
            if needs_memory or (level[arg] < level[node] and arg not in repeatable):
                stored[arg] = None

    stages = []
    for number in sorted({level[node] for node in stored if not is_made_by_torch(node)}):
        stores = [node for node in stored if level[node] == number and not is_made_by_torch(node)]
        in_memory = {
            node for node in nodes if is_made_by_torch(node) or (node in stored and level[node] < number)
        }
        computed = ir.in_order(stores, known=in_memory)
        loads = dict.fromkeys(arg for node in computed for arg in node.args if arg in in_memory)
        stages.append(Stage(computed, list(loads), stores))
    return stages
