"""Running 2-D convolutions, and the ops between them, on channels-last tensors, which are faster to convolve.

Only the nodes' types change, and with them the strides of what kernels store. Kernels take any strides, so it
does no harm if ATen returns others. Whatever could observe strides gets a copy with eager's. A backward takes
its saved tensors with any strides, as it takes the results of ATen.
"""

import functools
from typing import Any

import torch

from .._ir.contractions import Convolution, DepthwiseBackward, FilterGradient
from .._ir.evaluate import leaves
from .._ir.graph import INPUT, PICK, Graph, Node, TensorType, is_on_host, is_strided, pick
from .._ir.sizes import channels_last_strides, is_contiguous

aten = torch.ops.aten
_TAKE_ANY_STRIDES = frozenset(
    """_adaptive_avg_pool2d _adaptive_avg_pool2d_backward _native_batch_norm_legit_functional
    _native_batch_norm_legit_no_training _unsafe_index adaptive_max_pool2d avg_pool2d avg_pool2d_backward
    cat constant_pad_nd convolution dequantize_per_tensor hardsigmoid hardsigmoid_backward hardswish
    hardswish_backward hardtanh_backward leaky_relu_backward max_pool2d_with_indices
    max_pool2d_with_indices_backward mean native_batch_norm native_batch_norm_backward native_group_norm
    quantize_per_tensor sum upsample_bicubic2d upsample_bilinear2d upsample_bilinear2d_backward
    upsample_nearest2d upsample_nearest2d_backward""".split()
)


_SLOW_ON_PLANES = (aten.max_pool2d_with_indices.default, aten.adaptive_max_pool2d.default)
_FEWEST_CHANNELS = 16  # that fill the vectors of those ops' channels-last kernels


def _is_nchw(kind: Any) -> bool:
    """Whether it is a contiguous batch of images."""
    return is_on_host(kind) and kind.rank == 4 and is_contiguous(kind.shape, kind.strides)


def _as_channels_last(kind: Any) -> Any:
    if isinstance(kind, tuple):
        return tuple(map(_as_channels_last, kind))
    return kind.new(kind.shape, channels_last_strides(kind.shape)) if _is_nchw(kind) else kind


def _copy(node: Node, kind: TensorType) -> Node:
    order = torch.contiguous_format if _is_nchw(kind) else torch.channels_last
    return Node(aten.clone.default, (node,), kind, {"memory_format": order}, node.source)


def _can_follow(node: Node) -> bool:
    """Whether its result may be channels-last because an operand is."""
    is_pointwise = node.op is PICK or torch.Tag.pointwise in getattr(node.op, "tags", ())
    if not is_pointwise and node.label not in _TAKE_ANY_STRIDES:
        return False
    results = (result for result in leaves(node.type) if result is not None)
    return all(_is_nchw(result) or (is_strided(result) and result.rank <= 2) for result in results)


def trains_faster_in_channels_last(graph: Graph) -> bool:
    """The backwards of a depthwise convolution and of a group norm are faster on planes.

    Under `fuse`, autograd holds the saved tensors with eager's strides, so each would need a copy.
    """
    convolutions = graph.find(Convolution, FilterGradient)
    others = graph.find(
        aten.convolution.default,
        aten.convolution_backward.default,
        DepthwiseBackward,
        aten.native_group_norm.default,
        aten.native_group_norm_backward.default,
    )
    is_whole = "saved" in graph.output.kwargs
    return is_whole and not others and all(node.operation.groups == 1 for node in convolutions)


def _feeding(graph: Graph) -> set[Node]:
    """The nodes whose values can reach a convolution or a pooling in channels-last order."""
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        if (
            node.label.startswith("convolution")
            or "pool2d" in node.label
            or (node in found and _can_follow(node))
        ):
            found.update(node.operands)
    return found


def use_channels_last(graph: Graph) -> Graph:
    # An update in place would miss the copies.
    if not graph.find(aten.convolution.default, Convolution, FilterGradient) or graph.updates_in_place:
        return graph
    feeding, changed, replacements = _feeding(graph), set[Node](), {}

    @functools.cache
    def copy(node: Node) -> Node:
        """Of a changed node in eager's layout, and of any other in channels-last."""
        return _copy(node, node.type if node in changed else _as_channels_last(node.type))

    is_backward, observed = bool(graph.find(FilterGradient)), set[Node]()
    for node in graph.nodes[:-1]:
        follows = not changed.isdisjoint(node.operands)
        # The forward has probably saved its images as channels-last.
        if is_backward and node in feeding and _can_follow(node):
            follows |= any(x.op is INPUT and _is_nchw(x.type) for x in node.operands)
        # The gradient of an input is one of our convolutions too, under its own label.
        convolves = node.label == "convolution" or isinstance(node.operation, Convolution)
        starts = convolves and _is_nchw(node.type) and node.type.dtype != torch.float64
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
        elif follows and not isinstance(node.operation, Convolution | FilterGradient):
            observed.update(node.operands)
            replacements[node] = node.with_operands(lambda x: copy(x) if x in changed else x)
    # What is only saved for the backward stays as it is, unless that may repeat an op which observes strides.
    outputs, saved = graph.output.args[0], graph.output.kwargs.get("saved", 0)
    kept = set(outputs[-saved:]).difference(outputs[:-saved], observed) if saved else set()
    replacements[graph.output] = graph.output.with_operands(
        lambda x: copy(x) if x in changed and x not in kept else x
    )
    return graph.replace(replacements)


def pool_in_channels_last(graph: Graph) -> Graph:
    """ATen finds the places of maxima faster in a channels-last copy than in planes."""
    replacements = {}
    for node in () if graph.updates_in_place else graph.find(*_SLOW_ON_PLANES):
        x = node.args[0]
        is_planar = graph.picks(node) is not None and all(map(_is_nchw, (x.type, *node.type)))
        if is_planar and (graph.example(x.type.shape[1]) or 0) >= _FEWEST_CHANNELS:
            made = node.with_argument(0, _copy(x, _as_channels_last(x.type))).but(
                type=_as_channels_last(node.type)
            )
            replacements[node] = tuple(_copy(pick(made, at), kind) for at, kind in enumerate(node.type))
    return graph.replace(replacements)
