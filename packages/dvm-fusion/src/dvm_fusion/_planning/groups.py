"""A group of fused nodes, and its lowering to a tensor graph."""

from dataclasses import dataclass, field
from typing import Any

from .._ir import tensor as ir
from .._ir.graph import COPY_INTO, Node, TensorType
from .._lowering.lower import Lowerer
from .support import Role, Support, device_of


@dataclass(eq=False)
class Group:
    nodes: list[Node] = field(default_factory=list)
    outputs: dict[Node, None] = field(default_factory=dict)  # the nodes that others read


class Contents:
    """All that a group computes and reads. `members` adds the views that its nodes read through, in order."""

    def __init__(self, group: Group, support: Support) -> None:
        self.group, self._support = group, support
        self.inputs: list[Node] = []
        self.members: list[Node] = []
        numbers: dict[Node, int] = {}
        parts: list[Any] = []

        def number(node: Node) -> int:
            if node not in numbers:
                pending = [node]
                while support.roles[pending[-1]] is Role.VIEW and pending[-1].operands[0] not in numbers:
                    pending.append(pending[-1].operands[0])
                for each in reversed(pending):
                    add(each) if support.roles[each] is Role.VIEW else add_input(each)
            return numbers[node]

        def add_input(node: Node) -> None:
            numbers[node] = len(numbers)
            self.inputs.append(node)
            parts.append(node.type)

        def add(node: Node) -> None:
            operands = [number(x) for x in node.operands if isinstance(x.type, TensorType | tuple)]
            numbers[node] = len(numbers)
            self.members.append(node)
            parts.append((support.structures[node], *operands))

        for node in group.nodes:
            add(node)
        # Equal for groups that lower to the same tensor graph, as those of a model's repeated layers do.
        self.structure = tuple(parts), tuple([numbers[node] for node in group.outputs])

    def lowered(self) -> ir.Graph:
        """Its inputs are `inputs`, and its origins are positions among the group's nodes."""
        nodes = self.group.nodes
        lowerer, position = (
            Lowerer(self._support.graph, device_of(nodes[0])),
            {n: at for at, n in enumerate(nodes)},
        )
        inputs = {node: lowerer.placeholder(at, node) for at, node in enumerate(self.inputs)}
        values: dict[Node, Any] = dict(inputs)
        origins: dict[ir.Node, int] = {}
        layouts, updates = {}, []
        for node in self.members:
            value = values[node] = lowerer.lower(node, values.__getitem__)
            if node not in position:
                continue
            made = (
                [value] if isinstance(value, ir.Node) else [part for part in value or () if part is not None]
            )
            origins.update(dict.fromkeys(ir.in_order(made, known=origins), position[node]))
            if node.op is COPY_INTO:
                updates.append(ir.Output(value, (), inputs[node.args[0]].position))
            elif isinstance(value, ir.Node) and origins[value] == position[node]:
                layouts[value] = lowerer.sizes(node.type.strides)
        results = [ir.Output(values[node], lowerer.sizes(node.type.strides)) for node in self.group.outputs]
        return ir.Graph(
            inputs=tuple(inputs.values()),
            symbols=tuple(sorted(lowerer.symbols, key=str)),
            outputs=(*results, *updates),
            origins={node: number for node, number in origins.items() if not isinstance(node, ir.Input)},
            labels=tuple(node.label for node in nodes),
            layouts=layouts,
            device=lowerer.device,
        )
