"""Planning a graph: its groups become kernels, and every other node a contraction, an update or a call."""

import logging
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .._ir.constants import constants_of
from .._ir.contractions import name_of, result_count
from .._ir.evaluate import symbols_in
from .._ir.graph import (
    CONSTANT,
    COPY_INTO,
    INPUT,
    OUTPUT,
    PICK,
    Graph,
    Mod,
    Node,
    Update,
    is_on_host,
    map_nodes,
    pick,
    tensors_in,
)
from .._ir.names import kernel_name
from .._ir.plan import (
    LIBRARY_MATMULS,
    Binding,
    Buffer,
    Contraction,
    External,
    Launch,
    Layout,
    Origin,
    Plan,
    Ref,
    Region,
    target_name,
)
from .._ir.sizes import canonical
from .._options import Options
from .._targets.ascend.capturing import why_not_captured
from .._targets.host.contractions import is_left_to_library
from .groups import Contents, Group
from .origins import bytes_of, origin_of, sources_of, unfused_plan, unfused_plan_of
from .partial_updates import PartialUpdate, lower_update
from .partition import partition
from .planner import Planner, Scheduled
from .support import Role, Support

log = logging.getLogger("dvm_fusion")

# Known to return new tensors and to keep nothing. A schema is no proof of that: see `_unsafe_view`.
_BORROWING = frozenset(
    """_adaptive_avg_pool2d _adaptive_avg_pool2d_backward _scaled_dot_product_flash_attention_for_cpu
    _scaled_dot_product_flash_attention_for_cpu_backward addmm avg_pool2d avg_pool2d_backward baddbmm bmm
    convolution convolution_backward cumprod cumsum embedding_dense_backward index_add index_copy index_put
    max_pool2d_with_indices max_pool2d_with_indices_backward mm mv native_group_norm_backward renorm scatter
    scatter_add sort topk upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest2d
    upsample_trilinear3d""".split()
)


def _borrows(node: Node) -> bool:
    if getattr(node.op, "namespace", "") != "aten" or node.label not in _BORROWING or node.mutates:
        return False
    return all(map(is_on_host, tensors_in([each.type for each in (node, *node.operands)])))


class _PlannedGroup(NamedTuple):
    """What all groups of one structure share."""

    scheduled: Scheduled
    origins: list[tuple[Origin, list[int]]]  # each kernel's, with the positions of the nodes that it computes


