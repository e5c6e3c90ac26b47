"""Size and scalar expressions in C++, with Python's meaning. shapes.h has the functions."""

import functools
from collections.abc import Mapping
from typing import Any

import sympy

from .compiler import CannotCompile

_FORMS = {
    "FloorDiv": "floor_div({}, {})",
    "CleanDiv": "floor_div({}, {})",
    "Mod": "floor_mod({}, {})",
    "PythonMod": "floor_mod({}, {})",
    "ModularIndexing": "floor_mod(floor_div({}, {}), {})",
    "PowByNatural": "natural_power({}, {})",
    "Abs": "magnitude_of({})",
    "Identity": "{}",
    "ToFloat": "double({})",
    "FloatTrueDiv": "(double({}) / double({}))",
    "IntTrueDiv": "(double({}) / double({}))",
    "FloatPow": "::pow({}, {})",
    "OpaqueUnaryFn_sqrt": "::sqrt({})",
    "TruncToInt": "int64_t({})",
    "FloorToInt": "int64_t(::floor({}))",
    "CeilToInt": "int64_t(::ceil({}))",
    "RoundToInt": "int64_t(::nearbyint({}))",
    "Not": "(!{})",
}
_FOLDS = {
    "Add": "({} + {})",
    "Mul": "({} * {})",
    "And": "({} && {})",
    "Or": "({} || {})",
    "Max": "greatest({}, {})",
    "Min": "least({}, {})",
}


def _integer(value: int) -> str:
    return f"int64_t({value % 2**64}ull)" if value < 0 else f"int64_t({value})"


def to_cpp(expr: Any, symbols: Mapping[sympy.Symbol, str]) -> str:
    if isinstance(expr, int | sympy.Integer):
        return _integer(int(expr))
    if isinstance(expr, sympy.Float | sympy.Rational):
        return f"({float(expr).hex()})"
    if isinstance(expr, sympy.Symbol):
        return symbols[expr]
    kind, args = type(expr).__name__, [to_cpp(arg, symbols) for arg in expr.args]
    if expr.is_Relational:
        return f"({args[0]} {expr.rel_op} {args[1]})"
    if kind == "Pow":
        kind = "PowByNatural" if expr.is_integer else "FloatPow"
    if kind in _FOLDS:
        return functools.reduce(_FOLDS[kind].format, args)
    if kind not in _FORMS:
        raise CannotCompile(f"the expression {expr} has no C++ form")
    return _FORMS[kind].format(*args)
