"""Running Inductor's loop bodies so that they build a loop kernel."""

import functools
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch._inductor.ops_handler import DefaultHandler
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import FloorDiv, Identity, Mod, ModularIndexing, PythonMod

from dvm_fusion._extension import IndexSpace, NotAffine, loop, primitives, sizes

from .lowering import INDUCTOR_NAMES

Affine = sizes.Affine
_PRIMITIVES = {theirs: ours for ours, theirs in INDUCTOR_NAMES.items() if ours != "int_pow"} | {
    "and_": "bit_and",
    "or_": "bit_or",
}
_SAME_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def memory_dtype(name: str) -> torch.dtype:
    """Inductor may copy a tensor of a dtype that the VM lacks. Integers of that size will do."""
    dtype = V.graph.get_dtype(name)
    return dtype if dtype in primitives.COMPUTE_DTYPE else _SAME_SIZE[dtype.itemsize]


class KernelHandler(DefaultHandler):
    """Values are the builder's numbers. `argument` gives a buffer's tensor, or None if it needs none."""

    def __init__(self, builder: loop.Builder, argument: Callable[[str], int | None]) -> None:
        self.builder = builder
        self.space = IndexSpace(builder.axes)
        self.variables: dict[sympy.Symbol, Affine] = {}  # loop variables and checked indices
        self.has_reduced_ranges = False  # the current loop
        self._argument = argument
        self._stored: dict[str, int] = {}
        self._active: int | None = None

    def affine(self, expr: Any) -> Affine:
        expr = sympy.sympify(expr)
        if not expr.free_symbols & self.variables.keys():
            return Affine((), sizes.canonical(expr))
        if expr.is_Symbol:
            return self.variables[expr]
        if expr.is_Add or isinstance(expr, Identity):
            return Affine.combine((self.affine(term), 1) for term in expr.args)
        if isinstance(expr, ModularIndexing):
            base, divisor, modulus = expr.args
            return self._divmod(self._divmod(self.affine(base), divisor)[0], modulus)[1]
        if isinstance(expr, FloorDiv | Mod | PythonMod):
            return self._divmod(self.affine(expr.args[0]), expr.args[1])[not isinstance(expr, FloorDiv)]
        factor, varying = expr.as_independent(*self.variables, as_Add=False)
        if not expr.is_Mul or varying.is_Mul:
            raise NotImplementedError(f"inductor_npu cannot express the index {expr}")
        return Affine.combine([(self.affine(varying), sizes.canonical(factor))])

    def _divmod(self, dividend: Affine, divisor: sympy.Expr) -> tuple[Affine, Affine]:
        divisor = sizes.canonical(divisor)
        if divisor == 1:
            return dividend, sizes.ZERO
        try:
            return self.space.divmod(dividend, divisor)
        except NotAffine:
            pass
        # No strides express it, so each element's position is computed. Sizes are positive.
        builder = self.builder
        value, by = builder.index(dividend), builder.scalar(divisor, torch.int64)
        truncated = builder.apply("int_div", value, by)
        overshot = builder.convert(
            builder.apply("lt", value, builder.apply("mul", truncated, by)), torch.int64
        )
        quotient = Affine.of(~builder.apply("sub", truncated, overshot))
        return quotient, Affine.combine([(dividend, 1), (quotient, -divisor)])

    def load(self, name: str, index: sympy.Expr) -> int:
        # Inductor fuses a reader with a writer only if it reads the element just written.
        if name in self._stored:
            return self._stored[name]
        tensor = self._argument(name)
        assert tensor is not None
        return self.builder.load(tensor, (self.affine(index),), clipped=self._active is not None)

    def store(self, name: str, index: sympy.Expr, value: int, mode: Any = None) -> None:
        position = self.affine(index)
        if (
            mode is not None
            or self._active is not None
            or any(variable < 0 for variable, _ in position.terms)
        ):
            raise NotImplementedError(f"inductor_npu cannot scatter into {name}")
        value = (
            self.builder.convert(value, memory_dtype(name)) if self._needs_converting(value, name) else value
        )
        self._stored.update(
            dict.fromkeys((name, *V.graph.scheduler.name_to_buf[name].get_mutations()), value)
        )
        if (tensor := self._argument(name)) is not None:
            self.builder.store(tensor, (position,), value)

    def _needs_converting(self, value: int, name: str) -> bool:
        return self.builder.dtype(value) != primitives.COMPUTE_DTYPE[memory_dtype(name)]

    def store_reduction(self, name: str, index: sympy.Expr, value: int) -> None:
        self.store(name, index, value)

    def reduction(self, dtype: torch.dtype, src_dtype: torch.dtype, reduction_type: Any, value: int) -> int:
        return self.builder.reduce(reduction_type, value) if self.has_reduced_ranges else value

    def constant(self, value: Any, dtype: torch.dtype) -> int:
        return self.builder.scalar(value, dtype)

    def index_expr(self, expr: sympy.Expr, dtype: torch.dtype) -> int:
        if expr.free_symbols & self.variables.keys():
            return self.builder.convert(self.builder.index(self.affine(expr)), dtype)
        return self.builder.scalar(
            (int if expr.is_integer else float)(expr) if expr.is_number else expr, dtype
        )

    value_expr = index_expr

    def indirect_indexing(
        self, x: int, size: sympy.Expr, check: bool = True, wrap_neg: bool = True
    ) -> sympy.Expr:
        size, x = sizes.canonical(size), self.builder.convert(x, torch.int64)
        variable = ~self.builder.check_index(x, size, wraps=wrap_neg, active=self._active)
        self.space.extents[variable] = size
        symbol = sympy.Symbol(f"tmp{~variable}", integer=True, nonnegative=True)
        self.variables[symbol] = Affine.of(variable)
        return symbol

    def masked(self, mask: int, body: Callable[[], int], other: Any) -> int:
        """Only our own `cat` masks, and it never uses a value where the mask is false."""
        outer = self._active
        self._active = mask if outer is None else self.builder.apply("bit_and", outer, mask)
        try:
            return body()
        finally:
            self._active = outer

    def to_dtype(
        self, x: int, dtype: torch.dtype, src_dtype: torch.dtype | None = None, use_compute_types: bool = True
    ) -> int:
        if use_compute_types:
            return self.builder.convert(x, dtype)
        exact = self.builder.rounded(x, src_dtype) if src_dtype else x
        return self.builder.rounded(self.builder.convert(exact, dtype), dtype)

    def lt(self, x0: int, x1: int) -> int:
        left, right = self.builder.values[x0], self.builder.values[x1]
        if left.op == "index" and right.op == "constant":
            return self.builder.is_negative(left.attribute.position[0].shifted(-right.attribute))
        return self._default("lt", (x0, x1), {})  # type: ignore[no-any-return]

    def _default(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        builder, op = self.builder, _PRIMITIVES.get(name, name)
        if op not in primitives.ELEMENTWISE:
            raise NotImplementedError(f"inductor_npu has no primitive {name}")
        # Inductor's own lowerings count on C++ to promote.
        condition, operands = args[: op == "where"], args[op == "where" :]
        dtype = functools.reduce(torch.promote_types, map(builder.dtype, operands))
        operands = tuple(x if builder.dtype(x) == dtype else builder.convert(x, dtype) for x in operands)
        if op == "int_div":
            operands = operands[0], builder.check_divisor(operands[1], active=self._active)
        return builder.apply(
            "int_pow" if op == "pow" and not dtype.is_floating_point else op, *condition, *operands
        )
