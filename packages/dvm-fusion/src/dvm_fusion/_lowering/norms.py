"""Layer, RMS, group and batch normalisation, and their gradients."""

from collections.abc import Sequence
from typing import Any

import torch

from .._ir import tensor as ir
from .._ir.sizes import Size, exact_quotient, product
from .._ir.tensor import Node, Unsupported
from .promotion import along, count, mean, own, sqrt, total
from .registry import Result, lowers

_SMALLEST_SPLIT = 1 << 18  # elements; a smaller batch stays in L2 from one sweep to the next
_LARGEST_GROUP = 256  # pixels; a larger image is summed row by row


def _like(x: Node, parameter: Node) -> Node:
    return ir.convert(parameter, x.dtype)


def _statistics(x: Node, dims: Sequence[int]) -> tuple[Node, Node, Node]:
    """The mean, the deviation from it, and the biased variance."""
    centre = mean(x, dims)
    deviation = x - centre
    return centre, deviation, mean(deviation * deviation, dims)


def _affine(x: Node, weight: Node | None, bias: Node | None) -> Node:
    if weight is not None:
        x = x * _like(x, weight)
    return x if bias is None else x + _like(x, bias)


def _input_gradient(grad: Node, normalised: Node, rstd: Node, dims: Sequence[int]) -> Node:
    return (grad - mean(grad, dims) - normalised * mean(grad * normalised, dims)) * rstd


def _shaped(results: Sequence[Result | None], nodes: Sequence[Node]) -> list[Node | None]:
    return [
        result and ir.reshape(ir.convert(node, result.dtype), result.shape)
        for result, node in zip(results, nodes, strict=True)
    ]


def _last(x: Node, shape: Sequence[Size]) -> tuple[range, range]:
    """The dimensions before a normalised shape, and its own."""
    if 0 in shape:
        raise Unsupported("normalising over no elements")
    first = x.rank - len(shape)
    return range(first), range(first, x.rank)


@lowers("native_layer_norm")
def _layer_norm(
    out: Any, x: Node, shape: list[Size], weight: Node | None, bias: Node | None, eps: Any
) -> Any:
    centre, deviation, variance = _statistics(own(x), _last(x, shape)[1])
    rstd = 1 / sqrt(variance + eps)
    return [_affine(deviation * rstd, weight, bias), centre, rstd]


@lowers("native_layer_norm_backward")
def _layer_norm_backward(
    out: Any,
    grad: Node,
    x: Node,
    shape: list[Size],
    centre: Node,
    rstd: Node,
    weight: Node | None,
    *unused: Any,
) -> Any:
    outer, inner = _last(x, shape)
    grad, x = own(grad), own(x)
    rstd = _like(x, rstd)
    # Built twice, so that each of the two kernels computes it rather than storing it.
    normalised, again = ((x - _like(x, centre)) * rstd for _ in range(2))
    for_input = _input_gradient(_affine(grad, weight, None), normalised, rstd, inner)
    return _shaped(out, [for_input, total(grad * again, outer), total(grad, outer)])


@lowers("_fused_rms_norm")
def _rms_norm(out: Any, x: Node, shape: list[Size], weight: Node | None, eps: Any) -> Any:
    x = own(x)
    rstd = 1 / sqrt(mean(x * x, _last(x, shape)[1]) + (torch.finfo(x.dtype).eps if eps is None else eps))
    return [_affine(x * rstd, weight, None), rstd]


def _in_groups(x: Node, batch: Size, channels: Size, area: Size, groups: Size) -> Node:
    per_group = exact_quotient(channels, groups)
    if per_group is None or 0 in (channels, area):
        raise Unsupported("groups of an unknown size, or with no elements")
    return ir.reshape(x, (batch, groups, per_group, area))


def _group_norm_by_channel(
    x: Node, weight: Node | None, bias: Node | None, groups: Size, eps: Any
) -> list[Node]:
    """For channels-last images. Each channel has a vector lane, so no loop stops at a group's end."""
    (batch, channels, *_), pixels = x.shape, range(2, x.rank)
    per_group: Any = exact_quotient(channels, groups)

    def group_mean(values: Node) -> Node:
        sums = ir.reshape(total(values, pixels), (batch, groups, 1, per_group))
        # Each channel adds up its group's sums for itself.
        repeated = total(ir.expand(sums, (batch, groups, per_group, per_group)), (3,))
        return ir.reshape(repeated / count(x, pixels) / per_group, (batch, channels, *(1 for _ in pixels)))

    centre = group_mean(x)
    deviation, again = x - centre, x - centre
    rstd = 1 / sqrt(group_mean(again * again) + eps)
    statistics = (ir.narrow(ir.reshape(each, (batch, groups, per_group)), 2, 0, 1) for each in (centre, rstd))
    return [_affine(deviation * rstd, *_per_channel(x, weight, bias)), *statistics]


@lowers("native_group_norm")
def _group_norm(out: Any, x: Node, weight: Node | None, bias: Node | None, *sizes_and_eps: Any) -> Any:
    batch, channels, area, groups, eps = sizes_and_eps
    grouped = _in_groups(x, batch, channels, area, groups)
    if out[0].is_cpu and out[0].is_channels_last:
        return _shaped(out, _group_norm_by_channel(own(x), weight, bias, groups, eps))
    centre, deviation, variance = _statistics(own(grouped), (2, 3))
    rstd = 1 / sqrt(variance + eps)
    weight, bias = (None if p is None else _in_groups(p, 1, channels, 1, groups) for p in (weight, bias))
    return _shaped(out, [_affine(deviation * rstd, weight, bias), centre, rstd])


