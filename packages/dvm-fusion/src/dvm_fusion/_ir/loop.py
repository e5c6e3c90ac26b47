"""Loop kernels: straight-line SSA over one iteration space of parallel and reduced axes.

| op | operands | attribute |
|---|---|---|
| constant | | the number |
| scalar | | an expression, evaluated for each launch |
| index | | an `Access`, whose offset in elements is the result |
| is_negative | | an `Access`; the result is whether that offset is below zero |
| load | | an `Access` |
| gather | a further offset in elements | an `Access` |
| check_index | index, size, lowest allowed | (fails the launch, or gives the index from the start) |
| check_divisor | an integer | (fails the launch on zero) |
| to_<dtype> | a number | (converts between the four number types) |
| as_<dtype> | a number | (rounds or wraps it as that narrower dtype would) |
| an elementwise primitive | | |
| sum, prod, max, min | a number | (over all reduced axes; usable again along them) |

`reference.py` defines what a kernel computes.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .primitives import COMPUTE_DTYPE, HALVES, REDUCTIONS, dtype_name, result_dtype
from .sizes import ZERO, Affine, Index, Shape, Size

CHECKS = ("check_index", "check_divisor")  # these run even if nothing uses their result


class Axis(NamedTuple):
    size: Size
    reduced: bool = False


class Argument(NamedTuple):
    dtype: torch.dtype
    shape: Shape | None  # None: any shape, addressed by its offsets in memory


class Access(NamedTuple):
    tensor: int | None  # None: a plain index, of one dimension
    position: Index  # affine in the axes
    clipped: bool = False  # it may leave the tensor, and then reads an arbitrary value

    def axes(self) -> set[int]:
        return {axis for affine in self.position for axis, _ in affine.terms}

    def __str__(self) -> str:
        name = "" if self.tensor is None else f"t{self.tensor}"
        return f"{name}[{', '.join(map(str, self.position))}]{'?' * self.clipped}"


class Value(NamedTuple):
    op: str
    dtype: torch.dtype
    args: tuple[int, ...] = ()
    attribute: Any = None


class Store(NamedTuple):
    """A tensor that is stored may be loaded too, but only at the element that is stored."""

    access: Access
    value: int


class Scope(enum.IntEnum):
    UNIFORM = 0  # the same for the whole launch
    ROW = 1  # the same along the reduced axes
    SWEEP = 2


class Kernel(NamedTuple):
    axes: tuple[Axis, ...]
    tensors: tuple[Argument, ...]
    values: tuple[Value, ...]
    stores: tuple[Store, ...]

    def access_scope(self, access: Access) -> Scope:
        axes = access.axes()
        if not axes:
            return Scope.UNIFORM
        reduced = [a for a, axis in enumerate(self.axes) if axis.reduced]
        return Scope.ROW if reduced and axes.isdisjoint(reduced) else Scope.SWEEP

    def store_scope(self, store: Store) -> Scope:
        one_row = bool(self.axes) and all(axis.reduced for axis in self.axes)
        return max(self.access_scope(store.access), Scope.ROW if one_row else Scope.UNIFORM)

    def scopes_and_phases(self) -> tuple[list[Scope], list[int]]:
        """For each value, how often it changes, and how many reductions in a row precede it."""
        scopes: list[Scope] = []
        phases: list[int] = []
        for op, _, args, attribute in self.values:
            scope = self.access_scope(attribute) if isinstance(attribute, Access) else Scope.UNIFORM
            phase = 0
            for arg in args:
                if scopes[arg] > scope:
                    scope = scopes[arg]
                if phases[arg] > phase:
                    phase = phases[arg]
            scopes.append(Scope.ROW if op in REDUCTIONS else scope)
            phases.append(phase + (op in REDUCTIONS))
        return scopes, phases

    def __str__(self) -> str:
        axes = ", ".join(f"{'reduce ' * r}i{a} < {size}" for a, (size, r) in enumerate(self.axes))
        lines = [f"for {axes or 'once'}:"]
        for number, (op, dtype, args, attribute) in enumerate(self.values):
            words = [f"v{arg}" for arg in args] + [str(attribute)] * (attribute is not None)
            lines.append(f"  v{number}: {dtype_name(dtype)} = {op}({', '.join(words)})")
        lines += [f"  {access} = v{value}" for access, value in self.stores]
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
        self._numbers: dict[Any, int] = {}

    def _add(self, op: str, dtype: torch.dtype, args: tuple[int, ...] = (), attribute: Any = None) -> int:
        value = Value(op, dtype, args, attribute)
        # Python equates 0.0 with -0.0.
        key = (dtype, attribute.hex()) if type(attribute) is float else value
        number = self._numbers.setdefault(key, len(self.values))
        if number == len(self.values):
            self.values.append(value)
        return number

    def dtype(self, value: int) -> torch.dtype:
        return self.values[value].dtype

    def tensor(self, dtype: torch.dtype, shape: Shape | None) -> int:
        self.tensors.append(Argument(dtype, shape))
        return len(self.tensors) - 1

    def scalar(self, value: Any, dtype: torch.dtype) -> int:
        if not isinstance(value, int | float):
            wide = torch.int64 if value.is_integer else torch.float64
            return self.rounded(self.convert(self._add("scalar", wide, (), value), dtype), dtype)
        number = float(value) if dtype.is_floating_point else int(value)
        return self.rounded(self._add("constant", COMPUTE_DTYPE[dtype], (), number), dtype)

    def _computed_offset(self, tensor: int | None, position: Index) -> tuple[Index, int | None]:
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
                        "mul", ~variable, self._add("index", torch.int64, (), Access(tensor, step))
                    )
                    offset = term if offset is None else self.apply("add", offset, term)
            affine_part.append(Affine(tuple(term for term in affine.terms if term[0] >= 0), affine.offset))
        return tuple(affine_part), offset

    def index(self, affine: Affine) -> int:
        position, offset = self._computed_offset(None, (affine,))
        value = self._add("index", torch.int64, (), Access(None, position))
        return value if offset is None else self.apply("add", value, offset)

    def is_negative(self, affine: Affine) -> int:
        if any(variable < 0 for variable, _ in affine.terms):
            return self.apply("lt", self.index(affine), self.scalar(0, torch.int64))
        return self._add("is_negative", torch.bool, (), Access(None, (affine,)))

    def load(self, tensor: int, position: Index, *, clipped: bool = False) -> int:
        position, offset = self._computed_offset(tensor, position)
        dtype = COMPUTE_DTYPE[self.tensors[tensor].dtype]
        if offset is None:
            return self._add("load", dtype, (), Access(tensor, position, clipped))
        return self._add("gather", dtype, (offset,), Access(tensor, position, clipped=True))

    def store(self, tensor: int, position: Index, value: int) -> None:
        dtype = self.tensors[tensor].dtype
        if self.dtype(value) != COMPUTE_DTYPE[dtype]:
            raise TypeError(f"cannot store {self.dtype(value)} in a {dtype} tensor")
        if self.values[value].op == f"as_{dtype_name(dtype)}":
            (value,) = self.values[value].args
        self._stores.append(Store(Access(tensor, position), value))

    def apply(self, op: str, *args: int) -> int:
        dtype = result_dtype(op, [self.values[arg].dtype for arg in args])
        if op in ("mul", "div") and self.values[args[1]].op == "constant":
            number = self.values[args[1]].attribute
            if number == 1:
                return args[0]
            if op == "div" and math.frexp(abs(number))[0] == 0.5 and 2**-100 < abs(number) < 2**100:
                return self.apply("mul", args[0], self.scalar(1 / number, dtype))
        return self._add(op, dtype, args)

    def reduce(self, op: str, value: int) -> int:
        if op not in REDUCTIONS or self.dtype(value) == torch.bool or not any(a.reduced for a in self.axes):
            raise TypeError(f"cannot reduce {self.dtype(value)} with {op} over {self.axes}")
        return self._add(op, self.dtype(value), (value,))

    def _where_active(self, value: int, active: int | None, harmless: int) -> int:
        if active is None:
            return value
        return self.apply("where", active, value, self.scalar(harmless, self.dtype(value)))

    def check_index(self, value: int, size: Size, *, wraps: bool, active: int | None = None) -> int:
        """`active` is a mask. Where it is false, the result goes unused and nothing may fail."""
        bounds = self.scalar(size, torch.int64), self.scalar(-size if wraps else 0, torch.int64)
        return self._add("check_index", torch.int64, (self._where_active(value, active, 0), *bounds))

    def check_divisor(self, value: int, *, active: int | None = None) -> int:
        if self.values[value].op == "constant" and self.values[value].attribute != 0:
            return value
        return self._add("check_divisor", self.dtype(value), (self._where_active(value, active, 1),))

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
            value = self._add(f"to_{dtype_name(target)}", target, (value,))
        return value if dtype in HALVES else self._narrowed(value, dtype)

    def rounded(self, value: int, dtype: torch.dtype) -> int:
        return self._narrowed(value, dtype) if dtype in HALVES else value

    def _narrowed(self, value: int, dtype: torch.dtype) -> int:
        op, source = f"as_{dtype_name(dtype)}", self.values[value]
        was_stored_so = (
            source.op in ("load", "gather") and self.tensors[source.attribute.tensor].dtype == dtype
        )
        if dtype == source.dtype or source.op == op or was_stored_so:
            return value
        return self._add(op, source.dtype, (value,))

    def finish(self) -> Kernel:
        kernel = Kernel(self.axes, tuple(self.tensors), tuple(self.values), tuple(self._stores))
        return without_dead_values(kernel)


def without_dead_values(kernel: Kernel) -> Kernel:
    live = {store.value for store in kernel.stores}
    for number in reversed(range(len(kernel.values))):
        if number in live or kernel.values[number].op in CHECKS:
            live.update((number, *kernel.values[number].args))
    if len(live) == len(kernel.values):
        return kernel
    new = {old: number for number, old in enumerate(sorted(live))}
    values = tuple(
        Value(op, dtype, tuple(new[arg] for arg in args), attribute)
        for op, dtype, args, attribute in (kernel.values[old] for old in new)
    )
    return kernel._replace(values=values, stores=tuple(Store(a, new[value]) for a, value in kernel.stores))
