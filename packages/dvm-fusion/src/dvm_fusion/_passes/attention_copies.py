"""Dropping the copies around attention, whose kernel reads and writes its heads with any strides."""

import torch

from .._ir.contractions import Attention
from .._ir.graph import OUTPUT, Graph, Node
from .._ir.sizes import product
from .._lowering.views import order_of, permuted, selected
from .attention import RESHAPES, VIEWS

aten = torch.ops.aten


def _before_repeating(node: Node) -> Node | None:
    """Undoes the repeating of key or value heads for each group of queries."""
    chain = [node]
    for ops in (VIEWS, [aten.clone.default], [aten.expand.default]):
        if chain[-1].op not in ops:
            return None
        chain.append(chain[-1].args[0])
    flat, _, grouped, single = chain
    if grouped.type.rank != 5 or single.type.strides[-1] != 1:
        return None
    batch, heads, group, *rest = grouped.type.shape
    if flat.type.shape != (batch, product([heads, group]), *rest) or single.type.shape != (
        batch,
        heads,
        1,
        *rest,
    ):
        return None
    is_unsqueezed = single.op is aten.unsqueeze.default and single.args[1] == 2
    return single.args[0] if is_unsqueezed else selected(single, 2, 0)


def _reading_in_place(graph: Graph, node: Node) -> Node:
    operands = []
    for x in node.args[:3]:
        is_copy = x.op is aten.clone.default and graph.only_user(x) and x.args[0].type.strides[-1] == 1
        operands.append(x.args[0] if is_copy else x)
    keys, values = (_before_repeating(x) if graph.only_user(x) else None for x in operands[1:])
    if keys and values and keys.type.shape[:2] == values.type.shape[:2]:
        operands[1:] = keys, values
    return node.but(args=(*operands, *node.args[3:]))


def _copy_of(graph: Graph, result: Node) -> tuple[Node, list[int]] | None:
    """Finds the copy that only brings the result's heads side by side, and its order of dimensions."""
    last, order = result, list(range(result.type.rank))
    while user := graph.only_user(last):
        if user.op is aten.clone.default:
            is_returned = any(each.op is OUTPUT for each in graph.users[user])  # it must then be no view
            return None if is_returned or last is result else (user, order)
        if user.op not in RESHAPES or user.type.shape != last.type.shape:
            if user.op not in (aten.transpose.int, aten.permute.default):
                return None
            order = [order[dim] for dim in order_of(user) or ()]
        last = user
    return None


def drop_attention_copies(graph: Graph) -> Graph:
    replacements: dict[Node, Node] = {}
    for node in () if graph.updates_in_place else graph.find(Attention):
        has_picks, made = isinstance(node.type, tuple), _reading_in_place(graph, node)
        result = (graph.picks(node) or {})[0] if has_picks else node
        if found := _copy_of(graph, result):
            copy, order = found
            strides = tuple(copy.type.strides[order.index(dim)] for dim in range(len(order)))
            retyped = result.but(type=result.type.new(result.type.shape, strides))
            made = made.but(type=(retyped.type, *made.type[1:]) if has_picks else retyped.type)
            replacements |= {result: retyped, copy: permuted(retyped, order).with_argument(0, result)}
        replacements[node] = made
    return graph.replace(replacements)
