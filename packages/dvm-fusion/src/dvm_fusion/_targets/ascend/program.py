"""A tensor graph, ready to run on an Ascend device."""

import contextlib
import functools
from collections import ChainMap
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch

from ... import _vm
from ..._ir import tensor as ir
from ..._ir.evaluate import evaluator
from ..._ir.names import name_for
from ..._ir.tensor import Graph, Node
from . import runtime
from .chips import fits_a_scalar
from .stages import Place, Schedule
from .tape import Recorder, Varying

_MOST_TAPES = 64  # for one program

Loader = Callable[[], Callable[..., Any]]


def _viewed(recorder: Recorder, x: torch.Tensor, shape: Sequence[int], index: Sequence[Any]) -> torch.Tensor:
    strides, offset = [0] * len(shape), 0
    for (terms, start), stride in zip(index, x.stride(), strict=True):
        offset += start * stride
        for dim, coefficient in terms:
            strides[dim] += coefficient * stride
    return recorder.view(x, shape, strides, offset)


def _gathered(
    node: ir.Gather, shape: Sequence[int], x: torch.Tensor, *positions: torch.Tensor
) -> torch.Tensor:
    indices = list(positions)
    counts = [
        torch.arange(n, device=x.device).view(-1, *[1] * (len(shape) - 1 - d)) for d, n in enumerate(shape)
    ]
    return x[tuple(indices.pop(0) if dim is None else counts[dim] for dim in node.dims)].expand(shape)


def _made(
    recorder: Recorder, node: Node, shape: Sequence[int], index: Sequence[Any], *operands: torch.Tensor
) -> Any:
    if isinstance(node, ir.Iota):
        return recorder.view(recorder.call(runtime.integers, shape[0]), shape, (1,))
    if isinstance(node, ir.Cat):
        return recorder.call(lambda *parts: torch.cat(parts, node.dim), *operands)
    if isinstance(node, ir.Gather):
        return recorder.call(functools.partial(_gathered, node, shape), *operands)
    if isinstance(node, ir.View):
        return _viewed(recorder, operands[0], shape, index)
    x = operands[0]
    with contextlib.suppress(RuntimeError):
        return recorder.view(x, shape, x.view(shape).stride())
    return recorder.call(torch.Tensor.reshape, x, shape)


def _count_updates(*tensors: torch.Tensor) -> None:
    torch.autograd.graph.increment_version(tensors)


def _of_numbers(function: Callable[[Sequence[Any]], Any], *numbers: Any) -> Any:
    return function(numbers)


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
        self._player = runtime.new_player(is_dynamic=bool(graph.symbols))

    @property
    def launcher(self) -> Callable[..., tuple[torch.Tensor, ...]]:
        """The program as a native function. Tensors like those of an earlier call need no Python."""
        return functools.partial(_vm.play_tape, self._player, self._record)

    def __call__(self, *args: Any) -> tuple[torch.Tensor, ...]:
        return _vm.play_tape(self._player, self._record, *args)

    def _record(self, key: bytes, args: Sequence[Any]) -> tuple[torch.Tensor, ...]:
        """Checks the arguments, launches the kernels, and keeps a tape of the calls that that took."""
        graph, is_capturing = self.graph, runtime.is_capturing()
        if graph.symbols and is_capturing and not runtime.wants_static():
            raise RuntimeError(
                "a graph with dynamic shapes or numbers cannot be captured, because DVM compiles its "
                "kernels at each launch. Pass dynamic=False to torch.compile, or dyn_shape=False to @kernel"
            )
        sizes, scalars, views, places, layouts = self._numbers(args[len(graph.inputs) :])
        view_of = dict(zip(self._nodes, views, strict=True))
        for position, node in self._operands:
            x, (shape, _) = args[position], view_of[node]
            if x is None or (x.dtype, x.shape, x.device) != (node.dtype, shape, self._device):
                return self._run_unfused(args, position, ir.type_text(node.dtype, shape))
        if 0 in sizes or not all(map(fits_a_scalar, scalars)):
            return self._run_on_host(args)
        recorder = Recorder(args)
        numbers = dict(zip((*self._sizes, *self._scalars), (*sizes, *scalars), strict=True))
        floats = {
            symbol
            for symbol, x in zip(graph.symbols, args[len(graph.inputs) :], strict=True)
            if type(x) is float
        }
        for scalar in (scalar for scalar in self._scalars if scalar.free_symbols & floats):
            function = functools.partial(_of_numbers, evaluator(scalar, graph.symbols))
            numbers[scalar] = recorder.vary(function, range(len(graph.inputs), len(args)))
        is_current = runtime.npu().current_device() == self._device.index
        with runtime.on_device(self._device):
            results = self._launch(
                recorder, numbers, view_of, dict(zip(self._places, places, strict=True)), layouts
            )
        # A captured kernel has to be kept for ever, and an integer has to fit, which a tape would not see to.
        may_overflow = any(type(each) is Varying and type(each.value) is int for each in numbers.values())
        if is_current and not (is_capturing or may_overflow or (floats and runtime.wants_static())):
            if len(tapes := self._player.tapes) >= _MOST_TAPES:
                del tapes[next(iter(tapes))]
            tapes[key] = recorder.tape(results)
        return results

    def _launch(
        self, recorder: Recorder, numbers: Any, view_of: Any, place_of: Any, layouts: Any
    ) -> tuple[torch.Tensor, ...]:
        graph, schedule, args = self.graph, self._schedule, recorder.args
        buffers: dict[int, torch.Tensor] = dict(enumerate(args[: len(graph.inputs)]))
        tensors: dict[Node, torch.Tensor] = {
            node: runtime.in_plain_format(recorder, args[position]) for position, node in self._operands
        }

        def buffer(number: int) -> torch.Tensor:
            if number not in buffers:
                shape, strides = layouts[number]
                buffers[number] = runtime.new_tensor(recorder, shape, strides, schedule.buffers[number].dtype)
            return buffers[number]

        def at(node: Node, place: Place) -> torch.Tensor:
            whole = buffer(place.buffer)
            is_input = place.buffer < len(graph.inputs)
            return whole if is_input else recorder.view(whole, view_of[node][0], *place_of[place])

        for stage in schedule.stages:
            for node in ir.in_order(stage.loads, known=ChainMap[Node, Any](tensors, schedule.homes)):
                for arg in (arg for arg in node.args if arg not in tensors):
                    tensors[arg] = at(arg, schedule.homes[arg])
                tensors[node] = _made(recorder, node, *view_of[node], *map(tensors.__getitem__, node.args))
            loads = [
                tensors[node] if node in tensors else at(node, schedule.homes[node]) for node in stage.loads
            ]
            stores = [at(*store) for store in stage.stores]
            if stage in self._kernels:
                self._kernels[stage](recorder, loads, stores, numbers)
            else:
                recorder.call(torch.Tensor.copy_, stores[0], loads[0])
        if updated := [args[out.into] for out in graph.outputs if out.into is not None]:
            recorder.call(_count_updates, *updated)
        return tuple(map(buffer, schedule.results))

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
