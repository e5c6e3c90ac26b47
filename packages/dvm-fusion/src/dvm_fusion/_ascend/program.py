"""A tensor graph, ready to run on an Ascend device."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from .._host.program import Program as HostProgram
from .._ir import tensor as ir
from .._ir.sizes import contiguous_strides, evaluated
from .._ir.tensor import Graph, Node
from .._programs import KernelFacts, name_for
from .._source import Source
from . import runtime
from .stages import into_stages, is_torchs


def _viewed(x: torch.Tensor, shape: Sequence[int], index: Sequence[Any]) -> torch.Tensor:
    strides, offset = [0] * len(shape), x.storage_offset()
    for (terms, start), stride in zip(index, x.stride(), strict=True):
        offset += start * stride
        for dim, coefficient in terms:
            strides[dim] += coefficient * stride
    return x.as_strided(shape, strides, offset)


def _gathered(x: torch.Tensor, *arguments: Any) -> torch.Tensor:
    *indices, shape, (dims, _) = arguments
    counts = [
        torch.arange(n, device=x.device).view(-1, *[1] * (len(shape) - 1 - d)) for d, n in enumerate(shape)
    ]
    return x[tuple(indices.pop(0) if dim is None else counts[dim] for dim in dims)].expand(shape)


def _result(x: torch.Tensor, strides: Sequence[int], is_spare: bool) -> torch.Tensor:
    """DVM's results are contiguous, and eager's need not be."""
    if is_spare and all(n == 1 or a == b for n, a, b in zip(x.shape, x.stride(), strides, strict=True)):
        return x
    return x.new_empty_strided(x.shape, strides).copy_(x)


def _only_moves_ones(node: Node) -> bool:
    """Whether it is a view that adds or drops dimensions of size 1."""
    if node.op != "view":
        return False
    source = node.args[0]
    same = [n for n in source.shape if n != 1] == [n for n in node.shape if n != 1]
    return same and node.attribute == ir.reshape(source, node.shape).attribute


class AscendProgram:
    """`run(*inputs, *symbol_values)` returns a tuple of the graph's new tensors."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._device = torch.device(graph.device)
        chip = runtime.current_chip()
        for node in ir.in_order(output.node for output in graph.outputs):
            chip.check(node)
        self.kernels = [
            runtime.DeviceKernel(
                name_for(graph, stage.nodes), stage, self._device, dynamic=bool(graph.symbols)
            )
            for stage in into_stages(graph)
        ]
        self.run = self._write().function()

    def _write(self) -> Source:
        graph = self.graph
        names = {node: f"in{number}" for number, node in enumerate(graph.inputs)}
        parameters = [*names.values(), *map(str, graph.symbols)]
        source = Source("fused", parameters)
        shapes = {node.shape for node in graph.nodes() if 0 not in node.shape}
        sizes = sorted({size for shape in shapes for size in shape if type(size) is not int}, key=str)
        if sizes:  # DVM is never shown an empty tensor
            on_host = f"{source.constant(self._on_host)}({', '.join(parameters)})"
            source.line(f"if 0 in {source.value(tuple(sizes))}: return {on_host}")

        def tensor(node: Node) -> str:
            if node not in names:
                operands = [tensor(arg) for arg in node.args]
                function, extras = {
                    "view": (_viewed, [node.shape, node.attribute]),
                    "reshape": (torch.reshape, [node.shape]),
                    "cat": (lambda *parts: torch.cat(parts[:-1], parts[-1]), [node.attribute]),
                    "gather": (_gathered, [node.shape, node.attribute]),
                }[node.op]
                names[node] = f"buf{len(names)}"
                arguments = ", ".join([*operands, source.values(*extras)])
                source.line(f"{names[node]} = {source.constant(function)}({arguments})")
            return names[node]

        for kernel in self.kernels:
            stores = kernel.stage.stores
            loads = "".join(f"{tensor(node)}, " for node in kernel.stage.loads)
            numbers = source.values([expr for expr, _ in kernel.scalars], [node.shape for node in stores])
            for node in stores:
                names[node] = f"buf{len(names)}"
            targets = ", ".join(names[node] for node in stores)
            source.line(f"[{targets}] = {source.constant(kernel)}(({loads}), {numbers})")

        self._write_results(source, tensor)
        return source

    def _write_results(self, source: Source, tensor: Callable[[Node], str]) -> None:
        graph = self.graph
        claimed: set[Node] = set()
        for number, (node, strides, into) in enumerate(graph.outputs):
            if 0 in node.shape:
                empty = functools.partial(torch.empty, dtype=node.dtype, device=self._device)
                value = f"{source.constant(empty)}({source.value(node.shape)})"
            else:
                base = node
                while base.op == "reshape" or (is_torchs(base) and _only_moves_ones(base)):
                    base = base.args[0]
                is_spare = not is_torchs(base) and base not in claimed
                claimed.add(base)
                layout = source.values(strides if into is None else contiguous_strides(node.shape), is_spare)
                value = f"{source.constant(_result)}({tensor(node)}, {layout})"
            source.line(f"out{number} = {value}")
        numbered = list(enumerate(output.into for output in graph.outputs))
        for number, into in numbered:  # last, because any result may have been made from the old values
            if into is not None:
                source.line(f"in{into}.copy_(out{number})")
        source.line(f"return ({''.join(f'out{number}, ' for number, into in numbered if into is None)})")

    @functools.cached_property
    def _host_program(self) -> HostProgram:
        return HostProgram(dataclasses.replace(self.graph, device="cpu"))

    def _on_host(self, *args: Any) -> tuple[torch.Tensor, ...]:
        copies = [arg.cpu() if isinstance(arg, torch.Tensor) else arg for arg in args]
        results = self._host_program.run(*copies)
        for output in self.graph.outputs:
            if output.into is not None:
                args[output.into].copy_(copies[output.into])
        return tuple(result.to(self._device) for result in results)

    def facts(self, symbols: Mapping[Any, Any]) -> Iterator[KernelFacts]:
        for kernel in self.kernels:
            moved = (*kernel.stage.loads, *kernel.stage.stores)
            counts = (
                math.prod(evaluated(n, symbols) for n in node.shape) * node.dtype.itemsize for node in moved
            )
            yield KernelFacts(kernel.name, kernel.stage.nodes, sum(counts))

    def dump(self) -> str:
        return "\n".join(f"{kernel.name}: a {kernel.stage.kind} kernel" for kernel in self.kernels)

    def das(self) -> str:
        return "\n\n".join(f"{kernel.name}:\n{kernel.das()}" for kernel in self.kernels)
