"""Planning an ATen graph: its groups become kernels, and every other node a contraction or a call."""

import functools
import logging
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from .._ir import tensor as ir
from .._ir.contractions import READ_THROUGH, name_of
from .._ir.names import kernel_name
from .._ir.plan import Binding, Buffer, Contraction, External, Launch, Layout, Origin, Plan, Ref, Region
from .._ir.sizes import canonical
from .._lowering.lower import traced_size
from .._options import Options
from .._torch import hint, is_strided, mutates
from .contractions import Found, Mod, find_contraction
from .flex import FLEX_ATTENTION, find_flex_attention
from .in_place import UPDATES_PART
from .origins import as_argument, bytes_of, bytes_touched, origin_of, tensors_at, unfused_plan
from .partition import Group, label, lower_group, partition
from .planner import Planner
from .support import COPY_INTO, Role, Support, may_overlap, traced
from .updates import Update, lower_update

log = logging.getLogger("dvm_fusion")
aten = torch.ops.aten

# Those that only call their bodies. Others, such as flex_attention, trace or transform them.
_CONTROL_FLOW = frozenset("cond while_loop while_loop_stack_output invoke_subgraph scan map_impl".split())
# Known to return new tensors and to keep nothing. A schema is no proof of that: see `_unsafe_view`.
_BORROWING = frozenset(
    """_adaptive_avg_pool2d _adaptive_avg_pool2d_backward _scaled_dot_product_flash_attention_for_cpu
    _scaled_dot_product_flash_attention_for_cpu_backward addmm avg_pool2d avg_pool2d_backward baddbmm bmm
    convolution convolution_backward cumprod cumsum embedding_dense_backward index_add index_copy index_put
    max_pool2d_with_indices max_pool2d_with_indices_backward mm mv native_group_norm_backward renorm scatter
    scatter_add sort topk upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest2d
    upsample_trilinear3d""".split()
)


def _borrows(node: fx.Node) -> bool:
    is_known = getattr(node.target, "namespace", "") == "aten" and label(node) in _BORROWING
    tensors = tensors_at(node, *node.all_input_nodes) if is_known else ()
    return is_known and not mutates(node.target) and all(is_strided(t) and t.is_cpu for t in tensors)


def _unfused(group: Group, inputs: Sequence[fx.Node], symbols: Sequence[Any]) -> Plan:
    """It returns the group's results, and then the inputs that it has updated."""
    return unfused_plan(inputs, symbols, [*group.outputs, *(n for n in group.nodes if n.target is COPY_INTO)])