class GraphPlanner:
    def __init__(self, graph: Graph, options: Options, plan_body: Callable[[Graph], Plan]) -> None:
        """`plan_body` plans the graphs that this one's control flow calls."""
        self.graph, self.options, self.plan_body = graph, options, plan_body
        self.support = support = Support(graph, options)
        self.planner = Planner(
            (External(self.layout(node)) for node in graph.inputs), options.backend, graph.examples
        )
        self.values = {node: number for number, node in enumerate(graph.inputs)}
        self.strided_views: dict[Node, int | None] = {}
        self.bodies: dict[Graph, Plan] = {}
        self.groups: dict[Any, _PlannedGroup] = {}
        self.regions: list[Region] = []
        self.has_devices = not all(
            x.is_cpu for x in tensors_in([x.type for x in (*graph.inputs, *graph.output.operands)])
        )
        updates = [node for node in graph.nodes if node.mutates]
        self.mutable = {support.base(each) for node in updates for each in (node, *node.operands)}

    def layout(self, node: Node) -> Layout | None:
        kind = node.type
        if not is_on_host(kind) or self.support.symbols.unknown(
            (*kind.shape, *kind.strides), node, after=True
        ):
            return None
        return Layout(kind.dtype, kind.shape, kind.strides)

    def strided_view(self, view: Node) -> int | None:
        """A whole chain of views as strides into its base, which costs no call of ATen."""
        base = self.support.base(view)
        value, layout = self.planner.values[self.values[base]], self.layout(view)
        if not layout or not value.layout or layout.dtype != value.layout.dtype or view.type.is_negated:
            return None
        # The runner copies a base that lacks the traced strides, which these would not survive.
        if isinstance(value, External) and (base in self.mutable or self.graph.may_overlap(base.type)):
            return None
        offset = canonical(view.type.offset - base.type.offset)
        return (
            None
            if self.support.symbols.unknown([offset], view)
            else self.planner.view(self.values[base], layout, offset)
        )

    def argument(self, node: Node, *, is_output: bool = False) -> Ref:
        """The node's value. An output must be a view that autograd knows, so ATen makes that one."""
        if self.support.roles[node] is Role.VIEW and not is_output:
            if node not in self.strided_views:
                self.strided_views[node] = self.strided_view(node)
            if (value := self.strided_views[node]) is not None:
                return Ref(value)
        chain = [node]
        while chain[-1] not in self.values:
            chain.append(chain[-1].operands[0])
        for view in reversed(chain[:-1]):
            args, kwargs = map_nodes((view.args[1:], view.kwargs), self.argument)
            # An NPU's operators do not always give the traced strides, and a view may then be impossible.
            may_copy = view.op is torch.ops.aten.view.default and not view.type.is_cpu
            self.values[view] = self.planner.call(
                torch.ops.aten.reshape.default if may_copy else view.op,
                Ref(self.values[view.operands[0]]),
                *args,
                kwargs=kwargs,
            )
        return Ref(self.values[node])

    def plan_group(self, contents: Contents) -> _PlannedGroup:
        scheduled = self.planner.schedule(contents.lowered())
        graph, nodes, counted, origins = scheduled.graph, contents.group.nodes, set[int](), []
        for origin, computed in scheduled.kernels:
            positions = sorted({graph.origins[node] for node in computed if node in graph.origins})
            positions = [at for at in positions if graph.labels[at]]
            unfused = sum(
                bytes_of(self.graph, (nodes[at], *nodes[at].operands))
                for at in positions
                if at not in counted
            )
            counted.update(positions)
            moved = origin.bytes_moved
            origins.append(
                (
                    origin_of(
                        origin.name, [nodes[at] for at in positions], moved, unfused if positions else moved
                    ),
                    positions,
                )
            )
        return _PlannedGroup(scheduled, origins)

    def add_group(self, group: Group) -> None:
        contents, start = Contents(group, self.support), len(self.planner.steps)
        if (planned := self.groups.get(contents.structure)) is None:
            planned = self.groups[contents.structure] = self.plan_group(contents)
        graph, operands = planned.scheduled.graph, [self.values[node] for node in contents.inputs]
        origins = [
            origin._replace(sources=sources_of(group.nodes[at] for at in own))
            for origin, own in planned.origins
        ]
        copies, unfused = [node for node in group.nodes if node.op is COPY_INTO], None
        if graph.device != "cpu" or self.options.check:
            unfused = unfused_plan(
                contents.inputs, graph.symbols, contents.members, [*group.outputs, *copies]
            )
        strides = [node.type.strides for node in contents.inputs]
        results = self.planner.add_kernels(
            planned.scheduled, operands, origins, strides=strides, unfused=unfused
        )
        self.values.update(zip(group.outputs, results, strict=True))
        if self.options.check and unfused:
            outputs = tuple(map(self.argument, [*group.outputs, *(copy.args[0] for copy in copies)]))
            origin = origin_of(kernel_name(self.options.backend, graph.labels), group.nodes)
            inputs = (*map(Ref, operands), *graph.symbols)
            self.regions.append(Region(start, len(self.planner.steps), inputs, outputs, unfused, origin))

    def launch_of(self, mod: Mod, arguments: Sequence[Any]) -> Launch:
        name = kernel_name(self.options.backend, (node.label for node in mod.nodes))
        return Launch(mod.kernel, tuple(arguments[at] for at in mod.operands), origin_of(name, mod.nodes))

    def add_contraction(self, node: Node) -> None:
        op, operation, picks = node.op, node.operation, self.graph.picks(node) or {}
        needed = max([op.arity, *(mod.operands.stop for mod in op.mods if mod)])
        arguments = [
            x and self.argument(x).value for x in node.args[: None if self.options.check else needed]
        ]
        results = [picks.get(at) for at in range(len(node.type))] if isinstance(node.type, tuple) else [node]
        self.values.update(
            {
                x: self.planner.add(Buffer(Layout(x.type.dtype, x.type.shape, x.type.strides)))
                for x in results
                if x
            }
        )
        results += [None] * (result_count(operation) - len(results))
        is_theirs = is_left_to_library(node, self.options)
        library = LIBRARY_MATMULS[node.type.rank, node.args[2] is not None] if is_theirs else ""
        name = f"aten::{node.label}" if is_theirs else f"dvm::{name_of(operation)}"
        moved = bytes_of(self.graph, (node, *node.operands))
        step = Contraction(
            operation,
            tuple(arguments[: op.arity]),
            tuple(self.values[x] if x else None for x in results),
            tuple(x.type.dtype if x else torch.float32 for x in (*node.args[: op.arity], *results)),
            origin_of(name, [node], moved, moved)._replace(note=op.note),
            library,
            mods=tuple(mod and self.launch_of(mod, arguments) for mod in op.mods),
        )
        self.planner.steps.append(step)
        if self.options.check:
            self.add_region_of(node, step, arguments)

    def add_region_of(self, node: Node, step: Contraction, arguments: Sequence[Any]) -> None:
        body: Graph = node.op.reference
        calls, whole = [each for each in body.nodes[:-1] if each.op is not INPUT], body.output.args[0]
        picked = (
            [pick(whole, at) for at, value in enumerate(step.results) if value is not None]
            if isinstance(whole.type, tuple)
            else []
        )
        symbols = symbols_in([(call.args, call.kwargs) for call in calls])
        given = {x: Ref(value) for x, value in zip(body.inputs, arguments, strict=True) if body.users[x]}
        reference = unfused_plan(list(given), symbols, [*calls, *picked], picked or [whole])
        outputs, end = (
            tuple(Ref(value) for value in step.results if value is not None),
            len(self.planner.steps),
        )
        origin = origin_of(kernel_name(self.options.backend, [node.label]), [node])
        self.regions.append(Region(end - 1, end, (*given.values(), *symbols), outputs, reference, origin))

    def add_update(self, node: Node, update: PartialUpdate) -> None:
        start, moved = len(self.planner.steps), 2 * bytes_of(self.graph, update.operands[1:])
        origin = origin_of(kernel_name(self.options.backend, [node.label or "copy"]), [node], moved, moved)
        operands = tuple(self.values[each] for each in update.operands)
        self.planner.steps.append(Launch(update.kernel, operands, origin))
        self.support.roles[node] = Role.FUSED
        del self.support.reasons[node]
        if self.options.check:
            reference = unfused_plan(
                update.operands, update.symbols, [*update.views, node], update.operands[:1]
            )
            arguments = (*map(Ref, operands), *update.symbols)
            self.regions.append(Region(start, start + 1, arguments, arguments[:1], reference, origin))

    def with_planned_bodies(self, node: Node) -> tuple[Any, ...]:
        def planned(body: Graph) -> Plan:
            if node.op is constants_of:
                return unfused_plan_of(body)
            return self.bodies.get(body) or self.bodies.setdefault(body, self.plan_body(body))

        return tuple(planned(arg) if isinstance(arg, Graph) else arg for arg in node.args)

    def add_call(self, node: Node) -> None:
        borrows, layout, reason = _borrows(node), self.layout(node), self.support.reasons.get(node, "")
        is_new = borrows or (node.op is PICK and bool(node.operands) and _borrows(node.operands[0]))
        result = External(layout, is_new and layout is not None and self.support.is_unshared(node))
        args, kwargs = map_nodes((self.with_planned_bodies(node), node.kwargs), self.argument)
        notes: dict[str, Any] = {"origin": origin_of(node.label, [node]), "reason": reason} if reason else {}
        if self.has_devices:
            notes["uncaptured"] = why_not_captured(node)
        self.values[node] = self.planner.call(
            node.function, *args, kwargs=kwargs, result=result, borrows=borrows, **notes
        )

    def add_node(self, node: Node) -> None:
        if node in self.values or node.op is OUTPUT:  # an input, or one of a contraction's results
            return
        if node.operation is not None:
            self.add_contraction(node)
        elif isinstance(node.op, Update) and (update := lower_update(node, self.support)):
            self.add_update(node, update)
        elif node.op is CONSTANT:
            self.values[node] = self.planner.call(operator.getitem, node.args, 0)
        else:
            self.add_call(node)

    def run(self) -> Plan:
        support = self.support
        for item in partition(support):
            self.add_group(item) if isinstance(item, Group) else self.add_node(item)
        for node, reason in support.reasons.items():
            log.debug("%s runs in ATen: %s", node.function, reason)
        outputs = map_nodes(self.graph.output.args[0], lambda node: self.argument(node, is_output=True))
        found = support.symbols.bindings.items()
        bindings = [Binding(s, self.values[at], m, dim) for s, (at, m, dim) in found if at in self.values]
        fused = [
            target_name(n.function) for n, role in support.roles.items() if role is Role.FUSED and n.label
        ]
        fused += [op for body in self.bodies.values() for op in body.fused_ops]
        return self.planner.finish(outputs, bindings, fused_ops=tuple(fused), regions=tuple(self.regions))
