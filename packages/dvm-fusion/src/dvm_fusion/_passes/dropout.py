"""Splitting dropout in two: ATen draws the mask as eager would, and the multiplication fuses."""

from collections.abc import Sequence

import torch

from .._ir.graph import Graph, Node
from .._lowering.symbols import Symbols

aten = torch.ops.aten


def draw_dropout_mask(shape: Sequence[int], strides: Sequence[int], keep: float) -> torch.Tensor:
    mask = torch.empty_strided(shape, strides, dtype=torch.bool, device="cpu")
    return mask.bernoulli_(keep) if keep else mask.zero_()


def with_mask(dropout: Node, mask: Node) -> tuple[Node, Node]:
    """The two results of `native_dropout`, given its mask."""
    x, p, _ = dropout.args
    args = x, mask, 1 / (1 - p) if p < 1 else 0.0
    return Node(aten.native_dropout_backward.default, args, dropout.type[0], source=dropout.source), mask


def split_dropout(graph: Graph) -> Graph:
    dropouts, replacements = graph.find(aten.native_dropout.default), {}
    symbols = Symbols(graph) if dropouts else None
    for node in dropouts:
        (_, p, train), mask = node.args, node.type[1]
        if not isinstance(p, float) or train is False or not mask.is_cpu or graph.picks(node) is None:
            continue
        if symbols and not symbols.unknown((*mask.shape, *mask.strides), node):
            # The mask does not wait for the operand, so the op that makes that can fuse with those after it.
            drawn = Node(draw_dropout_mask, (mask.shape, mask.strides, 1 - p), mask, source=node.source)
            drawn.refusal = "random numbers stay in ATen, so that a seed gives eager's"
            replacements[node] = with_mask(node, drawn)
    return graph.replace(replacements)