class GraphPlanner:
    def __init__(self, module: fx.GraphModule, options: Options, plan_body: Callable[..., Plan]) -> None:
        """`plan_body` plans the graphs that this one's control flow calls."""
        self.module, self.options, self.plan_body = module, options, plan_body
        self.support = support = Support(module.graph, options)
        inputs = module.graph.find_nodes(op="placeholder")
        self.planner = Planner((External(self.layout(node)) for node in inputs), options.backend)
        for symbol, (node, method, dim) in support.symbols.bindings.items():
            if (example := hint(getattr(traced(node), method)(dim) if method else traced(node))) is not None:
                self.planner.examples[symbol] = example
        self.values = {node: number for number, node in enumerate(inputs)}
        self.strided_views: dict[fx.Node, int | None] = {}
        self.bodies: dict[fx.GraphModule, Plan] = {}
        self.regions: list[Region] = []
        self.absorbed: set[fx.Node] = set()  # those that pick a contraction's results
        updates = [node for node in module.graph.nodes if mutates(node.target)]
        self.mutable = {support.base(each) for node in updates for each in (node, *node.all_input_nodes)}

    def layout(self, node: fx.Node, known_before: fx.Node | None = None) -> Layout | None:
        example = node.meta.get("val")
        if not is_strided(example) or not example.is_cpu:
            return None
        if not self.support.symbols.known_for([*example.shape, *example.stride()], known_before or node.next):
            return None
        shape, strides = (tuple(map(traced_size, each)) for each in (example.shape, example.stride()))
        return Layout(example.dtype, shape, strides)

    def strided_view(self, view: fx.Node) -> int | None:
        """A whole chain of views as strides into its base, which costs no call of ATen."""
        base = self.support.base(view)
        value, layout = self.planner.values[self.values[base]], self.layout(view)
        if not layout or not value.layout or layout.dtype != value.layout.dtype or traced(view).is_neg():
            return None
        # The runner copies a base that lacks the traced strides, which these would not survive.
        if isinstance(value, External) and (base in self.mutable or may_overlap(traced(base))):
            return None
        ours, theirs = (traced_size(traced(node).storage_offset()) for node in (view, base))
        offset = canonical(ours - theirs)
        if self.support.symbols.unknown(getattr(offset, "free_symbols", ()), view):
            return None
        return self.planner.view(self.values[base], layout, offset)

    def argument(self, node: fx.Node, *, is_output: bool = False) -> Any:
        """An output must be a view that autograd knows, so ATen makes that one."""
        role = self.support.roles[node]
        if role is Role.DERIVED:
            return traced_size(traced(node))
        if role is Role.VIEW and not is_output:
            if node not in self.strided_views:
                self.strided_views[node] = self.strided_view(node)
            if (value := self.strided_views[node]) is not None:
                return Ref(value)
        if node.op == "get_attr" and node not in self.values:
            return self.attribute(node)
        chain = [node]
        while chain[-1] not in self.values:
            chain.append(chain[-1].all_input_nodes[0])
        for view in reversed(chain[:-1]):
            args, kwargs = as_argument((view.args[1:], view.kwargs), self.argument)
            source = Ref(self.values[view.all_input_nodes[0]])
            self.values[view] = self.planner.call(view.target, source, *args, kwargs=kwargs)
        return Ref(self.values[node])

    def operand(self, node: fx.Node) -> int:
        """A kernel's operand. One that a contraction was to read through has not been computed yet."""
        return self.values[node] if node in self.values else int(self.argument(node).value)

    def attribute(self, node: fx.Node) -> Any:
        value = operator.attrgetter(str(node.target))(self.module)
        if not isinstance(value, fx.GraphModule) or not _CONTROL_FLOW.issuperset(map(label, node.users)):
            return value
        if value not in self.bodies:
            self.bodies[value] = self.plan_body(value)
        return self.bodies[value]

    def add_region(self, start: int, group: Group, inputs: list[fx.Node], symbols: Sequence[Any]) -> None:
        copies = [node for node in group.nodes if node.target is COPY_INTO]
        outputs = tuple(map(self.argument, [*group.outputs, *(copy.all_input_nodes[0] for copy in copies)]))
        reference = _unfused(group, inputs, symbols)
        origin = origin_of(kernel_name(self.options.backend, map(label, group.nodes)), group.nodes)
        arguments = (*map(self.argument, inputs), *symbols)
        self.regions.append(Region(start, len(self.planner.steps), arguments, outputs, reference, origin))

    def add_group(self, group: Group) -> None:
        lowered, counted = lower_group(group, self.support), set()
        graph, operands = lowered.graph, [self.operand(node) for node in lowered.inputs]

        start = len(self.planner.steps)

        def describe(origin: Origin, computed: Sequence[ir.Node]) -> Origin:
            numbers = sorted({graph.origins[node] for node in computed if node in graph.origins})
            nodes = [group.nodes[number] for number in numbers if graph.labels[number]]
            unfused = sum(bytes_touched(node) for node in nodes if node not in counted)
            counted.update(nodes)
            return origin_of(origin.name, nodes, origin.bytes_moved, unfused if nodes else origin.bytes_moved)

        strides = [tuple(map(traced_size, traced(node).stride())) for node in lowered.inputs]
        unfused = None if graph.device == "cpu" else _unfused(group, lowered.inputs, graph.symbols)
        results = self.planner.compute(graph, operands, describe, strides=strides, unfused=unfused)
        self.values.update(zip(group.outputs, results, strict=True))
        if self.options.check:
            self.add_region(start, group, lowered.inputs, graph.symbols)

    def constant(self, tensor: torch.Tensor) -> int:
        return self.planner.call(operator.getitem, (tensor,), 0)

    def launch_of(self, mod: Mod) -> Launch:
        operands = (
            self.argument(x).value if isinstance(x, fx.Node) else self.constant(x) for x in mod.captured
        )
        name = kernel_name(self.options.backend, filter(None, map(label, mod.nodes)))
        return Launch(mod.kernel, tuple(operands), origin_of(name, mod.nodes))

    def find_contraction(self, node: fx.Node) -> Found | None:
        if node.target is not FLEX_ATTENTION:
            return find_contraction(node, self.options)
        try:
            return find_flex_attention(node, self.options)
        except ir.Unsupported as refusal:
            self.support.reasons[node] = str(refusal)
            return None

    def add_contraction(self, node: fx.Node, found: Found) -> bool:
        """False if the sizes of a result are not known before it runs."""
        results = {result: self.layout(result, node) for result in found.results if result}
        buffers = {result: Buffer(layout) for result, layout in results.items() if layout}
        if len(buffers) < len(results):
            return False
        for each in node.all_input_nodes if self.options.check else ():
            self.argument(each)  # the check reads them before the step
        arguments = tuple(self.argument(each).value if each else None for each in found.arguments)
        self.values.update({result: self.planner.add(buffer) for result, buffer in buffers.items()})
        self.absorbed.update(user for user in node.users if user.target is operator.getitem)
        name = f"aten::{label(node)}" if found.reason else f"dvm::{name_of(found.operation)}"
        step = Contraction(
            found.operation,
            arguments,
            tuple(self.values[each] if each else None for each in found.results),
            tuple(
                traced(each).dtype if each else torch.float32 for each in (*found.arguments, *found.results)
            ),
            origin_of(name, [node], moved := bytes_touched(node), moved),
            found.library,
            found.reason,
            mods=tuple(mod and self.launch_of(mod) for mod in found.mods),
        )
        self.planner.steps.append(step)
        if self.options.check:
            group = Group([node], dict.fromkeys(results))
            self.add_region(
                len(self.planner.steps) - 1, group, [n for n in node.all_input_nodes if "val" in n.meta], ()
            )
        return True

    def add_update(self, node: fx.Node, update: Update) -> None:
        start, moved = len(self.planner.steps), 2 * bytes_of(*update.operands[1:])
        origin = origin_of(kernel_name(self.options.backend, [label(node) or "copy"]), [node], moved, moved)
        operands = tuple(self.operand(each) for each in update.operands)
        self.planner.steps.append(Launch(update.kernel, operands, origin))
        self.support.roles[node] = Role.FUSED
        del self.support.reasons[node]
        if self.options.check:
            reference = replace(unfused_plan(update.operands, update.symbols, [node]), outputs=(Ref(0),))
            arguments = (*map(Ref, operands), *update.symbols)
            self.regions.append(Region(start, start + 1, arguments, arguments[:1], reference, origin))

    def add_call(self, node: fx.Node) -> None:
        borrows, layout, reason = _borrows(node), self.layout(node), self.support.reasons.get(node, "")
        is_new = borrows or (node.target is operator.getitem and _borrows(node.all_input_nodes[0]))
        result = External(layout, is_new and layout is not None and self.support.is_unshared(node))
        args, kwargs = as_argument((node.args, node.kwargs), self.argument)
        notes = {"origin": origin_of(label(node), [node]), "reason": reason} if reason else {}
        call = self.planner.call(node.target, *args, kwargs=kwargs, result=result, borrows=borrows, **notes)
        self.values[node] = call

    def add_node(self, node: fx.Node) -> None:
        if node in self.absorbed or node.target in READ_THROUGH:
            return
        if (found := self.find_contraction(node)) and self.add_contraction(node, found):
            return
        if node.meta.get(UPDATES_PART) and (update := lower_update(node, self.support)):
            self.add_update(node, update)
        elif node.op == "call_function":
            self.add_call(node)
        elif node.op == "get_attr" and isinstance(constant := self.attribute(node), torch.Tensor):
            self.values[node] = self.constant(constant)

    def run(self) -> Plan:
        graph, support = self.module.graph, self.support
        for item in partition(graph, support):
            self.add_group(item) if isinstance(item, Group) else self.add_node(item)
        for node, reason in support.reasons.items():
            log.debug("%s runs in ATen: %s", node.target, reason)
        outputs = as_argument(graph.output_node().args[0], functools.partial(self.argument, is_output=True))
        found = support.symbols.bindings.items()
        bindings = [Binding(s, self.values[at], m, dim) for s, (at, m, dim) in found if at in self.values]
        fused = [str(n.target) for n, role in support.roles.items() if role is Role.FUSED and label(n)]
        fused += [op for body in self.bodies.values() for op in body.fused_ops]
        return self.planner.finish(outputs, bindings, fused_ops=tuple(fused), regions=tuple(self.regions))
