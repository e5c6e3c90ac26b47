"""Keeping a permuted tensor's strides when it is updated in place.

AOTAutograd replaces `x.op_()` by `x.op()`, and x then has the strides of that result. A copy keeps them.
"""

import itertools

import torch
from torch import fx

from .._torch import is_dense, statically_known_true

# Those whose out-of-place result need not be laid out as their first operand is.
_CHANGING_STRIDES = frozenset(
    """addbmm_ addmm_ baddbmm_ copysign_ cumprod_ cumsum_ floor_divide_ index_add_ index_copy_ index_reduce_
    masked_fill_ masked_scatter_ mvlgamma_ renorm_ scatter_ scatter_add_ scatter_reduce_ tril_ triu_
    xlogy_""".split()
)


def _is_in_row_major_order(tensor: torch.Tensor) -> bool:
    strides = [
        n
        for n, size in zip(tensor.stride(), tensor.shape, strict=True)
        if not statically_known_true(size == 1)
    ]
    return all(statically_known_true(outer >= inner) for outer, inner in itertools.pairwise(strides))


def keep_strides_of_updates(module: fx.GraphModule) -> None:
    """For a graph of Dynamo's, whose nodes are still calls of methods."""
    for child in module.children():
        if isinstance(child, fx.GraphModule):  # the body of a checkpoint or a cond
            keep_strides_of_updates(child)
    graph, changed = module.graph, False
    for node in graph.find_nodes(op="call_method"):
        if node.target not in _CHANGING_STRIDES and not (
            node.target == "div_" and "rounding_mode" in node.kwargs
        ):
            continue
        target = node.all_input_nodes[0]
        if is_dense(example := target.meta.get("example_value")) and not _is_in_row_major_order(example):
            with graph.inserting_before(node):
                clone = graph.call_method("clone", (target,))
                update = graph.call_method(str(node.target), (clone, *node.args[1:]), dict(node.kwargs))
            clone.meta, update.meta = dict(node.meta), dict(node.meta)
            node.target, node.args, node.kwargs, changed = "copy_", (target, update), {}, True
    if changed:
        module.recompile()
