"""Loop kernels: straight-line SSA over one iteration space of parallel and reduced axes.

`reference.py` defines what a kernel computes.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from .primitives import COMPUTE_DTYPE, HALVES, REDUCTIONS, SCANS, dtype_name, result_dtype
from .sizes import ZERO, Affine, Shape, Size
from .sizes import Index as Position


class Axis(NamedTuple):
    size: Size
    reduced: bool = False


class Argument(NamedTuple):
    dtype: torch.dtype
    shape: Shape


class Access(NamedTuple):
    tensor: int | None  # None: a plain index, of one dimension
    position: Position  # affine in the axes
    clipped: bool = False  # it may leave the tensor, and then reads an arbitrary value

    def axes(self) -> set[int]:
        return {axis for affine in self.position for axis, _ in affine.terms}

    def offset(self, strides: Shape, start: Size = 0) -> Affine:
        """Its place in memory, counted in elements."""
        return Affine.combine(zip(self.position, strides, strict=True), start)

    def __str__(self) -> str:
        name = "" if self.tensor is None else f"t{self.tensor}"
        return f"{name}[{', '.join(map(str, self.position))}]{'?' * self.clipped}"


@dataclass(frozen=True, slots=True)
class Value:
    op: str  # its instruction's name
    dtype: torch.dtype
    args: tuple[int, ...]  # the positions of earlier values


@dataclass(frozen=True, slots=True)
class Constant(Value):
    number: int | float = field(compare=False)
    text: str  # compared in the number's place, because Python equates 0.0 with -0.0


@dataclass(frozen=True, slots=True)
class Scalar(Value):
    expression: Any  # evaluated for each launch


@dataclass(frozen=True, slots=True)
class Index(Value):
    """The access's offset in elements (`index`), or whether that is below zero (`is_negative`)."""

    access: Access


@dataclass(frozen=True, slots=True)
class Load(Value):
    """An element (`load`), or the one a computed offset further (`gather`)."""

    access: Access


class Apply(Value):
    """An elementwise primitive."""


class Reduce(Value):
    """A reduction over all reduced axes. Its result can be used along them again."""


class Scan(Value):
    """A reduction of this point and all before it along the reduced axes, in row-major order."""


@dataclass(frozen=True, slots=True)
class Convert(Value):
    """Converts between the four number types (`to_<dtype>`), or rounds as a narrower one (`as_<dtype>`)."""

    through: torch.dtype


class Check(Value):
    """Fails the launch on a bad operand, even if nothing uses its result.

    `check_index` takes an index, the size and the lowest index allowed, and gives the index from the start.
    `check_divisor` takes an integer, and gives it back unless it is zero.
    """


class Store(NamedTuple):
    """A tensor that is stored may be loaded too, but only at the element that is stored.

    A scatter goes a computed offset further. Its tensor is not loaded. If the kernel has reduced axes, only
    points that differ in those alone may write the same element, and they do so in row-major order.
    """

    access: Access
    value: int
    offset: int | None = None
    op: str = ""  # one of REDUCTIONS, by which a scatter joins the element that is there

    @property
    def reads(self) -> tuple[int, ...]:
        return (self.value,) if self.offset is None else (self.value, self.offset)


class Scope(enum.IntEnum):
    UNIFORM = 0  # the same for the whole launch
    ROW = 1  # the same along the reduced axes
    SWEEP = 2


