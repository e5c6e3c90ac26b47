"""torch_npu's fused activations, norms, rotary embeddings, casts and other simple ops."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._ops.evidence import Uncheckable
from .table import at_least_float32, like_the_op, refuse_unless

# `npu_dtype_cast` takes its dtype as c10's number for it.
_SCALAR_TYPES = dict(enumerate((torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)))
_SCALAR_TYPES |= {5: torch.float16, 6: torch.float32, 7: torch.float64, 11: torch.bool, 15: torch.bfloat16}
_ASCEND_DTYPE = "casts to or from a dtype that only Ascend has"
_GELU_FORMULAS = ("none", "tanh")
_FAST_GELU_SLOPE = 1.702
_MASKED_SCORE = -10_000.0


def _rotate(x: Tensor, mode: str) -> Tensor:
    refuse_unless(mode in ("half", "interleave"), f"rotary_mode={mode!r}")
    if mode == "interleave":
        return torch.stack((-x[..., 1::2], x[..., ::2]), dim=-1).flatten(-2)
    first, second = x.chunk(2, dim=-1)
    return torch.cat((-second, first), dim=-1)


@like_the_op("npu_rotary_mul")
def rotary_mul(
    x: Tensor, cos: Tensor, sin: Tensor, rotary_mode: str = "half", rotate: Tensor | None = None
) -> Tensor:
    return x * cos + (_rotate(x, rotary_mode) if rotate is None else x @ rotate) * sin


@like_the_op("npu_rotary_mul_backward")
def rotary_mul_backward(
    grad: Tensor, x: Tensor, cos: Tensor, sin: Tensor, rotary_mode: str = "half"
) -> tuple[Tensor, None, None]:
    # The kernel fills in the tables' gradients only when they are needed, so those are not compared.
    return grad * cos - _rotate(grad * sin, rotary_mode), None, None


@like_the_op("npu_apply_rotary_pos_emb")
def apply_rotary_pos_emb(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, layout: str = "BSND", rotary_mode: str = "half"
) -> tuple[Tensor, ...]:
    return tuple(x.copy_(rotary_mul(x, cos, sin, rotary_mode)) for x in (query, key))


def _normalised_dims(gamma: Tensor) -> tuple[int, ...]:
    return tuple(range(-gamma.dim(), 0))


@like_the_op("npu_rms_norm")
def rms_norm(x: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    rstd = torch.rsqrt(at_least_float32(x).square().mean(_normalised_dims(gamma), keepdim=True) + epsilon)
    return (x * rstd * gamma).to(x.dtype), rstd


@like_the_op("npu_rms_norm_backward")
def rms_norm_backward(grad: Tensor, x: Tensor, gamma: Tensor, rstd: Tensor) -> tuple[Tensor, Tensor]:
    normalised = at_least_float32(x) * rstd
    scaled = at_least_float32(grad) * gamma
    projection = (scaled * normalised).mean(_normalised_dims(gamma), keepdim=True)
    grad_x = (scaled - normalised * projection) * rstd
    return grad_x.to(x.dtype), (grad * normalised).sum_to_size(gamma.shape)


@like_the_op("npu_add_rms_norm")
def add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, ...]:
    total = x1 + x2
    return (*rms_norm(total, gamma, epsilon), total)


@like_the_op("npu_add_layer_norm")
def add_layer_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor, epsilon: float = 1e-5, wants_sum: bool = False
) -> tuple[Tensor | None, ...]:
    total = x1 + x2
    exact = at_least_float32(x1) + x2
    variance, mean = torch.var_mean(exact, _normalised_dims(gamma), correction=0, keepdim=True)
    rstd = torch.rsqrt(variance + epsilon)
    result = ((exact - mean) * rstd * gamma + beta).to(total.dtype)
    rows = (*total.shape[: -gamma.dim()], 1)
    return result, mean.reshape(rows), rstd.reshape(rows), total if wants_sum else None


@like_the_op("npu_add_layer_norm_backward")
def add_layer_norm_backward(
    grad: Tensor | None,
    x1: Tensor,
    x2: Tensor,
    rstd: Tensor,
    mean: Tensor,
    gamma: Tensor,
    grad_sum: Tensor | None,
) -> tuple[Tensor, ...]:
    dims, total = _normalised_dims(gamma), at_least_float32(x1) + x2
    rows = (*total.shape[: -gamma.dim()], *[1] * gamma.dim())
    grad = torch.zeros_like(total) if grad is None else at_least_float32(grad)
    normalised, scaled = (total - mean.reshape(rows)) * rstd.reshape(rows), grad * gamma
    centred = scaled - scaled.mean(dims, True) - normalised * (scaled * normalised).mean(dims, True)
    grad_x = (centred * rstd.reshape(rows) + (0 if grad_sum is None else grad_sum)).to(x1.dtype)
    return grad_x, grad_x, (grad * normalised).sum_to_size(gamma.shape), grad.sum_to_size(gamma.shape)


like_the_op("npu_layer_norm_eval")(F.layer_norm)


@like_the_op("npu_group_norm_silu")
def group_norm_silu(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, group: int, eps: float = 1e-5
) -> tuple[Tensor, ...]:
    variance, mean = torch.var_mean(at_least_float32(x).reshape(len(x), group, -1), -1, correction=0)
    result = F.silu(F.group_norm(x, group, weight, bias, eps))
    return result, mean.to(x.dtype), torch.rsqrt(variance + eps).to(x.dtype)


@like_the_op("npu_swiglu")
def swiglu(x: Tensor, dim: int = -1) -> Tensor:
    gate, value = x.chunk(2, dim)
    return F.silu(gate) * value


@like_the_op("npu_swiglu_backward")
def swiglu_backward(grad: Tensor, x: Tensor, dim: int = -1) -> Tensor:
    gate, value = x.chunk(2, dim)
    sigmoid = torch.sigmoid(gate)
    return torch.cat((grad * value * sigmoid * (1 + gate * (1 - sigmoid)), grad * gate * sigmoid), dim)


like_the_op("npu_gelu")(F.gelu)
like_the_op("npu_gelu_backward")(torch.ops.aten.gelu_backward.default)


like_the_op("npu_mish")(F.mish)


@like_the_op("npu_mish_backward")
def mish_backward(grad: Tensor, x: Tensor) -> Tensor:
    tanh = F.softplus(x).tanh()
    return grad * (tanh + x * x.sigmoid() * (1 - tanh * tanh))


@like_the_op("npu_fast_gelu fast_gelu")
def fast_gelu(x: Tensor) -> Tensor:
    return x * torch.sigmoid(_FAST_GELU_SLOPE * x)


@like_the_op("npu_fast_gelu_backward")
def fast_gelu_backward(grad: Tensor, x: Tensor) -> Tensor:
    gate = torch.sigmoid(_FAST_GELU_SLOPE * x)
    return grad * gate * (1 + _FAST_GELU_SLOPE * x * (1 - gate))


def _gate_first(halves: tuple[Tensor, ...], activate_left: bool) -> tuple[Tensor, ...]:
    return halves if activate_left else halves[::-1]


@like_the_op("npu_geglu")
def geglu(x: Tensor, dim: int = -1, approximate: int = 1, activate_left: bool = False) -> tuple[Tensor, ...]:
    gate, value = _gate_first(x.chunk(2, dim), activate_left)
    activated = F.gelu(gate, approximate=_GELU_FORMULAS[approximate])
    return activated * value, activated


@like_the_op("npu_geglu_grad")
def geglu_grad(
    grad: Tensor, x: Tensor, gelu: Tensor, dim: int = -1, approximate: int = 1, activate_left: bool = False
) -> Tensor:
    gate, value = _gate_first(x.chunk(2, dim), activate_left)
    grad_gate = torch.ops.aten.gelu_backward(grad * value, gate, approximate=_GELU_FORMULAS[approximate])
    return torch.cat(_gate_first((grad_gate, grad * gelu), activate_left), dim)


def _softmax_mask(x: Tensor, mask: Tensor, is_causal: bool) -> Tensor:
    return torch.ones(x.shape[-2:], dtype=torch.bool).triu(1) if is_causal else mask.bool()


@like_the_op("npu_scaled_masked_softmax")
def scaled_masked_softmax(x: Tensor, mask: Tensor, scale: float = 1, is_causal: bool = False) -> Tensor:
    scores = (at_least_float32(x) * scale).masked_fill(_softmax_mask(x, mask, is_causal), _MASKED_SCORE)
    return scores.softmax(-1).to(x.dtype)


@like_the_op("npu_scaled_masked_softmax_backward")
def scaled_masked_softmax_backward(
    grad: Tensor, y: Tensor, mask: Tensor, scale: float, is_causal: bool
) -> Tensor:
    weighted = at_least_float32(grad) * y
    grad_x = (weighted - y * weighted.sum(-1, keepdim=True)) * scale
    return grad_x.masked_fill(_softmax_mask(y, mask, is_causal), 0).to(y.dtype)


@like_the_op("npu_dtype_cast _npu_dtype_cast npu_dtype_cast_backward _npu_dtype_cast_backward")
def dtype_cast(x: Tensor, dtype: torch.dtype | int, *declared_dtypes: int | None) -> Tensor:
    if isinstance(dtype, int):
        dtype = _SCALAR_TYPES.get(dtype, dtype)
    if isinstance(dtype, int) or not set(declared_dtypes) <= {None, *_SCALAR_TYPES}:
        raise Uncheckable(_ASCEND_DTYPE)
    return x.to(dtype)


@like_the_op("npu_format_cast _npu_format_cast")
def format_cast(x: Tensor, acl_format: int, *dtypes: int | None, **named_dtypes: int | None) -> Tensor:
    """A private format changes the storage, never the values."""
    if any(dtype is not None for dtype in (*dtypes, *named_dtypes.values())):
        raise Uncheckable(_ASCEND_DTYPE)
    return x.clone()


like_the_op("npu_linear")(F.linear)


@like_the_op("npu_linear_backward")
def linear_backward(grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return grad @ weight, grad.mT @ x


@like_the_op("npu_confusion_transpose")
def confusion_transpose(x: Tensor, order: list[int], shape: list[int], transpose_first: bool) -> Tensor:
    return x.permute(order).reshape(shape) if transpose_first else x.reshape(shape).permute(order)


@like_the_op("npu_confusion_transpose_backward")
def confusion_transpose_backward(
    grad: Tensor, order: list[int], shape: list[int], transpose_first: bool
) -> Tensor:
    """It gets the shape of the forward's input, and the opposite of its `transpose_first`."""
    inverse = sorted(range(len(order)), key=lambda axis: order[axis] % len(order))
    return confusion_transpose(
        grad, inverse, shape if transpose_first else [shape[axis] for axis in order], transpose_first
    )


@like_the_op("npu_sort_v2")
def sort_v2(x: Tensor, dim: int = -1, descending: bool = False, out: Tensor | None = None) -> Tensor:
    return x.sort(dim=dim, descending=descending).values
