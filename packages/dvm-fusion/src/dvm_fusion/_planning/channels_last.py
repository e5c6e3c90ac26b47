"""Running 2-D convolutions, and the ops between them, on channels-last tensors, which are faster to convolve.

Only the example values change, and with them the strides of what kernels store. Kernels take any strides,
so it does no harm if ATen returns others. Whatever could observe strides gets a copy with eager's.
"""

import math
import operator
from typing import Any

import torch
from torch import fx

from .._options import Options
from .._torch import is_strided, statically_known_true, tree_leaves, tree_map
from .contractions import find_contraction
from .editing import empty_like, updates_in_place
from .partition import label

aten = torch.ops.aten
_TAKE_ANY_STRIDES = frozenset(
    """_adaptive_avg_pool2d _native_batch_norm_legit_functional _native_batch_norm_legit_no_training
    avg_pool2d cat constant_pad_nd convolution hardsigmoid hardswish max_pool2d_with_indices mean
    native_batch_norm upsample_bilinear2d upsample_nearest2d""".split()
)


def _is_dense_nchw(value: Any) -> bool:
    if not is_strided(value) or not value.is_cpu or value.dim() != 4:
        return False
    expected = (math.prod(value.shape[d + 1 :]) for d in range(4))
    dims = zip(value.shape, value.stride(), expected, strict=True)
    return all(statically_known_true(n == 1) or statically_known_true(a == b) for n, a, b in dims)


def _as_channels_last(value: Any) -> Any:
    if not _is_dense_nchw(value):
        return value
    _, channels, height, width = value.shape
    return empty_like(value, value.shape, (height * width * channels, 1, width * channels, channels))


def _can_follow(node: fx.Node) -> bool:
    is_pointwise = node.target is operator.getitem or torch.Tag.pointwise in getattr(node.target, "tags", ())
    results = tree_leaves(node.meta.get("val", 0))
    fits = all(_is_dense_nchw(result) or (is_strided(result) and result.dim() <= 1) for result in results)
    return fits and (is_pointwise or label(node) in _TAKE_ANY_STRIDES)


def _feeding(graph: fx.Graph, convolutions: set[fx.Node]) -> set[fx.Node]:
    """The nodes whose values can reach a convolution or a pooling in channels-last order."""
    found: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if node in convolutions or "pool2d" in label(node) or (node in found and _can_follow(node)):
            found.update(node.all_input_nodes)
    return found


def use_channels_last(graph: fx.Graph, options: Options) -> None:
    convolutions = {*graph.find_nodes(op="call_function", target=aten.convolution.default)}
    # An update in place would miss the copies.
    if not convolutions or updates_in_place(graph):
        return
    eagers: dict[fx.Node, Any] = {}  # the example that each changed node had
    copies: dict[fx.Node, fx.Node] = {}
    feeding = _feeding(graph, convolutions)

    def copy(node: fx.Node, user: fx.Node, order: torch.memory_format, example: Any) -> None:
        if node not in copies:
            with graph.inserting_before(user):
                copies[node] = graph.call_function(aten.clone.default, (node,), {"memory_format": order})
            copies[node].meta = {"val": example, "stack_trace": user.meta.get("stack_trace")}
        user.replace_input_with(node, copies[node])

    for node in list(graph.nodes):
        changed, example = [arg for arg in node.all_input_nodes if arg in eagers], node.meta.get("val", 0)
        starts = node in convolutions and _is_dense_nchw(example) and example.dtype != torch.float64
        # Our convolution reads and writes any order. The library's follows its operands.
        is_ours = starts and bool(find_contraction(node, options))
        starts = starts and (not is_ours or node in feeding or bool(changed))
        for arg in node.all_input_nodes[:2] if starts and not is_ours else ():
            is_needed = arg not in eagers and _is_dense_nchw(value := arg.meta["val"])
            if is_needed and not statically_known_true(value.shape[2] * value.shape[3] == 1):
                copy(arg, node, torch.channels_last, _as_channels_last(value))
        if not starts and not (changed and _can_follow(node)):
            for arg in changed:
                copy(arg, node, torch.contiguous_format, eagers[arg])
        elif any(map(_is_dense_nchw, tree_leaves(example))):
            eagers[node], node.meta["val"] = example, tree_map(_as_channels_last, example)
