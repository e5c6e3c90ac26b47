"""The table of NumPy formulas, and how one is called in place of an op."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch

from ..._ops.facts import Op
from ..._ops.kinds import names

_Function = TypeVar("_Function", bound=Callable[..., Any])
FORMULAS: dict[str, Callable[..., Any]] = {}
"""By stem. Each takes the op's arguments, with arrays for tensors, and modifies none of them."""
# For other ops, NumPy and torch promote, divide or overflow integers differently.
_FOR_INTEGERS = names("""
    add sub mul neg abs eq ne lt le gt ge maximum minimum where sum cumsum amax amin argmax argmin all any
    cat clone gather tril triu zeros_like ones_like _local_scalar_dense
""")
_INTEGERS = (torch.int64, torch.int32, torch.bool)
_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_PLACEMENT = ("layout", "device", "pin_memory", "memory_format")


class NoOpinion(Exception):
    """No other implementation covers this call."""


def formula(stems: str) -> Callable[[_Function], _Function]:
    def declare(function: _Function) -> _Function:
        FORMULAS.update(dict.fromkeys(stems.split(), function))
        return function

    return declare


@cache
def formula_of(op: Op) -> Callable[..., Any] | None:
    return FORMULAS.get(op.stem) if op.namespace == "aten" else None


def by_formula(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """What the op returns, having modified what it modifies. A formula refuses a call by raising."""
    function = formula_of(op)
    if function is None:
        raise NoOpinion
    options = {name: value for name, value in kwargs.items() if name not in _PLACEMENT}
    target = options.pop("out", None) if "out" in op.written else args[0] if op.written else None
    if not op.bare_name.startswith("_foreach_"):
        result = _apply(op, function, args, options)
        return result if target is None else _overwrite(target, result)
    count = len(next(arg for arg in args if isinstance(arg, list)))
    results = [_apply(op, function, [_item(arg, i) for arg in args], dict(options)) for i in range(count)]
    for tensor, result in zip(target or (), results, strict=False):
        _overwrite(tensor, result)
    return None if target else results


def _item(argument: Any, position: int) -> Any:
    is_one_each = isinstance(argument, list) or (isinstance(argument, torch.Tensor) and argument.dim())
    return argument[position] if is_one_each else argument


def _overwrite(target: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    return (target if target.shape == result.shape else target.resize_(result.shape)).copy_(result)


def _apply(op: Op, function: Callable[..., Any], args: Sequence[Any], options: dict[str, Any]) -> Any:
    dtypes: set[torch.dtype] = set()

    def to_array(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            dtypes.add(dtype := value.dtype)
            return (value.float() if dtype in _FLOATS[2:] else value).numpy(force=value.requires_grad)
        if isinstance(value, complex):
            raise NoOpinion
        return list(map(to_array, value)) if isinstance(value, list | tuple) else value

    asked = options.pop("dtype", None)
    if asked and args and isinstance(args[0], torch.Tensor):
        args = [args[0].to(asked), *args[1:]]
    try:
        arrays, options = (
            list(map(to_array, args)),
            {name: to_array(value) for name, value in options.items()},
        )
        floats = dtypes.difference(_INTEGERS)
        if floats:
            is_covered = len(floats) == 1 and floats.issubset(_FLOATS)
        else:
            has_fractions = float in map(type, (*args, *options.values()))
            is_covered = not dtypes or (op.stem in _FOR_INTEGERS and len(dtypes) == 1 and not has_fractions)
        if not is_covered:
            raise NoOpinion
        with np.errstate(all="ignore"):
            result = function(*arrays, **options)
    except (TypeError, ValueError, IndexError, OverflowError, ZeroDivisionError, RuntimeError) as error:
        raise NoOpinion from error

    def to_tensor(value: Any) -> Any:
        if not isinstance(value, np.ndarray | np.generic):
            return value
        tensor = torch.from_numpy(np.asarray(value))
        if asked or not tensor.is_floating_point():
            return tensor.to(asked) if asked else tensor
        dtype = next(iter(floats)) if floats else torch.get_default_dtype()
        return tensor if tensor.dtype is dtype else tensor.to(dtype)

    return tuple(map(to_tensor, result)) if isinstance(result, tuple) else to_tensor(result)
