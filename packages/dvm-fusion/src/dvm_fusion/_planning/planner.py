"""Collecting a plan's values and steps, and turning a tensor graph into some."""

import math
import operator
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch

from .._ir import loop, plan
from .._ir import tensor as ir
from .._ir.contractions import Matmul, grouped_matmul
from .._ir.evaluate import evaluated, symbols_in
from .._ir.names import name_for
from .._ir.plan import Binding, Buffer, External, Layout, Origin, Plan, Ref
from .._ir.sizes import Shape, Size, canonical, contiguous_strides, is_contiguous, product
from .._options import Options
from .._scheduling import jobs, schedule
from .._targets.ascend.reshapes import reshape_loads
from .._targets.ascend.runtime import vector_cores
from .._targets.ascend.stages import Schedule

UNKNOWN_SIZE = 1  # in reports, for a size that depends on the data


class Scheduled(NamedTuple):
    """A tensor graph's kernels, which any number of steps can launch."""

    graph: ir.Graph
    on_host: schedule.Schedule | None
    kernels: list[tuple[Origin, Sequence[ir.Node]]]  # each with the nodes that it computes


def as_matrices(x: torch.Tensor, is_swapped: bool, batch: Sequence[int]) -> torch.Tensor:
    """Gives an operand of a tensor graph's matmul the single batch dimension of a contraction."""
    x = x.detach().mT if is_swapped else x.detach()
    return x.expand(*batch, -1, -1).flatten(0, -3) if batch else x


def matmul_in_groups(how: Any, a: Any, b: Any, groups: torch.Tensor, bias: Any = None) -> torch.Tensor:
    (swap_a, swap_b), has_sizes = how
    a, b, ends = a.mT if swap_a else a, b.mT if swap_b else b, groups.cumsum(0) if has_sizes else groups
    sizes, length = ends.diff(prepend=ends.new_zeros(1)), a.size(1 if b.dim() == 2 else 0)
    if sizes.min() < 0 or ends[-1] > length:
        raise ValueError(f"groups that end at {ends.tolist()} do not rise from 0 to at most {length}")
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        result = grouped_matmul(a.float(), b.float(), ends)
        if bias is not None:
            result[: None if b.dim() == 2 else ends[-1]] += (
                bias[:, None] if b.dim() == 2 else bias.repeat_interleave(sizes, 0)
            )
        return result.to(a.dtype)


