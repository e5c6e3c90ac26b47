"""Activation functions and their gradients."""

import math
from typing import Any

from .._ir import tensor as ir
from .._ir.tensor import Node, Operand, Unsupported, where
from .pointwise import clamp
from .promotion import (
    choose,
    erf,
    exact,
    exp,
    expm1,
    is_nan,
    log,
    log1p,
    maximum,
    minimum,
    own,
    pointwise,
    sigmoid,
    tanh,
    truth,
    widen,
)
from .registry import Result, lowers

pointwise("relu")(lambda x: maximum(x, 0))
pointwise("silu")(lambda x: x * sigmoid(x))
pointwise("mish")(lambda x: x * tanh(log1p(exp(x))))
pointwise("sigmoid_backward")(lambda grad, y: grad * (1 - y) * y)
pointwise("tanh_backward")(lambda grad, y: grad * (1 - y * y))
pointwise("_prelu_kernel")(lambda x, slope: where(x > 0, x, x * slope))


@pointwise("silu_backward")
def _silu_backward(grad: Node, x: Node) -> Node:
    s = sigmoid(x)
    return grad * s * (1 + x * (1 - s))


@pointwise("mish_backward")
def _mish_backward(grad: Node, x: Node) -> Node:
    t = tanh(log1p(exp(x)))
    return grad * (t + x * sigmoid(x) * (1 - t * t))


# (1 + tanh(u)) / 2 is sigmoid(2 u), which is cheaper and does not cancel for negative u.
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = _GELU_LINEAR * 0.044715


def _gelu_gate(x: Node, approximate: str) -> Node:
    if approximate == "tanh":
        return sigmoid((x * x * _GELU_CUBIC + _GELU_LINEAR) * x)
    return (erf(x * math.sqrt(0.5)) + 1) * 0.5


@pointwise("gelu", 1)
def _gelu(x: Node, *, approximate: str = "none") -> Node:
    return x * _gelu_gate(x, approximate)


@pointwise("gelu_backward", 2)
def _gelu_backward(grad: Node, x: Node, *, approximate: str = "none") -> Node:
    gate = _gelu_gate(x, approximate)
    if approximate == "tanh":
        slope = (1 - gate) * gate * (x * x * (3 * _GELU_CUBIC) + _GELU_LINEAR)
    else:
        slope = exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return grad * (x * slope + gate)


@lowers("threshold")
def _threshold(out: Result, x: Node, threshold: Any, value: Any) -> Node:
    x = exact(x, out.dtype)
    return where(x <= threshold, value, x)


@lowers("threshold_backward")
def _threshold_backward(out: Result, grad: Node, x: Node, threshold: Any) -> Node:
    return where(exact(x, out.dtype) <= threshold, 0, widen(grad, out.dtype))


@pointwise("leaky_relu", 1)
def _leaky_relu(x: Node, negative_slope: Any = 0.01) -> Node:
    return where(x > 0, x, x * negative_slope)


@pointwise("leaky_relu_backward", 2)
def _leaky_relu_backward(grad: Node, x: Node, negative_slope: Any, self_is_result: bool) -> Node:
    return where(x > 0, grad, grad * negative_slope)


@lowers("_prelu_kernel_backward")
def _prelu_backward(out: list[Result], grad: Node, x: Node, slope: Node) -> list[Node]:
    grad, x = own(grad), own(x)
    return [where(x > 0, grad, grad * own(slope)), where(x > 0, 0, x * grad)]


