"""`flex_attention` as an attention step, with a loop kernel each for its `score_mod` and its `mask_mod`."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from .._ir.contractions import LONGEST_FLEX, Attention
from .._ir.tensor import Unsupported
from .._options import Options
from .._scheduling.mods import mod_kernel
from .._torch import SYMBOLIC, is_strided, tree_leaves
from .contractions import Found, Mod, picked
from .editing import erase_unused, insert, retrace
from .partition import Group, label, lower_group
from .support import Role, Support, traced

FLEX_ATTENTION = torch.ops.higher_order.flex_attention

# A bound on the result's magnitude, from those on the operands.
_GROWTH: dict[str, Any] = {
    **dict.fromkeys(("add", "sub", "rsub"), sum),
    "mul": math.prod,
    **dict.fromkeys(
        "abs alias clamp clone div floor_divide maximum minimum neg remainder where".split(), max
    ),
}


def drop_transposed_blocks(graph: fx.Graph) -> None:
    """Only the backward reads those parts of a block mask, and a graph that makes them needs a sort."""
    for node in graph.find_nodes(op="call_function", target=FLEX_ATTENTION):
        mask: Any = node.args[4]
        node.update_arg(4, (*mask[:6], *[None] * len(mask[6:-3]), *mask[-3:]))
        for unread in mask[6:-3]:
            if isinstance(unread, fx.Node):
                erase_unused(unread)


def _fits_int32(graph: fx.Graph, bounds: dict[fx.Node, float]) -> bool:
    """Eager's positions are int64. Where that changes nothing, int32 is several times faster."""

    def bound(arg: Any) -> float:
        value = arg.meta.get("val") if isinstance(arg, fx.Node) else arg
        if isinstance(value, torch.Tensor):
            return bounds.get(arg, 0 if value.dtype == torch.bool else 2**31 - 1)
        return abs(value) if isinstance(value, int) else math.inf if isinstance(value, SYMBOLIC) else 0

    for node in graph.nodes:
        if any(arg in bounds for arg in node.all_input_nodes):
            terms = [bound(arg) for arg in tree_leaves(node.args)]
            is_narrow = getattr(node.meta.get("val"), "dtype", None) == torch.int32
            if is_narrow and label(node) not in ("index", "_to_copy"):
                growth = None if "alpha" in node.kwargs else _GROWTH.get(label(node))
                terms.append(bounds.setdefault(node, growth(terms) if growth else math.inf))
            if max(terms) >= 2**31:
                return False
    return True


def _fused_nodes(graph: fx.Graph, options: Options) -> tuple[list[fx.Node], Support]:
    support = Support(graph, options)
    for node, role in support.roles.items():
        if role is Role.OTHER and node.op == "call_function":
            raise Unsupported(f"it calls {node.target}: {support.reasons.get(node, 'not fusible')}")
    return [node for node, role in support.roles.items() if role is Role.FUSED], support


def _mod(
    body: fx.Node, captured: Sequence[Any], call: fx.Node, options: Options, *, is_mask: bool
) -> Mod | None:
    module: Any = operator.attrgetter(str(body.target))(call.graph.owning_module)
    graph, (q, k) = fx.Graph(), map(traced, call.args[:2])  # type: ignore[arg-type]
    (returned,) = tree_leaves(graph.graph_copy(module.graph, {}))
    if (
        not isinstance(returned, fx.Node)
        or not is_strided(returned.meta.get("val"))
        or traced(returned).dim()
    ):
        raise Unsupported("it returns no 0-dim tensor")
    if is_mask and returned.target is torch.ops.aten.new_ones.default:  # torch's default
        return None
    result = insert(graph.output(returned), torch.ops.aten.clone.default, returned)
    _fused_nodes(graph, options)  # other operators may not bear being traced again
    inputs: list[Any] = [None] * is_mask + graph.find_nodes(op="placeholder")
    sources: dict[fx.Node, Any] = dict(zip(inputs[5:], captured, strict=True))
    sources |= {node: getattr(module, str(node.target)) for node in graph.find_nodes(op="get_attr")}
    sizes = (size if type(size) is int else LONGEST_FLEX for size in (*q.shape[:3], k.size(2)))
    index_dtype = (
        torch.int32 if _fits_int32(graph, dict(zip(inputs[1:5], sizes, strict=True))) else torch.int64
    )
    # Tracing gave the score the queries' dtype, but it is float32 when the function runs.
    with q.fake_mode:
        for node, dtype in zip(inputs, (torch.float32, *[index_dtype] * 4), strict=False):
            if node:
                node.meta["val"] = q.new_empty((), dtype=dtype)
    for node in graph.nodes:
        if node.op == "call_function":
            retrace(node, q.fake_mode)
    if is_mask and traced(result).dtype != torch.bool:
        raise Unsupported("it returns no bool")
    nodes, support = _fused_nodes(graph, options)
    lowered = lower_group(Group(nodes, {result: None}), support)
    read = dict(zip(lowered.inputs, lowered.graph.inputs, strict=True))
    given = [read.pop(node, None) for node in inputs[:5]]
    kernel = mod_kernel(lowered.graph.outputs[0].node, given, list(read.values()), is_mask=is_mask)
    return kernel and Mod(kernel, [sources[node] for node in read], nodes[:-1])


def find_flex_attention(node: fx.Node, options: Options) -> Found:
    """Raises Unsupported if it is left to torch, which then holds all scores in memory at once."""
    args: Any = node.args
    q, k, v, score_mod, (_, _, *blocks, height, width, mask_mod), scale, _, *captured = args
    examples = [traced(each) for each in (q, k, v)]
    if options.cpu_matmul is False or not all(is_strided(each) and each.is_cpu for each in examples):
        raise Unsupported("a library kernel is used")
    if {each.dtype for each in examples} not in ({torch.float32}, {torch.bfloat16}, {torch.float16}):
        raise Unsupported("its operands are not all float32, bfloat16 or float16")
    if any(traced(each).dtype != torch.int32 or traced(each).dim() > 4 for each in blocks[:4] if each):
        raise Unsupported("its block mask is not made of int32 tensors")
    *results, maxima = picked(node, 3) or (None, None, None)
    if not results[0] or (maxima and maxima.users):
        raise Unsupported("its largest scores are used, or its result is not")
    mods = []
    for name, body, buffers in zip(("score_mod", "mask_mod"), (score_mod, mask_mod), captured, strict=True):
        try:
            mods.append(_mod(body, buffers, node, options, is_mask=body is mask_mod))
        except Unsupported as refusal:
            raise Unsupported(f"its {name} is no loop kernel: {refusal}") from None
    # These become constants, and a symbol among them gets a guard.
    scale, height, width = fx.map_arg((scale, height, width), traced)
    operation = Attention(float(scale), blocks=(int(height), int(width)))
    return Found(operation, (q, k, v, None, None, *blocks[:4]), tuple(results), mods=tuple(mods))
