"""Lowering an update of a part of an input, by way of the op that would read that part."""

from typing import Any, NamedTuple

import torch
from torch import fx

from .. import _vm
from .._ir import loop
from .._ir import tensor as ir
from .._lowering.lower import Lowerer
from .._scheduling.updates import update_kernel
from .support import COPY_INTO, Role, Support, lower_node, traced

aten = torch.ops.aten


class Update(NamedTuple):
    kernel: loop.Kernel
    operands: list[fx.Node]  # the input comes first
    symbols: list[Any]


def _read_and_value(node: fx.Node) -> tuple[Any, tuple[Any, ...], fx.Node, str]:
    """The op that reads the part, with its arguments, the part's new value, and `Store.op`."""
    args: Any = node.args
    if node.target is COPY_INTO:
        return aten.alias.default, args[:1], args[1], ""
    if node.target is aten.index_copy_.default:
        if traced(args[2]).dim() != 1 or traced(args[3]).dim() != traced(args[0]).dim():
            raise ir.Unsupported("a 0-dim operand")
        return aten.index_select.default, args[:3], args[3], ""
    x, indices, values, accumulates = args
    if any(traced(index).element_size() == 1 for index in indices if index):
        raise ir.Unsupported("it takes a mask")
    return aten.index.Tensor, (x, indices), values, "sum" * accumulates


def lower_update(node: fx.Node, support: Support) -> Update | None:
    """None if it is left to ATen."""
    lowerer, inputs = Lowerer(torch.device("cpu")), dict[fx.Node, ir.Node]()

    def lowered(arg: fx.Node) -> Any:
        if not isinstance(example := traced(arg), torch.Tensor):
            return example
        if support.roles[arg] is Role.VIEW:
            return lower_node(lowerer, arg, lowered)
        if arg not in inputs:
            inputs[arg] = ir.placeholder(len(inputs), lowerer.shape(example), example.dtype)
        return inputs[arg]

    try:
        read, args, source, op = _read_and_value(node)
        examples, nodes = (fx.map_arg(args, each) for each in (traced, lowered))
        with examples[0].fake_mode:
            example = read(*examples)
        part, value = lowerer.call(read, (examples, {}), (nodes, {}), example), lowered(source)
        if part.dtype != value.dtype or max(each.rank for each in (part, *inputs.values())) > _vm.MAX_AXES:
            return None
        kernel = update_kernel(list(inputs.values()), part, value, op)
    except (ir.Unsupported, ValueError):
        return None
    is_direct = next(iter(inputs)).op == "placeholder" and not support.symbols.unknown(lowerer.symbols, node)
    return Update(kernel, list(inputs), sorted(lowerer.symbols, key=str)) if is_direct else None
