"""Eager's rules for dtypes and dimensions, which the lowerings share."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch

from .._ir import tensor as ir
from .._ir.primitives import COMPUTE_DTYPE, HALVES, dtype_name
from .._ir.sizes import Size, product
from .._ir.tensor import Node, Operand, Unsupported
from .registry import Result, lowers


def _category(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else int(dtype != torch.bool)


def _number_dtype(number: Any) -> torch.dtype:
    if isinstance(number, bool):
        return torch.bool
    whole = number.is_integer if isinstance(number, sympy.Basic) else isinstance(number, int)
    return torch.int64 if whole else torch.get_default_dtype()


def common_dtype(*operands: Operand) -> torch.dtype:
    """Tensors with dimensions decide. 0-dim tensors, then numbers, count only if of a higher category."""
    tiers = (
        [x.dtype for x in operands if isinstance(x, Node) and x.rank],
        [x.dtype for x in operands if isinstance(x, Node) and not x.rank],
        [_number_dtype(x) for x in operands if not isinstance(x, Node)],
    )
    dtypes = [functools.reduce(torch.promote_types, tier) for tier in tiers if tier]
    return max(dtypes, key=_category)


def number_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.int32 if dtype == torch.bool else COMPUTE_DTYPE[dtype]


def widen(x: Operand, dtype: torch.dtype) -> Node:
    """An operand of arithmetic in `dtype`, in the type that computes it. Scalars skip half precision."""
    wide = number_dtype(dtype)
    if not isinstance(x, Node):
        x = ir.scalar(x, wide if dtype in HALVES else dtype)
    elif x.dtype != dtype and (x.rank or dtype not in HALVES):
        x = ir.cast(x, dtype)
    return ir.convert(x, wide)


def exact(x: Operand, dtype: torch.dtype) -> Node:
    """Like `widen`, but with the very value that eager has. For operators that jump, such as `<`."""
    return ir.convert(ir.cast(x, dtype) if isinstance(x, Node) else ir.scalar(x, dtype), number_dtype(dtype))


def own(x: Node) -> Node:
    return ir.convert(x, number_dtype(x.dtype))


def truth(x: Node) -> Node:
    return ir.cast(x, torch.bool)


def fitting(value: Operand, dtype: torch.dtype) -> Operand:
    """Where eager checks that a number fits, a misfit is left to raise there."""
    if isinstance(value, int | float) and dtype != torch.bool:
        limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
        if not (limits.min <= value <= limits.max or (dtype.is_floating_point and not math.isfinite(value))):
            raise Unsupported(f"{value} does not fit {dtype_name(dtype)}")
    return value


def pointwise(
    names: str, operands: int | None = None, promote: Callable[[Operand, torch.dtype], Node] = widen
) -> Callable[[Callable[..., Node]], Callable[..., Node]]:
    """Register a formula whose first `operands` arguments (default: all) are promoted to the result."""

    def register(formula: Callable[..., Node]) -> Callable[..., Node]:
        @lowers(names)
        def lowering(out: Result, *args: Any, **kwargs: Any) -> Node:
            promoted = [promote(x, out.dtype) for x in args[:operands]]
            return formula(*promoted, *args[len(promoted) :], **kwargs)

        return formula

    return register


def unary(op: str) -> Callable[[Node], Node]:
    return functools.partial(ir.apply, op)


exp, expm1, log, log1p, sqrt, tanh, sigmoid, erf = map(
    unary, ["exp", "expm1", "log", "log1p", "sqrt", "tanh", "sigmoid", "erf"]
)


def maximum(a: Operand, b: Operand) -> Node:
    return ir.apply("maximum", a, b)


def minimum(a: Operand, b: Operand) -> Node:
    return ir.apply("minimum", a, b)


def equal(a: Operand, b: Operand) -> Node:
    return ir.apply("eq", a, b)


def is_nan(x: Node) -> Node:
    return ir.apply("ne", x, x)


def choose(condition: Node, a: Any, b: Any, dtype: torch.dtype) -> Node:
    return ir.where(condition, ir.scalar(a, dtype), ir.scalar(b, dtype))


def sign(x: Node) -> Node:
    return ir.convert(x > 0, x.dtype) - ir.convert(x < 0, x.dtype)


def dimension(dim: Any, rank: int) -> int:
    if type(dim) is not int:
        raise Unsupported("a symbolic dimension number")
    return dim % max(rank, 1)


def dimensions(dims: int | Sequence[int] | None, rank: int) -> list[int]:
    """None and [] mean all."""
    if dims is None or dims == [] or not rank:
        return list(range(rank))
    return [dimension(dim, rank) for dim in (dims if isinstance(dims, Sequence) else [dims])]


def count(x: Node, dims: Sequence[int]) -> Size:
    return product(x.shape[dim] for dim in dims)


def total(x: Node, dims: Sequence[int]) -> Node:
    return ir.reduce("sum", x, dims)


def mean(x: Node, dims: Sequence[int]) -> Node:
    return total(x, dims) / count(x, dims)


def along(x: Node, dim: int, rank: int) -> Node:
    """A vector, laid along one of `rank` dimensions."""
    return ir.reshape(x, ir.with_size((1,) * rank, dim, product(x.shape)))
