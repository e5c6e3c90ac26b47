"""Running 2-D convolutions, and the ops between them, on channels-last tensors, which are faster to convolve.

Only the nodes' types change, and with them the strides of what kernels store. Kernels take any strides, so it
does no harm if ATen returns others. Whatever could observe strides gets a copy with eager's.
"""

import functools
from typing import Any

import torch

from .._ir.contractions import Convolution
from .._ir.evaluate import leaves
from .._ir.graph import PICK, Graph, Node, is_on_host, is_strided
from .._ir.sizes import is_contiguous, product

aten = torch.ops.aten
_TAKE_ANY_STRIDES = frozenset(
    """_adaptive_avg_pool2d _native_batch_norm_legit_functional _native_batch_norm_legit_no_training
    avg_pool2d cat constant_pad_nd convolution dequantize_per_tensor quantize_per_tensor
    hardsigmoid hardswish max_pool2d_with_indices mean
    native_batch_norm upsample_bilinear2d upsample_nearest2d""".split()
)


def _is_nchw(kind: Any) -> bool:
    """Whether it is a contiguous batch of images."""
    return is_on_host(kind) and kind.rank == 4 and is_contiguous(kind.shape, kind.strides)


def _as_channels_last(kind: Any) -> Any:
    if isinstance(kind, tuple):
        return tuple(map(_as_channels_last, kind))
    if not _is_nchw(kind):
        return kind
    _, channels, height, width = kind.shape
    return kind.new(kind.shape, (product([height, width, channels]), 1, product([width, channels]), channels))


def _can_follow(node: Node) -> bool:
    """Whether its result may be channels-last because an operand is."""
    is_pointwise = node.op is PICK or torch.Tag.pointwise in getattr(node.op, "tags", ())
    if not is_pointwise and node.label not in _TAKE_ANY_STRIDES:
        return False
    return all(_is_nchw(result) or (is_strided(result) and result.rank <= 1) for result in leaves(node.type))


def _feeding(graph: Graph) -> set[Node]:
    """The nodes whose values can reach a convolution or a pooling in channels-last order."""
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        if node.label == "convolution" or "pool2d" in node.label or (node in found and _can_follow(node)):
            found.update(node.operands)
    return found


def use_channels_last(graph: Graph) -> Graph:
    # An update in place would miss the copies.
    if not graph.find(aten.convolution.default, Convolution) or graph.updates_in_place:
        return graph
    feeding, changed, replacements = _feeding(graph), set[Node](), {}

    @functools.cache
    def copy(node: Node) -> Node:
        """Of a changed node in eager's layout, and of any other in channels-last."""
        if node in changed:
            return Node(
                aten.clone.default,
                (node,),
                node.type,
                {"memory_format": torch.contiguous_format},
                node.source,
            )
        kind = _as_channels_last(node.type)
        return Node(aten.clone.default, (node,), kind, {"memory_format": torch.channels_last}, node.source)

    for node in graph.nodes:
        follows = not changed.isdisjoint(node.operands)
        starts = node.label == "convolution" and _is_nchw(node.type) and node.type.dtype != torch.float64
        made = node
        # Our convolution reads and writes any order. The library's follows its operands.
        if starts and node.operation is not None:
            starts = follows or node in feeding
        elif starts:
            for position, x in enumerate(node.args[:2]):
                if x not in changed and _is_nchw(x.type) and x.type.shape[2:] != (1, 1):
                    made = made.with_argument(position, copy(x))
        if starts or (follows and _can_follow(node)):
            if any(map(_is_nchw, leaves(node.type))):
                changed.add(node)
                replacements[node] = made.but(type=_as_channels_last(node.type))
        elif follows:
            replacements[node] = node.with_operands(lambda x: copy(x) if x in changed else x)
    return graph.replace(replacements)
