"""Size and scalar expressions as Python functions."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch

_NESTS = (tuple, list, dict)
# Torch's functions also work on SymInts, without adding guards.
_FOLDS = {"Add": operator.add, "Mul": operator.mul, "Max": torch.sym_max, "Min": torch.sym_min}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), operator.pow),
    **dict.fromkeys(("FloatTrueDiv", "IntTrueDiv"), operator.truediv),
    "ToFloat": torch.sym_float,
    "TruncToInt": math.trunc,
    "FloorToInt": math.floor,
    "CeilToInt": math.ceil,
}


def _plain(number: sympy.Basic) -> Any:
    return int(number) if number.is_Integer else float(number) if number.is_number else bool(number)


def evaluator(value: Any, symbols: Sequence[sympy.Symbol]) -> Callable[[Sequence[Any]], Any]:
    """A function of the values of `symbols`. `value` is a number, an expression or a nest of tuples."""
    if isinstance(value, tuple):
        items = [evaluator(item, symbols) for item in value]
        return lambda given: tuple([item(given) for item in items])
    if isinstance(value, sympy.Symbol):
        return operator.itemgetter(symbols.index(value))
    if not isinstance(value, sympy.Basic) or not value.args:
        constant = _plain(value) if isinstance(value, sympy.Basic) else value
        return lambda _: constant
    kind, operands = type(value).__name__, evaluator(value.args, symbols)
    if kind in _FOLDS:
        return lambda given: functools.reduce(_FOLDS[kind], operands(given))
    if kind in _FUNCTIONS:
        return lambda given: _FUNCTIONS[kind](*operands(given))
    return lambda given: _plain(value.func(*map(sympy.sympify, operands(given))))  # slower, but rare


def formula(value: Any, position: Callable[[sympy.Symbol], int]) -> Any:
    """An expression as the native runtime evaluates it. That comes back to `evaluator` for what it lacks."""
    if isinstance(value, sympy.Symbol):
        return "number", position(value)
    if not value.args:
        number = _plain(value)
        return number if type(number) is float or (type(number) is int and abs(number) < 1 << 63) else ("",)
    function = _FOLDS.get(kind := type(value).__name__) or _FUNCTIONS.get(kind)
    return (function.__name__, *(formula(arg, position) for arg in value.args)) if function else ("",)


def evaluated(value: Any, symbols: Mapping[sympy.Symbol, Any]) -> Any:
    return evaluator(value, list(symbols))(list(symbols.values()))


def leaves(value: Any) -> Iterator[Any]:
    """Of a nest of tuples, lists and dictionaries."""
    if isinstance(value, _NESTS):
        for item in value.values() if isinstance(value, dict) else value:
            if isinstance(item, _NESTS):
                yield from leaves(item)
            else:
                yield item
    else:
        yield value


def symbols_in(value: Any) -> tuple[sympy.Symbol, ...]:
    expressions = {leaf for leaf in leaves(value) if isinstance(leaf, sympy.Basic)}
    found = {symbol for expression in expressions for symbol in expression.free_symbols}
    return tuple(sorted(found, key=operator.attrgetter("name")))
