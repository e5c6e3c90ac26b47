"""Arithmetic, comparisons, logic, casts and elementary functions."""

import math
from collections.abc import Callable
from typing import Any

import torch

from .._ir import tensor as ir
from .._ir.sizes import surely_nonnegative
from .._ir.tensor import Node, Operand, Unsupported, apply, where
from .promotion import (
    choose,
    common_dtype,
    equal,
    exact,
    exp,
    fitting,
    is_nan,
    log,
    log1p,
    maximum,
    minimum,
    pointwise,
    sign,
    sqrt,
    truth,
    unary,
    widen,
)
from .registry import BY_NAME, DvmOpInfo, Result, lowers

_FUNCTIONS = (
    "neg abs sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan "
    "sinh cosh tanh asinh acosh atanh erf erfc sigmoid"
)
for _name in _FUNCTIONS.split():
    pointwise(_name)(unary(_name))


def _multiply_add(a: Node, b: Operand, c: Node) -> Node:
    """Rounded once, as in eager."""
    return apply("fma", a, b, c) if a.dtype.is_floating_point else a * b + c


_FORMULAS: dict[str, Callable[..., Node]] = {
    "mul": lambda a, b: a * b,
    "div.Tensor div.Scalar": lambda a, b: a / b,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / sqrt(x),
    "atan2": lambda a, b: apply("atan2", a, b),
    "hypot": lambda a, b: apply("hypot", a, b),
    "copysign": lambda a, b: apply("copysign", a, b),
    # Of two zeros, eager's vector code gives the second.
    "maximum": lambda a, b: maximum(b, a),
    "minimum": lambda a, b: minimum(b, a),
    "fmax": lambda a, b: where(is_nan(b) | (a >= b), a, b),
    "fmin": lambda a, b: where(is_nan(b) | (a <= b), a, b),
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "sinc": lambda x: where(equal(x, 0), 1, apply("sin", x * math.pi) / (x * math.pi)),
    "angle": lambda x: where(is_nan(x), x, choose(x < 0, math.pi, 0, x.dtype)),
    "special_entr": lambda x: where(x < 0, -math.inf, where(equal(x, 0), 0, -x * log(x))),
    "xlogy": lambda x, y: where(equal(x, 0) & ~is_nan(y), 0, x * log(y)),
    "special_xlog1py": lambda x, y: where(equal(x, 0) & ~is_nan(y), 0, x * log1p(y)),
    "bitwise_left_shift __lshift__": lambda a, b: apply("shift_left", a, b),
    "bitwise_right_shift __rshift__": lambda a, b: apply("shift_right", a, b),
}
for _name, _formula in _FORMULAS.items():
    pointwise(_name)(_formula)

# Dynamo traces addcmul_ to it.
BY_NAME["prims::fma"] = DvmOpInfo(lambda out, *args: _multiply_add(*(widen(x, out.dtype) for x in args)))


def _scaled(x: Node, alpha: Any) -> Node:
    return x if alpha == 1 else x * alpha


def _plus_scaled(a: Node, b: Node, alpha: Any) -> Node:
    return a + b if alpha == 1 else _multiply_add(b, alpha, a)


@pointwise("add", 2)
def _add(a: Node, b: Node, alpha: Any = 1) -> Node:
    return _plus_scaled(a, b, alpha)


@pointwise("sub", 2)
def _sub(a: Node, b: Node, alpha: Any = 1) -> Node:
    return a - b if alpha == 1 else _plus_scaled(a, b, -alpha)


@pointwise("rsub", 2)
def _rsub(a: Node, b: Node, alpha: Any = 1) -> Node:
    return _sub(b, a, alpha)


@pointwise("addcmul", 3)
def _addcmul(x: Node, a: Node, b: Node, value: Any = 1) -> Node:
    return _multiply_add(_scaled(a, value), b, x)


@pointwise("addcdiv", 3)
def _addcdiv(x: Node, a: Node, b: Node, value: Any = 1) -> Node:
    return x + _scaled(a, value) / b


@lowers("lerp")
def _lerp(out: Result, start: Node, end: Node, weight: Operand) -> Node:
    """Measured from the nearer end, so that weights 0 and 1 give the ends exactly."""
    a, b, w = (widen(x, out.dtype) for x in (start, end, weight))
    if isinstance(weight, int | float):
        return apply("fma", w, b - a, a) if abs(weight) < 0.5 else apply("fma", w - 1, b - a, b)
    near_start = abs(w) < 0.5
    return apply("fma", where(near_start, w, w - 1), b - a, where(near_start, a, b))


@pointwise("logaddexp")
def _logaddexp(a: Node, b: Node) -> Node:
    return where(equal(a, b) & equal(abs(a), math.inf), a, maximum(a, b) + log1p(exp(-abs(a - b))))


