"""CPU references for torch_npu's fused ops. They are found by name, so torch_npu is never imported."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._intercept.evidence import Uncheckable


def _rotate(x: Tensor, mode: str) -> Tensor:
    if mode == "half":
        first, second = x.chunk(2, dim=-1)
        return torch.cat((-second, first), dim=-1)
    if mode == "interleave":
        return torch.stack((-x[..., 1::2], x[..., ::2]), dim=-1).flatten(-2)
    raise Uncheckable(f"has no reference for rotary_mode={mode!r}")


def rotary_mul(
    x: Tensor, cos: Tensor, sin: Tensor, rotary_mode: str = "half", rotate: Tensor | None = None
) -> Tensor:
    return x * cos + (_rotate(x, rotary_mode) if rotate is None else x @ rotate) * sin


def rotary_mul_backward(
    grad: Tensor, x: Tensor, cos: Tensor, sin: Tensor, rotary_mode: str = "half"
) -> tuple[Tensor, None, None]:
    # The kernel fills in the tables' gradients only when they are needed, so those are not compared.
    return grad * cos - _rotate(grad * sin, rotary_mode), None, None


def _at_least_float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def rms_norm(x: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    dims = tuple(range(-gamma.dim(), 0))
    rstd = torch.rsqrt(_at_least_float32(x).square().mean(dims, keepdim=True) + epsilon)
    return (x * rstd * gamma).to(x.dtype), rstd


def rms_norm_backward(grad: Tensor, x: Tensor, gamma: Tensor, rstd: Tensor) -> tuple[Tensor, Tensor]:
    normalised = _at_least_float32(x) * rstd
    scaled = _at_least_float32(grad) * gamma
    projection = (scaled * normalised).mean(tuple(range(-gamma.dim(), 0)), keepdim=True)
    return ((scaled - normalised * projection) * rstd).to(x.dtype), (grad * normalised).sum_to_size(
        gamma.shape
    )


def add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, ...]:
    total = x1 + x2
    return (*rms_norm(total, gamma, epsilon), total)


def swiglu(x: Tensor, dim: int = -1) -> Tensor:
    gate, value = x.chunk(2, dim)
    return torch.nn.functional.silu(gate) * value


def swiglu_backward(grad: Tensor, x: Tensor, dim: int = -1) -> Tensor:
    gate, value = x.chunk(2, dim)
    sigmoid = torch.sigmoid(gate)
    return torch.cat((grad * value * sigmoid * (1 + gate * (1 - sigmoid)), grad * gate * sigmoid), dim)


def dtype_cast(x: Tensor, dtype: torch.dtype | int, input_dtype: int | None = None) -> Tensor:
    if isinstance(dtype, int):
        dtype = _SCALAR_TYPES.get(dtype, dtype)
    if isinstance(dtype, int) or input_dtype is not None:
        raise Uncheckable("casts to or from a dtype that only Ascend has")
    return x.to(dtype)


def format_cast(x: Tensor, acl_format: int, *dtypes: int | None, **named_dtypes: int | None) -> Tensor:
    """A private format changes the storage, never the values."""
    if any(dtype is not None for dtype in (*dtypes, *named_dtypes.values())):
        raise Uncheckable("casts to or from a dtype that only Ascend has")
    return x.clone()


def matmul_backward(grad: Tensor, a: Tensor, b: Tensor, mask: list[bool]) -> tuple[Tensor | None, ...]:
    """torch_npu differentiates matmul and linear whole, with ATen ops that have no CPU kernel."""
    left, right = a[None] if a.dim() == 1 else a, b[:, None] if b.dim() == 1 else b
    batch = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    grad = grad.reshape(*batch, left.shape[-2], right.shape[-1])
    return (
        (grad @ right.mH).sum_to_size(left.shape).reshape(a.shape) if mask[0] else None,
        (left.mH @ grad).sum_to_size(right.shape).reshape(b.shape) if mask[1] else None,
    )


def linear_backward(x: Tensor, grad: Tensor, weight: Tensor, output_mask: list[bool]) -> tuple[Tensor, ...]:
    rows = grad.reshape(-1, grad.shape[-1])
    return grad @ weight, rows.mT @ x.reshape(-1, x.shape[-1]), rows.sum(0)


# `npu_dtype_cast` takes its dtype as c10's number for it.
_SCALAR_TYPES = dict(enumerate((torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)))
_SCALAR_TYPES |= {5: torch.float16, 6: torch.float32, 7: torch.float64, 11: torch.bool, 15: torch.bfloat16}

REFERENCES: dict[str, Callable[..., Any]] = {
    "aten.matmul_backward": matmul_backward,
    "aten.linear_backward": linear_backward,
    "npu.npu_rotary_mul": rotary_mul,
    "npu.npu_rotary_mul_backward": rotary_mul_backward,
    "npu.npu_rms_norm": rms_norm,
    "npu.npu_rms_norm_backward": rms_norm_backward,
    "npu.npu_add_rms_norm": add_rms_norm,
    "npu.npu_swiglu": swiglu,
    "npu.npu_swiglu_backward": swiglu_backward,
    "npu.npu_dtype_cast": dtype_cast,
    "npu._npu_dtype_cast": dtype_cast,
    "npu._npu_dtype_cast_backward": dtype_cast,
    "npu.npu_format_cast": format_cast,
    "npu._npu_format_cast": format_cast,
}
