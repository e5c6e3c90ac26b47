"""Reductions, and the softmaxes."""

import math
from collections.abc import Callable
from typing import Any

import torch

from .._ir import tensor as ir
from .._ir.sizes import ZERO, Affine, contiguous_strides, product
from .._ir.tensor import Node, Unsupported, where
from .pointwise import power
from .promotion import (
    count,
    dimensions,
    equal,
    exact,
    exp,
    is_nan,
    log,
    maximum,
    mean,
    own,
    sqrt,
    total,
    truth,
    widen,
)
from .registry import Result, lowers


def _shaped(out: Result, reduced: Node) -> Node:
    """Drops the reduced dimensions if eager does."""
    return ir.reshape(ir.convert(reduced, out.dtype), out.shape)


def _operand(x: Node, dtype: torch.dtype) -> Node:
    return own(x) if x.dtype == dtype else exact(x, dtype)


def _reduction(names: str, formula: Callable[[Node, list[int]], Node]) -> None:
    @lowers(names)
    def lowering(out: Result, x: Node, dim: Any = None, keepdim: bool = False, **options: Any) -> Node:
        return _shaped(out, formula(_operand(x, out.dtype), dimensions(dim, x.rank)))


def _logsumexp(x: Node, dims: list[int]) -> Node:
    if 0 in x.shape:
        return log(total(x, dims))
    top = ir.reduce("max", x, dims)
    top = where(equal(abs(top), math.inf), 0, top)
    return log(total(exp(x - top), dims)) + top


_reduction("sum", total)
_reduction("mean", mean)
_reduction("nansum", lambda x, dims: total(where(is_nan(x), 0, x), dims))
_reduction("prod", lambda x, dims: ir.reduce("prod", x, dims))
_reduction("amax max.default", lambda x, dims: ir.reduce("max", x, dims))
_reduction("amin min.default", lambda x, dims: ir.reduce("min", x, dims))
_reduction("logsumexp", _logsumexp)


@lowers("aminmax")
def _aminmax(out: list[Result], x: Node, *, dim: Any = None, keepdim: bool = False) -> list[Node]:
    return [_shaped(out[0], ir.reduce(op, own(x), dimensions(dim, x.rank))) for op in ("min", "max")]


def _any(condition: Node, dim: Any) -> Node:
    dims = [] if dim == [] else dimensions(dim, condition.rank)
    # A sum for an empty tensor, which has no maximum.
    return ir.reduce("sum" if 0 in condition.shape else "max", own(condition), dims) > 0


lowers("any")(lambda out, x, dim=None, keepdim=False: _shaped(out, _any(truth(x), dim)))
lowers("all")(lambda out, x, dim=None, keepdim=False: _shaped(out, ~_any(~truth(x), dim)))


@lowers("count_nonzero")
def _count_nonzero(out: Result, x: Node, dim: Any = None) -> Node:
    return _shaped(out, total(ir.convert(truth(x), torch.int64), dimensions(dim, x.rank)))


def _extremum(op: str, x: Node, dim: Any) -> tuple[Node, Node]:
    """The extreme value, and the first position that has it. NaN is the most extreme."""
    dims, x = dimensions(dim, x.rank), exact(x, x.dtype)
    best = ir.reduce(op, x, dims)
    sizes = [x.shape[d] for d in dims]
    steps = Affine.combine(zip(map(Affine.of, dims), contiguous_strides(sizes), strict=True))
    position = ir.view(ir.iota(product(sizes)), x.shape, [steps if dims else ZERO])
    found = equal(x, best) | is_nan(x) if x.dtype.is_floating_point else equal(x, best)
    return best, ir.reduce("min", where(found, position, 2**63 - 1), dims)


for _op in ("max", "min"):
    lowers(f"arg{_op}")(
        lambda out, x, dim=None, keepdim=False, op=_op: _shaped(out, _extremum(op, x, dim)[1])
    )
    lowers(f"{_op}.dim")(
        lambda out, x, dim, keepdim=False, op=_op: list(map(_shaped, out, _extremum(op, x, dim)))
    )


