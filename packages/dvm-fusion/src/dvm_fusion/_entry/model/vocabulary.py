"""All that a model file can name. Each of these only computes a value, so a file cannot make us run code."""

import math
import operator
import re
from typing import Any

import sympy
import torch

from ..._torch import OperatorBase, OpOverload, define_quantized_operators, size_functions

EXPRESSIONS: dict[str, Any] = {
    **{
        name: getattr(sympy, name)
        for name in """Abs Add And Equality GreaterThan LessThan Mul Not Or Pow StrictGreaterThan
        StrictLessThan Unequality""".split()
    },
    **{
        name: getattr(size_functions, name)
        for name in """CeilToInt CleanDiv FloatPow FloatTrueDiv FloorDiv FloorToInt IntTrueDiv Max Min Mod
        OpaqueUnaryFn_sqrt PowByNatural PythonMod RoundToInt ToFloat TruncToInt""".split()
    },
}
_ARITHMETIC: dict[str, Any] = {
    **{
        f"operator.{name}": getattr(operator, name)
        for name in "add and_ eq floordiv ge getitem gt le lt mod mul ne neg or_ pow sub truediv".split()
    },
    **{f"math.{name}": getattr(math, name) for name in ("ceil", "floor", "trunc")},
    **{
        f"torch.{name}": getattr(torch, name)
        for name in "sym_float sym_int sym_max sym_min sym_not sym_sqrt".split()
    },
}
_NAMES = {function: name for name, function in _ARITHMETIC.items()}
_OPERATOR = re.compile(r"(aten|prims|quantized_decomposed)\.(\w+)\.(\w+)", re.ASCII)
# These reach files, the terminal, raw memory or the process's settings.
_EFFECTS = re.compile(
    r"from_file|save|_?print|warn|set_.*|_?resize.*|manual_seed|backward|_backward|.*cufft.*"
)
_CONTROL_FLOW = "cond", "while_loop"


def function_named(name: str) -> Any:
    """None unless it is a known operator of torch's, or arithmetic on sizes."""
    if name in _CONTROL_FLOW:
        return getattr(torch.ops.higher_order, name)
    if not (parts := _OPERATOR.fullmatch(name)) or _EFFECTS.fullmatch(parts[2]):
        return _ARITHMETIC.get(name)
    if parts[1] == "quantized_decomposed":
        define_quantized_operators()
    found = getattr(getattr(getattr(torch.ops, parts[1]), parts[2], None), parts[3], None)
    return found if isinstance(found, OpOverload) else None


def name_of(function: Any) -> str | None:
    name = str(function) if isinstance(function, OperatorBase) else _NAMES.get(function)
    return name if name and function_named(name) is function else None
