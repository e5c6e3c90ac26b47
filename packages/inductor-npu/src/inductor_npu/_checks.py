"""Optional checks around each launch."""

from collections.abc import Callable, Sequence
from typing import Any

from dvm_fusion._extension import AccuracyError, evaluate, judge, reference

from ._spec import KernelSpec

Launch = Callable[..., None]


class FusedLayoutContractError(RuntimeError):
    """A tensor reached a kernel with another layout than the kernel was compiled for."""


def with_copied_outputs(spec: KernelSpec, args: Sequence[Any]) -> list[Any]:
    written = spec.written
    return [judge.copy_with_layout(arg) if position in written else arg for position, arg in enumerate(args)]


def check_layout(spec: KernelSpec, args: Sequence[Any]) -> None:
    symbols = dict(zip(spec.symbols, args[len(spec.layouts) :], strict=True))
    for position, (tensor, layout) in enumerate(zip(args, spec.layouts, strict=False)):
        if layout is None:
            continue
        dtype, shape, strides = evaluate.evaluated(layout, symbols)
        # The stride of a dimension of size 1 means nothing, nor does any of an empty tensor.
        if (tensor.dtype, tensor.shape) != (dtype, shape) or (
            tensor.numel()
            and any(n > 1 and a != b for n, a, b in zip(shape, strides, tensor.stride(), strict=True))
        ):
            raise FusedLayoutContractError(
                f"{spec}: tensor {position} is {tensor.dtype} of shape {tuple(tensor.shape)} and strides "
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
