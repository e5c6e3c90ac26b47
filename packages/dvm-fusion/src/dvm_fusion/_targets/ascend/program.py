"""A tensor graph, ready to run on an Ascend device."""

from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch

from ..._ir import tensor as ir
from ..._ir.evaluate import evaluator
from ..._ir.names import name_for
from ..._ir.tensor import Graph, Node
from . import runtime
from .chips import fits_a_scalar
from .levels import is_loaded
from .stages import Place, Schedule, Stage

Loader = Callable[[], Callable[..., Any]]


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


def _made(node: Node, shape: Sequence[int], index: Sequence[Any], *operands: torch.Tensor) -> torch.Tensor:
    if isinstance(node, ir.Cat):
        return torch.cat(operands, node.dim)
    if isinstance(node, ir.Gather):
        return _gathered(node, shape, *operands)
    return _viewed(operands[0], shape, index) if isinstance(node, ir.View) else operands[0].reshape(shape)


class AscendProgram:
    """Takes the graph's inputs and then the values of its symbols, and returns a tuple of its new tensors."""

    def __init__(self, graph: Graph, on_host: Loader, unfused: Loader | None = None) -> None:
        """`on_host` gives the same program for CPU tensors, since DVM gets no empty tensor or wide integer.

        `unfused` gives the graph's ops as calls of ATen. Some of torch_npu's kernels return other dtypes or
        shapes than tracing predicts, and DVM would read such a tensor without a check.
        """
        self.graph, self.on_host, self._device = graph, on_host, torch.device(graph.device)
        self._unfused = unfused
        used = {*ir.in_order(output.node for output in graph.outputs)}
        updated = {output.into for output in graph.outputs}
        self._operands = [(at, x) for at, x in enumerate(graph.inputs) if x in used or at in updated]
        chip, nodes = runtime.current_chip(), graph.nodes()
        for node in ir.in_order(output.node for output in graph.outputs):
            chip.check(node)
        self._schedule = schedule = Schedule(graph, runtime.vector_cores(graph.device))
        self._kernels = {
            stage: runtime.DeviceKernel(
                name_for("dvm", graph, stage.nodes), stage, self._device, dynamic=bool(graph.symbols)
            )
            for stage in schedule.stages
            if stage.kind != "torch"
        }
        self.kernels = list(self._kernels.values())
        sizes = {size for node in nodes if 0 not in node.shape for size in node.shape}
        scalars = {node.value for node in nodes if isinstance(node, ir.Scalar)}
        self._sizes, self._scalars = (
            tuple(n for n in each if isinstance(n, sympy.Basic)) for each in (sizes, scalars)
        )
        self._nodes = list({*nodes, *schedule.homes})
        self._places = list(
            {*schedule.homes.values(), *(s.place for stage in schedule.stages for s in stage.stores)}
        )
        numbers = (
            self._sizes,
            self._scalars,
            tuple((node.shape, getattr(node, "index", ())) for node in self._nodes),
            tuple((place.strides, place.offset) for place in self._places),
            tuple((buffer.shape, buffer.strides) for buffer in schedule.buffers),
        )
        self._numbers = evaluator(numbers, graph.symbols)
        if not graph.symbols:
            fixed = self._numbers(())
            self._numbers = lambda _: fixed

    def __call__(self, *args: Any) -> tuple[torch.Tensor, ...]:
        graph, schedule = self.graph, self._schedule
        if graph.symbols and runtime.npu().is_current_stream_capturing():
            raise RuntimeError(
                "a graph with dynamic shapes or numbers cannot be captured, because DVM compiles its "
                "kernels at each launch. Pass dynamic=False to torch.compile, or dyn_shape=False to @kernel"
            )
        sizes, scalars, views, places, layouts = self._numbers(args[len(graph.inputs) :])
        numbers = dict(zip((*self._sizes, *self._scalars), (*sizes, *scalars), strict=True))
        view_of, place_of = (
            dict(zip(self._nodes, views, strict=True)),
            dict(zip(self._places, places, strict=True)),
        )
        for position, node in self._operands:
            x, (shape, _) = args[position], view_of[node]
            if x is None or (x.dtype, x.shape, x.device) != (node.dtype, shape, self._device):
                return self._run_unfused(args, position, ir.type_text(node.dtype, shape))
        if 0 in sizes or not all(map(fits_a_scalar, scalars)):
            return self._run_on_host(args)
        buffers: dict[int, torch.Tensor] = dict(enumerate(args[: len(graph.inputs)]))
        tensors: dict[Node, torch.Tensor] = {
            node: runtime.in_plain_format(args[position]) for position, node in self._operands
        }

        def buffer(number: int) -> torch.Tensor:
            if number not in buffers:
                dtype = schedule.buffers[number].dtype
                buffers[number] = torch.empty_strided(*layouts[number], dtype=dtype, device=self._device)
            return buffers[number]

        def at(node: Node, place: Place) -> torch.Tensor:
            whole = buffer(place.buffer)
            return (
                whole
                if place.buffer < len(graph.inputs)
                else whole.as_strided(view_of[node][0], *place_of[place])
            )

        def tensor(node: Node) -> torch.Tensor:
            if node not in tensors:
                is_made = is_loaded(node) and node not in schedule.homes
                operands = map(tensor, node.args)
                tensors[node] = (
                    _made(node, *view_of[node], *operands) if is_made else at(node, schedule.homes[node])
                )
            return tensors[node]

        for stage in schedule.stages:
            self._run(stage, [*map(tensor, stage.loads)], [at(*store) for store in stage.stores], numbers)
        results = tuple(map(buffer, schedule.results))
        for held in (
            tensors,
            buffers,
        ):  # `tensor` refers to itself, so only the garbage collector would free them
            held.clear()
        torch.autograd.graph.increment_version(
            [args[out.into] for out in graph.outputs if out.into is not None]
        )
        return results

    def _run(self, stage: Stage, loads: list[torch.Tensor], stores: list[torch.Tensor], numbers: Any) -> None:
        if stage in self._kernels:
            self._kernels[stage](loads, stores, numbers)
        else:
            stores[0].copy_(loads[0])

    def _run_unfused(self, args: Sequence[Any], position: int, expected: str) -> tuple[torch.Tensor, ...]:
        if self._unfused is None:
            x = args[position]
            given = None if x is None else f"{ir.type_text(x.dtype, x.shape)} on {x.device}"
            raise ValueError(
                f"a kernel was built for {expected} on {self._device}, but its tensor is {given}"
            )
        return tuple(self._unfused()(*args)[: len(self._schedule.results)])

    def _run_on_host(self, args: Sequence[Any]) -> tuple[torch.Tensor, ...]:
        copies = [arg.cpu() if isinstance(arg, torch.Tensor) else arg for arg in args]
        results = self.on_host()(*copies)
        for output in self.graph.outputs:
            if output.into is not None:
                args[output.into].copy_(copies[output.into])
        return tuple(result.to(self._device) for result in results)
