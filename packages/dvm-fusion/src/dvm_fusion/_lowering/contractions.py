"""Turning ATen's matmuls, convolutions, pooling, interpolation and attention into contraction nodes."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._ir import contractions as ir
from .._ir.graph import INPUT, Contraction, Graph, Mod, Node, TensorType, is_on_host, tensors_in
from .._ir.plan import target_name
from .._ir.sizes import canonical, exact_quotient
from .matmul import is_loop
from .symbols import Symbols
from .views import transposed

aten = torch.ops.aten
_FEWEST_CHANNELS = 16
INTEGER_NOTE = "int8 times int8, summed in int32"


def are_numbers(*values: Any) -> bool:
    return all(type(value) in (int, float, bool) for value in values)


def contraction(
    call: Node,
    operation: ir.Operation,
    *operands: Node | None,
    mods: tuple[Mod | None, ...] = (None, None),
    arity: int | None = None,
    replaces: Any = None,
    note: str = "",
) -> Node:
    """Makes the contraction that replaces a call. The call becomes its reference.

    `replaces` is the function that the user called, if that is not the call's.
    """
    args = list(operands)
    inputs, unclaimed = [Node(INPUT, (), None) for _ in args], list(operands)

    def input_for(operand: Node) -> Node:
        if operand not in args:
            args.append(operand)
            inputs.append(Node(INPUT, (), None))
        if operand not in unclaimed:
            return inputs[args.index(operand)]
        # A tensor that is given twice gets two inputs, since a later pass may replace only one of them.
        unclaimed[position := unclaimed.index(operand)] = None
        return inputs[position]

    body = call.with_operands(input_for)
    op = Contraction(
        operation, arity or len(operands), replaces or call.op, Graph.of(inputs, [body], body), mods, note
    )
    return Node(op, tuple(args), call.type, source=call.source, storage=call.storage)


def with_note(node: Node, note: str) -> Node:
    return node.but(op=dataclasses.replace(node.op, note=note))


def absorbing(node: Node, position: int, operand: Node, undo: Node, operation: ir.Operation) -> Node:
    """The contraction with another operand, from which `operation` makes the old one as it reads.

    `undo` is the call that does the same in the reference. It gets the new operand as its first argument.
    """
    old = node.op.reference
    inputs = [Node(INPUT, (), None) if at == position else each for at, each in enumerate(old.inputs)]
    made = undo.with_argument(0, inputs[position])
    rebuilt: dict[Node, Node] = {old.inputs[position]: made}
    for each in old.nodes[len(inputs) :]:
        rebuilt[each] = each.with_operands(lambda x: rebuilt.get(x, x))
    op = dataclasses.replace(node.op, operation=operation, reference=Graph((*inputs, *rebuilt.values())))
    return node.with_argument(position, operand).but(op=op)


def _matmul(node: Node, _: Graph) -> Any:
    given, (a, b) = node.named_arguments(), node.args[-2:]
    alpha, beta = given.get("alpha", 1), given.get("beta", 1)
    # BLAS leaves the product out for an alpha of 0, and ATen does so only at times.
    if not are_numbers(alpha, beta) or not alpha or 0 in node.type.shape:
        return None
    if node.op is aten.bmm.default and is_loop(b.type.shape, node.type.dtype):
        return None
    return contraction(
        node, ir.Matmul(alpha, beta or 1), a, b, node.args[0] if len(node.args) == 3 and beta else None
    )


def _integer_matmul(node: Node, _: Graph) -> Any:
    a, b = node.args
    return None if 0 in node.type.shape else contraction(node, ir.Matmul(), a, b, None, note=INTEGER_NOTE)


def window_of(rank: int, *fields: Sequence[Any]) -> ir.Window | None:
    """From the stride, padding, dilation and kernel size, each of which may be given once for all axes."""
    if not all(are_numbers(*field) for field in fields):
        return None
    pairs: Any = zip(fields, (1, 0, 1, 1), strict=True)
    return ir.Window(*((neutral if rank == 1 else field[0], field[-1]) for field, neutral in pairs))


def has_rows_end_to_end(image: TensorType) -> bool:
    """Whether one stride leads from each pixel to the next, so that the result is a matrix of pixels."""
    return (
        image.rank == 3
        or 1 in image.shape[2:]
        or canonical(image.shape[3] * image.strides[3]) == image.strides[2]
    )


def _convolution(node: Node, graph: Graph) -> Any:
    x, filters, bias, stride, padding, dilation, is_transposed, _, groups = node.named_arguments().values()
    _, channels, *kernel_size = filters.type.shape
    if is_transposed or len(kernel_size) > 2 or not are_numbers(groups) or not graph.example(channels):
        return None
    window = window_of(
        len(kernel_size), stride, padding, dilation, kernel_size if are_numbers(*kernel_size) else [0]
    )
    if not window or not has_rows_end_to_end(node.type):
        return None
    return contraction(node, ir.Convolution(window, groups), x, filters, bias)


def is_depthwise(given: dict[str, Any]) -> bool:
    """Whether the convolution with these arguments has one filter for each channel."""
    count, channels, *_ = given["weight"].type.shape
    return not given["transposed"] and (count, channels) == (given["groups"], 1)


def _convolution_backward(node: Node, graph: Graph) -> Any:
    given, picks = node.named_arguments(), graph.picks(node)
    grad, x, filters, _, stride, padding, dilation, _, _, groups, wanted = given.values()
    if not is_depthwise(given) or filters.type.rank > 4 or picks is None or not are_numbers(groups):
        return None
    window = window_of(filters.type.rank - 2, stride, padding, dilation, [0])
    if not window or max(window.stride) > 4 or not all(wanted[at] for at in picks):
        return None
    return contraction(node, ir.DepthwiseBackward(window), grad, x, filters)


def _pooled(node: Node, graph: Graph) -> TensorType | None:
    """The type of a pooling's values, if ours can give them. It gives no indices."""
    picks = (graph.picks(node) or {}) if isinstance(node.type, tuple) else {0: node}
    fits = picks.keys() == {0} and picks[0].type.rank == 4 and has_rows_end_to_end(picks[0].type)
    return picks[0].type if fits else None


