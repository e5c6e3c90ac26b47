"""Splitting dropout in two: ATen draws the mask as eager would, and the multiplication fuses."""

import operator
from collections.abc import Sequence

import torch
from torch import fx

from .symbols import Symbols

aten = torch.ops.aten


def draw_dropout_mask(shape: Sequence[int], strides: Sequence[int], keep: float) -> torch.Tensor:
    mask = torch.empty_strided(shape, strides, dtype=torch.bool, device="cpu")
    return mask.bernoulli_(keep) if keep else mask.zero_()


def split_dropout(graph: fx.Graph) -> None:
    symbols = Symbols(graph)
    for node in graph.find_nodes(op="call_function", target=aten.native_dropout.default):
        x, p, train = node.args
        result, mask = node.meta["val"]
        plain = isinstance(p, float) and train is not False and mask.device.type == "cpu"
        if (
            not plain
            or not symbols.known_for([*mask.shape, *mask.stride()], node)
            or any(u.target is not operator.getitem for u in node.users)
        ):
            continue
        with graph.inserting_before(node):
            # The mask does not wait for x, so the op that makes x can fuse with those after it.
            drawn = graph.call_function(draw_dropout_mask)
            drawn.args = tuple(mask.shape), mask.stride(), 1 - p  # given above, a SymInt draws a warning
            scaled = graph.call_function(
                aten.native_dropout_backward.default, (x, drawn, 1 / (1 - p) if p < 1 else 0.0)
            )
        drawn.meta = node.meta | {"val": mask}
        scaled.meta = node.meta | {"val": result}
        for user in list(node.users):
            user.replace_all_uses_with((scaled, drawn)[user.args[1]])
            graph.erase_node(user)
        graph.erase_node(node)
