"""Loss functions and their gradients."""

from typing import Any

import torch

from .._ir import tensor as ir
from .._ir.sizes import product
from .._ir.tensor import Node, Unsupported, where
from .activations import log_sigmoid
from .promotion import along, equal, exp, log1p, maximum, mean, own, sign, total, widen
from .registry import Result, lowers

_NONE, _MEAN = 0, 1  # ATen's numbers for `reduction`; 2 is a sum


def _reduced(out: Result, losses: Node, reduction: int) -> Node:
    if reduction == _NONE:
        return losses
    return ir.reshape((mean if reduction == _MEAN else total)(losses, range(losses.rank)), out.shape)


def _share(grad: Node, x: Node, reduction: int) -> Node:
    return grad / product(x.shape) if reduction == _MEAN else grad


def _difference(out: Result, x: Node, target: Node) -> Node:
    return widen(x, out.dtype) - widen(target, out.dtype)


@lowers("mse_loss")
def _mse(out: Result, x: Node, target: Node, reduction: int = _MEAN) -> Node:
    error = _difference(out, x, target)
    return _reduced(out, error * error, reduction)


@lowers("mse_loss_backward")
def _mse_backward(out: Result, grad: Node, x: Node, target: Node, reduction: int) -> Node:
    return _difference(out, x, target) * _share(widen(grad, out.dtype) * 2, x, reduction)


@lowers("smooth_l1_loss")
def _smooth_l1(out: Result, x: Node, target: Node, reduction: int = _MEAN, beta: Any = 1.0) -> Node:
    size = abs(_difference(out, x, target))
    return _reduced(out, where(size < beta, size * size * 0.5 / beta, size - 0.5 * beta), reduction)


@lowers("smooth_l1_loss_backward")
def _smooth_l1_backward(out: Result, grad: Node, x: Node, target: Node, reduction: int, beta: Any) -> Node:
    error = _difference(out, x, target)
    slope = where(abs(error) >= beta, sign(error), error / beta)
    return slope * _share(widen(grad, out.dtype), x, reduction)


@lowers("huber_loss")
def _huber(out: Result, x: Node, target: Node, reduction: int = _MEAN, delta: Any = 1.0) -> Node:
    size = abs(_difference(out, x, target))
    return _reduced(out, where(size < delta, size * size * 0.5, (size - 0.5 * delta) * delta), reduction)


@lowers("huber_loss_backward")
def _huber_backward(out: Result, grad: Node, x: Node, target: Node, reduction: int, delta: Any) -> Node:
    error = _difference(out, x, target)
    return where(abs(error) > delta, sign(error) * delta, error) * _share(
        widen(grad, out.dtype), x, reduction
    )


@lowers("binary_cross_entropy_with_logits")
def _bce_with_logits(
    out: Result, x: Node, target: Node, weight: Any = None, pos_weight: Any = None, reduction: int = _MEAN
) -> Node:
    x, target = widen(x, out.dtype), widen(target, out.dtype)
    likelihood = log_sigmoid(x)
    if pos_weight is not None:
        likelihood = likelihood * ((widen(pos_weight, out.dtype) - 1) * target + 1)
    losses = (1 - target) * x - likelihood
    return _reduced(out, losses if weight is None else losses * widen(weight, out.dtype), reduction)


@lowers("binary_cross_entropy_backward")
def _bce_backward(
    out: Result, grad: Node, x: Node, target: Node, weight: Any = None, reduction: int = _MEAN
) -> Node:
    slope = _difference(out, x, target) / maximum((1 - own(x)) * own(x), 1e-12)
    return _share(own(grad), x, reduction) * (slope if weight is None else slope * own(weight))


@lowers("soft_margin_loss")
def _soft_margin(out: Result, x: Node, target: Node, reduction: int = _MEAN) -> Node:
    return _reduced(out, log1p(exp(-widen(x, out.dtype) * widen(target, out.dtype))), reduction)


def _classes(x: Node, target: Node, weight: Node | None, ignore_index: Any) -> tuple[int, Node, Node, Node]:
    """The class dimension; and per target whether it counts, a class that is in range, and its weight."""
    if x.rank != target.rank + 1:
        raise Unsupported("one sample with a list of targets")
    target = ir.convert(target, torch.int64)
    counts = ~equal(target, ignore_index)
    target = where(counts, target, 0)
    if weight is None:
        weights = ir.scalar(1, own(x).dtype)
    else:
        weights = own(ir.gather(weight, [target], target.shape, (None,), wraps=False))
    return min(1, x.rank - 1), counts, target, where(counts, weights, 0)


@lowers("nll_loss_forward nll_loss2d_forward")
def _nll(
    out: list[Result], x: Node, target: Node, weight: Node | None, reduction: int, ignore_index: Any
) -> Any:
    dim, counts, target, weights = _classes(x, target, weight, ignore_index)
    dims = tuple(None if d == dim else d - (d > dim) for d in range(x.rank))
    losses = where(counts, -own(ir.gather(x, [target], target.shape, dims, wraps=False)) * weights, 0)
    if reduction == _NONE and target.rank:
        return [losses, ir.scalar(0, x.dtype)]
    loss, total_weight = (ir.reshape(total(t, range(t.rank)), ()) for t in (losses, weights))
    return [loss / total_weight if reduction == _MEAN else loss, total_weight]


@lowers("nll_loss_backward nll_loss2d_backward")
def _nll_backward(
    out: Result, grad: Node, x: Node, target: Node, weight: Node | None, *arguments: Any
) -> Node:
    reduction, ignore_index, total_weight = arguments
    dim, counts, target, weights = _classes(x, target, weight, ignore_index)
    grad = own(grad) / own(total_weight) if reduction == _MEAN else own(grad)
    target, amounts = (
        ir.reshape(t, ir.with_size(x.shape, dim, 1)) for t in (target, where(counts, -grad * weights, 0))
    )
    return where(equal(along(ir.iota(x.shape[dim]), dim, x.rank), target), amounts, 0)
