"""Grouping the fusible nodes of a graph, in time linear in its size.

The unfused nodes keep their order, and the stretches between them are *gaps*. Each fused node sinks
to the gap of its first user, and the connected nodes of one gap are a group. A path that leaves a
gap never returns to it, so no group is part of a cycle.
"""

from collections import defaultdict
from typing import Any

from .._ir.graph import COPY_INTO, INPUT, OUTPUT, PICK, Node, TensorType
from .groups import Group
from .support import Role, Support, device_of

# For each node, what must have run before it, with views replaced by the tensors that they view.
Needs = dict[Node, list[Node]]


def _choose_gaps(needs: Needs, support: Support) -> dict[Node, int]:
    """An unfused node ends the gap whose number it gets."""
    nodes, roles, gaps, gap = list(needs), support.roles, {}, 0
    for node in nodes:
        gaps[node] = gap
        gap += roles[node] is Role.OTHER

    first_use: dict[Node, int] = {}
    barrier = gap  # nothing sinks past a mutation
    for node in reversed(nodes):
        if node.mutates:
            barrier = gaps[node]
        elif roles[node] is Role.FUSED and node in first_use:
            gaps[node] = min(first_use[node], barrier)
        if node.op is not OUTPUT:
            for operand in needs[node]:
                first_use[operand] = min(first_use.get(operand, gap), gaps[node])
    for node in nodes:
        if node.op is PICK and roles[node] is Role.FUSED:
            gaps[node] = gaps[node.args[0]]
    _raise_overwrites(needs, support, gaps)
    return gaps


def _raise_overwrites(needs: Needs, support: Support, gaps: dict[Node, int]) -> None:
    """AOTAutograd updates the inputs last. Where a new value is made earlier, it need not wait in memory."""
    roles, floor = support.roles, 0
    read_until: dict[Node, int] = defaultdict(int)
    for node in needs:
        if node.op is COPY_INTO and roles[node] is Role.FUSED:
            destination, value = node.args[:2]
            if isinstance(destination, Node) and isinstance(value, Node) and roles[value] is Role.FUSED:
                gaps[node] = max(gaps[value], read_until[destination], floor)
        after = gaps[node] + (roles[node] is Role.OTHER)
        if roles[node] is Role.OTHER and (node.op is INPUT or node.mutates):
            floor = after
        for operand in needs[node]:
            read_until[operand] = max(read_until[operand], after)


def partition(support: Support) -> list[Node | Group]:
    """The groups and the unfused nodes in running order. Views are left out."""
    roles = support.roles
    nodes = [node for node in support.graph.nodes if roles[node] is not Role.VIEW]
    needs = {node: [*map(support.base, node.operands)] for node in nodes}
    fused = [node for node in nodes if roles[node] is Role.FUSED]
    gaps = _choose_gaps(needs, support)
    overwritten = {node.args[0] for node in fused if node.op is COPY_INTO}

    # Nodes of a gap are connected by what they pass on, and by a tensor that they both read.
    leaders: dict[tuple[int, Node], tuple[int, Node]] = {}

    def leader(key: tuple[int, Node]) -> tuple[int, Node]:
        while (parent := leaders.get(key, key)) != key:
            leaders[key] = leaders.get(parent, parent)
            key = parent
        return key

    for node in fused:
        gap = gaps[node]
        for operand in needs[node]:
            is_local = roles[operand] is Role.FUSED and gaps[operand] == gap
            if (
                is_local
                or operand in overwritten
                or (isinstance(operand.type, TensorType) and operand.type.rank)
            ):
                leaders[leader((gap, node))] = leader((gap, operand))

    by_gap: dict[int, dict[Any, Group]] = defaultdict(lambda: defaultdict(Group))
    group_of = {}
    for node in fused:
        # A device's groups are taken together, so that their kernels can be fused horizontally.
        device = device_of(node.args[0] if node.op is PICK else node)
        group_of[node] = by_gap[gaps[node]][leader((gaps[node], node)) if device == "cpu" else device]
        group_of[node].nodes.append(node)

    order: list[Node | Group] = []
    for node in nodes:
        for operand in needs[node]:
            if operand in group_of and group_of[operand] is not group_of.get(node):
                group_of[operand].outputs[operand] = None
        if roles[node] is Role.OTHER:
            order += [*by_gap[gaps[node]].values(), node]
    return order
