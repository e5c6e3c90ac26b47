"""Optional checks around each launch."""

from collections.abc import Callable, Sequence
from typing import Any

from dvm_fusion._extension import AccuracyError, Source, copy_with_layout, differing, interpret

from ._spec import KernelSpec

Launch = Callable[..., None]


class FusedLayoutContractError(RuntimeError):
    """A tensor reached a kernel with another layout than the kernel was compiled for."""


def with_copied_outputs(spec: KernelSpec, args: Sequence[Any]) -> list[Any]:
    written = spec.written
    return [copy_with_layout(arg) if position in written else arg for position, arg in enumerate(args)]


def layouts_function(spec: KernelSpec) -> Callable[..., Sequence[tuple[tuple[int, ...], tuple[int, ...]]]]:
    """From the values of the symbols to each tensor's shape and strides."""
    source = Source("layouts", [str(symbol) for symbol in spec.symbols])
    source.line(f"return {source.value(spec.operands)}")
    return source.function()


def checking_layout(spec: KernelSpec, launch: Launch) -> Launch:
    layouts, count = layouts_function(spec), len(spec.operands)

    def checked(*args: Any) -> None:
        for position, (shape, strides) in enumerate(layouts(*args[count:])):
            tensor, dtype = args[position], spec.kernel.tensors[position].dtype
            # The stride of a dimension of size 1 means nothing, nor does any of an empty tensor.
            if (tensor.dtype, tensor.shape) != (dtype, shape) or (
                tensor.numel()
                and any(n > 1 and a != b for n, a, b in zip(shape, strides, tensor.stride(), strict=True))
            ):
                raise FusedLayoutContractError(
                    f"{spec}: tensor {position} is {tensor.dtype} of shape {tuple(tensor.shape)} and strides "
                    f"{tensor.stride()}, but was compiled as {dtype} of shape {shape} and strides {strides}"
                )
        launch(*args)

    return checked


def checking_accuracy(spec: KernelSpec, launch: Launch) -> Launch:
    count = len(spec.operands)

    def checked(*args: Any) -> None:
        expected = with_copied_outputs(spec, args[:count])
        launch(*args)
        interpret(spec.kernel, expected, dict(zip(spec.symbols, args[count:], strict=True)))
        for position in spec.written:
            got, want = args[position].detach(), expected[position]
            if (wrong := differing(got, want)).any():
                first = tuple(wrong.nonzero()[0].tolist())
                raise AccuracyError(
                    f"{spec}: {int(wrong.sum())} of the {wrong.numel()} elements of tensor {position} are "
                    f"wrong, first {got[first].item()} at {first} for the reference's {want[first].item()}"
                )

    return checked
