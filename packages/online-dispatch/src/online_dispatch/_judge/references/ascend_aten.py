"""Where torch_npu computes ATen's ops in its own way: other backward ops, and other saved tensors."""

import itertools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._ops.arguments import Arguments
from ..._ops.evidence import Evidence, Uncheckable
from ..guards import points_into_planes, pooled_dims
from .table import by_name, call_with, devices_own, like_the_op, on_ascend

aten = torch.ops.aten


def _reduced(full: Tensor, operand: Tensor, own_shape: torch.Size, theirs: Any) -> Tensor:
    """Autograd sums a gradient down to its operand's shape, so the kernel need not have done so."""
    if isinstance(theirs, Tensor) and theirs.shape != operand.shape:
        if theirs.shape in (full.shape, own_shape):
            return full.sum_to_size(theirs.shape)
        if operand.dim() == 1 and theirs.shape == (*full.shape[:-2], len(operand)):
            return full.flatten(-2)
    return full.sum_to_size(own_shape).reshape(operand.shape)


@by_name("aten.matmul_backward")
def matmul_backward(given: Arguments, evidence: Evidence) -> tuple[Tensor | None, ...]:
    grad, a, b, mask = (given[name] for name in evidence.op.argument_names[:4])
    left, right = a[None] if a.dim() == 1 else a, b[:, None] if b.dim() == 1 else b
    batch = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    grad = grad.reshape(*batch, left.shape[-2], right.shape[-1])
    grad_a = grad_b = None
    if mask[0]:
        grad_a = _reduced(grad @ right.mH, a, left.shape, evidence.outputs.get("output[0]"))
    theirs = evidence.outputs.get("output[1]")
    if mask[1] and b.dim() == 2 and getattr(theirs, "shape", b.shape) == b.shape:
        # A layer's weight: one product, and no copy of the gradient for each item of the batch.
        grad_b = left.flatten(0, -2).mH @ grad.flatten(0, -2)
    elif mask[1]:
        grad_b = _reduced(left.mH @ grad, b, right.shape, theirs)
    return grad_a, grad_b


@like_the_op("aten.linear_backward")
def linear_backward(x: Tensor, grad: Tensor, weight: Tensor, output_mask: list[bool]) -> tuple[Tensor, ...]:
    rows = grad.reshape(-1, grad.shape[-1])
    return grad @ weight, rows.mT @ x.reshape(-1, x.shape[-1]), rows.sum(0)


@like_the_op("repeat_interleave_backward_int repeat_interleave_backward_tensor")
def repeat_interleave_backward(
    grad: Tensor, x: Tensor, repeats: int | Tensor, dim: int | None = None
) -> Tensor:
    rows, axis = (x.flatten(), 0) if dim is None else (x, dim)
    counts = torch.as_tensor(repeats).expand(rows.shape[axis])
    if (counts < 0).any() or counts.double().sum() != grad.shape[axis]:
        raise Uncheckable("has repeats that do not fit its gradient")
    sources = torch.repeat_interleave(counts)
    return grad.new_zeros(rows.shape).index_add_(axis, sources, grad).reshape(x.shape)


def _saves_variance(evidence: Evidence, is_training: bool) -> bool:
    """Before the 950, batch norm saves the variance where ATen has one over the standard deviation."""
    return is_training and evidence.chip.startswith("Ascend") and not evidence.chip.startswith("Ascend95")


@on_ascend("aten.native_batch_norm")
def batch_norm(given: Arguments, evidence: Evidence) -> Any:
    results = call_with(evidence, given)
    if not _saves_variance(evidence, given["training"]):
        return results
    x = given["input"].to(results[2].dtype)
    return *results[:2], results[2].copy_(x.var([0, *range(2, x.dim())], correction=0))


@on_ascend("aten.native_batch_norm_backward")
def batch_norm_backward(given: Arguments, evidence: Evidence) -> Any:
    if not _saves_variance(evidence, given["train"]):
        return call_with(evidence, given)
    return call_with(evidence, given, save_invstd=(given["save_invstd"] + given["eps"]).rsqrt())


