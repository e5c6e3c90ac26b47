"""Grouping the fusible nodes of a graph, in time linear in its size.

The unfused nodes keep their order, and the stretches between them are *gaps*. Each fused node sinks
to the gap of its first user, and the connected nodes of one gap are a group. A path that leaves a
gap never returns to it, so no group is part of a cycle.
"""

import operator
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from .._ir import tensor as ir
from .._ir.contractions import READ_THROUGH
from .._lowering.lower import Lowerer
from .._torch import mutates
from .support import COPY_INTO, Role, Support, device_of, lower_node, traced


@dataclass(eq=False)
class Group:
    nodes: list[fx.Node] = field(default_factory=list)
    outputs: dict[fx.Node, None] = field(default_factory=dict)  # the nodes that others read


def _operands(node: fx.Node, support: Support) -> list[fx.Node]:
    """What must have run before this node, with views replaced by the tensors that they view."""
    args = node.all_input_nodes
    args += [arg.all_input_nodes[0] for arg in args if arg.target in READ_THROUGH]
    return [support.base(arg) for arg in args if support.roles[arg] is not Role.DERIVED]


def _choose_gaps(nodes: list[fx.Node], support: Support) -> dict[fx.Node, int]:
    """An unfused node ends the gap whose number it gets."""
    roles, gaps, gap = support.roles, {}, 0
    for node in nodes:
        gaps[node] = gap
        gap += roles[node] is Role.OTHER

    first_use: dict[fx.Node, int] = {}
    barrier = gap  # nothing sinks past a mutation
    for node in reversed(nodes):
        if mutates(node.target):
            barrier = gaps[node]
        elif roles[node] is Role.FUSED and node in first_use:
            gaps[node] = min(first_use[node], barrier)
        if node.op != "output":
            for operand in _operands(node, support):
                first_use[operand] = min(first_use.get(operand, gap), gaps[node])
    for node in nodes:
        if node.target is operator.getitem and roles[node] is Role.FUSED:
            gaps[node] = gaps[node.all_input_nodes[0]]
    _raise_overwrites(nodes, support, gaps)
    return gaps


def _raise_overwrites(nodes: list[fx.Node], support: Support, gaps: dict[fx.Node, int]) -> None:
    """AOTAutograd updates the inputs last. Where a new value is made earlier, it need not wait in memory."""
    roles, floor = support.roles, 0
    read_until: dict[fx.Node, int] = defaultdict(int)
    for node in nodes:
        if node.target is COPY_INTO and roles[node] is Role.FUSED:
            destination, value = node.args[:2]
            if isinstance(destination, fx.Node) and isinstance(value, fx.Node) and roles[value] is Role.FUSED:
                gaps[node] = max(gaps[value], read_until[destination], floor)
        after = gaps[node] + (roles[node] is Role.OTHER)
        if roles[node] is Role.OTHER and (node.op == "placeholder" or mutates(node.target)):
            floor = after
        for operand in _operands(node, support):
            read_until[operand] = max(read_until[operand], after)


def partition(graph: fx.Graph, support: Support) -> list[fx.Node | Group]:
    """The groups and the unfused nodes in running order. Views and derived numbers are left out."""
    roles = support.roles
    nodes = [node for node in graph.nodes if roles[node] in (Role.FUSED, Role.OTHER)]
    fused = [node for node in nodes if roles[node] is Role.FUSED]
    gaps = _choose_gaps(nodes, support)
    overwritten = {node.args[0] for node in fused if node.target is COPY_INTO}

    # Nodes of a gap are connected by what they pass on, and by a tensor that they both read.
    leaders: dict[tuple[int, fx.Node], tuple[int, fx.Node]] = {}

    def leader(key: tuple[int, fx.Node]) -> tuple[int, fx.Node]:
        while (parent := leaders.get(key, key)) != key:
            leaders[key] = leaders.get(parent, parent)
            key = parent
        return key

    for node in fused:
        gap = gaps[node]
        for operand in _operands(node, support):
            value = operand.meta.get("val")
            is_local = roles[operand] is Role.FUSED and gaps[operand] == gap
            if is_local or operand in overwritten or (isinstance(value, torch.Tensor) and value.dim()):
                leaders[leader((gap, node))] = leader((gap, operand))

    by_gap: dict[int, dict[Any, Group]] = defaultdict(lambda: defaultdict(Group))
    group_of = {}
    for node in fused:
        # A device's groups are taken together, so that their kernels can be stacked.
        device = device_of(node.all_input_nodes[0] if node.target is operator.getitem else node)
        group_of[node] = by_gap[gaps[node]][leader((gaps[node], node)) if device.type == "cpu" else device]
        group_of[node].nodes.append(node)

    order: list[fx.Node | Group] = []
    for node in nodes:
        for operand in _operands(node, support):
            if operand in group_of and group_of[operand] is not group_of.get(node):
                group_of[operand].outputs[operand] = None
        if roles[node] is Role.OTHER:
            order += [*by_gap[gaps[node]].values(), node]
    return order


@dataclass(frozen=True)
class LoweredGroup:
    graph: ir.Graph  # its origins are positions in the group's nodes
    inputs: list[fx.Node]


def label(node: fx.Node) -> str:
    if node.target is operator.getitem or node.target is COPY_INTO:
        return ""
    return str(getattr(node.target, "__name__", "")).partition(".")[0]


def lower_group(group: Group, support: Support) -> LoweredGroup:
    lowerer = Lowerer(device_of(group.nodes[0]))
    values: dict[fx.Node, ir.Operand] = {}
    inputs: dict[fx.Node, ir.Input] = {}

    def tensor_of(node: fx.Node) -> ir.Operand:
        views, source = [], node
        while source not in values and support.roles[source] is Role.VIEW:
            views.append(source)
            source = source.all_input_nodes[0]
        if source not in values:
            example = traced(source)
            values[source] = inputs[source] = ir.placeholder(
                len(inputs), lowerer.shape(example), example.dtype
            )
        for view in reversed(views):
            values[view] = lower_node(lowerer, view, values.__getitem__)
        return values[node]

    origins: dict[ir.Node, int] = {}
    layouts = {}
    outputs = []
    for number, node in enumerate(group.nodes):
        value = values[node] = lower_node(lowerer, node, tensor_of)
        made = [value] if isinstance(value, ir.Node) else [part for part in value or () if part is not None]
        origins.update(dict.fromkeys(ir.in_order(made, known=origins), number))
        if node.target is COPY_INTO:
            outputs.append(ir.Output(value, (), inputs[node.all_input_nodes[0]].position))
        elif isinstance(value, ir.Node) and origins[value] == number:
            layouts[value] = lowerer.sizes(traced(node).stride())
    results = [ir.Output(values[node], lowerer.sizes(traced(node).stride())) for node in group.outputs]
    graph = ir.Graph(
        inputs=tuple(inputs.values()),
        symbols=tuple(sorted(lowerer.symbols, key=str)),
        outputs=(*results, *outputs),
        origins={node: number for node, number in origins.items() if not isinstance(node, ir.Input)},
        labels=tuple(map(label, group.nodes)),
        layouts=layouts,
        device=str(lowerer.device),
    )
    return LoweredGroup(graph, list(inputs))
