"""Padding and casts that a contraction does as it reads its operand."""

from typing import Any

import torch
from torch import fx

from .._ir import contractions as ir
from .._options import Options
from .._torch import is_strided, statically_known_true
from .contractions import MATMULS, are_numbers, arguments_of, find_contraction
from .editing import erase_unused, insert, updates_in_place
from .support import traced

aten = torch.ops.aten
_REARRANGING = (aten.t.default, aten.transpose.int, aten.permute.default, aten.expand.default)
_FEW_ROWS = 8  # memory bounds such a matmul, whichever instructions multiply


def absorb_padding(graph: fx.Graph, options: Options) -> None:
    """Models pad by hand where the two sides differ, as for TensorFlow's "same" and a causal convolution."""
    pads = graph.find_nodes(op="call_function", target=aten.constant_pad_nd.default)
    for node in pads if pads and not updates_in_place(graph) else ():
        x, widths, value = arguments_of(node).values()
        users = [
            user
            for user in node.users
            if user.target is aten.convolution.default and node not in user.args[1:]
        ]
        if (
            not users
            or len(users) < len(node.users)
            or not all(find_contraction(user, options) for user in users)
        ):
            continue
        is_zero = are_numbers(value, *widths) and value == 0 and min(widths, default=0) >= 0
        if is_zero and len(widths) <= 2 * (traced(x).dim() - 2):
            node.replace_all_uses_with(insert(node, ir.zero_padded, x, widths, example=traced(node)))
            graph.erase_node(node)


def _multiplies_int8(node: fx.Node, options: Options) -> bool:
    """It does so in float32, which for many rows is slower than a processor's own half precision."""
    dtype, rows = traced(node).dtype, traced(node).size(-2)
    if dtype not in (torch.float32, torch.bfloat16, torch.float16) or not options.matmul_dtypes:
        return False
    is_best = dtype in options.matmul_dtypes and not (dtype == torch.bfloat16 and options.multiplies_pairs)
    return is_best or statically_known_true(rows <= _FEW_ROWS)


def absorb_casts(graph: fx.Graph, options: Options) -> None:
    """Of int8 weights. Any other arithmetic on weights becomes a prologue."""
    casts = graph.find_nodes(op="call_function", target=aten._to_copy.default)
    examples = {cast: cast.all_input_nodes[0].meta.get("val") for cast in casts}
    codes = {cast for cast, x in examples.items() if is_strided(x) and x.is_cpu and x.dtype == torch.int8}
    for node in (
        [n for n in graph.nodes if n.target in MATMULS] if codes and not updates_in_place(graph) else ()
    ):
        chain: list[Any] = [node.args[-1]]
        while chain[-1].target in _REARRANGING:
            chain.append(chain[-1].args[0])
        if (
            chain[-1] not in codes
            or not find_contraction(node, options)
            or not _multiplies_int8(node, options)
        ):
            continue
        weights = chain.pop().args[0]
        for view in reversed(chain):
            weights = insert(node, view.target, weights, *view.args[1:])
        wide: Any = node.args[-1]
        cast = insert(node, ir.widened, weights, traced(wide).dtype, example=traced(wide))
        node.update_arg(len(node.args) - 1, cast)
        erase_unused(wide)