class Kernel(NamedTuple):
    axes: tuple[Axis, ...]
    tensors: tuple[Argument, ...]
    values: tuple[Value, ...]
    stores: tuple[Store, ...]

    def accesses(self) -> list[Access]:
        return [
            each.access for each in (*self.values, *self.stores) if isinstance(each, Index | Load | Store)
        ]

    def with_accesses(self, change: Callable[[Access], Access]) -> Kernel:
        values = (
            replace(v, access=change(v.access)) if isinstance(v, Index | Load) else v for v in self.values
        )
        stores = (each._replace(access=change(each.access)) for each in self.stores)
        return self._replace(values=tuple(values), stores=tuple(stores))

    def access_scope(self, access: Access) -> Scope:
        axes = access.axes()
        if not axes:
            return Scope.UNIFORM
        reduced = [a for a, axis in enumerate(self.axes) if axis.reduced]
        return Scope.ROW if reduced and axes.isdisjoint(reduced) else Scope.SWEEP

    def store_scope(self, store: Store) -> Scope:
        if store.offset is not None and self.axes:
            return Scope.SWEEP
        one_row = bool(self.axes) and all(axis.reduced for axis in self.axes)
        return max(self.access_scope(store.access), Scope.ROW if one_row else Scope.UNIFORM)

    def scopes_and_phases(self) -> tuple[list[Scope], list[int]]:
        """For each value, how often it changes, and how many reductions in a row precede it."""
        scopes: list[Scope] = []
        phases: list[int] = []
        for value in self.values:
            scope = Scope.SWEEP if isinstance(value, Scan) else Scope.UNIFORM
            if isinstance(value, (Index, Load)):
                scope = self.access_scope(value.access)
            phase = 0
            for arg in value.args:
                if scopes[arg] > scope:
                    scope = scopes[arg]
                if phases[arg] > phase:
                    phase = phases[arg]
            reduces = isinstance(value, Reduce)
            scopes.append(Scope.ROW if reduces else scope)
            phases.append(phase + reduces)
        return scopes, phases

    def __str__(self) -> str:
        axes = ", ".join(f"{'reduce ' * r}i{a} < {size}" for a, (size, r) in enumerate(self.axes))
        lines = [f"for {axes or 'once'}:"]
        for number, value in enumerate(self.values):
            own = (getattr(value, name) for name in ("text", "expression", "access") if hasattr(value, name))
            words = [*(f"v{arg}" for arg in value.args), *map(str, own)]
            lines.append(f"  v{number}: {dtype_name(value.dtype)} = {value.op}({', '.join(words)})")
        lines += [
            f"  {access}{f' + v{at}' * (at is not None)} {op}= v{value}"
            for access, value, at, op in self.stores
        ]
        return "\n".join(lines)


