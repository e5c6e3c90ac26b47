"""Protecting updates in place from two faults of torch's tracing."""

import contextlib
import itertools
from collections.abc import Iterator

import torch
from torch import fx

from .._torch import float_symbol_of, is_dense, specialized_floats, statically_known_true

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


def _keep_strides(module: fx.GraphModule) -> None:
    """AOTAutograd replaces `x.op_()` by `x.op()`, whose strides x then has. A copy keeps its own."""
    for child in module.children():
        if isinstance(child, fx.GraphModule):  # the body of a checkpoint or a cond
            _keep_strides(child)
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


@contextlib.contextmanager
def protecting_updates(module: fx.GraphModule) -> Iterator[None]:
    """Run AOTAutograd on this graph of Dynamo's inside it."""
    _keep_strides(module)
    # Dynamo takes a 0-dim float64 input for a Python float. If AOTAutograd asks to have that specialized,
    # Dynamo traces again and deletes the tensor's updates. So it must seem done already, but only for now.
    results = (node.meta.get("example_value") for node in module.graph.nodes if node.op != "placeholder")
    specialized = specialized_floats()
    updated = set(filter(None, map(float_symbol_of, results))) - specialized
    specialized |= updated
    try:
        yield
    finally:
        specialized -= updated
