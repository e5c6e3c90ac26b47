"""Sizes, which are integers or expressions in symbols, and affine indices built from them."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import sympy

Size: TypeAlias = Any  # int, or a sympy.Expr that is no number
Shape: TypeAlias = tuple[Size, ...]


def canonical(size: Size) -> Size:
    """The form in which equal polynomials compare equal."""
    return size if type(size) is int else _expanded(size)


@functools.lru_cache(maxsize=4096, typed=True)
def _expanded(size: Size) -> Size:
    size = sympy.expand(size)
    return int(size) if size.is_Integer else size


def product(sizes: Iterable[Size]) -> Size:
    return _product(tuple(sizes))


@functools.lru_cache(maxsize=4096)
def _product(sizes: Shape) -> Size:
    return canonical(math.prod(sizes))


def exact_quotient(dividend: Size, divisor: Size) -> Size | None:
    """The quotient if it is whole for all values of the symbols."""
    if type(dividend) is int and type(divisor) is int:
        return dividend // divisor if divisor and not dividend % divisor else None
    return _symbolic_quotient(dividend, divisor)


@functools.lru_cache(maxsize=4096)
def _symbolic_quotient(dividend: Size, divisor: Size) -> Size | None:
    quotient = sympy.cancel(dividend / divisor)
    return canonical(quotient) if sympy.denom(sympy.together(quotient)) == 1 else None


def surely_nonnegative(size: Size) -> bool:
    size = size if isinstance(size, int) else canonical(size)
    return size >= 0 if isinstance(size, int) else bool(size.is_nonnegative)


def contiguous_strides(shape: Sequence[Size]) -> Shape:
    return tuple(product(shape[d + 1 :]) for d in range(len(shape)))


def channels_last_strides(shape: Sequence[Size]) -> Shape:
    images, *pixels, channels = contiguous_strides((shape[0], *shape[2:], shape[1]))
    return images, channels, *pixels


def is_contiguous(shape: Sequence[Size], strides: Sequence[Size]) -> bool:
    dims = zip(shape, strides, contiguous_strides(shape), strict=True)
    return all(size == 1 or stride == dense for size, stride, dense in dims)


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements of memory lie from such a tensor's first to its last."""
    return (
        0 if 0 in shape else 1 + sum([(size - 1) * step for size, step in zip(shape, strides, strict=True)])
    )


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether its elements fill their memory, in any order."""
    return span(shape, strides) == math.prod(shape) and not may_overlap(shape, strides)


def may_overlap(shape: Sequence[int | None], strides: Sequence[int | None]) -> bool:
    """Whether several elements of such a tensor may share memory. None is a number that depends on data."""
    dims: list[Any] = list(zip(strides, shape, strict=True))
    if None in shape or None in strides:
        return any(stride == 0 and size != 1 for stride, size in dims)
    end = 1
    for stride, size in sorted(dims):
        if size > 1 and stride < end:
            return 0 not in shape
        end += stride * (size - 1)
    return False


class Factor(NamedTuple):
    size: Size
    left: int
    right: int


def common_factors(left: Sequence[Size], right: Sequence[Size]) -> list[Factor] | None:
    """Cut two shapes of equally many elements into the same factors, outermost first.

    Each factor names the dimension it belongs to on either side. (6, 4) and (2, 12) give 2, 3, 4.
    (6, 4) and (4, 6) have no such cut.
    """
    lefts = [(size, d) for d, size in enumerate(left) if size != 1]
    rights = [(size, d) for d, size in enumerate(right) if size != 1]
    factors = []
    while lefts and rights:
        (a, i), (b, j) = lefts.pop(), rights.pop()
        if a == b:
            factors.append(Factor(a, i, j))
        elif (rest := exact_quotient(a, b)) is not None:
            factors.append(Factor(b, i, j))
            lefts.append((rest, i))
        elif (rest := exact_quotient(b, a)) is not None:
            factors.append(Factor(a, i, j))
            rights.append((rest, j))
        else:
            return None
    return None if lefts or rights else factors[::-1]


class Affine(NamedTuple):
    """offset + the sum of coefficient * variable, with the variables in order."""

    terms: tuple[tuple[int, Size], ...] = ()
    offset: Size = 0

    @staticmethod
    def of(variable: int, coefficient: Size = 1, offset: Size = 0) -> Affine:
        return Affine(((variable, coefficient),), offset)

    @staticmethod
    def combine(parts: Iterable[tuple[Affine, Size]], offset: Size = 0) -> Affine:
        """offset + the sum of weight * part."""
        totals: dict[int, Size] = {}
        for part, weight in parts:
            offset += part.offset * weight
            for variable, coefficient in part.terms:
                totals[variable] = totals.get(variable, 0) + coefficient * weight
        terms = ((variable, canonical(totals[variable])) for variable in sorted(totals))
        return Affine(tuple(term for term in terms if term[1] != 0), canonical(offset))

    def substitute(self, values: Sequence[Affine] | Mapping[int, Affine]) -> Affine:
        if len(self.terms) == 1 and self.terms[0][1] == 1 and self.offset == 0:
            return values[self.terms[0][0]]
        return Affine.combine(((values[v], coefficient) for v, coefficient in self.terms), self.offset)

    def shifted(self, by: Size) -> Affine:
        return Affine(self.terms, canonical(self.offset + by))

    def __str__(self) -> str:
        parts = [f"i{v}" if coefficient == 1 else f"({coefficient})*i{v}" for v, coefficient in self.terms]
        return " + ".join([*parts, str(self.offset)] if self.offset != 0 or not parts else parts)


ZERO = Affine()
Index: TypeAlias = tuple[Affine, ...]


def flatten(index: Sequence[Affine], shape: Sequence[Size]) -> Affine:
    """An element's position in row-major order."""
    return Affine.combine(zip(index, contiguous_strides(shape), strict=True))
