"""Formulas for matmuls, convolutions and attention."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from ..._ops.tensors import Array
from .layers import safe_softmax, total
from .table import NoOpinion, formula

# Up to this many multiplications, NumPy's BLAS stays on one thread.
_SMALL_PRODUCT = 1 << 18
_PROBE_ROUNDING = 1 << 9


@lru_cache(maxsize=64)
def _probe(size: int, dtype: Any) -> Array:
    generator = np.random.default_rng(size)
    return (generator.uniform(1, 2, size) * generator.choice((-1, 1), size)).astype(dtype)  # type: ignore[no-any-return]


@formula("mm bmm mv dot")
def product(left: Array, right: Array) -> Any:
    """NumPy's BLAS has threads of its own, whose spinning would slow the job's down several times.

    So torch computes a large product, and NumPy verifies it against a random vector (Freivalds' test).
    Only if that fails does NumPy compute the product.
    """
    if min(left.ndim, right.ndim) < 2 or math.prod(left.shape[-2:]) * right.shape[-1] <= _SMALL_PRODUCT:
        return left @ right
    right = right.astype(left.dtype, copy=False)
    result = (torch.from_numpy(left) @ torch.from_numpy(right)).numpy()
    probe = _probe(right.shape[-1], left.dtype)
    expected = np.einsum("...ij,...j->...i", left, np.einsum("...ij,j->...i", right, probe))
    size, error = np.abs(expected), np.abs(np.einsum("...ij,j->...i", result, probe) - expected)
    allowed = _PROBE_ROUNDING * np.finfo(left.dtype).eps * (size + size.mean())
    return result if (error <= allowed).all() else left @ right


@formula("addmm baddbmm addmv")
def _add_product(bias: Array, left: Array, right: Array, beta: float = 1, alpha: float = 1) -> Any:
    if alpha == 0:
        raise NoOpinion  # BLAS may then leave the matrices unread.
    result = product(left, right)
    if alpha != 1:
        result *= alpha
    if beta:
        result += bias if beta == 1 else beta * bias
    return result


class _Convolution:
    """A convolution as one matmul for each filter position. Its transpose is its input's gradient."""

    def __init__(self, weight: Array, groups: int, *window: list[int]) -> None:
        dims = weight.ndim - 2
        self._stride, self._padding, self._dilation = ((sizes * dims)[:dims] for sizes in window)
        self._weight, self._groups = weight.reshape(groups, -1, *weight.shape[1:]), groups
        self._reach = [
            (size - 1) * gap + 1 for size, gap in zip(weight.shape[2:], self._dilation, strict=True)
        ]

    def _grouped(self, x: Array) -> Array:
        """As [groups, channels, batch, *pixels]."""
        return np.moveaxis(x.reshape(len(x), self._groups, -1, *x.shape[2:]), 0, 2)

    def _padded(self, x: Array) -> Array:
        return np.pad(self._grouped(x), [(0, 0)] * 3 + [(size, size) for size in self._padding])

    def _positions(self, pixels: tuple[int, ...]) -> Iterator[tuple[Any, Any]]:
        """Each filter position, and the part of the padded input that it reads."""
        for position in np.ndindex(self._weight.shape[3:]):
            axes = zip(position, self._dilation, self._stride, pixels, strict=True)
            part = (slice(i * gap, i * gap + (size - 1) * step + 1, step) for i, gap, step, size in axes)
            yield (..., *position), (..., *part)

    def forward(self, x: Array) -> Any:
        padded = self._padded(x)
        axes = zip(padded.shape[3:], self._reach, self._stride, strict=True)
        pixels = tuple((size - reach) // step + 1 for size, reach, step in axes)
        result: Any = sum(
            product(self._weight[position], _columns(padded[part]))
            for position, part in self._positions(pixels)
        )
        return np.moveaxis(result.reshape(-1, len(x), *pixels), 1, 0)

    def transposed(self, grad: Array, pixels: tuple[int, ...]) -> Any:
        columns, margins = _columns(self._grouped(grad)), list(zip(pixels, self._padding, strict=True))
        shape = (self._groups, self._weight.shape[2], len(grad), *(size + 2 * pad for size, pad in margins))
        padded = np.zeros(shape, grad.dtype)
        for position, part in self._positions(grad.shape[2:]):
            padded[part] += product(self._weight[position].swapaxes(1, 2), columns).reshape(
                padded[part].shape
            )
        inner: Any = (..., *(slice(pad, pad + size) for size, pad in margins))
        return np.moveaxis(padded[inner].reshape(-1, len(grad), *pixels), 1, 0)

    def transposed_pixels(self, x: Array, extra: list[int]) -> tuple[int, ...]:
        axes = zip(x.shape[2:], self._stride, self._padding, self._reach, extra * x.ndim, strict=False)
        return tuple((size - 1) * step - 2 * pad + reach + more for size, step, pad, reach, more in axes)

    def weight_gradient(self, grad: Array, x: Array) -> Array:
        columns, padded, result = _columns(self._grouped(grad)), self._padded(x), np.empty_like(self._weight)
        for position, part in self._positions(grad.shape[2:]):
            result[position] = product(columns, _columns(padded[part]).swapaxes(1, 2))
        return result.reshape(-1, *result.shape[2:])


def _columns(grouped: Array) -> Array:
    return grouped.reshape(*grouped.shape[:2], -1)


def _require_finite(*arrays: Array) -> None:
    """Kernels differ in whether padding, or a key that is masked, is multiplied by an infinity."""
    if not all(np.isfinite(array).all() for array in arrays):
        raise NoOpinion


@formula("convolution")
def _convolution(x: Array, weight: Array, bias: Any, *options: Any) -> Any:
    *window, is_transposed, extra, groups = options
    _require_finite(x, weight)
    layer = _Convolution(weight, groups, *window)
    result = layer.transposed(x, layer.transposed_pixels(x, extra)) if is_transposed else layer.forward(x)
    return result if bias is None else result + bias.reshape(-1, *[1] * (x.ndim - 2))


@formula("convolution_backward")
def _convolution_backward(grad: Array, x: Array, weight: Array, _: object, *options: Any) -> tuple[Any, ...]:
    *window, is_transposed, _, groups, wanted = options
    _require_finite(grad, x, weight)
    layer, grad_x, grad_weight = _Convolution(weight, groups, *window), None, None
    if wanted[0] and is_transposed:
        grad_x = layer.forward(grad)[(..., *map(slice, x.shape[2:]))]
    elif wanted[0]:
        grad_x = layer.transposed(grad, x.shape[2:])
    if wanted[1]:
        grad_weight = layer.weight_gradient(x, grad) if is_transposed else layer.weight_gradient(grad, x)
    return grad_x, grad_weight, total(grad, [0, *range(2, grad.ndim)])


def _scores(query: Array, key: Array, is_causal: bool, mask: Any, scale: float) -> Any:
    scores = product(query, key.swapaxes(-1, -2)) * scale + (0 if mask is None else mask)
    return np.where(np.tri(*scores.shape[-2:]) > 0, scores, -np.inf) if is_causal else scores


def _for_each_head(query: Array, *sides: Array) -> list[Array]:
    _require_finite(query, *sides)
    return [side.repeat(query.shape[1] // side.shape[1], 1) for side in sides]


@formula("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    query: Array,
    key: Array,
    value: Array,
    dropout: float = 0,
    is_causal: bool = False,
    attn_mask: Any = None,
    scale: float | None = None,
) -> tuple[Any, ...]:
    key, value = _for_each_head(query, key, value)
    scores = _scores(query, key, is_causal, attn_mask, query.shape[-1] ** -0.5 if scale is None else scale)
    weights, peak = safe_softmax(scores, -1).astype(value.dtype, copy=False), scores.max(-1)
    return product(weights, value), np.where(np.isneginf(peak), 0, peak - np.log(weights.max(-1)))


@formula("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention_backward(*args: Any, attn_mask: Any = None, scale: float | None = None) -> tuple[Any, ...]:
    grad, query, key, value, result, log_sums, _, is_causal = args
    heads, scale = key.shape[1], query.shape[-1] ** -0.5 if scale is None else scale
    _require_finite(grad)
    key, value = _for_each_head(query, key, value)
    weights = np.exp(_scores(query, key, is_causal, attn_mask, scale) - log_sums[..., None])
    slopes = (
        weights * (product(grad, value.swapaxes(-1, -2)) - (grad * result).sum(-1, keepdims=True)) * scale
    )
    shared = product(slopes.swapaxes(-1, -2), query), product(weights.swapaxes(-1, -2), grad)
    return product(slopes, key), *(x.reshape(len(x), heads, -1, *x.shape[2:]).sum(2) for x in shared)
