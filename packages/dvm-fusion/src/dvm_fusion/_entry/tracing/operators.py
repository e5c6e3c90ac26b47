"""Keeping operators whole that tracing would replace by formulas with other results.

While it traces, torch swaps some operators for Python functions before any backend sees them. Those for
linear and cubic interpolation give NaN beside an infinity and round uint8 otherwise, the one for
`multilabel_margin_loss` passes on a NaN that eager skips, and the one for dropout copies a tensor that eager
returns as it is. A few derivatives also switch to another formula, which multiplies by a zero where eager
writes one.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._lowering.upsampling import WHOLE_FACTORS
from ..._torch import (
    is_plain_traced_tensor,
    nearest_by_indices,
    replacing_python_kernels,
    statically_known_true,
    suggest_memory_format,
    upsample_output_size,
)

aten = torch.ops.aten
_INTERPOLATIONS = "upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"
# With the position of the argument whose gradient each gives.
_NPU_GRADIENTS = {"npu_binary_cross_entropy_with_logits_backward": 1, "kl_div_target_backward": 2}


def _interpolate(
    op: Any, x: torch.Tensor, size: Any, align_corners: bool, scales: Sequence[float] | None
) -> Any:
    """As the C++ function does it, but without making constants of symbolic sizes."""
    return op(x, upsample_output_size(x.shape, size, scales), align_corners, *(scales or ()))


def _nearest(x: torch.Tensor, size: Any, scales: list[float] | None) -> Any:
    """Whole factors are faster as repeats than as the indices that tracing computes."""
    sizes = upsample_output_size(x.shape, size, scales)
    is_whole = all(
        any(
            statically_known_true(new == old * f) and (not scales or statically_known_true(scales[at] == f))
            for f in WHOLE_FACTORS
        )
        for at, (old, new) in enumerate(zip(x.shape[2:], sizes, strict=True))
    )
    return (
        aten.upsample_nearest2d(x, sizes, None, None)
        if is_whole and x.is_cpu
        else nearest_by_indices(x, size, scales)
    )


def _dropout(x: torch.Tensor, p: float, train: bool) -> Any:
    return aten.native_dropout(x, p, train)[0] if train and p != 0 else x


def _interpolation_gradient(
    grad: torch.Tensor, _: Any, input_size: Sequence[int], *rest: Any
) -> torch.Tensor:
    order = suggest_memory_format(grad) if grad.dim() > 3 else torch.contiguous_format
    return torch.empty(input_size, dtype=grad.dtype, device=grad.device, memory_format=order)


def _gradient_of(position: int, *args: Any, **settings: Any) -> Any:
    return args[position].new_empty(args[position].shape)


def _is_selected(x: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    return (x == result) | (x.isnan() & result.isnan())


def _has_at_most_one_zero(x: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    return (x == 0).sum() < 2


def _with_gradient_only_where(
    condition: Callable[..., torch.Tensor], op: Any, x: torch.Tensor, **settings: Any
) -> Any:
    """Elsewhere the gradient is zero, even if the result's is infinite or NaN."""
    # On a subclass, and under torch.func, eager uses tracing's formula too.
    if not (x.requires_grad and torch.is_grad_enabled() and is_plain_traced_tensor(x)):
        return op(x, **settings)
    alias = x.view_as(x)  # so that the hook sees only this operator's share of the gradient
    result = op(alias, **settings)
    values = x.detach(), result.detach()
    alias.register_hook(lambda grad: grad if grad is None else grad.where(condition(*values), 0))
    return result


def operators_as_in_eager() -> contextlib.AbstractContextManager[None]:
    """Trace inside it, and run any pass inside it that works out shapes again."""
    formulas: dict[Any, Callable[..., Any] | None] = {
        aten.dropout.default: _dropout,
        aten.upsample_nearest2d.vec: _nearest,
        aten.upsample_nearest2d.default: None,
        aten.multi_margin_loss.default: None,
        aten.multilabel_margin_loss_forward.default: None,
    }
    # Tracing never met these gradients before, and so has no shape functions for them that take symbolic
    # sizes.
    shapes: dict[Any, Callable[..., Any]] = {
        aten.multi_margin_loss_backward.default: functools.partial(_gradient_of, 1),
        aten.multilabel_margin_loss_backward.default: functools.partial(_gradient_of, 1),
    }
    # torch_npu differentiates these losses with operators of its own, which it gives no shape functions.
    for name, position in _NPU_GRADIENTS.items():
        if op := getattr(torch.ops.npu, name, None):
            shapes[op.default] = functools.partial(_gradient_of, position)
    for name in _INTERPOLATIONS:
        op, backward = getattr(aten, name), getattr(aten, f"{name}_backward")
        formulas |= {op.vec: functools.partial(_interpolate, op.default), op.default: None}
        shapes[backward.default] = _interpolation_gradient
    conditions = {getattr(aten, name).default: _is_selected for name in ("max", "min", "median", "nanmedian")}
    conditions[aten.prod.default] = _has_at_most_one_zero
    derivatives = {op: functools.partial(_with_gradient_only_where, each) for op, each in conditions.items()}
    return replacing_python_kernels(formulas, shapes, derivatives)