def _moments(x: Node, dim: Any, correction: Any, is_cpu: bool) -> tuple[Node, Node]:
    """On the CPU in double as in eager, where the square of a large float must not overflow."""
    dims, x = dimensions(dim, x.rank), ir.convert(x, torch.float64) if is_cpu else own(x)
    centre = mean(x, dims)
    deviation = x - centre
    freedom = ir.scalar(count(x, dims), x.dtype) - (1 if correction is None else correction)
    return total(deviation * deviation, dims) / maximum(freedom, 0), centre


def _spread(name: str, finish: Callable[[Node], Node]) -> None:
    @lowers(f"{name}.correction {name}_mean.correction")
    def lowering(out: Any, x: Node, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
        variance, centre = _moments(x, dim, correction, (out if isinstance(out, Result) else out[0]).is_cpu)
        if isinstance(out, Result):
            return _shaped(out, finish(variance))
        return [_shaped(out[0], finish(variance)), _shaped(out[1], centre)]


_spread("var", lambda variance: variance)
_spread("std", sqrt)


@lowers("linalg_vector_norm")
def _vector_norm(
    out: Result, x: Node, ord: Any = 2, dim: Any = None, keepdim: bool = False, **options: Any
) -> Node:
    if not isinstance(ord, int | float):
        raise Unsupported("a symbolic order")
    dims, x = dimensions(dim, x.rank), _operand(x, out.dtype)
    if ord == 0:
        return _shaped(out, total(ir.convert(truth(x), x.dtype), dims))
    if count(x, dims) == 1 or math.isinf(ord):
        return _shaped(out, ir.reduce("max" if ord > 0 else "min", abs(x), dims))
    return _shaped(out, power(total(power(x if ord == 2 else abs(x), ord), dims), 1 / ord))


@lowers("norm.Scalar norm.ScalarOpt_dim norm.ScalarOpt_dtype norm.ScalarOpt_dim_dtype")
def _norm(out: Result, x: Node, p: Any = 2, dim: Any = None, keepdim: bool = False, **options: Any) -> Node:
    return _vector_norm(out, x, 2 if p is None else p, dim)


@lowers("dist")
def _dist(out: Result, a: Node, b: Node, p: Any = 2) -> Node:
    return _vector_norm(out, ir.convert(widen(a, out.dtype) - widen(b, out.dtype), out.dtype), p)


def _below_maximum(x: Node, dims: list[int]) -> Node:
    return x if 0 in x.shape else x - ir.reduce("max", x, dims)


def _normalised(weights: Node, dims: list[int]) -> Node:
    return weights * (1 / total(weights, dims))


@lowers("_softmax")
def _softmax(out: Result, x: Node, dim: int, half_to_float: bool) -> Node:
    dims = dimensions(dim, x.rank)
    return _normalised(exp(_below_maximum(own(x), dims)), dims)


@lowers("_safe_softmax")
def _safe_softmax(out: Result, x: Node, dim: int, dtype: Any = None) -> Node:
    """A row that is all -inf gives zeros."""
    dims, x = dimensions(dim, x.rank), _operand(x, out.dtype)
    if 0 in x.shape:
        return x
    top = ir.reduce("max", x, dims)
    masked = equal(top, -math.inf)
    weights = exp(x - where(masked, 0, top))
    return weights * where(masked, 0, 1 / total(weights, dims))


@lowers("_log_softmax")
def _log_softmax(out: Result, x: Node, dim: int, half_to_float: bool) -> Node:
    dims = dimensions(dim, x.rank)
    shifted = _below_maximum(own(x), dims)
    return shifted - log(total(exp(shifted), dims))


@lowers("_softmax_backward_data")
def _softmax_backward(out: Result, grad: Node, y: Node, dim: int, input_dtype: Any) -> Node:
    grad, y = own(grad), own(y)
    return (grad - total(grad * y, dimensions(dim, y.rank))) * y


@lowers("_log_softmax_backward_data")
def _log_softmax_backward(out: Result, grad: Node, y: Node, dim: int, input_dtype: Any) -> Node:
    grad, y = own(grad), own(y)
    return grad - exp(y) * total(grad, dimensions(dim, y.rank))
