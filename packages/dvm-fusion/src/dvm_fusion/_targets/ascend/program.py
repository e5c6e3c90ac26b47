"""A tensor graph, ready to run on an Ascend device."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._ir import tensor as ir
from ..._ir.evaluate import evaluator
from ..._ir.names import name_for
from ..._ir.sizes import contiguous_strides
from ..._ir.tensor import Graph, Node
from . import runtime
from .stages import into_stages, is_made_by_torch


def _viewed(x: torch.Tensor, shape: Sequence[int], index: Sequence[Any]) -> torch.Tensor:
    strides, offset = [0] * len(shape), x.storage_offset()
    for (terms, start), stride in zip(index, x.stride(), strict=True):
        offset += start * stride
        for dim, coefficient in terms:
            strides[dim] += coefficient * stride
    return x.as_strided(shape, strides, offset)


def _gathered(
    node: ir.Gather, shape: Sequence[int], x: torch.Tensor, *positions: torch.Tensor
) -> torch.Tensor:
    indices = list(positions)
    counts = [
        torch.arange(n, device=x.device).view(-1, *[1] * (len(shape) - 1 - d)) for d, n in enumerate(shape)
    ]
    return x[tuple(indices.pop(0) if dim is None else counts[dim] for dim in node.dims)].expand(shape)


def _result(x: torch.Tensor, strides: Sequence[int], is_spare: bool) -> torch.Tensor:
    """DVM's results are contiguous, and eager's need not be."""
    if is_spare and all(n == 1 or a == b for n, a, b in zip(x.shape, x.stride(), strides, strict=True)):
        return x
    return x.new_empty_strided(x.shape, strides).copy_(x)


def _only_moves_ones(node: Node) -> bool:
    """Whether it is a view that adds or drops dimensions of size 1."""
    if not isinstance(node, ir.View):
        return False
    source = node.args[0]
    same = [n for n in source.shape if n != 1] == [n for n in node.shape if n != 1]
    return same and node.index == getattr(ir.reshape(source, node.shape), "index", None)


def _spare_outputs(graph: Graph) -> list[bool]:
    """For each output, whether it can take a kernel's result as its own memory."""
    claimed: set[Node] = set()
    spare = []
    for base, _, _ in graph.outputs:
        while isinstance(base, ir.Reshape) or (is_made_by_torch(base) and _only_moves_ones(base)):
            base = base.args[0]
        spare.append(not is_made_by_torch(base) and base not in claimed)
        claimed.add(base)
    return spare


class AscendProgram:
    """Takes the graph's inputs and then the values of its symbols, and returns a tuple of its new tensors."""

    def __init__(self, graph: Graph, on_host: Callable[[], Callable[..., Any]]) -> None:
        """`on_host` gives the same program for CPU tensors. DVM is never shown an empty tensor."""
        self._graph, self._on_host, self._device = graph, on_host, torch.device(graph.device)
        chip = runtime.current_chip()
        for node in ir.in_order(output.node for output in graph.outputs):
            chip.check(node)
        self.kernels = [
            runtime.DeviceKernel(
                name_for("dvm", graph, stage.nodes), stage, self._device, dynamic=bool(graph.symbols)
            )
            for stage in into_stages(graph)
        ]
        self._spare = _spare_outputs(graph)
        nodes = graph.nodes()
        stored = {node for kernel in self.kernels for node in kernel.stage.stores} | {
            out.node for out in graph.outputs
        }
        self._tensors = [node for node in nodes if node in stored or is_made_by_torch(node)]
        numbers = (
            tuple({n for node in nodes if 0 not in node.shape for n in node.shape if type(n) is not int}),
            tuple((node.shape, getattr(node, "index", ())) for node in self._tensors),
            tuple(tuple(expr for expr, _ in kernel.scalars) for kernel in self.kernels),
            tuple(
                strides if into is None else contiguous_strides(node.shape)
                for node, strides, into in graph.outputs
            ),
        )
        self._numbers = evaluator(numbers, graph.symbols)
        if not graph.symbols:
            fixed = self._numbers(())
            self._numbers = lambda _: fixed

    def __call__(self, *args: Any) -> tuple[torch.Tensor, ...]:
        graph = self._graph
        sizes, views, scalars, all_strides = self._numbers(args[len(graph.inputs) :])
        if 0 in sizes:
            return self._run_on_host(args)
        view_of = dict(zip(self._tensors, views, strict=True))
        tensors: dict[Node, torch.Tensor] = dict(zip(graph.inputs, args, strict=False))

        def tensor(node: Node) -> torch.Tensor:
            if node not in tensors:
                (shape, index), operands = view_of[node], [tensor(arg) for arg in node.args]
                if isinstance(node, ir.Cat):
                    tensors[node] = torch.cat(operands, node.dim)
                elif isinstance(node, ir.Gather):
                    tensors[node] = _gathered(node, shape, *operands)
                else:
                    x = operands[0]
                    tensors[node] = (
                        _viewed(x, shape, index) if isinstance(node, ir.View) else x.reshape(shape)
                    )
            return tensors[node]

        for kernel, numbers in zip(self.kernels, scalars, strict=True):
            loads, stores = [tensor(node) for node in kernel.stage.loads], kernel.stage.stores
            tensors.update(
                zip(stores, kernel(loads, numbers, [view_of[node][0] for node in stores]), strict=True)
            )
        results = [
            torch.empty(view_of[node][0], dtype=node.dtype, device=self._device)
            if 0 in node.shape
            else _result(tensor(node), strides, is_spare)
            for (node, _, _), strides, is_spare in zip(graph.outputs, all_strides, self._spare, strict=True)
        ]
        tensors.clear()  # `tensor` refers to itself, so only the garbage collector would free them
        # Last, because any result may have been made from the old values.
        for output, result in zip(graph.outputs, results, strict=True):
            if output.into is not None:
                args[output.into].copy_(result)
        return tuple(
            result for output, result in zip(graph.outputs, results, strict=True) if output.into is None
        )

    def _run_on_host(self, args: Sequence[Any]) -> tuple[torch.Tensor, ...]:
        copies = [arg.cpu() if isinstance(arg, torch.Tensor) else arg for arg in args]
        results = self._on_host()(*copies)
        for output in self._graph.outputs:
            if output.into is not None:
                args[output.into].copy_(copies[output.into])
        return tuple(result.to(self._device) for result in results)
