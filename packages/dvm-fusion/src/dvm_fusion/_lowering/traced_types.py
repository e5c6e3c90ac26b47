"""The types of the values that tracing saw."""

import functools
from typing import Any

import sympy
import torch

from .._ir.graph import TensorType
from .._ir.sizes import Shape, canonical
from .._torch import (
    SYMBOLIC,
    example_values,
    expression,
    hint,
    is_strided,
    size_functions,
    statically_known_true,
)


@functools.lru_cache(maxsize=4096)
def _unclamped(strides: Shape, shape: Shape) -> Shape:
    """Replaces max(1, size), which hides contiguity, by the size. They differ only if it is empty."""
    clamps = (each for n in strides if type(n) is not int for each in n.atoms(size_functions.Max))
    sizes = {
        each: each.args[1] for each in clamps if each.args[:-1] == (1,) and canonical(each.args[1]) in shape
    }
    return tuple([n if type(n) is int else canonical(n.xreplace(sizes)) for n in strides])


class TracedTypes:
    """Turns fake tensors and symbolic numbers into types, and collects the symbols' example values."""

    def __init__(self) -> None:
        self.examples: dict[sympy.Symbol, Any] = {}
        self.has_symbols = False
        self._numbers: dict[Any, Any] = {}
        self._tensors: dict[tuple[Any, ...], TensorType] = {}  # layers repeat, and then share their types

    def number(self, value: Any) -> Any:
        if not isinstance(value, SYMBOLIC):
            return value
        key = type(value), (expr := expression(value))
        if key not in self._numbers:
            self.has_symbols = True
            self.examples.update(example_values(value))
            if isinstance(value, torch.SymInt):
                expr = 1 if hint(value) == 1 and statically_known_true(value == 1) else canonical(expr)
            self._numbers[key] = expr
        return self._numbers[key]

    def _tensor(self, x: torch.Tensor) -> TensorType:
        if not is_strided(x):
            return TensorType(x.dtype, (), (), str(x.device), is_strided=False)
        shape, strides = (
            tuple([n if type(n) is int else self.number(n) for n in each]) for each in (x.shape, x.stride())
        )
        strides = _unclamped(strides, shape) if self.has_symbols else strides
        fields = x.dtype, shape, strides, str(x.device), self.number(x.storage_offset()), True, x.is_neg()
        return self._tensors.get(fields) or self._tensors.setdefault(fields, TensorType(*fields))

    def of(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if isinstance(value, list | tuple):
            return tuple([self.of(item) for item in value])
        return self.number(value) if isinstance(value, (*SYMBOLIC, int, float)) else None
