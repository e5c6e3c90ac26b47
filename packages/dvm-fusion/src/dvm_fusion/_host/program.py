"""A tensor graph, ready to run: a generated function that allocates buffers and launches kernels."""

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from .. import _vm
from .._ir.primitives import ELEMENTWISE, REDUCTIONS
from .._ir.sizes import Shape
from .._ir.tensor import Graph, Node, Unsupported
from .._source import Source
from .._torch import empty_strided_cpu
from .jobs import Buffer
from .launcher import Launcher
from .schedule import Call, Launch, schedule

_NAMED_OPS = 4


class HostTarget:
    """What the partitioner may hand to a `Program`."""

    device_type = "cpu"

    def check(self, node: Node) -> None:
        if node.rank > _vm.MAX_AXES:
            raise Unsupported(f"more than {_vm.MAX_AXES} dimensions")


def _kernel_name(graph: Graph, step: Launch) -> str:
    origins = sorted({graph.origins[node] for node in step.nodes if node in graph.origins})
    ops = [graph.labels[origin] for origin in origins] or [
        value.op for value in step.kernel.values if value.op in ELEMENTWISE or value.op in REDUCTIONS
    ]
    return kernel_name("dvm", ops)


def kernel_name(prefix: str, ops: Iterable[str]) -> str:
    words = list(dict.fromkeys(re.sub(r"\W", "_", op).strip("_") for op in ops if op)) or ["copy"]
    return "_".join([prefix, *words[:_NAMED_OPS], *["etc"] * (len(words) > _NAMED_OPS)])


class Program:
    """`run(*inputs, *symbol_values)` returns a tuple of the graph's new tensors.

    With `allocates=False`, the tensors for the results follow those arguments.
    """

    def __init__(self, graph: Graph, *, allocates: bool = True) -> None:
        self.graph = graph
        self.schedule = schedule(graph)
        self.launches = [step for step in self.schedule.steps if isinstance(step, Launch)]
        self.launchers = [Launcher(_kernel_name(graph, step), step.kernel) for step in self.launches]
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

    @functools.cached_property
    def result_layouts(self) -> Callable[..., Sequence[tuple[Shape, Shape]]]:
        """From the values of the symbols, which may be SymInts, to each result's shape and strides."""
        source = Source("layouts", [str(symbol) for symbol in self.graph.symbols])
        source.line(
            f"return {source.value([(buffer.shape, buffer.strides) for buffer in self.schedule.results])}"
        )
        return source.function()


def _matmul(a: torch.Tensor, b: torch.Tensor, swapped: tuple[bool, bool]) -> torch.Tensor:
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        return (a.mT if swapped[0] else a) @ (b.mT if swapped[1] else b)
