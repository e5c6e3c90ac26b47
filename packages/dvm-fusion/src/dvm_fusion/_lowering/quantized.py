"""Lowerings of PT2E's quantize and dequantize operators, which exist once it has been imported."""

from typing import Any

import torch

from .._ir import tensor as ir
from .._ir.primitives import HALVES
from .._ir.tensor import Node, Unsupported, apply
from .promotion import dimension
from .registry import BY_NAME, DvmOpInfo, Result


def _as_float32(value: Any) -> Node:
    return ir.cast(value, torch.float32) if isinstance(value, Node) else ir.scalar(value, torch.float32)


def _along(values: Node | None, x: Node, axis: int) -> Any:
    if values is not None and values.dtype == torch.float64:
        raise Unsupported("its scales or zero points are float64")
    return (
        0
        if values is None
        else ir.reshape(values, [*values.shape, *[1] * (x.rank - 1 - dimension(axis, x.rank))])
    )


def _number(value: Any) -> Any:
    """Eager takes a tensor's one element as a Python number, and so computes with it in float64."""
    return ir.convert(ir.reshape(value, ()), torch.float64) if isinstance(value, Node) else value


def _quantize(out: Result, x: Node, inverse: Any, zero_point: Any, low: int, high: int) -> Node:
    if x.dtype not in (torch.float32, *HALVES) or out.dtype.itemsize > 2:
        raise Unsupported("it does not quantize float32 or half precision to 8 or 16 bits")
    limits = torch.iinfo(out.dtype)
    if low < limits.min or high > limits.max:
        raise Unsupported("its bounds lie outside its dtype")
    codes = apply("round", _as_float32(x) * _as_float32(inverse)) + _as_float32(zero_point)
    return ir.convert(apply("minimum", apply("maximum", codes, low), high), torch.int32)


def _dequantize(out: Result, x: Node, scale: Any, zero_point: Any) -> Node:
    if out.dtype != torch.float32 or x.dtype.itemsize > 2:
        raise Unsupported("it does not dequantize 8 or 16 bits to float32")
    values = _as_float32(x)
    return (
        values if isinstance(zero_point, int) and not zero_point else values - _as_float32(zero_point)
    ) * _as_float32(scale)


def _quantize_per_tensor(
    out: Result, x: Node, scale: Any, zero_point: Any, low: int, high: int, _: Any
) -> Node:
    if isinstance(scale, float) and not scale:
        raise Unsupported("its scale is 0")
    return _quantize(out, x, 1 / _number(scale), _number(zero_point), low, high)


def _quantize_per_channel(
    out: Result, x: Node, scales: Node, zero_points: Node, axis: int, low: int, high: int, _: Any
) -> Node:
    if scales.dtype != torch.float32:
        raise Unsupported("its scales are not float32")
    return _quantize(out, x, 1 / _along(scales, x, axis), _along(zero_points, x, axis), low, high)


def _dequantize_per_tensor(out: Result, x: Node, scale: Any, zero_point: Any, *_: Any, **__: Any) -> Node:
    return _dequantize(out, x, _number(scale), _number(zero_point))


def subtracts_exactly(scales: torch.dtype, zero_points: torch.dtype | None) -> bool:
    """Whether `dequantize_per_channel` computes in float32. With narrower zero points it may wrap around."""
    return scales == torch.float32 and zero_points in (None, torch.int32, torch.int64, torch.float32)


def _dequantize_per_channel(
    out: Result, x: Node, scales: Node, zero_points: Node | None, axis: int, *_: Any, **__: Any
) -> Node:
    if not subtracts_exactly(scales.dtype, None if zero_points is None else zero_points.dtype):
        raise Unsupported("its scales are not float32, or its zero points are narrow")
    return _dequantize(out, x, _along(scales, x, axis), _along(zero_points, x, axis))


_LOWERINGS: dict[str, Any] = {
    "quantize_per_tensor": _quantize_per_tensor,
    "quantize_per_tensor.tensor": _quantize_per_tensor,
    "quantize_per_channel": _quantize_per_channel,
    "dequantize_per_tensor": _dequantize_per_tensor,
    "dequantize_per_tensor.tensor": _dequantize_per_tensor,
    "dequantize_per_channel": _dequantize_per_channel,
}
BY_NAME.update({f"quantized_decomposed::{name}": DvmOpInfo(each) for name, each in _LOWERINGS.items()})
