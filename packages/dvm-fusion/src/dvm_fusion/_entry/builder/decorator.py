"""The `@kernel` decorator, and the callable that it makes."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._ir.evaluate import evaluator
from ..._ir.tensor import Unsupported
from ..._loader import LoadedPlan, load_tensor_graph
from ..._options import Options
from ..._torch import storage_identity
from .recorder import Kernel, Parameter
from .replay import Replay

KERNEL_TYPES = ("vector", "spec", "vector:opt_fractal", "mix", "split")
_REMEMBERED_SHAPES = 256


class _Variant:
    """The programs for all launches that make the same decisions."""

    def __init__(self, replay: Replay) -> None:
        self.graph = replay.graph()
        self.tensor_positions = replay.tensor_positions
        self.symbol_sources = list(replay.symbols.values())
        self.result_shapes = evaluator(
            tuple(out.node.shape for out in self.graph.outputs), self.graph.symbols
        )
        self._programs: dict[str, LoadedPlan] = {}
        self.latest = self.program_on("cpu")

    def program_on(self, device: str) -> LoadedPlan:
        if device not in self._programs:
            try:
                self._programs[device] = load_tensor_graph(
                    dataclasses.replace(self.graph, device=device), Options.read()
                )
            except Unsupported as refusal:
                raise ValueError(f"this kernel cannot run on {device}: {refusal}") from None
        self.latest = self._programs[device]
        return self.latest

    @functools.cached_property
    def program_into_given(self) -> LoadedPlan:
        return load_tensor_graph(self.graph, Options.read(), allocates=False)

    def arguments(self, inputs: Sequence[Any]) -> list[Any]:
        arguments = [inputs[position] for position in self.tensor_positions]
        for position, place in self.symbol_sources:
            value = inputs[position]
            arguments.append(value if place is None else getattr(value, "shape", value)[place])
        return arguments


def _problem(parameter: Parameter, value: Any, dynamic: bool) -> Exception | None:
    kind, dtype, shape, strides = parameter
    if kind == "scalar":
        fits = isinstance(value, int if dtype is not None and not dtype.is_floating_point else int | float)
        return None if fits else TypeError(f"must be a {dtype or 'Python'} number, not {value!r}")
    if kind == "int_array":
        fits = isinstance(value, list | tuple) and all(type(item) is int for item in value)
        return None if fits else TypeError(f"must be a list of integers, not {value!r}")
    if not isinstance(value, torch.Tensor):
        return TypeError(f"must be a tensor, not a {type(value).__name__}")
    if value.device.type not in ("cpu", "npu"):
        return ValueError(f"must be on the CPU or an NPU, not on {value.device}")
    if value.dtype != dtype:
        return TypeError(f"must be {dtype}, not {value.dtype}")
    if dynamic:
        return (
            None
            if value.dim() == len(shape)
            else ValueError(f"must have {len(shape)} dimensions, not {value.dim()}")
        )
    if value.shape != shape:
        return ValueError(f"must have shape {list(shape)}, not {list(value.shape)}")
    if strides and any(n > 1 and a != b for n, a, b in zip(shape, strides, value.stride(), strict=True)):
        return ValueError(f"must have strides {list(strides)}, not {list(value.stride())}")
    return None


class FusedKernel:
    """What `@kernel` makes. Keyword arguments to a launch, such as `stream`, are ignored."""

    def __init__(self, builder: Callable[[Kernel], object], dynamic: bool) -> None:
        functools.update_wrapper(self, builder, updated=())
        self._name = getattr(builder, "__name__", "kernel")
        self._recorded = recorded = Kernel(dynamic)
        builder(recorded)
        if not recorded._stores:
            raise ValueError(f"{self._name} stores nothing")
        self._variants: dict[Any, _Variant] = {}  # by their decisions
        self._by_shapes: dict[Any, _Variant] = {}
        self._latest = None if dynamic else _Variant(self._replay((), None))

    def _replay(self, inputs: Sequence[Any], log: Sequence[Any] | None) -> Replay:
        replay = Replay(inputs, log)
        for handle in self._recorded._handles:
            replay.run(handle)
        return replay

    def _variant(self, inputs: Sequence[Any]) -> _Variant:
        dynamic = self._recorded._dynamic
        for position, (parameter, value) in enumerate(zip(self._recorded._parameters, inputs, strict=True)):
            if problem := _problem(parameter, value, dynamic):
                raise type(problem)(f"{self._name}: argument {position} {problem}")
        if not dynamic and self._latest:
            return self._latest
        # A float is never a size, so its value decides nothing.
        shapes = tuple(
            float if isinstance(x, float) else x if isinstance(x, int) else tuple(getattr(x, "shape", x))
            for x in inputs
        )
        if (variant := self._by_shapes.get(shapes)) is None:
            log = self._replay(inputs, None).log
            key = (*log, *(len(shape) if isinstance(shape, tuple) else shape is float for shape in shapes))
            variant = self._variants.get(key) or self._variants.setdefault(
                key, _Variant(self._replay(inputs, log))
            )
            if len(self._by_shapes) >= _REMEMBERED_SHAPES:
                self._by_shapes.clear()
            self._by_shapes[shapes] = variant
        self._latest = variant
        return variant

    def _device(self, args: Sequence[Any]) -> str:
        devices = sorted({str(arg.device) for arg in args if isinstance(arg, torch.Tensor)}) or ["cpu"]
        if len(devices) > 1:
            raise ValueError(
                f"{self._name}: the tensors are on {' and '.join(devices)}, and must be on one device"
            )
        return devices[0]

    def _expect(self, args: Sequence[Any], outputs: int) -> None:
        inputs = len(self._recorded._parameters)
        if len(args) != inputs + outputs:
            wanted = f"{inputs} inputs" + f" and {outputs} outputs" * bool(outputs)
            raise TypeError(f"{self._name} takes {wanted}, but got {len(args)} arguments")

    def __call__(self, *inputs: Any, **ignored: Any) -> Any:
        """One tensor for one store, and a tuple for several."""
        self._expect(inputs, 0)
        variant = self._variant(inputs)
        results = variant.program_on(self._device(inputs)).runner.run(*variant.arguments(inputs))
        return results[0] if len(results) == 1 else results

    def run(self, *args: Any, **ignored: Any) -> None:
        """Write the results into the tensors that follow the inputs. These may be inputs too."""
        stores = self._recorded._stores
        self._expect(args, stores)
        inputs, outputs = args[:-stores], args[-stores:]
        variant = self._variant(inputs)
        arguments = variant.arguments(inputs)
        wanted = variant.result_shapes(arguments[len(variant.tensor_positions) :])
        for position, (shape, output, given) in enumerate(
            zip(wanted, variant.graph.outputs, outputs, strict=True)
        ):
            if problem := _problem(Parameter("tensor", output.node.dtype, shape), given, dynamic=False):
                raise type(problem)(f"{self._name}: output {position} {problem}")
        read = {storage_identity(inputs[position]) for position in variant.tensor_positions}
        written = {storage_identity(output) for output in outputs}
        device = self._device(args)
        if device == "cpu" and len(written) == stores and not written & read:
            variant.program_into_given(*arguments, *outputs)
            torch.autograd.graph.increment_version(outputs)
        else:
            with torch.no_grad():
                for output, result in zip(outputs, variant.program_on(device)(*arguments), strict=True):
                    output.copy_(result)

    @property
    def kobj(self) -> "FusedKernel":
        """Where torch_npu keeps `dump` and `das`."""
        return self

    def dump(self) -> str:
        """The tensor graph and its loop kernels. A dynamic kernel shows those of its latest launch."""
        if not self._latest:
            return ""
        program = self._latest.latest
        on_device = (
            f"{k.name}: a {k.stage.kind} kernel" for each in program.device_programs for k in each.kernels
        )
        return "\n\n".join(
            [str(self._latest.graph), *(f"{k.name}:\n{k.kernel}" for k in program.launchers), *on_device]
        )

    def das(self) -> str:
        """The bytecode, disassembled."""
        if not self._latest:
            return ""
        program = self._latest.latest
        on_device = (f"{k.name}:\n{k.das()}" for each in program.device_programs for k in each.kernels)
        return "\n\n".join([*(f"{k.name}:\n{k.bytecode}" for k in program.launchers), *on_device])


def kernel(
    ktype: str = "split", dyn_shape: bool = False
) -> Callable[[Callable[[Kernel], object]], FusedKernel]:
    """Decorate `builder(k)` to get a kernel. With `dyn_shape`, only the rank of each load is fixed."""
    if callable(ktype):
        raise TypeError("write @kernel(), with the parentheses")
    if ktype not in KERNEL_TYPES:
        raise ValueError(f"ktype must be one of {', '.join(KERNEL_TYPES)}, not {ktype!r}")
    return lambda builder: FusedKernel(builder, dyn_shape)
