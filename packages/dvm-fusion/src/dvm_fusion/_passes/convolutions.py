"""Rewriting transposed and 3-D convolutions, and the gradients of all, in terms of the host's contractions.

A transposed convolution is a 1 x 1 convolution and a `Fold`. So is the gradient of a convolution's input,
unless a convolution with flipped filters gives it. The gradient of the filters is a `FilterGradient`.

A 3-D convolution is a 2-D one, with an image for each depth. The gradient of its input is folded along the
depth.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .._ir import contractions as ir
from .._ir.graph import Graph, Node, TensorType, is_on_host, tensors_in
from .._ir.sizes import Size, canonical, channels_last_strides, product
from .._lowering.contractions import (
    are_numbers,
    can_allocate_results,
    contraction,
    has_rows_end_to_end,
    is_depthwise,
    window_of,
)
from .._lowering.symbols import Symbols
from .._lowering.views import cast, copied, permuted, reshaped, sliced
from .._options import Options

aten = torch.ops.aten


class _Geometry(NamedTuple):
    """Each list has an item for each spatial dimension."""

    stride: list[int]
    padding: list[int]
    dilation: list[int]
    kernel_size: list[int]
    groups: int

    @property
    def margins(self) -> list[int]:
        """The padding of the convolution with flipped filters."""
        return [
            d * (k - 1) - p for p, d, k in zip(self.padding, self.dilation, self.kernel_size, strict=True)
        ]


def _geometry(given: dict[str, Any]) -> _Geometry | None:
    kernel_size = list(given["weight"].type.shape[2:])
    fields = [list(given[name]) for name in ("stride", "padding", "dilation")]
    fields = [field * len(kernel_size) if len(field) == 1 else field for field in fields]
    if not all(are_numbers(given["groups"], *field) for field in (*fields, kernel_size)):
        return None
    stride, padding, dilation = fields
    return _Geometry(stride, padding, dilation, kernel_size, given["groups"])


def _convolved(
    x: Node, filters: Node, bias: Node | None, how: _Geometry, result: TensorType, source: str
) -> Node:
    settings = how.stride, how.padding, how.dilation, False, [0] * len(how.stride), how.groups
    return Node(aten.convolution.default, (x, filters, bias, *settings), result, source=source)


def _copy_as(x: Node, result: TensorType) -> Node:
    return Node(aten.clone.default, (x,), result, source=x.source)


def _flipped(filters: Node, groups: int) -> Node:
    """With their positions reversed, and the inputs and the outputs of each group swapped."""
    inputs, outputs, *kernel_size = filters.type.shape
    grouped = reshaped(filters, (groups, inputs // groups, outputs, *kernel_size))
    swapped = permuted(grouped, [0, 2, 1, *range(3, grouped.type.rank)])
    if product(kernel_size) != 1:
        axes = list(range(3, swapped.type.rank))
        swapped = Node(
            aten.flip.default, (swapped, axes), filters.type.new(swapped.type.shape), source=filters.source
        )
    return reshaped(swapped, (groups * outputs, inputs // groups, *kernel_size))


def _folded(products: Node, bias: Node | None, how: _Geometry, result: TensorType, source: str) -> Node:
    window: Any = window_of(len(how.stride), *how[:4])
    call = Node(
        ir.fold, (products, bias, list(result.shape[2:]), *window, result.dtype), result, source=source
    )
    return contraction(call, ir.Fold(window), products, bias, replaces=aten.convolution.default)


def _transposed(
    x: Node, filters: Node, bias: Node | None, how: _Geometry, result: TensorType, source: str
) -> Node | None:
    rank, (inputs, outputs) = len(how.stride), filters.type.shape[:2]
    ones, zeros = [1] * rank, [0] * rank
    if how.groups > 1 or rank > 2:
        return None
    # Each input pixel's products with all filter positions. They are added up later, and so must not be
    # rounded.
    count = outputs * product(how.kernel_size)
    matrix = reshaped(
        permuted(cast(filters, torch.float32), [0, *range(2, 2 + rank), 1]), (inputs, count, *ones)
    )
    shape = (x.type.shape[0], count, *x.type.shape[2:])
    products = _convolved(
        cast(x, torch.float32),
        permuted(matrix, [1, 0, *range(2, 2 + rank)]),
        None,
        _Geometry(ones, zeros, ones, ones, 1),
        result.new(shape, channels_last_strides(shape), torch.float32),
        source,
    )
    return _folded(products, bias, how, result, source)


def _input_gradient(
    grad: Node, filters: Node, how: _Geometry, result: TensorType, source: str
) -> Node | None:
    if len(how.stride) == 3:
        return _gradient_of_volumes(grad, filters, how, result, source) if how.groups == 1 else None
    if max(how.stride) > 1 or min(how.margins) < 0:
        return _transposed(grad, filters, None, how, result, source)
    if not has_rows_end_to_end(result):
        return None
    flipped, flipped_how = _flipped(filters, how.groups), how._replace(padding=how.margins)
    call = Node(
        ir.input_gradient, (grad, flipped, how.margins, how.dilation, how.groups), result, source=source
    )
    window: Any = window_of(len(how.stride), *flipped_how[:4])
    operation = ir.Convolution(window, how.groups, is_gradient=any(how.margins))
    return contraction(call, operation, grad, flipped, None, replaces=aten.convolution_backward.default)


def _by_depth(volumes: Node) -> Node:
    """A channels-last image for each depth."""
    images, channels, depth, height, width = volumes.type.shape
    rows = copied(permuted(volumes, [0, 2, 3, 4, 1]))
    return permuted(reshaped(rows, (canonical(images * depth), height, width, channels)), [0, 3, 1, 2])


def _as_volumes(images: Node, result: TensorType) -> Node:
    """From channels-last images that hold the same pixels in the same order."""
    count, channels, *sizes = result.shape
    volumes = reshaped(permuted(images, [0, 2, 3, 1]), (count, *sizes, channels))
    return _copy_as(permuted(volumes, [0, 4, 1, 2, 3]), result)


def _gradient_of_volumes(grad: Node, filters: Node, how: _Geometry, result: TensorType, source: str) -> Node:
    """Each depth of the gradient gives a plane for each depth of the filters, and a fold adds those up."""
    (images, channels, size, height, width), (count, depth) = result.shape, grad.type.shape[1:3]
    planes, stacked = _by_depth(cast(grad, torch.float32)), how.kernel_size[0] * channels
    matrix = reshaped(
        permuted(cast(filters, torch.float32), [0, 2, 1, 3, 4]), (count, stacked, *how.kernel_size[1:])
    )
    shape = planes.type.shape[0], stacked, height, width
    kind = result.new(shape, channels_last_strides(shape), torch.float32)
    parts: Any = _input_gradient(planes, matrix, _planar(how), kind, source)
    # The fold sees each plane as one row of pixels.
    pixels = canonical(height * width)
    rows = permuted(reshaped(permuted(parts, [0, 2, 3, 1]), (images, depth, pixels, stacked)), [0, 3, 1, 2])
    along_depth = _Geometry(
        [how.stride[0], 1], [how.padding[0], 0], [how.dilation[0], 1], [how.kernel_size[0], 1], 1
    )
    shape = images, channels, size, pixels
    return _as_volumes(
        _folded(rows, None, along_depth, result.new(shape, channels_last_strides(shape)), source), result
    )


def _over_depths(x: Node, how: _Geometry, depth: Size) -> Node:
    """An image for each depth of the result, with the channels of each of a window's depths in turn."""
    (images, channels, size, height, width), margin = x.type.shape, how.padding[0]
    if margin:
        shape = images, channels, canonical(size + 2 * margin), height, width
        x = Node(
            aten.constant_pad_nd.default,
            (x, [0, 0, 0, 0, margin, margin], 0),
            x.type.new(shape),
            source=x.source,
        )
    span, shape = canonical((depth - 1) * how.stride[0] + 1), (images, channels, depth, height, width)
    starts = range(0, how.kernel_size[0] * how.dilation[0], how.dilation[0])
    parts = [
        permuted(sliced(x, 2, start, canonical(start + span), how.stride[0], shape=shape), [0, 2, 3, 4, 1])
        for start in starts
    ]
    joined = images, depth, height, width, channels * len(parts)
    whole = Node(aten.cat.default, (parts, 4), x.type.new(joined), source=x.source)
    return permuted(reshaped(whole, (canonical(images * depth), *joined[2:])), [0, 3, 1, 2])


