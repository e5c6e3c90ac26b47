"""A recorded call of ATen, which all calls with the same operator, types and constants share."""

import enum
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..._ir.graph import TensorType, tensors_in
from ..._ir.sizes import span
from ..._torch import OpOverload
from .internals import element_kind, schema_arguments

# What eager is taken to reach. The estimates only decide whether deferring and planning are worth it.
_BYTES_A_SECOND, _FLOPS = 10e9, 100e9
_MOST_INDICES = 4096
_VARIABLE_KINDS = ("SymIntType", "NumberType", "FloatType", "TensorType")  # a number may stand for a tensor


class Spec:
    """A type that is interned, and so hashes by identity. Its offset counts from the tensor that it views."""

    __slots__ = "nbytes", "type"

    def __init__(self, kind: TensorType) -> None:
        self.type, self.nbytes = kind, span(kind.shape, kind.strides) * kind.dtype.itemsize


class Effect(enum.Enum):
    VIEW = enum.auto()
    NEW = enum.auto()  # its results have memory of their own
    WRITE = enum.auto()  # its result replaces the values of its first operand


class Signature(NamedTuple):
    """A call with types in place of tensors. The operator of a write is the one that makes a new tensor."""

    op: OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


@dataclass(eq=False, slots=True)
class Call:
    signature: Signature
    effect: Effect
    results: tuple[Spec | None, ...]  # each takes one slot of the trace
    operands: tuple[Spec, ...]
    form: object  # equal for calls that differ only in their `numbers`
    numbers: tuple[Any, ...]
    seconds: float  # an estimate of eager's time, beyond what every call costs
    is_trifle: bool  # it is deferred only if an operand is


@functools.cache
def _variable_arguments(op: OpOverload) -> dict[str, bool]:
    """For each argument, whether a plan can take its numbers at launch. Dimension numbers, for one, not."""
    return {
        argument.name: "convolution" not in op.__name__ and element_kind(argument) in _VARIABLE_KINDS
        for argument in schema_arguments(op)
    }


def map_numbers(signature: Signature, function: Callable[[Any], Any]) -> Signature:
    """Applies the function to each size, stride and scalar that may differ between two runs of a plan.

    Lowerings treat 0, 1 and a few small exponents in ways of their own, so those always stay.
    """

    def size(n: int) -> Any:
        return n if -2 < n < 2 else function(n) if n > 0 else -function(-n)

    def visit(value: Any, is_variable: bool) -> Any:
        kind = type(value)
        if kind is TensorType:
            shape, strides = tuple(map(size, value.shape)), tuple(map(size, value.strides))
            return TensorType(value.dtype, shape, strides, value.device, size(value.offset))
        if kind is list or kind is tuple:
            return kind([visit(item, is_variable) for item in value])
        if kind is float and is_variable:
            is_special = not math.isfinite(value) or (abs(value) <= 3 and (2 * value).is_integer())
            return value if is_special else function(value)
        return size(value) if kind is int and is_variable and abs(value) < 1 << 62 else value

    op, args, kwargs, result = signature
    variable = _variable_arguments(op)
    return Signature(
        op,
        tuple(map(visit, args, variable.values())),
        {name: visit(value, variable[name]) for name, value in kwargs.items()},
        visit(result, False),
    )


def form_and_numbers(signature: Signature) -> tuple[Any, tuple[Any, ...]]:
    """Splits a signature into a hashable form, and the numbers that fill it in."""
    numbers: list[Any] = []

    def take(number: Any) -> Any:
        numbers.append(number)
        return type(number)(7)  # any number that `map_numbers` would not have left

    def frozen(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(map(frozen, value))
        return repr(value) if isinstance(value, bool | float) else value

    op, args, kwargs, result = map_numbers(signature, take)
    return (op, frozen((args, [*kwargs.items()], result))), tuple(numbers)


def is_trifle(signature: Signature) -> bool:
    """Whether it only computes with scalars, or makes a few positions or a small mask.

    Programs read those soon, or index by them, and the whole trace would then have to run.
    """
    operands, results = tensors_in((signature.args, signature.kwargs)), tensors_in(signature.result)
    if any(x.numel > _MOST_INDICES for x in (*operands, *results)):
        return False
    return all(x.dtype in (torch.int64, torch.bool) or not x.rank for x in (*operands, *results))


def estimate_seconds(signature: Signature) -> float:
    op, args, kwargs, result = signature
    operands, results, name = tensors_in((args, kwargs)), tensors_in(result), op.__name__
    moved = sum(span(x.shape, x.strides) * x.dtype.itemsize for x in (*operands, *results))
    products = 0
    if "mm." in name and len(operands) > 1:
        products = results[0].numel * operands[-2].shape[-1]
    elif name.startswith("convolution"):
        image, filters = operands[0:3:2] if "backward" in name else (results[0], operands[1])
        products = image.numel * math.prod(filters.shape[1:])
    elif "attention" in name:
        products = 2 * operands[0].numel * operands[2].shape[-2]
    return float(moved / _BYTES_A_SECOND + 2 * products / _FLOPS)
