"""The operations that both IRs are made of, with their types and their meaning."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from .philox import philox

HALVES = (torch.float16, torch.bfloat16)
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)  # only as the weights of a matmul

# The type in which each dtype is computed.
COMPUTE_DTYPE = {
    torch.bool: torch.bool,
    torch.uint8: torch.int32,
    torch.int8: torch.int32,
    torch.int16: torch.int32,
    torch.int32: torch.int32,
    torch.int64: torch.int64,
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.float32: torch.float32,
    torch.float64: torch.float64,
}

# How the VM names those types.
REGISTER_LETTERS = {
    torch.float32: "f",
    torch.float64: "d",
    torch.int32: "i",
    torch.int64: "l",
    torch.bool: "b",
}

FLOATS = frozenset({torch.float32, torch.float64})
INTEGERS = frozenset({torch.int32, torch.int64})
NUMBERS = FLOATS | INTEGERS
BITS = INTEGERS | {torch.bool}


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Primitive(NamedTuple):
    arity: int
    dtypes: frozenset[torch.dtype]  # of the operands, which all have the same one
    meaning: Callable[..., torch.Tensor]
    cost: int = 1  # in additions, roughly
    result: torch.dtype | None = None  # if not the operands' dtype


def _like_torch(names: str, arity: int, dtypes: frozenset[torch.dtype], cost: int) -> dict[str, Primitive]:
    return {name: Primitive(arity, dtypes, getattr(torch, name), cost) for name in names.split()}


def _int_div(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    quotient = torch.div(a, torch.where((b == 0) | (b == -1), 1, b), rounding_mode="trunc")
    return torch.where(b == 0, 0, torch.where(b == -1, -a, quotient))


ELEMENTWISE: dict[str, Primitive] = {
    **_like_torch("neg abs", 1, NUMBERS, 1),
    **_like_torch("add sub mul", 2, NUMBERS, 1),
    **_like_torch("copysign", 2, FLOATS, 1),
    **_like_torch("div", 2, FLOATS, 3),
    **_like_torch("round floor ceil trunc sqrt", 1, FLOATS, 4),
    **_like_torch("exp exp2 expm1 log log2 log1p tanh sigmoid erf", 1, FLOATS, 10),
    **_like_torch("sin cos tan asin acos atan sinh cosh asinh acosh atanh log10 erfc", 1, FLOATS, 20),
    **_like_torch("pow atan2 hypot fmod", 2, FLOATS, 20),
    **{
        name: Primitive(2, NUMBERS, getattr(torch, name), result=torch.bool)
        for name in ("eq", "ne", "lt", "le")
    },
    # NaN wins. Of two zeros, the first does.
    "maximum": Primitive(2, NUMBERS, lambda a, b: torch.where((b > a) | (b != b), b, a)),
    "minimum": Primitive(2, NUMBERS, lambda a, b: torch.where((b < a) | (b != b), b, a)),
    "fma": Primitive(3, FLOATS, lambda a, b, c: (a.double() * b + c).to(a.dtype)),
    "bit_not": Primitive(1, BITS, torch.bitwise_not),
    "bit_and": Primitive(2, BITS, torch.bitwise_and),
    "bit_or": Primitive(2, BITS, torch.bitwise_or),
    "bit_xor": Primitive(2, BITS, torch.bitwise_xor),
    "shift_left": Primitive(2, INTEGERS, torch.bitwise_left_shift),
    "shift_right": Primitive(2, INTEGERS, torch.bitwise_right_shift),
    "int_div": Primitive(2, INTEGERS, _int_div, 20),  # towards zero
    "int_pow": Primitive(2, INTEGERS, torch.pow, 20),
    "where": Primitive(3, NUMBERS | BITS, torch.where),  # its first operand is a bool
    "philox": Primitive(2, frozenset({torch.int64}), philox, 20, torch.int32),  # of a key and a position
}

REDUCTIONS: dict[str, Callable[[torch.Tensor, int], torch.Tensor]] = {
    "sum": torch.sum,
    "prod": torch.prod,
    "max": torch.amax,
    "min": torch.amin,
}

# Floats accumulate in float64.
SCANS: dict[str, Callable[[torch.Tensor, int], torch.Tensor]] = {
    **{name: getattr(torch, name) for name in ("cumsum", "cumprod", "logcumsumexp")},
    "cummax": lambda x, dim: x.cummax(dim).values,
    "cummin": lambda x, dim: x.cummin(dim).values,
}


def result_dtype(op: str, operands: list[torch.dtype]) -> torch.dtype:
    """Check an elementwise primitive's operands."""
    primitive = ELEMENTWISE[op]
    dtype = operands[-1]
    expected = [torch.bool, dtype, dtype] if op == "where" else [dtype] * primitive.arity
    if operands != expected or dtype not in primitive.dtypes:
        raise TypeError(f"{op} is not defined for ({', '.join(map(dtype_name, operands))})")
    return primitive.result or dtype