def _planar(how: _Geometry) -> _Geometry:
    return _Geometry(how.stride[1:], how.padding[1:], how.dilation[1:], how.kernel_size[1:], 1)


def _in_three_dimensions(node: Node, how: _Geometry) -> Node:
    (x, filters, bias), (_, count, depth, height, width) = node.args[:3], node.type.shape
    planes = _over_depths(x, how, depth)
    matrix = reshaped(permuted(filters, [0, 2, 1, 3, 4]), (count, planes.type.shape[1], *how.kernel_size[1:]))
    shape = planes.type.shape[0], count, height, width
    made = _convolved(
        planes, matrix, bias, _planar(how), node.type.new(shape, channels_last_strides(shape)), node.source
    )
    return _as_volumes(made, node.type)


def _filter_gradient(grad: Node, x: Node, how: _Geometry, result: TensorType, source: str) -> Node | None:
    if len(how.stride) == 3:
        if how.groups > 1:
            return None
        count, depth = grad.type.shape[1:3]
        planes = _over_depths(x, how, depth)
        flat = result.new((count, planes.type.shape[1], *how.kernel_size[1:]))
        made: Any = _filter_gradient(_by_depth(grad), planes, _planar(how), flat, source)
        shape = count, how.kernel_size[0], result.shape[1], *how.kernel_size[1:]
        return _copy_as(permuted(reshaped(made, shape), [0, 2, 1, 3, 4]), result)
    window: Any = window_of(len(how.stride), *how[:4])
    call = Node(
        ir.filter_gradient, (grad, x, list(result.shape), *how[:3], how.groups), result, source=source
    )
    operation = ir.FilterGradient(window, how.groups)
    return contraction(call, operation, grad, x, replaces=aten.convolution_backward.default)


