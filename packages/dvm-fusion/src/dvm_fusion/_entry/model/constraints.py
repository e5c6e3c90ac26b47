"""The conditions that an exported program puts on its arguments' sizes, as expressions."""

import ast
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy

from ..._ir.graph import TensorType
from ..._torch import size_functions
from .graph_format import Unsavable
from .program import Constraint, named_sizes

_OPERATORS: dict[Any, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.USub: operator.neg,
    ast.Div: size_functions.IntTrueDiv,
    ast.FloorDiv: size_functions.FloorDiv,
    ast.Mod: size_functions.PythonMod,
    ast.Pow: size_functions.PowByNatural,
    ast.Eq: sympy.Eq,
    ast.NotEq: sympy.Ne,
    ast.Lt: sympy.Lt,
    ast.LtE: sympy.Le,
    ast.Gt: sympy.Gt,
    ast.GtE: sympy.Ge,
    ast.And: sympy.And,
    ast.Or: sympy.Or,
    ast.Not: sympy.Not,
    "abs": sympy.Abs,
    "max": size_functions.Max,
    "min": size_functions.Min,
    "math.ceil": size_functions.CeilToInt,
    "math.floor": size_functions.FloorToInt,
    "math.trunc": size_functions.TruncToInt,
    "torch.sym_float": size_functions.ToFloat,
    "torch.sym_max": size_functions.Max,
    "torch.sym_min": size_functions.Min,
    "float": size_functions.ToFloat,
    "round": size_functions.RoundToInt,
}
_NO_LIMIT = 1 << 62


def _numbers_by_code(paths: Sequence[str], leaves: Sequence[Any]) -> dict[str, Any]:
    """What torch's guards can read, by the Python that reads it."""
    found = {}
    for position, (path, leaf) in enumerate(zip(paths, leaves, strict=True)):
        name, rest = re.split(r"(?=[.\[]|$)", path, maxsplit=1)
        # Torch has several names for a leaf that reaches the model through *args or **kwargs.
        roots = [f"L[{name!r}]", f"L['kwargs'][{name!r}]", re.sub(r"(.*)_(\d+)$", r"L['\1'][\2]", name)]
        for code in (f"L['flat_args'][{position}]", *(root + rest for root in roots)):
            if not isinstance(leaf, TensorType):
                found[code] = leaf
                continue
            found[f"{code}.storage_offset()"] = leaf.offset
            for method, numbers in (("size", leaf.shape), ("stride", leaf.strides)):
                found.update({f"{code}.{method}()[{dim}]": number for dim, number in enumerate(numbers)})
    return found


def _expression(code: ast.expr, known: Mapping[str, Any]) -> Any:
    def apply(op: Any, *operands: ast.expr) -> Any:
        return _OPERATORS[op](*(sympy.sympify(_expression(each, known), strict=True) for each in operands))

    match code:
        case ast.Constant(value=int() | float() as number):
            return number
        case ast.BinOp(left, op, right):
            return apply(type(op), left, right)
        case ast.UnaryOp(op, operand):
            return apply(type(op), operand)
        case ast.BoolOp(op, operands):
            return apply(type(op), *operands)
        case ast.Compare(left, ops, rights):
            return sympy.And(*map(apply, map(type, ops), (left, *rights), rights))
        case ast.Call(function, operands) if operands:
            return apply(ast.unparse(function), *operands)
    return known[ast.unparse(code)]


def from_guards(guards: Sequence[str], paths: Sequence[str], leaves: Sequence[Any]) -> Iterator[Constraint]:
    known = _numbers_by_code(paths, leaves)
    for guard in guards:
        try:
            condition = _expression(ast.parse(guard, mode="eval").body, known)
        except KeyError as error:
            raise Unsavable(f"its condition {guard} cannot be checked without Python") from error
        if condition is not sympy.true:
            yield Constraint(condition, re.sub(r"L\['(\w+)'\]", r"\1", guard).replace(".size()[", ".shape["))


def from_ranges(
    ranges: Mapping[Any, Any], paths: Sequence[str], leaves: Sequence[Any]
) -> Iterator[Constraint]:
    for path, leaf in zip(paths, leaves, strict=True):
        for name, size in named_sizes(path, leaf).items():
            if isinstance(size, sympy.Basic) and (bounds := ranges.get(size)):
                # Tracing raises the lowest size to 2 by itself. Torch's own check lets such a size be 1 too.
                lowest = 1 if bounds.lower == 2 else bounds.lower
                if lowest > -_NO_LIMIT:
                    yield Constraint(sympy.Ge(size, lowest, evaluate=False), f"{name} >= {lowest}")
                if bounds.upper < _NO_LIMIT:
                    yield Constraint(
                        sympy.Le(size, bounds.upper, evaluate=False), f"{name} <= {bounds.upper}"
                    )
