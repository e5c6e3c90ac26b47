"""Division of affine indices, which keeps reshapes as plain strides."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from .. import _vm
from .._ir import loop
from .._ir.sizes import (
    ZERO,
    Affine,
    Index,
    Shape,
    Size,
    canonical,
    common_factors,
    exact_quotient,
    surely_nonnegative,
)
from .._ir.tensor import Node

_Emitted = TypeVar("_Emitted")


class SplitAxis(Exception):
    """An axis runs over several dimensions of a reshaped tensor. Start again with it cut in two."""

    def __init__(self, axis: int, inner: Size) -> None:
        self.axis, self.inner = axis, inner


def splitting_axes(axes: list[loop.Axis], emit: Callable[[list[loop.Axis]], _Emitted]) -> _Emitted:
    """What `emit` gives for these axes, once they are cut as finely as it asks."""
    while True:
        try:
            return emit(axes)
        except SplitAxis as split:
            size, reduced = axes[split.axis]
            halves = loop.Axis(exact_quotient(size, split.inner), reduced), loop.Axis(split.inner, reduced)
            axes = [*axes[: split.axis], *halves, *axes[split.axis + 1 :]]


class NotAffine(Exception):
    """No strides express this reshape, so its source has to be in memory."""

    def __init__(self, reshape: Node | None = None) -> None:
        self.reshape = reshape


class IndexSpace:
    def __init__(self, axes: Sequence[loop.Axis]) -> None:
        self._axis_count = len(axes)
        self.extents = {axis: size for axis, (size, _) in enumerate(axes)}  # of each variable that has one

    def index_over(self, axes: Sequence[int], shape: Shape) -> Index:
        """The index that runs through `shape` in step with these axes."""
        index, sizes = tuple(map(Affine.of, axes)), tuple(self.extents[a] for a in axes)
        return index if sizes == shape else self.reshaped(index, sizes, shape)

    def reshaped(self, index: Index, shape: Shape, source_shape: Shape) -> Index:
        factors = common_factors(shape, source_shape)
        if factors is None:
            raise NotAffine
        rest = list(index)
        result = [ZERO] * len(source_shape)
        weights: list[Size] = [1] * len(source_shape)
        for at in reversed(range(len(factors))):
            size, dim, source_dim = factors[at]
            digit = rest[dim]
            if at and factors[at - 1].left == dim:
                rest[dim], digit = self.divmod(digit, size)
            result[source_dim] = Affine.combine([(result[source_dim], 1), (digit, weights[source_dim])])
            weights[source_dim] *= size
        return tuple(result)

    def surely_nonnegative(self, affine: Affine) -> bool:
        lowest = affine.offset
        for variable, coefficient in affine.terms:
            if variable < 0:
                return False
            if not surely_nonnegative(coefficient):
                if not surely_nonnegative(-coefficient):
                    return False
                lowest += coefficient * (self.extents[variable] - 1)
        return surely_nonnegative(lowest)

    def divmod(self, affine: Affine, divisor: Size) -> tuple[Affine, Affine]:
        high, low = [], []
        high_offset: Size
        if type(affine.offset) is int and type(divisor) is int:
            high_offset, low_offset = divmod(affine.offset, divisor)
        elif (high_offset := exact_quotient(affine.offset, divisor)) is not None:
            low_offset = 0
        else:
            high_offset, low_offset = 0, affine.offset
        lowest = highest = low_offset
        for variable, coefficient in affine.terms:
            if (quotient := exact_quotient(coefficient, divisor)) is not None:
                high.append((variable, quotient))
                continue
            if (extent := self.extents.get(variable)) is None:
                raise NotAffine
            rising = surely_nonnegative(coefficient)
            period = exact_quotient(divisor, coefficient if rising else canonical(-coefficient))
            splits = period is not None and exact_quotient(extent, period) not in (None, 1)
            if splits and variable >= 0 and self._axis_count < _vm.MAX_AXES:
                raise SplitAxis(variable, period)
            low.append((variable, coefficient))
            if rising:
                highest += coefficient * (extent - 1)
            elif surely_nonnegative(-coefficient):
                lowest += coefficient * (extent - 1)
            else:
                raise NotAffine
        if not (surely_nonnegative(lowest) and surely_nonnegative(divisor - 1 - highest)):
            raise NotAffine
        return Affine(tuple(high), high_offset), Affine(tuple(low), low_offset)