def _forward(node: Node, given: dict[str, Any], how: _Geometry) -> Node | None:
    if given["transposed"]:
        return _transposed(given["input"], given["weight"], given["bias"], how, node.type, node.source)
    return _in_three_dimensions(node, how) if len(how.stride) == 3 and how.groups == 1 else None


def _backward(node: Node, given: dict[str, Any], how: _Geometry, wanted: Sequence[int]) -> Any:
    grad, x, filters = given["grad_output"], given["input"], given["weight"]
    made: list[Node | None] = [None] * 3
    if 0 in wanted and given["transposed"]:
        made[0] = _convolved(grad, filters, None, how, node.type[0], node.source)
    elif 0 in wanted:
        made[0] = _input_gradient(grad, filters, how, node.type[0], node.source)
    if 1 in wanted:
        small, large = (x, grad) if given["transposed"] else (grad, x)
        made[1] = _filter_gradient(small, large, how, node.type[1], node.source)
    if 2 in wanted:
        others = [0, *range(2, grad.type.rank)]
        made[2] = Node(aten.sum.dim_IntList, (grad, others), node.type[2], source=node.source)
    return tuple(made) if all(made[at] for at in wanted) else None


def _rewritten(node: Node, graph: Graph, options: Options) -> Any:
    given, kinds = node.named_arguments(), [*tensors_in(node.type), *(x.type for x in node.operands)]
    how, dtype = _geometry(given), kinds[0].dtype
    if not how or dtype not in options.matmul_dtypes or not are_numbers(*given["weight"].type.shape):
        return None
    if not all(is_on_host(kind) and kind.dtype == dtype and graph.example(kind.numel) for kind in kinds):
        return None
    if node.op is aten.convolution.default:
        return _forward(node, given, how)
    picks = graph.picks(node)
    if picks is None or not all(given["output_mask"][at] for at in picks) or is_depthwise(given):
        return None
    return _backward(node, given, how, list(picks))


def rewrite_convolutions(graph: Graph, options: Options) -> Graph:
    # The backward comes first, since the gradient of a transposed convolution's input may be a 3-D
    # convolution.
    for op in () if graph.updates_in_place else (aten.convolution_backward.default, aten.convolution.default):
        if found := {node: made for node in graph.find(op) if (made := _rewritten(node, graph, options))}:
            symbols = Symbols(graph)
            found = {x: made for x, made in found.items() if can_allocate_results(x, graph, symbols)}
            # The input's gradient comes last, so that the kernel which reads it can be its epilogue.
            first = {x: [*filter(None, made[1:])] for x, made in found.items() if isinstance(made, tuple)}
            graph = graph.replace(found, before=first)
    return graph
