"""Whether results are eager's. It is copied into each test that is written, so it needs torch alone."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
NUDGES = 8


def _memory(tensor: torch.Tensor) -> torch.Tensor:
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided((span if tensor.numel() else 0,), (1,))


def copy_with_layout(tensor: torch.Tensor) -> torch.Tensor:
    return _memory(tensor).clone().as_strided(tensor.shape, tensor.stride())


def copies(args: Sequence[Any]) -> list[Any]:
    return [copy_with_layout(arg) if isinstance(arg, torch.Tensor) else arg for arg in args]


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _in_float64(function: Callable[..., Any], args: Sequence[Any]) -> Sequence[torch.Tensor] | None:
    on_cpu = [arg.to("cpu", copy=True) if isinstance(arg, torch.Tensor) else arg for arg in args]
    try:
        return list(function(*(arg.double() if _is_float(arg) else arg for arg in on_cpu)))
    except (RuntimeError, TypeError):  # an op that names a dtype or a device may not take these
        return None


def _nudged(args: Sequence[Any], seed: int) -> list[Any]:
    """Copies in which each float is changed at random, by up to its tolerance."""
    generator, nudged = torch.Generator().manual_seed(seed), copies(args)
    for tensor in filter(_is_float, nudged):
        memory = _memory(tensor)
        draws = torch.rand(len(memory), generator=generator, dtype=torch.float64, device="cpu")
        changed = (memory.cpu() * (1 + (2 * draws - 1) * TOLERANCES[tensor.dtype])).to(tensor.dtype)
        memory.copy_(changed.where(changed.isfinite(), memory.cpu()))
    return nudged


def _largest(values: torch.Tensor) -> float:
    return values.nan_to_num(0, 0, 0).abs().max().item()


def _within(got: torch.Tensor, want: torch.Tensor, tolerance: float, floor: Any = 0.0) -> torch.Tensor:
    close = torch.isclose(got.double(), want.double(), rtol=tolerance, atol=0, equal_nan=True)
    return close.logical_or((got.double() - want.double()).abs() <= floor)


def first_difference(
    got: Sequence[torch.Tensor], reference: Callable[..., Any], args: Sequence[Any]
) -> str | None:
    """Each element is judged on its own scale, so a huge one, as in a mask, excuses no other.

    It may be near the reference's, or near float64's. Where terms cancel, it may be off by as much as the
    reference is at such elements, or by as much as nudging the arguments moves it.
    """
    exact = functools.cache(lambda: _in_float64(reference, args))
    nudged = functools.cache(lambda seed: reference(*_nudged(args, seed)))
    for number, (ours, eager) in enumerate(zip(got, reference(*copies(args)), strict=True)):
        ours, eager = ours.detach().cpu(), eager.cpu()
        if (ours.dtype, ours.shape) != (eager.dtype, eager.shape):
            return f"result {number} is {ours.dtype}{list(ours.shape)}, not {eager.dtype}{list(eager.shape)}"
        wrong = ours != eager
        if not eager.is_floating_point():
            if wrong.any() and (truths := exact()):
                wrong &= ours != truths[number]
        elif wrong.any():
            tolerance = TOLERANCES[eager.dtype]
            # Inside one op such as gelu, a term may cancel against the constant 1.
            floor = max(tolerance * min(_largest(eager), 0.01), torch.finfo(eager.dtype).tiny)
            wrong = ~_within(ours, eager, tolerance, floor)
            if wrong.any() and (truths := exact()):
                truth = truths[number].cpu()
                noise = _largest((eager - truth).where(~_within(eager, truth, tolerance), 0))
                wrong &= ~_within(ours, truth.to(ours.dtype), tolerance, max(floor, 2 * noise))
            for seed in range(NUDGES):
                if wrong.any():
                    moved = (nudged(seed)[number].cpu().double() - eager).abs().nan_to_num(0, 0)
                    wrong &= ~_within(ours, eager, 0, moved)
        if wrong.any():
            first = tuple(wrong.nonzero()[0].tolist())
            return (
                f"{int(wrong.sum())} of the {wrong.numel()} elements of result {number} are wrong, "
                f"first {ours[first].item()} at {first} for the reference's {eager[first].item()}"
            )
    return None
