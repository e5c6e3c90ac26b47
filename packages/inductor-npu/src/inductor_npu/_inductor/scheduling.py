"""The scheduling backend: which of Inductor's loops fuse, and the kernel that each group becomes."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch._inductor import config
from torch._inductor.codegen.common import BackendFeature
from torch._inductor.scheduler import BaseScheduling, FusedSchedulerNode, SchedulerNode
from torch._inductor.virtualized import V
from torch.utils._ordered_set import OrderedSet
from torch.utils._pytree import tree_leaves

from dvm_fusion._extension import SplitAxis, axes_taken, kernel_name, loop, shared_space, sizes, source_line

from .._spec import KernelSpec, Operand
from .admission import active_pass
from .debugging import write_debug_files
from .handler import KernelHandler, memory_dtype


def _sizes(values: Sequence[Any]) -> sizes.Shape:
    return tuple(sizes.canonical(V.graph.sizevars.simplify(sympy.sympify(value))) for value in values)


def _own_axes(node: SchedulerNode) -> list[loop.Axis]:
    ranges = zip(node.get_ranges(), (False, True), strict=True)
    return [loop.Axis(size, reduced) for part, reduced in ranges for size in _sizes(part) if size != 1]


def _space(nodes: Sequence[SchedulerNode]) -> list[loop.Axis] | None:
    space: list[loop.Axis] | None = []
    for node in sorted(nodes, key=lambda node: not node.is_reduction()):
        space = None if space is None else shared_space(space, _own_axes(node))
    return space


class _Buffers:
    """A kernel's tensors. Inductor also asks it, as `V.kernel`, to overwrite inputs that are dead."""

    def __init__(self) -> None:
        self.args = self
        self.inplace_update_buffers: dict[str, str] = {}  # filled in by Inductor
        self.removed_buffers: OrderedSet[str] = OrderedSet()
        self.inplaced_to_remove: OrderedSet[str] = OrderedSet()
        self._successors: dict[str, str] = {}

    def make_inplace(self, input_name: str, output_name: str) -> None:
        self._successors[input_name] = output_name

    def variable(self, name: str) -> str:
        """The wrapper's name for a buffer's memory when the kernel is called."""
        name = V.graph.scheduler.mutation_real_name.get(name, name)
        while name in self._successors:
            name = self._successors[name]
        return str(name)


def _build(
    nodes: Sequence[SchedulerNode], axes: list[loop.Axis], buffers: _Buffers
) -> tuple[loop.Kernel, list[str]]:
    builder = loop.Builder(axes)
    tensors: dict[str, int] = {}

    def argument(name: str) -> int | None:
        if name in V.graph.removed_buffers:
            return None
        variable = buffers.variable(name)
        if variable not in tensors:
            tensors[variable] = builder.tensor(memory_dtype(variable), None)
        return tensors[variable]

    handler = KernelHandler(builder, argument)
    for number, node in enumerate(nodes):
        own, ranges = _own_axes(node), node.get_ranges()
        variables = [
            [
                sympy.Symbol(f"loop{number}_{part}_{n}", integer=True, nonnegative=True)
                for n in range(len(extents))
            ]
            for part, extents in enumerate(ranges)
        ]
        index = handler.space.index_over(axes_taken(axes, own), _sizes([*ranges[0], *ranges[1]]))
        handler.variables.update(zip([*variables[0], *variables[1]], index, strict=True))
        handler.has_reduced_ranges = any(axis.reduced for axis in own)
        with V.set_ops_handler(handler):
            node._body(*variables)
    return builder.finish(), list(tensors)


def _operand(variable: str) -> Operand:
    buffer = V.graph.try_get_buffer(variable)
    assert buffer is not None
    return Operand(_sizes(buffer.get_size()), _sizes(buffer.get_stride()))


