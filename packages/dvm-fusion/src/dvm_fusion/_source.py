"""Writing Python functions. Objects enter them by name, so no user's text ever becomes code."""

import functools
import math
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import sympy
import torch

from ._torch import PythonPrinter


class _Printer(PythonPrinter):
    def _print_Float(self, expr: sympy.Expr) -> str:
        return repr(float(expr))

    # sympy gives these a function's precedence, so that -Mod(2, n) would come out as -2 % n.
    def _print_Mod(self, expr: sympy.Expr) -> str:
        return f"(({self._print(expr.args[0])}) % ({self._print(expr.args[1])}))"

    _print_PythonMod = _print_Mod

    def _print_FloorDiv(self, expr: sympy.Expr) -> str:
        return f"(({self._print(expr.args[0])}) // ({self._print(expr.args[1])}))"

    _print_CleanDiv = _print_FloorDiv

    # These also work on SymInts without adding guards.
    def _print_Max(self, expr: sympy.Expr) -> str:
        return self._nested("torch.sym_max", expr)

    def _print_Min(self, expr: sympy.Expr) -> str:
        return self._nested("torch.sym_min", expr)

    def _nested(self, function: str, expr: sympy.Expr) -> str:
        return functools.reduce(lambda a, b: f"{function}({a}, {b})", map(str, map(self._print, expr.args)))


@functools.lru_cache(maxsize=4096)
def _expression(expr: sympy.Basic) -> str:
    return str(_Printer().doprint(expr))


class Source:
    """One function. A symbol is the local variable of its name."""

    def __init__(self, name: str, parameters: Sequence[str]) -> None:
        self._name = name
        self._lines = [f"def {name}({', '.join(parameters)}):"]
        self._constants: dict[str, Any] = {}
        self._constant_names: dict[int, str] = {}

    def line(self, text: str) -> None:
        self._lines.append(f"    {text}")

    def reserve_line(self) -> int:
        self._lines.append("")
        return len(self._lines) - 1

    def fill_line(self, reserved: int, text: str) -> None:
        self._lines[reserved] = f"    {text}"

    def constant(self, value: Any) -> str:
        name = self._constant_names.setdefault(id(value), f"const{len(self._constants)}")
        self._constants[name] = value
        return name

    def value(self, value: Any, leaf: Callable[[Any], str | None] = lambda _: None) -> str:
        """An expression for a nest of containers. `leaf` may give the text for a part."""
        if value is None or type(value) in (int, bool):
            return repr(value)
        if (text := leaf(value)) is not None:
            return text
        if isinstance(value, sympy.Basic):
            return _expression(value)
        if isinstance(value, list | tuple):
            items = "".join(f"{self.value(item, leaf)}, " for item in value)
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        if isinstance(value, dict):
            items = ", ".join(
                f"{self.constant(key)}: {self.value(item, leaf)}" for key, item in value.items()
            )
            return f"{{{items}}}"
        if isinstance(value, slice):
            return f"slice{self.value((value.start, value.stop, value.step), leaf)}"
        return self.constant(value)

    def values(self, *values: Any) -> str:
        return ", ".join(map(self.value, values))

    @functools.cached_property
    def _code(self) -> CodeType:
        return compile(str(self), f"<dvm {self._name}>", "exec")

    def function(self, **names: Any) -> Callable[..., Any]:
        namespace = {"math": math, "torch": torch, **self._constants, **names}
        exec(self._code, namespace)
        function: Callable[..., Any] = namespace.pop(self._name)
        return function

    def __str__(self) -> str:
        return "\n".join(filter(None, self._lines))
