"""Tracing flex attention's two functions again, with the dtypes in which our kernel calls them."""

import math
import operator
from typing import Any

import torch
from torch import fx

from .._ir.contractions import LONGEST_FLEX
from .._ir.tensor import Unsupported
from .._torch import SYMBOLIC, is_strided, tree_leaves
from .lower import why_unregistered
from .registry import info_of

FLEX_ATTENTION = torch.ops.higher_order.flex_attention
MOD_NAMES = "score_mod", "mask_mod"

# A bound on the result's magnitude, from those on the operands.
_GROWTH: dict[str, Any] = {
    **dict.fromkeys(("add", "sub", "rsub"), sum),
    "mul": math.prod,
    **dict.fromkeys(
        "abs alias clamp clone div floor_divide maximum minimum neg remainder where".split(), max
    ),
}


def _fits_int32(graph: fx.Graph, bounds: dict[fx.Node, float]) -> bool:
    """Whether positions up to these bounds give eager's results in int32, which is faster than int64."""

    def bound(arg: Any) -> float:
        value = arg.meta.get("val") if isinstance(arg, fx.Node) else arg
        if isinstance(value, torch.Tensor):
            return bounds.get(arg, 0 if value.dtype == torch.bool else 2**31 - 1)
        return abs(value) if isinstance(value, int) else math.inf if isinstance(value, SYMBOLIC) else 0

    for node in graph.nodes:
        if any(arg in bounds for arg in node.all_input_nodes):
            terms = [bound(arg) for arg in tree_leaves(node.args)]
            name = getattr(node.target, "__name__", "").partition(".")[0]
            if getattr(node.meta.get("val"), "dtype", None) == torch.int32 and name not in (
                "index",
                "_to_copy",
            ):
                growth = None if "alpha" in node.kwargs else _GROWTH.get(name)
                terms.append(bounds.setdefault(node, growth(terms) if growth else math.inf))
            if max(terms) >= 2**31:
                return False
    return True


def _retraced(body: fx.Node, q: Any, k: Any, *, is_mask: bool) -> fx.GraphModule | None:
    module: Any = operator.attrgetter(str(body.target))(body.graph.owning_module)
    graph = fx.Graph()
    (returned,) = tree_leaves(graph.graph_copy(module.graph, {}))
    if not isinstance(returned, fx.Node) or not is_strided(value := returned.meta.get("val")) or value.dim():
        raise Unsupported("it returns no 0-dim tensor")
    if is_mask and returned.target is torch.ops.aten.new_ones.default:  # torch's default
        return None
    graph.output(graph.call_function(torch.ops.aten.clone.default, (returned,)))  # it may return an input
    calls = [node for node in graph.nodes if node.op == "call_function"]
    for node in calls:  # other operators may not bear being traced again
        is_number = isinstance(node.meta.get("val"), torch.SymInt)
        if not (is_number or info_of(node.target) or node.target is operator.getitem):
            raise Unsupported(f"it calls {node.target}: {why_unregistered(node.target)}")
    inputs: list[Any] = [None] * is_mask + graph.find_nodes(op="placeholder")
    sizes = (size if type(size) is int else LONGEST_FLEX for size in (*q.shape[:3], k.size(2)))
    fits = _fits_int32(graph, dict(zip(inputs[1:5], sizes, strict=True)))
    with q.fake_mode:
        # Tracing gave the score the queries' dtype, but it is float32 when the function runs.
        for node, dtype in zip(
            inputs, (torch.float32, *[torch.int32 if fits else torch.int64] * 4), strict=False
        ):
            if node:
                node.meta["val"] = q.new_empty((), dtype=dtype)
        for node in calls:
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda arg: arg.meta["val"])
            node.meta["val"] = node.target(*args, **kwargs)
    if is_mask and calls[-1].meta["val"].dtype != torch.bool:
        raise Unsupported("it returns no bool")
    return fx.GraphModule(module, graph)


def retraced_mods(call: fx.Node) -> list[fx.GraphModule | None]:
    """Copies of a call's two functions. The mask is None if it keeps every score."""
    args: Any = call.args
    q, k, mods = args[0].meta["val"], args[1].meta["val"], []
    for name, body in zip(MOD_NAMES, (args[3], args[4][-1]), strict=True):
        try:
            mods.append(_retraced(body, q, k, is_mask=name == "mask_mod"))
        except Unsupported as refusal:
            raise Unsupported(f"its {name} is no loop kernel: {refusal}") from None
    return mods
