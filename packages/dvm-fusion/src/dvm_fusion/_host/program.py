"""A tensor graph, ready to run: a generated function that allocates buffers and launches kernels."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from .. import _vm
from .._ir import loop
from .._ir.sizes import evaluated
from .._ir.tensor import Graph, Node, Unsupported
from .._programs import KernelFacts, name_for
from .._source import Source
from .._torch import empty_strided_cpu
from .jobs import Buffer
from .launcher import Launcher
from .schedule import Call, Launch, schedule


class HostTarget:
    """What the partitioner may hand to a `Program`."""

    def check(self, node: Node) -> None:
        if node.op == "matmul":
            raise Unsupported("a library kernel is used")
        if node.rank > _vm.MAX_AXES:
            raise Unsupported(f"more than {_vm.MAX_AXES} dimensions")


class Program:
    """`run(*inputs, *symbol_values)` returns a tuple of the graph's new tensors.

    With `allocates=False`, the tensors for the results follow those arguments.
    """

    def __init__(self, graph: Graph, *, allocates: bool = True) -> None:
        self.graph = graph
        self.schedule = schedule(graph)
        self.launches = [step for step in self.schedule.steps if isinstance(step, Launch)]
        self.launchers = [Launcher(name_for(graph, step.nodes), step.kernel) for step in self.launches]
        self._source = self._write(allocates)
        self.run = self._bind(empty_strided_cpu, [launcher.native.launch for launcher in self.launchers])

    def _write(self, allocates: bool) -> Source:
        inputs, steps, results = self.schedule.inputs, self.schedule.steps, self.schedule.results
        names = {buffer: f"in{number}" for number, buffer in enumerate(inputs)}
        given = {} if allocates else {buffer: f"out{number}" for number, buffer in enumerate(results)}
        source = Source("fused", [*names.values(), *map(str, self.graph.symbols), *given.values()])
        names |= given

        def name(buffer: Buffer) -> str:
            if buffer not in names:
                names[buffer] = f"buf{len(names)}"
                if buffer.strides is not None:
                    layout = source.values(buffer.shape, buffer.strides, buffer.dtype)
                    source.line(f"{names[buffer]} = empty({layout})")
            return names[buffer]

        last_use = {buffer: step for step in steps for buffer in step.buffers}
        launchers = iter(enumerate(self.launchers))
        for step in steps:
            tensors = [name(buffer) for buffer in step.buffers]
            if isinstance(step, Call):
                *operands, result = tensors
                is_matmul = step.node.op == "matmul"
                function = _matmul if is_matmul else torch.reshape
                operands.append(source.value(step.node.attribute if is_matmul else step.node.shape))
                source.line(f"{result} = {source.constant(function)}({', '.join(operands)})")
            else:
                number, launcher = next(launchers)
                arguments = source.values(launcher.bytecode.sizes, launcher.bytecode.scalars)
                source.line(f"kernel{number}({arguments}, {', '.join(tensors)})")
            for buffer in dict.fromkeys(step.buffers):
                if last_use[buffer] is step and not buffer.visible:
                    source.line(f"del {names[buffer]}")
        returned = "".join(f"{name(buffer)}, " for buffer in results)
        source.line(f"return ({returned})")
        return source

    def _bind(
        self, empty: Callable[..., torch.Tensor], kernels: Sequence[Callable[..., object]]
    ) -> Callable[..., tuple[torch.Tensor, ...]]:
        return self._source.function(
            empty=empty, **{f"kernel{n}": kernel for n, kernel in enumerate(kernels)}
        )

    def plan(self, *args: Any) -> None:
        """Make each kernel's plan for these meta tensors, so that a call with their layouts needs none."""

        def empty(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
            return torch.empty_strided(shape, strides, dtype=dtype, device="meta")

        self._bind(empty, [launcher.native.plan for launcher in self.launchers])(*args)

    def facts(self, symbols: Mapping[Any, Any]) -> Iterator[KernelFacts]:
        for step, launcher in zip(self.launches, self.launchers, strict=True):
            yield KernelFacts(launcher.name, step.nodes, _bytes_moved(step.kernel, symbols))

    def dump(self) -> str:
        return "\n\n".join(f"{each.name}:\n{each.kernel}" for each in self.launchers)

    def das(self) -> str:
        return "\n\n".join(f"{each.name}:\n{each.bytecode}" for each in self.launchers)


def _matmul(a: torch.Tensor, b: torch.Tensor, swapped: tuple[bool, bool]) -> torch.Tensor:
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        return (a.mT if swapped[0] else a) @ (b.mT if swapped[1] else b)


def _bytes_moved(kernel: loop.Kernel, symbols: Mapping[Any, Any]) -> int:
    def count(sizes: Iterable[Any]) -> int:
        return math.prod(evaluated(size, symbols) for size in sizes)

    loads = [value for value in kernel.values if value.op in ("load", "gather")]
    total = 0
    for accesses in ({v.attribute: v.op for v in loads}, {store.access: "store" for store in kernel.stores}):
        visits: Counter[Any] = Counter()
        for access, op in accesses.items():
            axes = range(len(kernel.axes)) if op == "gather" else access.axes()
            visits[access.tensor] += count(kernel.axes[axis].size for axis in axes)
        for tensor, visited in visits.items():
            dtype, shape = kernel.tensors[tensor]
            total += min(visited, count(shape or ())) * dtype.itemsize
    return total
