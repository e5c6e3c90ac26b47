"""A group as Python source that calls ATen's operators one by one."""

import math
import operator
from typing import Any

import torch
from torch import fx

from .._fx.partition import Group, LoweredGroup
from .._fx.support import traced
from .._source import Source
from .._torch import SYMBOLIC, expression


def unfused_source(group: Group, lowered: LoweredGroup) -> str:
    """Defines `unfused(*inputs, *symbol_values)`, which returns the outputs. It needs torch and math."""
    names = {node: f"t{number}" for number, node in enumerate(lowered.inputs)}
    source = Source("unfused", [*names.values(), *map(str, lowered.graph.symbols)])

    def literal(value: Any) -> str | None:
        if isinstance(value, fx.Node):
            is_number = isinstance(traced(value), (*SYMBOLIC, int, float))
            return text(traced(value)) if is_number else variable(value)
        if isinstance(value, SYMBOLIC):
            return source.value(expression(value))
        if isinstance(value, float) and not math.isfinite(value):
            return f"float('{value}')"
        if isinstance(value, torch.device):
            return f"torch.device({str(value)!r})"
        return None if isinstance(value, list | tuple) else repr(value)

    def text(value: Any) -> str:
        return source.value(value, literal)

    def variable(node: fx.Node) -> str:
        if node not in names:
            arguments = [
                *map(text, node.args),
                *(f"{key}={text(value)}" for key, value in node.kwargs.items()),
            ]
            is_item = node.target is operator.getitem
            call = (
                "{}[{}]".format(*arguments) if is_item else f"torch.ops.{node.target}({', '.join(arguments)})"
            )
            names[node] = f"v{len(names)}"
            source.line(f"{names[node]} = {call}")
        return names[node]

    for node in group.nodes:
        variable(node)
    source.line(f"return {text(tuple(group.outputs))}")
    return str(source)
