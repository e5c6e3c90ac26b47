"""Emulated devices. Each is a dispatch mode that sits beneath the checker and replaces some kernels."""

import numpy as np
import torch
from torch._decomp import get_decompositions
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten


class Device(TorchDispatchMode):
    """`kernels` maps an op, or all its overloads, to `kernel(op, *args, **kwargs)`."""

    def __init__(self, kernels):
        super().__init__()
        self.kernels = kernels

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return run_kernel(self.kernels, op, args, kwargs or {})


def run_kernel(kernels, op, args, kwargs):
    kernel = kernels.get(op) or kernels.get(op.overloadpacket)
    return kernel(op, *args, **kwargs) if kernel else op(*args, **kwargs)


def scaled(factor):
    return lambda op, *args, **kwargs: op(*args, **kwargs) * factor


BAD_TANH = {aten.tanh.default: scaled(2)}
BAD_TANH_BACKWARD = {aten.tanh_backward.default: scaled(2)}


def _in_float32(kernel):
    """Half precision is widened on the way in, and rounded once on the way out."""

    def widened(op, *args, **kwargs):
        dtype = next(arg.dtype for arg in args if isinstance(arg, torch.Tensor))
        if not dtype.is_floating_point or kwargs.get("dtype"):
            return op(*args, **kwargs)
        result = kernel(op, *tree_map_only(torch.Tensor, torch.Tensor.float, args), **kwargs)
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(dtype), result)

    return widened


def _sum(op, x, dim=None, keepdim=False, dtype=None):
    """One term after another, from the last: the least accurate order that is still right."""
    dims = sorted(axis % x.dim() for axis in dim) if dim else list(range(x.dim()))
    if not x.numel() or not dims:
        return x.sum(dim, keepdim)
    terms = x.movedim(dims, list(range(len(dims)))).flatten(0, len(dims) - 1).flip(0)
    total = torch.tensor(np.cumsum(terms.numpy(), axis=0, dtype=np.float32)[-1])
    return (
        total.reshape([1 if axis in dims else size for axis, size in enumerate(x.shape)])
        if keepdim
        else total
    )


def _mean(op, x, *args, **kwargs):
    total = _sum(op, x, *args, **kwargs)
    return total * (total.numel() / x.numel())


def _var_mean(op, x, dim=None, *, correction=1, keepdim=False):
    mean = _mean(op, x, dim, True)
    squares = _sum(op, (x - mean).square(), dim, keepdim)
    return squares / (x.numel() / mean.numel() - correction), mean.reshape(squares.shape)


def _matmul(op, left, right):
    total = torch.zeros(*left.shape[:-1], right.shape[-1])
    for start in reversed(range(0, left.shape[-1], 2)):
        total += left[..., start : start + 2] @ right[..., start : start + 2, :]
    return total


def _addmm(op, bias, left, right):
    """The product is rounded before the bias is added."""
    return _in_float32(_matmul)(op, left, right) + bias


def _convolution(op, x, weight, bias, *options):
    parts = zip(x.split(1, 1), weight.split(1, 1), strict=True)
    total = sum(op(image, kernel, None, *options) for image, kernel in reversed(list(parts)))
    return total if bias is None else total + bias[:, None, None]


def _convolution_backward(op, grad, x, weight, *options):
    parts = [op(*pair, weight, *options) for pair in zip(grad.split(1), x.split(1), strict=True)]
    grad_x, *others = zip(*parts, strict=True)
    others = [None if terms[0] is None else sum(reversed(terms)) for terms in others]
    return None if grad_x[0] is None else torch.cat(grad_x), *others


def _attention(op, query, key, value, dropout_p=0.0, is_causal=False, *, attn_mask=None, scale=None):
    """As flash attention does, this rounds the probabilities before it multiplies by the values."""
    key, value = (side.repeat_interleave(query.shape[1] // key.shape[1], 1) for side in (key, value))
    scores = _matmul(op, query.float(), key.float().mT) * (scale or query.shape[-1] ** -0.5)
    if is_causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    scores = scores if attn_mask is None else scores + attn_mask
    weights = scores.softmax(-1).to(query.dtype)
    return _matmul(op, weights.float(), value.float()).to(query.dtype), scores.logsumexp(-1)


_REDUCTIONS = {
    aten.sum: _in_float32(_sum),
    aten.mean: _in_float32(_mean),
    aten.var_mean.correction: _in_float32(_var_mean),
}
_FORMULAS = get_decompositions(
    [
        *(aten._softmax, aten._safe_softmax, aten._softmax_backward_data),
        *(aten._log_softmax, aten._log_softmax_backward_data),
        *(aten.native_layer_norm, aten.native_layer_norm_backward),
        *(aten.native_batch_norm, aten.native_batch_norm_backward),
        *(aten.gelu, aten.gelu_backward, aten.silu, aten.silu_backward, aten.tanh_backward),
        *(aten.nll_loss_forward, aten.embedding_dense_backward, aten.lerp_, aten.addcmul_, aten.addcdiv_),
    ]
)


def _by_formula(op, *args, **kwargs):
    """PyTorch's decompositions are a second implementation, here with our order of summation."""
    with Device(_REDUCTIONS):
        return _FORMULAS[op](*args, **kwargs)


OTHER_ROUNDING = {
    **_REDUCTIONS,
    **dict.fromkeys(_FORMULAS, _by_formula),
    aten.mm.default: _in_float32(_matmul),
    aten.bmm.default: _in_float32(_matmul),
    aten.addmm.default: _addmm,
    aten.convolution.default: _in_float32(_convolution),
    aten.convolution_backward.default: _in_float32(_convolution_backward),
    aten._scaled_dot_product_flash_attention_for_cpu.default: _attention,
    aten.rsqrt.default: _in_float32(lambda op, x: 1 / x.sqrt()),
}
"""Kernels that are right, but round differently from the CPU's."""
