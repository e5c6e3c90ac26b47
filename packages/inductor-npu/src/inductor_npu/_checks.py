"""Optional checks around each launch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from dvm_fusion._extension import Source, interpret, memory_of

from ._spec import KernelSpec

Launch = Callable[..., None]
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


class FusedLayoutContractError(RuntimeError):
    """A tensor reached a kernel with another layout than the kernel was compiled for."""


class AccuracyError(RuntimeError):
    """A kernel's result differs from the reference interpreter's."""


def copy_with_layout(tensor: torch.Tensor) -> torch.Tensor:
    return memory_of(tensor).clone().as_strided(tensor.shape, tensor.stride())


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


def _differing(got: torch.Tensor, want: torch.Tensor) -> torch.Tensor:
    if not want.is_floating_point():
        return got != want
    # Relative to the largest value too, because a sum's terms may cancel.
    tolerance, scale = _TOLERANCES[want.dtype], want.nan_to_num(0, 0, 0).abs().max().item()
    return ~torch.isclose(got, want, rtol=tolerance, atol=tolerance * scale, equal_nan=True)


def checking_accuracy(spec: KernelSpec, launch: Launch) -> Launch:
    count = len(spec.operands)

    def checked(*args: Any) -> None:
        expected = with_copied_outputs(spec, args[:count])
        launch(*args)
        interpret(spec.kernel, expected, dict(zip(spec.symbols, args[count:], strict=True)))
        for position in spec.written:
            got, want = args[position].detach(), expected[position]
            if want.numel() and (wrong := _differing(got, want)).any():
                first = tuple(wrong.nonzero()[0].tolist())
                raise AccuracyError(
                    f"{spec}: {int(wrong.sum())} of the {wrong.numel()} elements of tensor {position} are "
                    f"wrong, first {got[first].item()} at {first} for the reference's {want[first].item()}"
                )

    return checked
