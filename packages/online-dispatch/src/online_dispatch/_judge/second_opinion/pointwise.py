"""Formulas for the ops that work element by element, and for those that only move or fill in values."""

import math
from typing import Any

import numpy as np
import torch

from ..._ops.tensors import Array
from .table import FORMULAS, NoOpinion, formula

_GELU_CUBIC = 0.044715
_ROOT_OF_2_OVER_PI = math.sqrt(2 / math.pi)


def _unary(function: Any) -> Any:
    """A ufunc would take the second argument of another overload for the place of its result."""
    return lambda x: function(x)


for _name in "abs sqrt exp expm1 exp2 log log2 log10 log1p sin cos tan tanh floor ceil trunc".split():
    FORMULAS[_name] = _unary(getattr(np, _name))

FORMULAS |= {
    "neg": lambda x: -x,
    "add": lambda x, y, alpha=1: x + (y if alpha == 1 else alpha * y),
    "sub": lambda x, y, alpha=1: x - (y if alpha == 1 else alpha * y),
    "rsub": lambda x, y, alpha=1: y - alpha * x,
    "mul": lambda x, y: x * y,
    "div": lambda x, y: x / y,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "maximum": lambda x, y: np.maximum(x, y),
    "minimum": lambda x, y: np.minimum(x, y),
    "relu": lambda x: np.maximum(x, 0),
    "threshold_backward": lambda grad, x, threshold: np.where(x <= threshold, 0, grad),
    "tanh_backward": lambda grad, y: grad * (1 - y * y),
    "sigmoid_backward": lambda grad, y: grad * y * (1 - y),
    "addcmul": lambda x, y, z, value=1: y * z * value + x,
    "addcdiv": lambda x, y, z, value=1: y / z * value + x,
    "eq": lambda x, y: x == y,
    "ne": lambda x, y: x != y,
    "lt": lambda x, y: x < y,
    "le": lambda x, y: x <= y,
    "gt": lambda x, y: x > y,
    "ge": lambda x, y: x >= y,
    "where": lambda condition, x, y: np.where(condition, x, y),
    "clone": lambda x: x.copy(),
    "tril": lambda x, diagonal=0: np.tril(x, diagonal),
    "triu": lambda x, diagonal=0: np.triu(x, diagonal),
    "cat": lambda parts, dim=0: np.concatenate(parts, dim),
    "embedding": lambda weight, indices, *_: weight[indices],
    "index": lambda x, indices: x[tuple(slice(None) if index is None else index for index in indices)],
    "index_select": lambda x, dim, index: x.take(index.ravel(), dim) if x.ndim else x.copy(),
    "fill": lambda x, value: np.full_like(x, value),
    "zeros_like": lambda x: np.zeros_like(x),
    "ones_like": lambda x: np.ones_like(x),
    "zeros": lambda size: np.zeros(size),
    "ones": lambda size: np.ones(size),
    "_local_scalar_dense": lambda x: x.item(),
}


@formula("scalar_tensor")
def _scalar_tensor(value: float) -> Array:
    if float(value) != value:
        raise NoOpinion
    return np.array(float(value))


@formula("gather")
def _gather(x: Array, dim: int, index: Array, sparse_grad: bool = False) -> Array:
    part = tuple(slice(None if axis == dim % x.ndim else size) for axis, size in enumerate(index.shape))
    return np.take_along_axis(x[part], index, dim)


@formula("lerp")
def _lerp(start: Any, end: Any, weight: Any) -> Any:
    """From the nearer end, so that the far one does not swamp it."""
    step = end - start
    if np.ndim(weight):
        return np.where(abs(weight) < 0.5, start + weight * step, end - step * (1 - weight))
    return start + weight * step if abs(weight) < 0.5 else end - step * (1 - weight)


@formula("pow")
def _power(x: Any, exponent: Any) -> Any:
    if not np.ndim(exponent) and exponent in (3, 0.5, -0.5):
        # torch takes these ways too. They are quicker than the general one, and differ from it at -inf.
        return x * x * x if exponent == 3 else np.sqrt(x) if exponent > 0 else 1 / np.sqrt(x)
    return x**exponent


@formula("erf")
def _erf(x: Any) -> Any:
    """Near zero the complement has too few digits left, and there the series converges quickly."""
    series = (
        sum((-x * x) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(6)) * x * 2 / math.sqrt(math.pi)
    )
    return np.where(abs(x) < 0.1, series, 1 - 2 * _normal_share(x * -math.sqrt(2)))


@formula("sigmoid")
def _sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


@formula("silu")
def _silu(x: Any) -> Any:
    return x / (1 + np.exp(-x))


@formula("silu_backward")
def _silu_backward(grad: Any, x: Any) -> Any:
    gate = _sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


def _normal_share(x: Any) -> Any:
    """NumPy has no error function. torch's complement of it is a kernel that GELU and `erf` do not use."""
    return torch.erfc(torch.as_tensor(x * -math.sqrt(0.5))).numpy() / 2


def _tanh_of_cubic(x: Any) -> Any:
    return np.tanh(_ROOT_OF_2_OVER_PI * (x + _GELU_CUBIC * x * x * x))


@formula("gelu")
def _gelu(x: Any, approximate: str = "none") -> Any:
    if not np.isfinite(x).all():
        raise NoOpinion  # torch's own kernels disagree on the GELU of an infinity.
    return x * (_normal_share(x) if approximate == "none" else (1 + _tanh_of_cubic(x)) / 2)


@formula("gelu_backward")
def _gelu_backward(grad: Any, x: Any, approximate: str = "none") -> Any:
    if approximate == "none":
        return grad * (_normal_share(x) + x * np.exp(-x * x / 2) * _ROOT_OF_2_OVER_PI / 2)
    tanh = _tanh_of_cubic(x)
    return grad * (1 + tanh + x * (1 - tanh * tanh) * _ROOT_OF_2_OVER_PI * (1 + 3 * _GELU_CUBIC * x * x)) / 2