@on_ascend("aten.log_sigmoid_backward")
def log_sigmoid_backward(given: Arguments, evidence: Evidence) -> Any:
    return call_with(evidence, given, buffer=(-given["self"].abs()).exp())


@on_ascend("aten.native_dropout_backward")
def dropout_backward(given: Arguments, evidence: Evidence) -> Any:
    grad, mask = given["grad_output"], given["mask"]
    if mask.dtype is not torch.uint8 or mask.dim() != 1:
        return call_with(evidence, given)
    if mask.numel() * 8 < grad.numel():
        raise Uncheckable("has a mask with fewer bits than its gradient has values")
    # CANN does not document the order of a byte's bits, so take the one that explains more of the zeros.
    is_kept = devices_own(evidence, "output", grad) != 0
    masks = [
        torch.from_numpy(np.unpackbits(mask.numpy(), count=grad.numel(), bitorder=order)).view(grad.shape)
        for order in ("little", "big")
    ]
    return call_with(evidence, given, mask=max(masks, key=lambda bits: int((bits * is_kept).sum())).bool())


@on_ascend("aten.adaptive_max_pool2d_backward aten.adaptive_max_pool3d_backward")
def adaptive_max_pool_backward(given: Arguments, evidence: Evidence) -> Any:
    if not points_into_planes(evidence.op.stem, given):
        raise Uncheckable("has indices that point outside its input")
    return call_with(evidence, given, indices=given["indices"].long())


@on_ascend("aten.max_pool2d_with_indices_backward aten.max_pool3d_with_indices_backward")
def max_pool_backward(given: Arguments, evidence: Evidence) -> Any:
    """The indices may be a private bit mask, so the maxima are found again."""
    dims = pooled_dims(evidence.op.stem)
    x = evidence.tensors["self"].double()  # As it was: a nudged copy could have its maxima elsewhere.
    window = [given[name] for name in ("kernel_size", "stride", "padding", "dilation")]
    pool = aten.max_pool2d_with_indices if dims == 2 else aten.max_pool3d_with_indices
    maxima, indices = pool(x, *window, given["ceil_mode"])
    ours = call_with(evidence, given, indices=indices)
    # Any of several equal maxima may get the gradient, as long as none of it is lost.
    theirs, tied = devices_own(evidence, "output", ours), _tied(x, maxima, dims, *window)
    planes = tuple(range(-dims, 0))
    lost = ((theirs - ours) * tied).sum(planes, keepdim=True).abs()
    rounding = 4 * torch.finfo(evidence.tensors["self"].dtype).eps
    is_whole = lost <= rounding * ((theirs.abs() + ours.abs()) * tied).sum(planes, keepdim=True)
    return ours.copy_(torch.where(tied & is_whole, theirs, ours))


def _tied(x: Tensor, maxima: Tensor, dims: int, *window: list[int]) -> Tensor:
    """Where an element shares the maximum of some window with another."""
    kernel, stride, padding, dilation = (list(sizes or window[0]) * dims for sizes in window)
    inner, outer, windows = [], [], []
    for axis in range(dims):
        size, reach = x.shape[axis - dims], (maxima.shape[axis - dims] - 1) * stride[axis] + 1
        starts = range(0, kernel[axis] * dilation[axis], dilation[axis])
        inner.append(slice(padding[axis], padding[axis] + size))
        outer.append(max(padding[axis] + size, starts[-1] + reach))
        windows.append([slice(start, start + reach, stride[axis]) for start in starts])
    padded = x.new_full((*x.shape[:-dims], *outer), math.nan)
    middle: Any = (..., *inner)
    padded[middle] = x
    places: list[Any] = [(..., *place) for place in itertools.product(*windows)]
    is_shared = torch.stack([padded[place] == maxima for place in places]).sum(0) > 1
    tied = torch.zeros_like(padded, dtype=torch.bool)
    for place in places:
        tied[place] |= (padded[place] == maxima) & is_shared
    return tied[middle]
