"""Whether results are eager's. It is copied into each test that is written, so it needs torch alone."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def copy_with_layout(tensor: torch.Tensor) -> torch.Tensor:
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    memory = tensor.detach().as_strided((span if tensor.numel() else 0,), (1,))
    return memory.clone().as_strided(tensor.shape, tensor.stride())


def copies(args: Sequence[Any]) -> list[Any]:
    return [copy_with_layout(arg) if isinstance(arg, torch.Tensor) else arg for arg in args]


def outcome(function: Callable[..., Sequence[torch.Tensor]], args: Sequence[Any]) -> list[torch.Tensor]:
    """The results, and then the tensors among the arguments, which a call may update."""
    return [*function(*args), *(arg for arg in args if isinstance(arg, torch.Tensor))]


def differing(got: torch.Tensor, want: torch.Tensor) -> torch.Tensor:
    if not want.is_floating_point() or not want.numel():
        return got != want
    # Relative to the largest value too, because a sum's terms may cancel.
    tolerance, scale = TOLERANCES[want.dtype], want.nan_to_num(0, 0, 0).abs().max().item()
    return ~torch.isclose(got, want, rtol=tolerance, atol=tolerance * scale, equal_nan=True)


def _in_float64(function: Callable[..., Any], args: Sequence[Any]) -> list[torch.Tensor] | None:
    def wide(arg: Any) -> Any:
        if not isinstance(arg, torch.Tensor):
            return arg
        return arg.to("cpu", torch.float64 if arg.is_floating_point() else arg.dtype, copy=True)

    try:
        return outcome(function, [wide(arg) for arg in args])
    except (RuntimeError, TypeError):  # an op that names a dtype or a device may not take these
        return None


def first_difference(
    got: Sequence[torch.Tensor], unfused: Callable[..., Any], args: Sequence[Any]
) -> str | None:
    """`got` is an `outcome` for these arguments. An element may also be nearer to float64's than eager's."""
    exact = None
    for number, (ours, eager) in enumerate(zip(got, outcome(unfused, copies(args)), strict=True)):
        ours, eager = ours.detach().cpu(), eager.cpu()
        if (ours.dtype, ours.shape) != (eager.dtype, eager.shape):
            return f"result {number} is {ours.dtype}{list(ours.shape)}, not {eager.dtype}{list(eager.shape)}"
        wrong = differing(ours, eager)
        if wrong.any() and (exact := exact or _in_float64(unfused, args)):
            truth = exact[number].cpu()
            nearer = (ours.double() - truth.double()).abs() <= (eager.double() - truth.double()).abs()
            wrong &= differing(ours, truth.to(ours.dtype)) & ~(nearer & ours.isfinite())
        if wrong.any():
            first = tuple(wrong.nonzero()[0].tolist())
            return (
                f"{int(wrong.sum())} of the {wrong.numel()} elements of result {number} are wrong, "
                f"first {ours[first].item()} at {first} for eager's {eager[first].item()}"
            )
    return None
