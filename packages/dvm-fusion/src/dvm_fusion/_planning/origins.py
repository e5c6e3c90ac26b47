"""What a step stands for: the user's lines, the bytes that its ops would move, and those ops unfused."""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from .._ir.graph import CONSTANT, Graph, Node, TensorType, map_nodes, tensors_in
from .._ir.plan import Binding, External, Origin, Plan, Ref, target_name
from .planner import UNKNOWN_SIZE, Planner


def bytes_of(graph: Graph, nodes: Iterable[Node]) -> int:
    """What reading or writing each node's results once moves, for the sizes that tracing saw."""
    total = 0
    for tensor in (tensor for node in dict.fromkeys(nodes) for tensor in tensors_in(node.type)):
        sizes = (
            graph.example(n) for n, stride in zip(tensor.shape, tensor.strides, strict=True) if stride != 0
        )
        total += math.prod(UNKNOWN_SIZE if size is None else size for size in sizes) * tensor.dtype.itemsize
    return total


def _op_name(node: Node) -> str:
    name = target_name(node.function)
    is_wrapped = name.startswith(
        "auto_functionalized"
    )  # as tracing wraps an operator that mutates its arguments
    return target_name(node.args[0]) if is_wrapped else name


def sources_of(nodes: Iterable[Node]) -> tuple[str, ...]:
    return tuple(dict.fromkeys([node.source for node in nodes if node.source]))


def origin_of(name: str, nodes: Sequence[Node], moved: int = 0, unfused: int = 0) -> Origin:
    return Origin(name, tuple(map(_op_name, nodes)), sources_of(nodes), moved, unfused)


def unfused_plan(
    inputs: Sequence[Node], symbols: Sequence[Any], nodes: Iterable[Node], outputs: Sequence[Node]
) -> Plan:
    """A plan that calls each node's function in turn. It takes the inputs, and then the symbols."""
    planner = Planner([External()] * (len(inputs) + len(symbols)))
    refs = {node: Ref(number) for number, node in enumerate(inputs)}

    def argument(node: Node) -> Any:
        return refs[node] if node in refs or isinstance(node.type, TensorType | tuple) else node.type

    for node in nodes:
        args, kwargs = map_nodes((node.args, node.kwargs), argument)
        function, args = (operator.getitem, (args, 0)) if node.op is CONSTANT else (node.function, args)
        refs[node] = Ref(planner.call(function, *args, kwargs=kwargs))
    bindings = (Binding(symbol, len(inputs) + number) for number, symbol in enumerate(symbols))
    return planner.finish(tuple(refs[node] for node in outputs), bindings)


def unfused_plan_of(graph: Graph) -> Plan:
    """For a graph without symbols."""
    return unfused_plan(graph.inputs, (), graph.nodes[len(graph.inputs) : -1], graph.output.args[0])
