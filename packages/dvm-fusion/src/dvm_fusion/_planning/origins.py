"""What a step stands for: the user's lines, the bytes that its ops would move, and those ops unfused."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from .._ir.plan import Binding, External, Origin, Plan, Ref, target_name
from .._torch import SYMBOLIC, expression, hint, tree_leaves
from .planner import UNKNOWN_SIZE, Planner
from .support import source_line, traced


def tensors_at(*nodes: fx.Node) -> list[torch.Tensor]:
    examples = tree_leaves([node.meta.get("val") for node in nodes])
    return [example for example in examples if isinstance(example, torch.Tensor)]


def bytes_touched(node: fx.Node) -> int:
    return bytes_of(node, *node.all_input_nodes)


def bytes_of(*nodes: fx.Node) -> int:
    total = 0
    for tensor in tensors_at(*nodes):
        sizes = (hint(n) for n, step in zip(tensor.shape, tensor.stride(), strict=True) if hint(step) != 0)
        total += math.prod(UNKNOWN_SIZE if size is None else size for size in sizes) * tensor.element_size()
    return total


def _op_name(node: fx.Node) -> str:
    """Tracing wraps an operator that mutates its arguments."""
    name = target_name(node.target)
    return target_name(node.args[0]) if name.startswith("auto_functionalized") else name


def origin_of(name: str, nodes: Sequence[fx.Node], moved: int = 0, unfused: int = 0) -> Origin:
    sources = tuple(dict.fromkeys(filter(None, map(source_line, nodes))))
    return Origin(name, tuple(map(_op_name, nodes)), sources, moved, unfused)


def as_argument(value: Any, of_node: Callable[[fx.Node], Any]) -> Any:
    """An FX node's argument as a call's."""
    if isinstance(value, fx.Node):
        return of_node(value)
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(as_argument(item, of_node) for item in value)
    if isinstance(value, dict):
        return {key: as_argument(item, of_node) for key, item in value.items()}
    return expression(value) if isinstance(value, SYMBOLIC) else value


def unfused_plan(inputs: Sequence[fx.Node], symbols: Sequence[Any], outputs: Sequence[fx.Node]) -> Plan:
    """ATen's calls, one by one. It takes the inputs and then the symbols."""
    planner = Planner([External()] * (len(inputs) + len(symbols)))
    refs = {node: Ref(number) for number, node in enumerate(inputs)}
    needed, pending = set(), list(outputs)
    while pending:
        node = pending.pop()
        if node not in needed and node not in refs and tensors_at(node):
            needed.add(node)
            pending += node.all_input_nodes

    def argument(node: fx.Node) -> Any:
        if node.op == "get_attr" and node not in refs:  # a body
            return operator.attrgetter(str(node.target))(node.graph.owning_module)
        return refs.get(node) or as_argument(traced(node), argument)

    for node in sorted(needed):
        args, kwargs = as_argument((node.args, node.kwargs), argument)
        refs[node] = Ref(planner.call(node.target, *args, kwargs=kwargs))
    bindings = (Binding(symbol, len(inputs) + number) for number, symbol in enumerate(symbols))
    return planner.finish(tuple(refs[node] for node in outputs), bindings)
