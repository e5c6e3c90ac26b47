"""Lowering an update of a part of an input, by way of the op that would read that part."""

from typing import Any, NamedTuple

import torch

from .. import _vm
from .._ir import loop
from .._ir import tensor as ir
from .._ir.graph import COPY_INTO, INPUT, Node
from .._lowering.indexing import indexed
from .._lowering.lower import Lowerer
from .._lowering.promotion import dimension
from .._scheduling.partial_store import update_kernel
from .support import Role, Support

aten = torch.ops.aten


class PartialUpdate(NamedTuple):
    kernel: loop.Kernel
    operands: list[Node]  # the input comes first
    views: list[Node]  # through which it reads and writes those
    symbols: list[Any]


def _part_and_value(node: Node, lowerer: Lowerer, lowered: Any) -> tuple[ir.Node, Node, str]:
    """An expression that reads the part, the part's new value, and `Store.op`."""
    x = lowered(node.args[0])
    if node.function is COPY_INTO:
        return x, node.args[1], ""
    if node.function is aten.index_copy_.default:
        whole, dim, index, value = node.args
        if index.type.rank != 1 or value.type.rank != x.rank:
            raise ir.Unsupported("a 0-dim operand")
        kind = whole.type.new(ir.with_size(x.shape, dimension(dim, x.rank), index.type.shape[0]))
        return lowerer.lower(Node(aten.index_select.default, (whole, dim, index), kind), lowered), value, ""
    _, indices, value, accumulates = node.args
    shape, positions, dims = indexed(x, [index and lowered(index) for index in indices])
    return ir.gather(x, positions, shape, dims, wraps=True), value, "sum" * accumulates


def lower_update(node: Node, support: Support) -> PartialUpdate | None:
    """None if it is left to ATen."""
    lowerer, inputs, views = Lowerer(support.graph, "cpu"), dict[Node, ir.Node](), dict[Node, Any]()

    def lowered(arg: Node) -> Any:
        known = views if support.roles[arg] is Role.VIEW else inputs
        if arg not in known:
            known[arg] = (
                lowerer.lower(arg, lowered) if known is views else lowerer.placeholder(len(inputs), arg)
            )
        return known[arg]

    try:
        part, source, op = _part_and_value(node, lowerer, lowered)
        value = lowered(source)
        if part.dtype != value.dtype or max(each.rank for each in (part, *inputs.values())) > _vm.MAX_AXES:
            return None
        kernel = update_kernel(list(inputs.values()), part, value, op)
    except (ir.Unsupported, ValueError):
        return None
    if next(iter(inputs)).op is not INPUT or support.symbols.unknown(lowerer.symbols, node):
        return None
    return PartialUpdate(kernel, list(inputs), list(views), sorted(lowerer.symbols, key=str))