class NpuScheduling(BaseScheduling):
    def __init__(self, scheduler: Any) -> None:
        super().__init__(scheduler)
        self._defined: dict[str, str] = {}  # each kernel's variable in the wrapper, by its JSON

    def get_backend_features(self, device: torch.device) -> OrderedSet[BackendFeature]:
        return OrderedSet([BackendFeature.INPLACE_BUFFERS, BackendFeature.REDUCE_TO_SINGLE_ELEMENT])

    def group_fn(self, sizes: Sequence[Sequence[sympy.Expr]]) -> Any:
        return tuple(V.graph.sizevars.simplify(sympy.prod(part, sympy.S.One)) for part in sizes)

    def can_fuse_horizontal(self, node1: Any, node2: Any) -> bool:
        nodes = [*node1.get_nodes(), *node2.get_nodes()]
        return all(type(node) is SchedulerNode for node in nodes) and _space(nodes) is not None

    # Inductor has already matched each read with its write, along the loops that they share.
    can_fuse_vertical = can_fuse_horizontal

    def fuse(self, node1: Any, node2: Any) -> FusedSchedulerNode:
        return FusedSchedulerNode.fuse(node1, node2)

    def codegen_node(self, node: Any) -> None:
        nodes, buffers = node.get_nodes(), _Buffers()
        assert self.scheduler is not None
        group = OrderedSet(each.get_name() for each in nodes)
        for name in node.get_buffer_names():
            if self.scheduler.can_buffer_be_removed_through_fusion(name, group):
                V.graph.removed_buffers.add(name)
        with V.set_kernel_handler(buffers):
            for each in nodes:
                each.decide_inplace_update()
                each.mark_run()
            axes = _space(nodes)
            assert axes is not None
            while True:
                try:
                    kernel, variables = _build(nodes, axes, buffers)
                    break
                except SplitAxis as split:
                    axes = split.applied_to(axes)
        self._call(self._spec(nodes, kernel, variables), variables)
        self.scheduler.free_buffers()

    def _spec(self, nodes: Sequence[Any], kernel: loop.Kernel, variables: Sequence[str]) -> KernelSpec:
        found = {
            origin for node in nodes for origin in node.node.get_origins() if "inductor_npu_op" in origin.meta
        }
        origins = sorted(found)  # in the graph's order
        operands = tuple(map(_operand, variables))
        expressions = (leaf for leaf in tree_leaves((kernel, operands)) if isinstance(leaf, sympy.Basic))
        symbols = sorted({symbol for expr in expressions for symbol in expr.free_symbols}, key=str)
        name = kernel_name("inductor_npu", [origin.meta["inductor_npu_op"] for origin in origins])
        sources = tuple(dict.fromkeys(filter(None, map(source_line, origins))))
        admission = active_pass()
        assert admission is not None
        return KernelSpec(name, kernel, operands, tuple(symbols), sources, admission.options)

    def _call(self, spec: KernelSpec, variables: Sequence[str]) -> None:
        wrapper, text = V.graph.wrapper_code, spec.to_json()
        if text not in self._defined:
            self._defined[text] = name = f"{spec.name}_{wrapper.next_kernel_suffix()}"
            if len(self._defined) == 1:  # after Inductor's own definition of the second
                wrapper.header.writeline("from inductor_npu._runtime import TieredKernel, assert_size_stride")
            wrapper.define_kernel(name, f"TieredKernel({text!r})", gpu=False)
            if config.trace.enabled:
                write_debug_files(name, spec)
        for symbol in spec.symbols:
            wrapper.ensure_size_computed(symbol)
        tensors = [
            name if tensor.dtype == V.graph.get_dtype(name) else f"{name}.view({tensor.dtype})"
            for name, tensor in zip(variables, spec.kernel.tensors, strict=True)
        ]
        wrapper.writeline(f"{self._defined[text]}.run({', '.join([*tensors, *map(str, spec.symbols)])})")

    def codegen_sync(self) -> None:
        """Launches are synchronous."""

    def flush(self) -> None:
        """Each group is written out at once."""
