"""Optional checks around each launch."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dvm_fusion._extension import AccuracyError, AscendProgram, evaluate, judge, plan, primitives, reference

from ._options import Options
from ._spec import KernelSpec

Launch = Callable[..., None]


class FusedLayoutContractError(RuntimeError):
    """A tensor reached a kernel with another layout than the kernel was compiled for."""


def with_copied_outputs(spec: KernelSpec, args: Sequence[Any]) -> list[Any]:
    written = spec.written
    return [judge.copy_with_layout(arg) if position in written else arg for position, arg in enumerate(args)]


def check_layout(spec: KernelSpec, args: Sequence[Any]) -> None:
    _check_layouts(spec, spec.layouts, args, dict(zip(spec.symbols, args[len(spec.layouts) :], strict=True)))


def _check_layouts(
    name: Any, layouts: Sequence[plan.Layout | None], args: Sequence[Any], symbols: Mapping[Any, Any]
) -> None:
    for position, (tensor, layout) in enumerate(zip(args, layouts, strict=False)):
        if layout is None:
            continue
        dtype, shape, strides = evaluate.evaluated(layout, symbols)
        # The stride of a dimension of size 1 means nothing, nor does any of an empty tensor.
        if (tensor.dtype, tensor.shape) != (dtype, shape) or (
            tensor.numel()
            and any(n > 1 and a != b for n, a, b in zip(shape, strides, tensor.stride(), strict=True))
        ):
            raise FusedLayoutContractError(
                f"{name}: tensor {position} is {tensor.dtype} of shape {tuple(tensor.shape)} and strides "
                f"{tensor.stride()}, but was compiled as {dtype} of shape {shape} and strides {strides}"
            )


def launch_and_check(spec: KernelSpec, launch: Launch, args: Sequence[Any]) -> None:
    tensors = args[: len(spec.layouts)]
    symbols = dict(zip(spec.symbols, args[len(tensors) :], strict=True))

    def interpreted(*copies: Any) -> list[Any]:
        reference.interpret(spec.kernel, copies, symbols)
        return [copies[position] for position in spec.written]

    before = with_copied_outputs(spec, tensors)
    launch(*args)
    if problem := judge.first_difference(
        [tensors[position] for position in spec.written], interpreted, before
    ):
        raise AccuracyError(f"{spec}: {problem}")


def watched_on_device(
    options: Options, step: plan.DeviceLaunch, program: AscendProgram
) -> Callable[..., Any]:
    """The checks and the log, around the kernels between two calls of ATen. The VM is the reference."""
    graph, count = step.graph, len(step.operands)
    names = "+".join(kernel.name for kernel in step.kernels) or "copy"
    sources = dict.fromkeys(source for kernel in step.kernels for source in kernel.sources)
    name = f"{names} (from {', '.join(sources) or 'no line of yours'})"
    updated = [output.into for output in graph.outputs if output.into is not None]

    def with_updates(run: Callable[..., Any], *args: Any) -> list[Any]:
        return [*run(*args), *(args[position] for position in updated)]

    def run(*args: Any) -> Any:
        if options.check_layout:
            _check_layouts(name, step.layouts, args, dict(zip(graph.symbols, args[count:], strict=True)))
        if options.debug_log:
            with open(options.debug_log, "a", encoding="utf-8") as log:
                tensors = (f"{primitives.dtype_name(x.dtype)}{list(x.shape)}" for x in args[:count])
                print(f"{names}({', '.join(tensors)}) on {graph.device}", file=log)
        if not options.check_accuracy:
            return program(*args)
        before = [*(x.detach().cpu() for x in args[:count]), *args[count:]]
        results = with_updates(program, *args)
        if problem := judge.first_difference(
            results, functools.partial(with_updates, program.on_host()), before
        ):
            raise AccuracyError(f"{name}: {problem}")
        return tuple(results[: len(results) - len(updated)])

    return run