@lowers("native_group_norm_backward")
def _group_norm_backward(
    out: Any, grad: Node, x: Node, centre: Node, rstd: Node, weight: Node | None, *sizes_and_mask: Any
) -> Any:
    batch, channels, area, groups, _ = sizes_and_mask
    grad, x = (own(_in_groups(t, batch, channels, area, groups)) for t in (grad, x))
    centre, rstd = (_like(x, ir.reshape(t, (batch, groups, 1, 1))) for t in (centre, rstd))
    weight = None if weight is None else _in_groups(weight, 1, channels, 1, groups)
    normalised, again = ((x - centre) * rstd for _ in range(2))
    for_input = _input_gradient(_affine(grad, weight, None), normalised, rstd, (2, 3))
    return _shaped(out, [for_input, total(grad * again, (0, 3)), total(grad, (0, 3))])


def _per_channel(x: Node, *vectors: Node | None) -> list[Any]:
    if 0 in x.shape:
        raise Unsupported("normalising over no elements")
    return [None if vector is None else _like(x, along(vector, 1, x.rank)) for vector in vectors]


def _other_dims(x: Node) -> list[int]:
    return [0, *range(2, x.rank)]


def _pixel_groups(x: Node, result: Result | None) -> tuple[int, ...]:
    """The dimensions of the neighbouring pixels that a large channels-last batch is first summed over.

    Those partial sums need only a few rows at a time. So they can be the epilogue of the convolution
    that makes the batch, which is then read only once more.
    """
    if not (result and result.is_cpu and result.is_channels_last and x.rank == 4):
        return ()
    elements, pixels = product(x.shape), count(x, (2, 3))
    if type(elements) is int and elements < _SMALLEST_SPLIT:
        return ()
    return (2, 3) if type(pixels) is int and pixels <= _LARGEST_GROUP else (3,)


def _partial_sums(x: Node, groups: Sequence[int]) -> Node:
    return ir.reduce("sum", x, groups, is_channels_last=True) if groups else x


def _batch_statistics(x: Node, groups: Sequence[int]) -> tuple[Node, Node, Node]:
    """As `_statistics`. The variance is that within the groups plus that between their means."""
    dims = _other_dims(x)
    if not groups:
        return _statistics(x, dims)
    sums, size = _partial_sums(x, groups), count(x, groups)
    within = x - sums / size
    squares = total(_partial_sums(within * within, groups), dims)
    centre = total(sums, dims) / count(x, dims)
    between = sums / size - centre
    return centre, x - centre, squares / count(x, dims) + mean(between * between, dims)


def _scale_and_shift(deviation: Node, rstd: Node, weight: Node | None, bias: Node | None) -> Node:
    return _affine(deviation * _affine(rstd, weight, None), None, bias)


@lowers("_native_batch_norm_legit_functional")
def _batch_norm(out: Any, x: Node, *arguments: Any) -> Any:
    *vectors, training, momentum, eps = arguments
    x, dims = own(x), _other_dims(x)
    weight, bias, running_mean, running_var = _per_channel(x, *vectors)
    if training:
        centre, deviation, variance = _batch_statistics(x, _pixel_groups(x, out[0]))
        rstd = 1 / sqrt(variance + eps)
        saved = [centre, rstd]
        if running_mean is not None:
            samples = ir.scalar(count(x, dims), x.dtype)
            running_mean = centre * momentum + running_mean * (1 - momentum)
            running_var = variance * (samples / (samples - 1)) * momentum + running_var * (1 - momentum)
    else:
        deviation, rstd = x - running_mean, 1 / sqrt(running_var + eps)
        saved = [ir.full(result.shape, 0, x.dtype) for result in out[1:3]]
    results = [_scale_and_shift(deviation, rstd, weight, bias), *saved, running_mean, running_var]
    return _shaped(out, results[: len(out)])


lowers("_native_batch_norm_legit_no_training")(
    lambda out, x, *arguments: _batch_norm(out, x, *arguments[:4], False, *arguments[4:])
)
lowers("_native_batch_norm_legit.no_stats")(
    lambda out, x, weight, bias, *arguments: _batch_norm(out, x, weight, bias, None, None, *arguments)
)


@lowers("_batch_norm_with_update_functional")
def _batch_norm_with_update(out: Any, x: Node, *arguments: Any) -> Any:
    reserve = out[3]  # memory for cuDNN
    results = _batch_norm([*out[:3], *out[4:]], x, *arguments[:4], True, *arguments[4:])
    return [*results[:3], ir.full(reserve.shape, 0, reserve.dtype), *results[3:]]


@lowers("native_batch_norm_backward batch_norm_backward")
def _batch_norm_backward(out: Any, grad: Node, x: Node, weight: Node | None, *arguments: Any) -> Any:
    running_mean, running_var, saved_mean, saved_rstd, training, eps, *_ = arguments
    grad, x, dims = own(grad), own(x), _other_dims(x)
    if training:
        weight, centre, rstd = _per_channel(x, weight, saved_mean, saved_rstd)
    else:
        weight, centre, variance = _per_channel(x, weight, running_mean, running_var)
        rstd = 1 / sqrt(variance + eps)
    # As in eager, rstd stays outside the sum: its terms cancel, and each rounding of them counts.
    deviation = x - centre
    groups = _pixel_groups(x, out[0])
    for_weight = total(_partial_sums(grad * deviation, groups), dims) * rstd
    for_bias = total(_partial_sums(grad, groups), dims)
    if training:
        samples = count(x, dims)
        grad = grad - for_bias / samples - deviation * (for_weight * rstd / samples)
    return _shaped(out, [grad * _affine(rstd, weight, None), for_weight, for_bias])