def _as_pooling(node: Node, operation: ir.Pooling) -> Node:
    made = contraction(node, operation, node.args[0])
    return made if operation.averages else made.but(type=made.type[:1])


def _described_pooling(node: Node) -> ir.Pooling | None:
    """From the arguments of a pooling or of its backward."""
    given, averages = node.named_arguments(), node.label.startswith("avg")
    kernel_size, divisor = given["kernel_size"], given.get("divisor_override") or 0
    fields = given["stride"] or kernel_size, given["padding"], given.get("dilation", [1]), kernel_size
    window = window_of(2, *(field if isinstance(field, Sequence) else [field] for field in fields))
    if not window or not are_numbers(divisor):
        return None
    return ir.Pooling(window, averages, given.get("count_include_pad", False), divisor)


def _pooling(node: Node, graph: Graph) -> Any:
    operation = _described_pooling(node)
    return _as_pooling(node, operation) if operation and _pooled(node, graph) else None


def _average_backward(node: Node, graph: Graph) -> Any:
    """A lane takes a channel, so a few channels are left to ATen."""
    forward, result = _described_pooling(node), _pooled(node, graph)
    if not forward or not result or (graph.example(result.shape[1]) or 0) < _FEWEST_CHANNELS:
        return None
    return contraction(
        node, ir.AverageBackward(forward.window, forward.counts_padding, forward.divisor), node.args[0]
    )


def _adaptive_pooling(node: Node, graph: Graph) -> Any:
    """Where the result's sizes divide the image's, the windows are all alike, and it is a plain pooling."""
    if not (result := _pooled(node, graph)):
        return None
    size: Any = tuple(map(exact_quotient, node.args[0].type.shape[2:], result.shape[2:]))
    averages = node.op is aten._adaptive_avg_pool2d.default
    if not are_numbers(*size) or 0 in size:
        is_filled = graph.example(result.numel) and graph.example(node.args[0].type.numel)
        return contraction(node, ir.AdaptiveAverage(), node.args[0]) if averages and is_filled else None
    return _as_pooling(node, ir.Pooling(ir.Window(size, (0, 0), (1, 1), size), averages))


def _interpolation(node: Node, _: Graph) -> Any:
    x, _size, aligns_corners, *given = node.named_arguments().values()
    scales: Any = (0, *(scale or 0 for scale in given))[-2:]
    if not are_numbers(aligns_corners, *scales) or not has_rows_end_to_end(node.type):
        return None
    return contraction(node, ir.Interpolation("cubic" in node.label, aligns_corners, scales), x)


