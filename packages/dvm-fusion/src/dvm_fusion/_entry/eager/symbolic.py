"""Making one plan serve the traces that differ only in their numbers.

Two or more such traces are laid side by side. A number that differs among them becomes a symbol, or else an
expression in earlier symbols that gives it in each of them. That is a guess, but a safe one: every trace
holds all of its real sizes and strides, and runs on the plan only if the expressions give exactly those.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy

from ..._ir.evaluate import evaluator
from ..._ir.graph import TensorType, tensors_in
from ..._ir.sizes import canonical
from .calls import Call, Signature, map_numbers

Column = tuple[Any, ...]  # what one number was in each trace


def taking(positions: Sequence[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """Like `itemgetter`, but it gives a tuple for one position and for none too."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return lambda items: tuple(items[position] for position in positions)


def _direction(column: Column) -> Column:
    divisor = math.gcd(*column)
    return tuple(n // divisor for n in column)


def _guesses(column: Column, known: dict[Column, Any]) -> Iterator[Any]:
    """The expressions in smaller numbers that give this one, with the likeliest first."""
    by_direction = {_direction(other): other for other in reversed(known)}

    def multiples(wanted: Column) -> Iterator[Any]:
        if (other := by_direction.get(_direction(wanted))) and not wanted[0] % other[0]:
            yield wanted[0] // other[0] * known[other]

    yield from multiples(column)
    for other, expression in reversed(known.items()):
        if not any(map(operator.mod, column, other)):
            yield from (expression * rest for rest in multiples(tuple(map(operator.floordiv, column, other))))
    for other, expression in known.items():
        rest = tuple(map(operator.sub, column, other))
        if len(set(rest)) == 1 or rest in known:
            yield expression + known.get(rest, rest[0])


def _fit(columns: Sequence[Column]) -> tuple[dict[Any, Any], dict[sympy.Symbol, Any]]:
    """Returns the expression of each column, and the column of each symbol. 2 and 2.0 are kept apart."""
    sizes: dict[Column, Any] = {}
    expressions: dict[Any, Any] = {}
    symbols: dict[sympy.Symbol, Any] = {}
    for kind, column in sorted({(type(each[0]), each) for each in columns}, key=lambda pair: pair[1]):
        if len(set(column)) == 1:
            expressions[kind, column] = column[0]
            continue
        if (found := next(_guesses(column, sizes), None) if kind is int else None) is None:
            assumptions = {"integer": True, "positive": True} if kind is int else {"real": True}
            found = sympy.Symbol(f"{'s' if kind is int else 'f'}{len(symbols)}", **assumptions)
            symbols[found] = kind, column
        expressions[kind, column] = canonical(found)
        if kind is int:
            sizes[column] = expressions[kind, column]
    return expressions, symbols


class Pattern:
    """What some traces of one structure have in common. Each is given as its calls."""

    def __init__(self, traces: Sequence[Sequence[Call]]) -> None:
        # Layers repeat, so a few dozen classes of equal calls hold all the numbers of a long trace.
        places = list(zip(*traces, strict=True))
        classes = {place: number for number, place in enumerate(dict.fromkeys(places))}
        self._class_of = [classes[place] for place in places]
        self._one_of_each = taking([self._class_of.index(number) for number in range(len(classes))])
        self._spread = taking(self._class_of)
        columns = [
            column for calls in classes for column in zip(*(call.numbers for call in calls), strict=True)
        ]
        keys = [(type(column[0]), column) for column in columns]
        expressions, symbols = _fit(columns)
        self.examples = {symbol: column[-1] for symbol, (_, column) in symbols.items()}
        self._symbols_among = taking([keys.index(key) for key in symbols.values()])
        self._evaluate = evaluator(tuple(expressions.values()), list(symbols))
        order = {key: number for number, key in enumerate(expressions)}
        self._numbers_from = taking([order[key] for key in keys])
        given = map(expressions.__getitem__, keys)
        self._signatures = [map_numbers(calls[-1].signature, lambda _: next(given)) for calls in classes]

    def signatures(self) -> Sequence[tuple[Signature, list[TensorType]]]:
        """For each call, with expressions for its numbers, and with the types of its operands."""
        return self._spread([(each, tensors_in((each.args, each.kwargs))) for each in self._signatures])

    def match(self, calls: tuple[Call, ...]) -> tuple[Any, ...] | None:
        """The values of the symbols, if they make these calls out of the pattern."""
        distinct = self._one_of_each(calls)
        if self._spread(distinct) != calls and any(
            ours.numbers != call.numbers for ours, call in zip(self._spread(distinct), calls, strict=True)
        ):
            return None
        numbers = tuple(itertools.chain.from_iterable([call.numbers for call in distinct]))
        values = self._symbols_among(numbers)
        return values if self._numbers_from(self._evaluate(values)) == numbers else None