class Builder:
    """Builds a kernel, checking types and merging equal values.

    In an index, the variable `a >= 0` is an axis, and `~v` is the computed int64 value `v`.
    """

    def __init__(self, axes: Sequence[Axis]) -> None:
        self.axes = tuple(axes)
        self.tensors: list[Argument] = []
        self.values: list[Value] = []
        self._stores: list[Store] = []
        self._numbers: dict[Value, int] = {}

    def _add(self, value: Value) -> int:
        number = self._numbers.setdefault(value, len(self.values))
        if number == len(self.values):
            self.values.append(value)
        return number

    def dtype(self, value: int) -> torch.dtype:
        return self.values[value].dtype

    def tensor(self, dtype: torch.dtype, shape: Shape) -> int:
        self.tensors.append(Argument(dtype, shape))
        return len(self.tensors) - 1

    def scalar(self, value: Any, dtype: torch.dtype) -> int:
        if not isinstance(value, int | float):
            wide = torch.int64 if value.is_integer else torch.float64
            return self.rounded(self.convert(self._add(Scalar("scalar", wide, (), value)), dtype), dtype)
        number = (
            float(value) if dtype.is_floating_point else int(bool(value) if dtype == torch.bool else value)
        )
        return self.rounded(
            self._add(Constant("constant", COMPUTE_DTYPE[dtype], (), number, repr(number))), dtype
        )

    def _computed_offset(self, tensor: int | None, position: Position) -> tuple[Position, int | None]:
        """Separate an index into the part that is affine in the axes and a value for the rest."""
        if all(not affine.terms or affine.terms[0][0] >= 0 for affine in position):
            return position, None
        offset = None
        affine_part = []
        for dim, affine in enumerate(position):
            for variable, coefficient in affine.terms:
                if variable < 0:
                    step = tuple(Affine((), coefficient) if d == dim else ZERO for d in range(len(position)))
                    term = self.apply(
                        "mul", ~variable, self._add(Index("index", torch.int64, (), Access(tensor, step)))
                    )
                    offset = term if offset is None else self.apply("add", offset, term)
            affine_part.append(Affine(tuple(term for term in affine.terms if term[0] >= 0), affine.offset))
        return tuple(affine_part), offset

    def index(self, affine: Affine) -> int:
        position, offset = self._computed_offset(None, (affine,))
        value = self._add(Index("index", torch.int64, (), Access(None, position)))
        return value if offset is None else self.apply("add", value, offset)

    def is_negative(self, affine: Affine) -> int:
        if any(variable < 0 for variable, _ in affine.terms):
            return self.apply("lt", self.index(affine), self.scalar(0, torch.int64))
        return self._add(Index("is_negative", torch.bool, (), Access(None, (affine,))))

    def load(self, tensor: int, position: Position, *, clipped: bool = False) -> int:
        position, offset = self._computed_offset(tensor, position)
        dtype = COMPUTE_DTYPE[self.tensors[tensor].dtype]
        if offset is None:
            return self._add(Load("load", dtype, (), Access(tensor, position, clipped)))
        return self._add(Load("gather", dtype, (offset,), Access(tensor, position, clipped=True)))

    def store(self, tensor: int, position: Position, value: int, op: str = "") -> None:
        dtype = self.tensors[tensor].dtype
        if self.dtype(value) != COMPUTE_DTYPE[dtype]:
            raise TypeError(f"cannot store {self.dtype(value)} in a {dtype} tensor")
        if not op and self.values[value].op == f"as_{dtype_name(dtype)}":
            (value,) = self.values[value].args
        position, offset = self._computed_offset(tensor, position)
        self._stores.append(Store(Access(tensor, position, clipped=offset is not None), value, offset, op))

    def apply(self, op: str, *args: int) -> int:
        dtype = result_dtype(op, [self.values[arg].dtype for arg in args])
        if op in ("mul", "div") and isinstance(factor := self.values[args[1]], Constant):
            number = factor.number
            if number == 1:
                return args[0]
            if op == "div" and math.frexp(abs(number))[0] == 0.5 and 2**-100 < abs(number) < 2**100:
                return self.apply("mul", args[0], self.scalar(1 / number, dtype))
        return self._add(Apply(op, dtype, args))

    def reduce(self, op: str, value: int) -> int:
        if op not in REDUCTIONS or self.dtype(value) == torch.bool or not any(a.reduced for a in self.axes):
            raise TypeError(f"cannot reduce {self.dtype(value)} with {op} over {self.axes}")
        return self._add(Reduce(op, self.dtype(value), (value,)))

    def scan(self, op: str, value: int) -> int:
        if op not in SCANS or self.dtype(value) == torch.bool or not any(a.reduced for a in self.axes):
            raise TypeError(f"cannot scan {self.dtype(value)} with {op} over {self.axes}")
        return self._add(Scan(op, self.dtype(value), (value,)))

    def _where_active(self, value: int, active: int | None, harmless: int) -> int:
        if active is None:
            return value
        return self.apply("where", active, value, self.scalar(harmless, self.dtype(value)))

    def check_index(self, value: int, size: Size, *, wraps: bool, active: int | None = None) -> int:
        """`active` is a mask. Where it is false, the result goes unused and nothing may fail."""
        bounds = self.scalar(size, torch.int64), self.scalar(-size if wraps else 0, torch.int64)
        return self._add(Check("check_index", torch.int64, (self._where_active(value, active, 0), *bounds)))

    def check_divisor(self, value: int, *, active: int | None = None) -> int:
        if isinstance(divisor := self.values[value], Constant) and divisor.number != 0:
            return value
        return self._add(Check("check_divisor", self.dtype(value), (self._where_active(value, active, 1),)))

    def convert(self, value: int, dtype: torch.dtype) -> int:
        """Narrow integers wrap. Half precision is left to `rounded`."""
        source, target = self.dtype(value), COMPUTE_DTYPE[dtype]
        if source != target:
            if target == torch.bool:
                return self.apply("ne", value, self.scalar(0, source))
            if source == torch.bool:
                return self.apply("where", value, self.scalar(1, target), self.scalar(0, target))
            if dtype == torch.uint8 and source.is_floating_point:  # as eager goes
                value = self.convert(value, torch.int64)
            value = self._add(Convert(f"to_{dtype_name(target)}", target, (value,), target))
        return value if dtype in HALVES else self._narrowed(value, dtype)

    def rounded(self, value: int, dtype: torch.dtype) -> int:
        return self._narrowed(value, dtype) if dtype in HALVES else value

    def _narrowed(self, value: int, dtype: torch.dtype) -> int:
        op, source = f"as_{dtype_name(dtype)}", self.values[value]
        was_stored_so = isinstance(source, Load) and self.tensors[source.access.tensor or 0].dtype == dtype
        if dtype == source.dtype or source.op == op or was_stored_so:
            return value
        return self._add(Convert(op, source.dtype, (value,), dtype))

    def finish(self) -> Kernel:
        kernel = Kernel(self.axes, tuple(self.tensors), tuple(self.values), tuple(self._stores))
        return without_dead_values(kernel)


def without_dead_values(kernel: Kernel) -> Kernel:
    live = {value for store in kernel.stores for value in store.reads}
    for number in reversed(range(len(kernel.values))):
        if number in live or isinstance(kernel.values[number], Check):
            live.update((number, *kernel.values[number].args))
    if len(live) == len(kernel.values):
        return kernel
    new = {old: number for number, old in enumerate(sorted(live))}
    values = tuple(
        replace(value, args=args) if (args := tuple(new[arg] for arg in value.args)) != value.args else value
        for value in map(kernel.values.__getitem__, new)
    )
    stores = tuple(
        Store(access, new[value], None if offset is None else new[offset], op)
        for access, value, offset, op in kernel.stores
    )
    return kernel._replace(values=values, stores=stores)