@pointwise("elu", 1)
def _elu(x: Node, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Node:
    return where(x > 0, x * scale, expm1(x * input_scale) * (alpha * scale))


@pointwise("celu", 1)
def _celu(x: Node, alpha: Any = 1.0) -> Node:
    return _elu(x, alpha, 1, 1 / alpha)


@lowers("elu_backward")
def _elu_backward(
    out: Result, grad: Node, alpha: Any, scale: Any, input_scale: Any, is_result: bool, x: Node
) -> Node:
    grad, x = widen(grad, out.dtype), widen(x, out.dtype)
    slope = x + alpha * scale if is_result else exp(x * input_scale) * (alpha * scale)
    return where(x <= 0, grad * input_scale * slope, grad * scale)


@lowers("hardtanh")
def _hardtanh(out: Result, x: Node, min_val: Any = -1, max_val: Any = 1) -> Node:
    return clamp(out, x, min_val, max_val)


@pointwise("hardtanh_backward", 2, exact)
def _hardtanh_backward(grad: Node, x: Node, min_val: Any, max_val: Any) -> Node:
    return where((x <= min_val) | (x >= max_val), 0, grad)


def _ramp(x: Node) -> Node:
    return minimum(maximum(x + 3, 0), 6)


pointwise("hardsigmoid")(lambda x: _ramp(x) / 6)
pointwise("hardswish")(lambda x: x * _ramp(x) / 6)
pointwise("hardsigmoid_backward", promote=exact)(lambda grad, x: where((x > -3) & (x < 3), grad * (1 / 6), 0))
pointwise("hardswish_backward", promote=exact)(
    lambda grad, x: where(x <= -3, 0, where(x < 3, grad * (x / 3 + 0.5), grad))
)


@pointwise("softplus", 1)
def _softplus(x: Node, beta: Any = 1, threshold: Any = 20) -> Node:
    return where(x * beta > threshold, x, log1p(exp(x * beta)) / beta)


@pointwise("softplus_backward", 2)
def _softplus_backward(grad: Node, x: Node, beta: Any, threshold: Any) -> Node:
    return where(x * beta > threshold, grad, grad * sigmoid(x * beta))


@lowers("hardshrink")
def _hardshrink(out: Result, x: Node, lambd: Any = 0.5) -> Node:
    x = exact(x, out.dtype)
    return where(abs(x) <= exact(lambd, out.dtype), 0, x)


@pointwise("softshrink", 1)
def _softshrink(x: Node, lambd: Any = 0.5) -> Node:
    return where(x > lambd, x - lambd, where(x < -lambd, x + lambd, x * 0))


pointwise("hardshrink_backward softshrink_backward", promote=exact)(
    lambda grad, x, lambd: where(abs(x) <= lambd, 0, grad)
)


def log_sigmoid(x: Node) -> Node:
    return minimum(x, 0) - log1p(exp(-abs(x)))


@lowers("log_sigmoid_forward")
def _log_sigmoid_forward(out: list[Result], x: Node) -> list[Node]:
    x = own(x)
    return [log_sigmoid(x), exp(-abs(x))]


@pointwise("log_sigmoid_backward", 2)
def _log_sigmoid_backward(grad: Node, x: Node, buffer: Node) -> Node:
    return grad * sigmoid(-x)


@pointwise("logit", 1)
def _logit(x: Node, eps: Any = None) -> Node:
    if eps is not None and eps >= 0:
        x = where(x < eps, eps, where(x > 1 - eps, 1 - eps, x))
    return log(x / (1 - x))


@pointwise("logit_backward", 2)
def _logit_backward(grad: Node, x: Node, eps: Any = None) -> Node:
    margin, outside = (0, math.nan) if eps is None or eps < 0 else (eps, 0)
    return where(((x >= margin) & (x <= 1 - margin)) | is_nan(x), grad / (x * (1 - x)), outside)


def _halves(x: Node, dim: int) -> tuple[Node, Node]:
    dim %= x.rank
    size = x.shape[dim] // 2
    return own(ir.narrow(x, dim, 0, size)), own(ir.narrow(x, dim, size, size))


@lowers("glu")
def _glu(out: Result, x: Node, dim: int = -1) -> Node:
    value, gate = _halves(x, dim)
    return value * sigmoid(gate)


@lowers("glu_backward")
def _glu_backward(out: Result, grad: Node, x: Node, dim: int) -> Node:
    value, gate = _halves(x, dim)
    s, grad = sigmoid(gate), own(grad)
    return ir.cat([s * grad, (1 - s) * s * value * grad], dim % x.rank)


@lowers("native_dropout_backward")
def _scale_by_mask(out: Result, x: Node, mask: Node, scale: Operand) -> Node:
    if not out.is_cpu:
        raise Unsupported(
            "the device's mask has one bit for each element, although tracing says that it is bool"
        )
    if not x.dtype.is_floating_point:  # a dropped integer has no sign
        return where(truth(mask), widen(x, out.dtype), 0) * scale
    x = widen(x, out.dtype)
    # Not a `where` on x: a dropped infinity is NaN in eager.
    return x * choose(truth(mask), scale, 0, x.dtype)
