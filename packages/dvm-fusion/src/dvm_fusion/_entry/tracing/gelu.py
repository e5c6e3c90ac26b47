"""Giving GELU the formula that eager uses on the tensor's device."""

import torch
from torch import fx

from ..._targets.ascend.runtime import approximates_gelu

aten = torch.ops.aten


def follow_eagers_gelu(module: fx.GraphModule) -> None:
    """Changes an ATen graph, and the code from which Inductor makes the graph's key in its cache."""
    for each in (each for each in module.modules() if isinstance(each, fx.GraphModule)):
        ops = aten.gelu.default, aten.gelu_backward.default
        nodes = [node for op in ops for node in each.graph.find_nodes(op="call_function", target=op)]
        on_npu = [node for node in nodes if node.meta["val"].device.type == "npu"]
        if on_npu and approximates_gelu():
            for node in on_npu:
                node.update_kwarg("approximate", "tanh")
            each.recompile()
