"""PT2E's static graphs: a matmul or a convolution of dequantized bytes multiplies the bytes themselves.

The scales and the bias follow as ordinary arithmetic. That becomes the epilogue, with the activation and the
quantization for the next layer.
"""

import dataclasses
from typing import Any

import torch

from ..._ir import contractions as ir
from ..._ir.graph import Graph, Node
from ..._ir.quantization import integer_convolution, integer_matmul
from ..._ir.sizes import canonical
from ..._ir.tensor import Unsupported
from ..._lowering.contractions import INTEGER_NOTE, absorbing, contraction, with_note
from ..._lowering.promotion import dimension
from ..._lowering.registry import is_view
from ..._lowering.views import cast, copied, order_of, permuted, reshaped
from .arithmetic import dequantizer_of
from .fields import is_static

aten = torch.ops.aten
_LONGEST_K = (2**31 - 1) // 255**2  # so that no sum can overflow
_FEWEST_CHANNELS = 8  # gathering the windows of fewer costs more than int8 saves


def _codes_behind(node: Node) -> tuple[Node, Node] | None:
    """If this is a view of dequantized bytes, the same view of those, and the node that dequantizes them."""
    if dequantizer_of(node):
        return (node.args[0], node) if node.args[0].type.dtype in (torch.int8, torch.uint8) else None
    is_copy = node.op is aten.clone.default
    if (
        not (is_view(node.op) or is_copy)
        or len(node.operands) != 1
        or not (found := _codes_behind(node.args[0]))
    ):
        return None
    (codes, dequantizer), wide = found, node.args[0].type
    kind = dataclasses.replace(node.type, dtype=codes.type.dtype)
    if is_copy:
        return Node(node.op, (codes,), kind, node.kwargs, node.source), dequantizer
    if codes.type.strides != wide.strides or node.type.dtype != wide.dtype:
        return None
    kind = dataclasses.replace(kind, offset=canonical(kind.offset - wide.offset + codes.type.offset))
    return node.with_argument(0, codes).but(type=kind, storage=codes.storage), dequantizer


def _channels_last(x: Node) -> Node:
    rank = x.type.rank
    pixels_first = permuted(x, [0, *range(2, rank), 1])
    is_ready = x.type.strides[1] == 1 or all(size == 1 for size in x.type.shape[2:])
    return x if is_ready else permuted(copied(pixels_first), [0, rank - 1, *range(1, rank - 1)])


def _in_integers(node: Node, inputs: tuple[Node, Node], weights: tuple[Node, Node]) -> Node:
    (x, of_x), (codes, of_codes), bias = inputs, weights, node.args[2]
    operation, is_matmul = node.operation, isinstance(node.operation, ir.Matmul)
    if dequantizer_of(of_x) != "per_tensor" or codes.type.dtype != torch.int8 or not is_static(codes):
        raise Unsupported("its activations have several scales, or its weights are not int8")
    (_, scale, zero_point, *_), (_, scales, zero_points, axis, *_) = of_x.args, of_codes.args
    outputs, limits = codes.type.shape[-1 if is_matmul else 0], torch.iinfo(x.type.dtype)
    if codes.type.numel // outputs > _LONGEST_K or not limits.min <= zero_point <= limits.max:
        raise Unsupported("a sum could overflow int32")
    vector = node.type.new([outputs])
    if dequantizer_of(of_codes) == "per_tensor":
        scales = Node(aten.full.default, ([outputs], scales), vector, {"dtype": torch.float32})
        whole = vector.new([outputs], dtype=torch.int32)
        zero_points = (
            Node(aten.full.default, ([outputs], zero_points), whole, {"dtype": torch.int32})
            if zero_points
            else None
        )
    else:
        b, order = node.args[1], list(range(codes.type.rank))
        order = order if b is of_codes else order_of(b) if b.args[0] is of_codes else None  # type: ignore[assignment]
        if not order or order[-1 if is_matmul else 0] != dimension(axis, len(order)):
            raise Unsupported("its weights' scales are not those of its outputs")
        if zero_points and zero_points.type.dtype.is_floating_point:
            raise Unsupported("its zero points are floats")
        zero_points = zero_points and cast(zero_points, torch.int32)
    settings: tuple[Any, ...] = (zero_point,)
    if not is_matmul:
        if operation.groups > 1 or codes.type.shape[1] < _FEWEST_CHANNELS:
            raise Unsupported(f"it has groups, or fewer than {_FEWEST_CHANNELS} channels")
        x, codes = _channels_last(x), _channels_last(codes)
        settings += tuple(list(pair[4 - x.type.rank :]) for pair in operation.window[:3])
    elif operation != ir.Matmul():
        raise Unsupported("it is scaled")
    kind = node.type.new(node.type.shape, node.type.strides, torch.int32)
    call = Node(
        integer_matmul if is_matmul else integer_convolution,
        (x, codes, zero_points, *settings),
        kind,
        source=node.source,
    )
    operation = operation._replace(zero_point=zero_point)
    sums = contraction(call, operation, x, codes, zero_points, replaces=node.function, note=INTEGER_NOTE)
    by_output = [outputs, *[1] * (0 if is_matmul else node.type.rank - 2)]
    factors = reshaped(Node(aten.mul.Tensor, (scales, scale), vector, source=node.source), by_output)
    result = Node(aten.mul.Tensor, (sums, factors), node.type, source=node.source)
    if bias is None:
        return result
    return Node(
        aten.add.Tensor,
        (result, bias if is_matmul else reshaped(bias, by_output)),
        node.type,
        source=node.source,
    )


def _slides(node: Node) -> bool:
    """Whether it is a pooling or a depthwise convolution, which compute in float32 on a copy of each tile."""
    if not isinstance(node.operation, ir.Convolution):
        return isinstance(node.operation, ir.Pooling)
    is_depthwise = node.operation.groups == node.args[0].type.shape[1] == node.type.shape[1]
    return bool(is_depthwise and not node.operation.is_gradient)


def _dequantizing(node: Node) -> Node:
    dequantizer = node.args[0]
    codes, scale, zero_point, *_ = dequantizer.args
    operation = node.operation._replace(zero_point=zero_point, scale=scale)
    return with_note(
        absorbing(node, 0, codes, dequantizer, operation), "int8 images, dequantized as they are read"
    )


def multiply_in_integers(graph: Graph) -> Graph:
    replacements = {}
    for node in graph.find(ir.Matmul, ir.Convolution, ir.Pooling):
        if _slides(node):
            if dequantizer_of(x := node.args[0]) == "per_tensor" and _codes_behind(x):
                replacements[node] = _dequantizing(node)
        elif (inputs := _codes_behind(node.args[0])) and (weights := _codes_behind(node.args[1])):
            try:
                replacements[node] = _in_integers(node, inputs, weights)
            except Unsupported as reason:
                replacements[node] = with_note(node, f"not in int8: {reason}")
    return graph.replace(replacements)
