"""Recognising the usual epilogues, which a contraction's kernel can apply while its sums are in registers."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..._ir import loop


class OutputStage(NamedTuple):
    """Stands for `clamp((result - mean) * scale + shift + residual, low, high)`, stored over the result.

    The first four fields are positions among the epilogue's tensors, or -1. The first three of those have
    one value for each column. That covers a batch norm in eval mode, a skip connection and a ReLU.
    """

    mean: int = -1
    scale: int = -1
    shift: int = -1
    residual: int = -1
    low: float = -math.inf
    high: float = math.inf


# The operation behind each field, from the last that is applied to the first.
_OPERATIONS = (
    ("high", "minimum"),
    ("low", "maximum"),
    ("residual", "add"),
    ("shift", "add"),
    ("scale", "mul"),
    ("mean", "sub"),
)


def as_output_stage(kernel: loop.Kernel, links: Sequence[int]) -> OutputStage | None:
    """`links` has, for each of the epilogue's tensors, the contraction's result that it is, or -1."""
    if len(kernel.stores) != 1 or any(isinstance(value, loop.Check) for value in kernel.values):
        return None
    (store,), values = kernel.stores, kernel.values

    def operand(field: str, value: loop.Value) -> float | None:
        if field in ("low", "high"):
            return value.number if isinstance(value, loop.Constant) and not math.isnan(value.number) else None
        if not isinstance(value, loop.Load) or value.args or links[value.access.tensor or 0] >= 0:
            return None
        is_vector = len(value.access.axes()) == 1
        return value.access.tensor if is_vector != (field == "residual") else None

    value, fields = values[store.value], {}
    for field, op in _OPERATIONS:
        if value.op != op or value.dtype != torch.float32:
            continue
        for inner, other in (value.args, value.args[::-1])[: 2 if op in ("add", "mul") else 1]:
            if (found := operand(field, values[other])) is not None:
                value, fields[field] = values[inner], found
                break
    is_in_place = isinstance(value, loop.Load) and not value.args and value.access == store.access
    is_result = is_in_place and value.dtype == torch.float32 and links[store.access.tensor or 0] >= 0
    return OutputStage(**fields) if is_result else None  # type: ignore[arg-type]
