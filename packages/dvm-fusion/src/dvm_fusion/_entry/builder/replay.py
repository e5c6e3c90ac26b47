"""Turning a builder's recorded calls into a tensor graph.

A dynamic kernel's calls are replayed twice. With a launch's real sizes, they check those sizes and
log each decision that depends on them. With symbols, they follow that log. All launches with the
same log share one program.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy

from ..._ir import tensor as ir
from ..._ir.sizes import Size, canonical


@dataclass(eq=False)
class Handle:
    """What a builder's method returns: a tensor, a scalar or a list of integers, not yet known."""

    build: Callable[..., Any]  # takes the Replay, then the arguments with their handles resolved
    args: tuple[Any, ...]
    owner: object
    origin: str  # the method and the user's line


class Replay:
    def __init__(self, arguments: Sequence[Any], log: Sequence[Any] | None = None) -> None:
        """Symbols are used if there is a `log` to follow."""
        self.arguments = arguments
        self.log: list[Any] = []
        self.inputs: list[ir.Input] = []
        self.outputs: list[ir.Output] = []
        self.tensor_positions: list[int] = []
        # How to read each symbol from a launch: the argument, and the place in its shape or list.
        self.symbols: dict[sympy.Symbol, tuple[int, int | None]] = {}
        self._to_follow = None if log is None else iter(log)
        self._sizes: list[Size] = []
        self._values: dict[Handle, Any] = {}

    @property
    def symbolic(self) -> bool:
        return self._to_follow is not None

    def decide(self, question: Callable[[], Any]) -> Any:
        if self._to_follow is not None:
            return next(self._to_follow)
        self.log.append(answer := question())
        return answer

    def require(self, holds: Callable[[], bool], problem: str) -> None:
        if not self.symbolic and not holds():
            raise ValueError(problem)

    def number(self, value: Any, position: int, place: int | None, **assumptions: bool) -> Any:
        if not self.symbolic:
            return value
        kind = {"real": True} if isinstance(value, float) else {"integer": True}
        symbol = sympy.Symbol(f"n{len(self.symbols)}", **kind, **assumptions)
        self.symbols[symbol] = position, place
        return symbol

    def size(self, size: Size) -> Size:
        """Sizes of 0 and 1 become literal, and equal sizes get one expression."""
        self.require(lambda: type(size) is int and size >= 0, f"{size} is no size")
        known = [0, 1, *self._sizes]
        same = self.decide(lambda: known.index(size) if size in known else None)
        if same is not None:
            return known[same]
        self._sizes.append(canonical(size))
        return self._sizes[-1]

    def resolve(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self.resolve(item) for item in value]
        return self._values[value] if isinstance(value, Handle) else value

    def run(self, handle: Handle) -> None:
        try:
            self._values[handle] = handle.build(self, *self.resolve(handle.args))
        except (TypeError, ValueError) as error:
            raise type(error)(f"{handle.origin}: {error}") from None
        except ir.Unsupported as error:
            raise ValueError(f"{handle.origin}: {error} is not supported") from None

    def graph(self) -> ir.Graph:
        return ir.Graph(tuple(self.inputs), tuple(self.symbols), tuple(self.outputs))
