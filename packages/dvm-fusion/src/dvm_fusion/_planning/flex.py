"""`flex_attention` as an attention step, with a loop kernel each for its `score_mod` and its `mask_mod`."""

from collections.abc import Sequence
from typing import Any

import torch

from .._ir import loop
from .._ir.contractions import Attention
from .._ir.graph import CONSTANT, INPUT, OUTPUT, Graph, Mod, Node, is_on_host
from .._ir.tensor import Unsupported
from .._lowering.contractions import can_allocate_results, contraction
from .._lowering.flex_mods import FLEX_ATTENTION, MOD_NAMES
from .._lowering.symbols import Symbols
from .._options import Options
from .._scheduling.mods import mod_kernel
from .groups import Contents, Group
from .support import Role, Support


def _without_transposed_blocks(node: Node) -> Node:
    """Only the backward reads those parts of a block mask, and a graph that makes them needs a sort."""
    mask = node.args[4]
    return node.with_argument(4, (*mask[:6], *[None] * len(mask[6:-3]), *mask[-3:]))


def _kernel_of(
    body: Graph, captured: Sequence[Any], options: Options, *, is_mask: bool
) -> tuple[loop.Kernel | None, list[Node], list[Node]]:
    """Lowers a mod to its kernel, the tensors that it captures, and the nodes that it computes."""
    support = Support(body, options)
    for node, role in support.roles.items():
        if role is Role.OTHER and node.op not in (INPUT, CONSTANT, OUTPUT):
            raise Unsupported(f"it calls {node.op}: {support.reasons.get(node, 'not fusible')}")
    fused = [node for node, role in support.roles.items() if role is Role.FUSED]
    contents = Contents(Group(fused, {fused[-1]: None}), support)
    lowered, inputs = contents.lowered(), [*[None] * is_mask, *body.inputs]
    read: dict[Any, Any] = dict(zip(contents.inputs, lowered.inputs, strict=True))
    given = [read.pop(node, None) for node in inputs[:5]]
    kernel = mod_kernel(lowered.outputs[0].node, given, list(read.values()), is_mask=is_mask)
    outside = dict(zip(inputs[5:], captured, strict=True))
    return kernel, [outside.get(node, node) for node in read], fused[:-1]


def _as_attention(call: Node, graph: Graph, options: Options) -> Node:
    """Raises `Unsupported` if it is left to torch, which then holds all scores in memory at once."""
    node = _without_transposed_blocks(call)
    q, k, v, _, (_, _, *blocks, height, width, _), scale, _, *captured = node.args
    if options.cpu_matmul is False or not all(is_on_host(each.type) for each in (q, k, v)):
        raise Unsupported("a library kernel is used")
    if {each.type.dtype for each in (q, k, v)} not in ({torch.float32}, {torch.bfloat16}, {torch.float16}):
        raise Unsupported("its operands are not all float32, bfloat16 or float16")
    if any(each.type.dtype != torch.int32 or each.type.rank > 4 for each in blocks[:4] if each):
        raise Unsupported("its block mask is not made of int32 tensors")
    if 0 not in (picks := graph.picks(call) or {}) or 2 in picks:
        raise Unsupported("its largest scores are used, or its result is not")
    if node.refusal or not can_allocate_results(call, graph, Symbols(graph)):
        raise Unsupported(node.refusal or "its sizes are not known before it runs")
    operands, mods = [q, k, v, None, None, *blocks[:4]], list[Mod | None]()
    arity = len(operands)
    for name, body, tensors in zip(MOD_NAMES, node.bodies, captured, strict=True):
        try:
            kernel, read, nodes = (
                _kernel_of(body, tensors, options, is_mask=name == "mask_mod") if body else (None, [], [])
            )
        except Unsupported as refusal:
            raise Unsupported(f"its {name} is no loop kernel: {refusal}") from None
        mods.append(kernel and Mod(kernel, range(len(operands), len(operands) + len(read)), tuple(nodes)))
        operands += read if kernel else ()
    made = contraction(
        node, Attention(scale, blocks=(height, width)), *operands, mods=tuple(mods), arity=arity
    )
    return made.but(type=made.type[:2])


def lower_flex_attention(graph: Graph, options: Options) -> Graph:
    replacements = {}
    for node in graph.find(FLEX_ATTENTION):
        try:
            replacements[node] = _as_attention(node, graph, options)
        except Unsupported as refusal:
            replacements[node] = _without_transposed_blocks(node).but(refusal=str(refusal))
    return graph.replace(replacements)