class Planner:
    def __init__(
        self,
        inputs: Iterable[External],
        prefix: str = "dvm",
        examples: Mapping[sympy.Symbol, Any] | None = None,
        matmul_dtypes: Collection[torch.dtype] = (),
    ) -> None:
        self.values: list[plan.Value] = list(inputs)
        self.steps: list[plan.Step] = []
        self.examples = examples or {}
        self._sizes: dict[Size, int] = {}
        self._inputs, self._prefix, self._matmul_dtypes = len(self.values), prefix, matmul_dtypes

    def add(self, value: plan.Value) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def view(self, base: int, layout: Layout, offset: Size = 0) -> int:
        if isinstance(inner := self.values[base], plan.View):
            base, offset = inner.base, canonical(offset + inner.offset)
        return self.add(plan.View(layout, base, offset))

    def call(self, target: Any, *args: Any, kwargs: Any = None, result: Any = None, **notes: Any) -> int:
        self.steps.append(plan.Call(target, args, kwargs or {}, self.add(result or External()), **notes))
        return len(self.values) - 1

    def schedule(self, graph: ir.Graph) -> Scheduled:
        kernels: list[tuple[Origin, Sequence[ir.Node]]] = []
        if graph.device == "cpu":
            made = schedule.schedule(graph)
            for step in (step for step in made.steps if isinstance(step, schedule.Launch)):
                name = name_for(self._prefix, graph, step.nodes)
                kernels.append((Origin(name, bytes_moved=self._bytes_moved(step.kernel)), step.nodes))
            return Scheduled(graph, made, kernels)
        graph = reshape_loads(graph)
        for stage in Schedule(graph, vector_cores(graph.device)).stages:
            tensors = *stage.loads, *(store.node for store in stage.stores)
            moved = sum(self._count(n.shape) * n.dtype.itemsize for n in tensors)
            kernels += [(Origin(name_for("dvm", graph, stage.nodes), bytes_moved=moved), stage.nodes)] * (
                stage.kind != "torch"
            )
        return Scheduled(graph, None, kernels)

    def add_kernels(
        self,
        scheduled: Scheduled,
        operands: Sequence[int],
        origins: Sequence[Origin],
        into: Sequence[int] = (),
        strides: Sequence[Shape] = (),
        unfused: Plan | None = None,
    ) -> list[int]:
        """Adds the steps, and returns the graph's new tensors. On the host, those can be written `into`
        existing ones.

        `strides` are those that tracing predicts for the operands. For `unfused`, see `DeviceLaunch`.
        """
        if scheduled.on_host is None:
            return self._add_device_launch(scheduled.graph, operands, origins, strides, unfused)
        (inputs, steps, results), next_origin = scheduled.on_host, iter(origins)
        known = dict(zip(inputs, operands, strict=True)) | dict(zip(results, into, strict=False))

        def value_of(buffer: jobs.Buffer) -> int:
            if buffer not in known:
                assert buffer.strides is not None
                known[buffer] = self.add(Buffer(Layout(buffer.dtype, buffer.shape, buffer.strides)))
            return known[buffer]

        for step in steps:
            if isinstance(step, schedule.Launch):
                self.steps.append(
                    plan.Launch(step.kernel, tuple(map(value_of, step.buffers)), next(next_origin))
                )
            else:
                known[step.buffers[-1]] = self._add_unfused(step.node, *map(value_of, step.buffers[:-1]))
        return [value_of(buffer) for buffer in results]

    def _add_matmul(self, node: ir.Matmul, operands: Sequence[int]) -> int:
        batch = node.shape[:-2]
        a = self.call(as_matrices, Ref(operands[0]), node.swapped[0], batch)
        b = self.call(as_matrices, Ref(operands[1]), node.swapped[1], batch)
        shape = (product(batch), *node.shape[-2:]) if batch else node.shape
        result = self.add(Buffer(Layout(node.dtype, shape, contiguous_strides(shape))))
        name = "bmm" if batch else "mm"
        library = "" if node.dtype in self._matmul_dtypes else name
        origin = Origin(f"aten::{name}" if library else "dvm::matmul", (name,))
        self.steps.append(
            plan.Contraction(Matmul(), (a, b, None), (result,), (node.dtype,) * 4, origin, library)
        )
        return self.view(result, Layout(node.dtype, node.shape, contiguous_strides(node.shape)))

    def _add_unfused(self, node: ir.Node, *operands: int) -> int:
        if isinstance(node, ir.GroupedMatmul):
            return self.call(
                matmul_in_groups, (node.swapped, node.has_sizes), *map(Ref, operands), borrows=True
            )
        if isinstance(node, ir.Matmul):
            return self._add_matmul(node, operands)
        if isinstance(source := self.values[operands[0]], Buffer) and is_contiguous(*source.layout[1:]):
            return self.view(operands[0], Layout(node.dtype, node.shape, contiguous_strides(node.shape)))
        return self.call(torch.ops.aten.reshape.default, Ref(operands[0]), node.shape)

    def _add_device_launch(
        self,
        graph: ir.Graph,
        operands: Sequence[int],
        kernels: Sequence[Origin],
        strides: Sequence[Shape],
        unfused: Plan | None,
    ) -> list[int]:
        results, count = self.add(External()), sum(output.into is None for output in graph.outputs)
        layouts = (Layout(x.dtype, x.shape, each) for x, each in zip(graph.inputs, strides, strict=False))
        known = tuple(each if set(symbols_in(each)) <= set(graph.symbols) else None for each in layouts)
        self.steps.append(plan.DeviceLaunch(graph, tuple(operands), results, tuple(kernels), known, unfused))
        return [self.call(operator.getitem, Ref(results), number) for number in range(count)]

    def _count(self, sizes: Shape) -> int:
        return math.prod([size if type(size) is int else self._example(size) for size in sizes])

    def _example(self, size: Size) -> int:
        if size not in self._sizes:
            symbols = {symbol: self.examples.get(symbol, UNKNOWN_SIZE) for symbol in symbols_in(size)}
            self._sizes[size] = int(evaluated(size, symbols))
        return self._sizes[size]

    def _bytes_moved(self, kernel: loop.Kernel) -> int:
        loads = {value.access: bool(value.args) for value in kernel.values if isinstance(value, loop.Load)}
        total = 0
        for accesses in (loads, {store.access: False for store in kernel.stores}):
            visits: Counter[Any] = Counter()
            for access, gathers in accesses.items():
                axes = range(len(kernel.axes)) if gathers else access.axes()
                visits[access.tensor] += self._count(tuple(kernel.axes[axis].size for axis in axes))
            for tensor, visited in visits.items():
                dtype, shape = kernel.tensors[tensor]
                total += min(visited, self._count(shape)) * dtype.itemsize
        return total

    def finish(self, outputs: Any, bindings: Iterable[Binding], **notes: Any) -> Plan:
        known = tuple(b._replace(example=self.examples.get(b.symbol, UNKNOWN_SIZE)) for b in bindings)
        return Plan(self._inputs, tuple(self.values), known, tuple(self.steps), outputs, **notes)


def plan_tensor_graph(graph: ir.Graph, options: Options, *, allocates: bool = True) -> Plan:
    """The plan takes the inputs, with any strides, the symbols, and any results that are given."""
    tensors, given = len(graph.inputs), len(graph.inputs) + len(graph.symbols)
    total = given + len(graph.outputs) * (not allocates)
    planner = Planner([External()] * total, matmul_dtypes=options.matmul_dtypes)
    scheduled = planner.schedule(graph)
    origins = [origin for origin, _ in scheduled.kernels]
    results = planner.add_kernels(scheduled, range(tensors), origins, range(given, total))
    bindings = map(Binding, graph.symbols, range(tensors, given))
    return planner.finish(tuple(map(Ref, results)), bindings)