@pointwise("logaddexp2")
def _logaddexp2(a: Node, b: Node) -> Node:
    finite = apply("fma", log1p(apply("exp2", -abs(a - b))), math.log2(math.e), maximum(a, b))
    return where(equal(a, b) & equal(abs(a), math.inf), a, finite)


_SIMPLE_POWERS: dict[float, Callable[[Node], Node]] = {
    0: lambda x: ir.scalar(1, x.dtype),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: sqrt,
    -0.5: lambda x: 1 / sqrt(x),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


def power(base: Node, exponent: Operand) -> Node:
    if isinstance(exponent, int | float) and exponent in _SIMPLE_POWERS:
        return _SIMPLE_POWERS[exponent](base)
    return apply("pow" if base.dtype.is_floating_point else "int_pow", base, exponent)


@lowers("pow")
def _pow(out: Result, base: Operand, exponent: Operand) -> Node:
    if (
        not out.dtype.is_floating_point
        and not isinstance(exponent, Node)
        and not surely_nonnegative(exponent)
    ):
        raise Unsupported("an integer to a power that may be negative")
    return power(
        widen(base, out.dtype), widen(exponent, out.dtype) if isinstance(exponent, Node) else exponent
    )


@lowers("ldexp.Tensor")
def _ldexp(out: Result, x: Node, exponent: Node) -> Node:
    if not exponent.dtype.is_floating_point:
        if not x.dtype == out.dtype == torch.float32 or exponent.dtype == torch.int64:
            raise Unsupported("the power of two may be out of range, although the result is not")
        power = minimum(maximum(ir.convert(exponent, torch.float64), -400), 400)  # beyond float32 either way
        return ir.convert(x, torch.float64) * apply("exp2", power)
    if not x.dtype == exponent.dtype == out.dtype:
        raise Unsupported("operands of different dtypes")
    return widen(x, out.dtype) * apply("exp2", widen(exponent, out.dtype))


# Operators that jump get their operands rounded as eager's are.


def _whole(op: str, x: Node) -> Node:
    return apply(op, x) if x.dtype.is_floating_point else x


for _name in ("floor", "ceil", "trunc"):
    pointwise(_name, promote=exact)(lambda x, op=_name: _whole(op, x))
pointwise("sign sgn", promote=exact)(sign)
pointwise("frac", promote=exact)(lambda x: x - apply("trunc", x))
pointwise("heaviside", promote=exact)(
    lambda x, at_zero: where(equal(x, 0), at_zero, ir.convert(x > 0, x.dtype))
)


@pointwise("round", 1, exact)
def _round(x: Node, decimals: int = 0) -> Node:
    if not decimals:
        return _whole("round", x)
    scale = 10.0 ** abs(decimals)
    return apply("round", x * scale) / scale if decimals > 0 else apply("round", x / scale) * scale


@pointwise("fmod", promote=exact)
def _fmod(a: Node, b: Node) -> Node:
    return apply("fmod", a, b) if a.dtype.is_floating_point else a - apply("int_div", a, b) * b


def _overshot(rest: Node, divisor: Node) -> Node:
    """Whether rounding a quotient towards zero rounded it up."""
    return ~equal(rest, 0) & ((rest < 0) ^ (divisor < 0))


@pointwise("remainder", promote=exact)
def _remainder(a: Node, b: Node) -> Node:
    rest = _fmod(a, b)
    return where(_overshot(rest, b), rest + b, rest)


def _floor_divide(a: Node, b: Node) -> Node:
    rest = _fmod(a, b)
    correction = ir.convert(_overshot(rest, b), a.dtype)
    if not a.dtype.is_floating_point:
        return apply("int_div", a, b) - correction
    # Python's algorithm: a / b may round up to the next integer.
    quotient = (a - rest) / b - correction
    below = apply("floor", quotient)
    nearest = where(quotient - below > 0.5, below + 1, below)
    return where(equal(b, 0), a / b, where(equal(quotient, 0), apply("copysign", 0, a / b), nearest))


@lowers("div.Tensor_mode div.Scalar_mode")
def _div_rounding(out: Result, a: Operand, b: Operand, *, rounding_mode: str | None) -> Node:
    if rounding_mode is None:
        return widen(a, out.dtype) / widen(b, out.dtype)
    scalar_divisor = not (isinstance(b, Node) and b.rank)
    a, b = exact(a, out.dtype), (widen if scalar_divisor else exact)(b, out.dtype)
    if rounding_mode == "floor":
        return _floor_divide(a, b)
    if not out.dtype.is_floating_point:
        return apply("int_div", a, b)
    return apply("trunc", a / b if scalar_divisor else exact(a / b, out.dtype))


lowers("floor_divide")(lambda out, a, b: _div_rounding(out, a, b, rounding_mode="floor"))


def _comparison(name: str, op: str, *, swapped: bool = False) -> None:
    @lowers(f"{name}.Tensor {name}.Scalar")
    def lowering(out: Result, a: Node, b: Operand) -> Node:
        dtype = common_dtype(a, b)
        a, b = exact(a, dtype), exact(b, dtype)
        return apply(op, b, a) if swapped else apply(op, a, b)


for _name in ("eq", "ne", "lt", "le"):
    _comparison(_name, _name)
_comparison("gt", "lt", swapped=True)
_comparison("ge", "le", swapped=True)

_TESTS: dict[str, Callable[[Node], Node]] = {
    "isnan": is_nan,
    "isinf": lambda x: equal(abs(x), math.inf),
    "isposinf": lambda x: equal(x, math.inf),
    "isneginf": lambda x: equal(x, -math.inf),
    "isfinite": lambda x: abs(x) < math.inf,
    "signbit": lambda x: apply("copysign", 1, x) < 0,
}
for _name, _test in _TESTS.items():
    lowers(_name)(
        lambda out, x, test=_test: test(exact(x, x.dtype if x.dtype.is_floating_point else torch.float32))
    )


def _bits(x: Operand, dtype: torch.dtype) -> Node:
    return (
        truth(x if isinstance(x, Node) else ir.scalar(x, dtype)) if dtype == torch.bool else widen(x, dtype)
    )


def _logical(op: str) -> Callable[..., Node]:
    """Promotion comes first, and may make a zero of a 0-dim operand."""
    return lambda out, *xs: apply(op, *(truth(ir.cast(x, common_dtype(*xs))) for x in xs))


for _name in ("and", "or", "xor", "not"):
    pointwise(f"bitwise_{_name}", promote=_bits)(lambda *xs, op=f"bit_{_name}": apply(op, *xs))
    lowers(f"logical_{_name}")(_logical(f"bit_{_name}"))


def _selected(x: Operand, dtype: torch.dtype) -> Node:
    if dtype == torch.bool:
        return _bits(x, dtype)
    return widen(x, dtype) if isinstance(x, Node) and x.dtype == dtype else exact(fitting(x, dtype), dtype)


@lowers("where.self")
def _where(out: Result, condition: Node, a: Node, b: Node) -> Node:
    return where(truth(condition), _selected(a, out.dtype), _selected(b, out.dtype))


@lowers("masked_fill")
def _masked_fill(out: Result, x: Node, mask: Node, value: Operand) -> Node:
    return where(mask, _selected(value, out.dtype), _selected(x, out.dtype))


@lowers("clamp clamp_min")
def clamp(out: Result, x: Node, min: Operand = None, max: Operand = None) -> Node:
    x = widen(x, out.dtype)
    for limit, bound in ((maximum, min), (minimum, max)):
        if bound is not None:
            x = limit(x, widen(fitting(bound, out.dtype), out.dtype))
    return x


lowers("clamp_max")(lambda out, x, max: clamp(out, x, None, max))


@lowers("nan_to_num")
def _nan_to_num(out: Result, x: Node, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Node:
    if not x.dtype.is_floating_point:
        return x
    largest, x = torch.finfo(x.dtype).max, exact(x, x.dtype)
    finite = where(equal(x, -math.inf), -largest if neginf is None else neginf, x)
    finite = where(equal(x, math.inf), largest if posinf is None else posinf, finite)
    return where(is_nan(x), 0 if nan is None else nan, finite)


def check_plain_memory(options: dict[str, Any]) -> None:
    if options.get("pin_memory"):
        raise Unsupported("pinned memory")


@lowers("_to_copy prims::convert_element_type")
def _to_copy(out: Result, x: Node, dtype: Any = None, **options: Any) -> Node:
    check_plain_memory(options)
    return ir.cast(x, out.dtype)


def _npu_cast(out: Result, x: Node, dtype: Any, *others: Any, **named: Any) -> Node:
    is_plain = x.dtype.is_floating_point and out.dtype.is_floating_point
    if not is_plain and any(each is not None for each in (*others, *named.values())):
        raise Unsupported("its integers may stand for another dtype")
    return ir.cast(x, out.dtype)


for _name in ("npu_dtype_cast", "_npu_dtype_cast", "npu_dtype_cast_backward", "_npu_dtype_cast_backward"):
    BY_NAME[f"npu::{_name}"] = DvmOpInfo(_npu_cast)


@lowers("copy")
def _copy(out: Result, destination: Node, source: Node, non_blocking: bool = False) -> Node:
    source = ir.reshape(source, source.shape[max(source.rank - destination.rank, 0) :])
    return source if source.dtype == out.dtype else ir.cast(source, out.dtype)


lowers("clone lift_fresh_copy")(lambda out, x, memory_format=None: x)