def _flash_attention(node: Node, graph: Graph) -> Any:
    given, is_backward = node.named_arguments(), "backward" in node.label
    q, k, v, bias, scale = (given[name] for name in ("query", "key", "value", "attn_mask", "scale"))
    if given["dropout_p"] or graph.picks(node) is None or not are_numbers(scale or 0, given["is_causal"]):
        return None
    if not graph.example(q.type.numel if is_backward else q.type.shape[-1]):
        return None
    if (bias and not bias.type.dtype.is_floating_point) or not (
        is_backward or 0 in (graph.picks(node) or ())
    ):
        return None
    if not is_backward:
        return contraction(node, ir.Attention(scale, is_causal=given["is_causal"]), q, k, v, bias, None)
    saved = given["out"], given["logsumexp"], given["grad_out"]
    return contraction(node, ir.AttentionBackward(scale, given["is_causal"]), q, k, v, bias, *saved)


def _grouped(result: TensorType, a: Node, b: Node, ends: Node, source: str) -> Node:
    return contraction(
        Node(ir.grouped_matmul, (a, b, ends), result, source=source), ir.GroupedMatmul(), a, b, ends
    )


def _grouped_matmul(node: Node, graph: Graph) -> Any:
    given = node.named_arguments()
    a, b, ends, *others = given.values()
    if not ends or a.type.rank != 2:
        return None
    if "backward" not in node.label:
        is_plain = not given.get("bias") and node.type.dtype == a.type.dtype
        return _grouped(node.type, a, b, ends, node.source) if is_plain else None
    if graph.picks(node) is None:
        return None
    factors = (others[0], transposed(b)), (transposed(a), others[0])
    return tuple(
        _grouped(result, *pair, ends, node.source) for result, pair in zip(node.type, factors, strict=True)
    )


# By name, because transformers defines its two only once it is imported. A lowering that gives None leaves
# the call.
_LOWERINGS: dict[str, Callable[[Node, Graph], Any]] = {
    **{f"aten.{name}.default": _matmul for name in ("mm", "bmm", "addmm", "baddbmm")},
    "aten._int_mm.default": _integer_matmul,
    "aten.convolution.default": _convolution,
    "aten.convolution_backward.default": _convolution_backward,
    "aten.max_pool2d_with_indices.default": _pooling,
    "aten.avg_pool2d.default": _pooling,
    "aten.avg_pool2d_backward.default": _average_backward,
    "aten._adaptive_avg_pool2d.default": _adaptive_pooling,
    "aten.adaptive_max_pool2d.default": _adaptive_pooling,
    **{f"aten.upsample_{name}.default": _interpolation for name in ("linear1d", "bilinear2d", "bicubic2d")},
    "aten._scaled_dot_product_flash_attention_for_cpu.default": _flash_attention,
    "aten._scaled_dot_product_flash_attention_for_cpu_backward.default": _flash_attention,
    "aten._grouped_mm.default": _grouped_matmul,
    "transformers.grouped_mm_fallback.default": _grouped_matmul,
    "transformers.grouped_mm_fallback_backward.default": _grouped_matmul,
}


# The pass for quantized weights takes these.
PACKED_MATMULS = aten._weight_int8pack_mm.default, aten._weight_int4pack_mm_for_cpu.default


def is_contraction(op: Any) -> bool:
    return target_name(op) in _LOWERINGS or op in PACKED_MATMULS


def can_allocate_results(node: Node, graph: Graph, symbols: Symbols) -> bool:
    """Whether their layouts are known before the node runs, and no two elements share memory."""
    results = tensors_in(node.type)
    numbers = [number for result in results for number in (*result.shape, *result.strides)]
    return bool(results) and not symbols.unknown(numbers, node) and not any(map(graph.may_overlap, results))


def lower_contractions(graph: Graph, is_supported: Callable[[Node], bool]) -> Graph:
    """`is_supported` says whether the host has a step for a contraction. The others stay calls of ATen."""
    replacements, symbols = {}, None
    for op in graph.ops:
        lowering = _LOWERINGS.get(target_name(op))
        for node in graph.find(op) if lowering else ():
            assert lowering
            symbols = symbols or Symbols(graph)
            kinds = [operand.type for operand in node.operands]
            if not all(map(is_on_host, kinds)) or not can_allocate_results(node, graph, symbols):
                continue
            made = lowering(node, graph)
            if made and all(map(is_supported, made if isinstance(made, tuple) else [made])):
                replacements[node] = made
    return graph.replace(replacements)
