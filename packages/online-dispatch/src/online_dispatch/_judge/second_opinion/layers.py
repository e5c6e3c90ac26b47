"""Formulas for reductions, softmax, layer norm and embeddings."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._ops.tensors import Array
from .table import FORMULAS, NoOpinion, formula

Dims = int | Sequence[int] | None


def _axes(dims: Dims) -> Any:
    """To torch, an empty list means every axis."""
    return dims if isinstance(dims, int) else tuple(dims or ()) or None


def _accumulator(x: Array) -> Any:
    return np.float64 if x.dtype.kind == "f" else np.int64


@formula("sum")
def total(x: Array, dims: Dims = None, keepdim: bool = False) -> Any:
    return x.sum(_axes(dims), _accumulator(x), keepdims=keepdim)


@formula("mean")
def _mean(x: Array, dims: Dims = None, keepdim: bool = False) -> Any:
    sums = total(x, dims, keepdim)
    return sums / (x.size // sums.size)


@formula("var")
def _variance(x: Array, dims: Dims = None, *, correction: float | None = None, keepdim: bool = False) -> Any:
    if isinstance(dims, bool) or not np.isfinite(x).all():
        raise NoOpinion  # Another overload, or an infinity, which a running mean turns into NaN.
    squares = total((x - _mean(x, dims, True)) ** 2, dims, keepdim)
    return squares / max(x.size // squares.size - (1 if correction is None else correction), 0)


@formula("linalg_vector_norm norm")
def _norm(x: Array, order: float = 2, dims: Dims = None, keepdim: bool = False) -> Any:
    if order == 0 or math.isinf(order):
        raise NoOpinion
    return total(np.abs(x, dtype=np.float64) ** order, dims, keepdim) ** (1 / order)


FORMULAS |= {
    "amax": lambda x, dims=None, keepdim=False: x.max(_axes(dims), keepdims=keepdim),
    "amin": lambda x, dims=None, keepdim=False: x.min(_axes(dims), keepdims=keepdim),
    "argmax": lambda x, dim=None, keepdim=False: x.argmax(dim, keepdims=keepdim),
    "argmin": lambda x, dim=None, keepdim=False: x.argmin(dim, keepdims=keepdim),
    "all": lambda x: x.all(),
    "any": lambda x: x.any(),
    "cumsum": lambda x, dim: x.cumsum(dim, _accumulator(x)).reshape(x.shape),
    "_softmax_backward_data": lambda grad, y, dim, _: y * (grad - total(grad * y, dim, True)),
    "_log_softmax_backward_data": lambda grad, y, dim, _: grad - np.exp(y) * total(grad, dim, True),
}


@formula("_softmax")
def _softmax(x: Array, dim: int, half_to_float: bool = False) -> Any:
    powers = np.exp(x - x.max(dim, keepdims=True))
    return powers / total(powers, dim, True)


@formula("_safe_softmax")
def safe_softmax(x: Array, dim: int) -> Any:
    """A row that is masked whole gives zeros."""
    result, is_masked = _softmax(x, dim), np.isneginf(x.max(dim, keepdims=True))
    return np.where(is_masked, 0, result) if is_masked.any() else result


@formula("_log_softmax")
def _log_softmax(x: Array, dim: int, half_to_float: bool = False) -> Any:
    shifted = x - x.max(dim, keepdims=True)
    return shifted - np.log(total(np.exp(shifted), dim, True))


@formula("native_layer_norm")
def _layer_norm(x: Array, shape: list[int], weight: Any, bias: Any, eps: float) -> tuple[Any, ...]:
    if not np.isfinite(x).all():
        raise NoOpinion  # A running mean turns an infinity into NaN, and a plain one does not.
    dims = range(-len(shape), 0)
    mean = _mean(x, dims, True)
    result = x - mean
    scale = 1 / np.sqrt(_mean(result * result, dims, True) + eps)
    result *= scale
    if weight is not None:
        result *= weight
    return result if bias is None else result + bias, mean, scale


@formula("native_layer_norm_backward")
def _layer_norm_backward(
    grad: Array, x: Array, shape: list[int], mean: Array, scale: Array, weight: Any, bias: Any, _: object
) -> tuple[Any, ...]:
    if not (np.isfinite(x).all() and np.isfinite(grad).all()):
        raise NoOpinion  # Whether an infinity turns into NaN depends on the order of the terms.
    rows = (-1, math.prod(shape))
    grads, scale = grad.reshape(rows), scale.reshape(-1, 1)
    normalised = (x.reshape(rows) - mean.reshape(-1, 1)) * scale
    scaled = grads if weight is None else grads * weight.ravel()
    grad_x = (scaled - _mean(scaled, 1, True) - normalised * _mean(scaled * normalised, 1, True)) * scale
    return (
        grad_x.reshape(x.shape),
        total(grads * normalised, 0).reshape(shape),
        total(grads, 0).reshape(shape),
    )


@formula("embedding_dense_backward")
def _embedding_backward(grad: Array, indices: Array, rows: int, padding: int, by_frequency: bool) -> Array:
    if by_frequency:
        raise NoOpinion
    order = indices.ravel().argsort()
    used, starts = np.unique(indices.ravel()[order], return_index=True)
    result = np.zeros((rows, grad.shape[-1]), grad.dtype)
    result[used] = np.add.reduceat(grad.reshape(len(order), -1)[order], starts)
    if 0 <= padding < rows:
        result[padding] = 0
    return result
