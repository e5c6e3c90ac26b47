"""Giving `nn.MultiheadAttention` eager's answer for a query whose keys are all masked.

In eval mode, eager runs the module as one operator, which gives NaN for such a query. Dynamo makes the module
take its other path, where `scaled_dot_product_attention` gives zeros.
"""

from torch import fx
from torch.nn import functional as F


def _replaces_the_fast_path(call: fx.Node) -> bool:
    """Only then does the module make its result contiguous, after picking and transposing it."""
    chain = [call]
    for _ in range(3):
        if len(chain[-1].users) != 1:
            return False
        chain.extend(chain[-1].users)
    # The user's own code may do the same, but then outside the module, whose variable names these nodes.
    stack = call.meta.get("nn_module_stack")
    has_bias = call.args[6] is not None  # without one, eager does not run that operator either
    return (
        has_bias
        and chain[-1].target == "contiguous"
        and all(
            node.name.startswith("attn_output") and node.meta.get("nn_module_stack") == stack
            for node in chain[1:]
        )
    )


def follow_eagers_attention(module: fx.GraphModule) -> None:
    """Asks for the weights in Dynamo's graph. They go unused, but are computed as that operator does."""
    for each in (each for each in module.modules() if isinstance(each, fx.GraphModule)):
        for call in each.graph.find_nodes(op="call_function", target=F.multi_head_attention_forward):
            is_masked = any(call.kwargs.get(name) is not None for name in ("key_padding_mask", "attn_mask"))
            if is_masked and call.kwargs.get("need_weights") is False and _replaces_the_fast_path(call):
                call.update_kwarg("need_weights", True)
                each.recompile()
