"""Moving padding and casts into the contraction that reads their result."""

import torch

from .._ir import contractions as ir
from .._ir.graph import Graph, Node, is_on_host
from .._lowering.contractions import absorbing, are_numbers, with_note
from .._lowering.views import expanded, order_of, permuted
from .._options import Options
from .quantized.weights import is_worth_decoding

aten = torch.ops.aten


def _with_padding(convolution: Node, pad: Node) -> Node:
    """Only the padding before the image is a setting. That after it follows from the result's size."""
    x, widths, *_ = pad.args
    left, top = [*widths[::2], 0, 0][:2]
    window = convolution.operation.window
    window = window._replace(padding=(window.padding[0] + top, window.padding[1] + left))
    return absorbing(convolution, 0, x, pad, convolution.operation._replace(window=window))


def absorb_padding(graph: Graph) -> Graph:
    """Models pad by hand where the two sides differ, as for TensorFlow's "same" and a causal convolution."""
    replacements = {}
    for pad in () if graph.updates_in_place else graph.find(aten.constant_pad_nd.default):
        x, widths, value = pad.named_arguments().values()
        is_zero = are_numbers(value, *widths) and value == 0 and min(widths, default=0) >= 0
        is_spatial = len(widths) <= 2 * (x.type.rank - 2)
        users = graph.users[pad]
        if (
            is_zero
            and is_spatial
            and all(isinstance(u.operation, ir.Convolution) and pad not in u.args[1:] for u in users)
            and not any(u.operation.zero_point or u.operation.is_gradient for u in users)
        ):
            replacements.update({user: _with_padding(user, pad) for user in users})
    return graph.replace(replacements)


def _int8_behind(weights: Node) -> Node | None:
    """If these are int8 values that were cast and rearranged, those values in the same arrangement."""
    if weights.op is aten._to_copy.default:
        codes: Node = weights.args[0]
        return codes if is_on_host(codes.type) and codes.type.dtype == torch.int8 else None
    order = order_of(weights) if weights.operands and is_on_host(weights.type) else None
    if (order is None and weights.op is not aten.expand.default) or not (
        inner := _int8_behind(weights.args[0])
    ):
        return None
    return expanded(inner, weights.type.shape) if order is None else permuted(inner, order)


def absorb_casts(graph: Graph, options: Options) -> Graph:
    """Lets matmuls read int8 weights as they are, whatever their sizes and strides."""
    replacements = {}
    for node in () if graph.updates_in_place else graph.find(ir.Matmul):
        is_wanted = is_worth_decoding(node, options) and not node.operation.quantization
        if is_wanted and (codes := _int8_behind(wide := node.args[1])):
            cast = Node(aten._to_copy.default, (codes,), wide.type, {"dtype": wide.type.dtype})
            replacements[node] = with_note(absorbing(node, 1, codes, cast, node.operation), "int8 weights")
    return graph.replace(replacements)
