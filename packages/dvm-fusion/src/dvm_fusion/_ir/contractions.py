"""The steps that sum over a dimension or a window in blocks: matmul, convolution, pooling and attention.

Each `reference` defines what its step computes, from the operands in order. One that is absent is None.
The native core reads a step's fields by their names.
"""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.nn.functional import pad

from .quantization import Quantization, integer_matmul, quantized_matmul


class Packing(NamedTuple):
    """Weights in the order in which the micro-kernel reads them."""

    nr: int  # the columns of a panel
    kr: int  # the values of K that lie side by side for each column


def pack(weights: torch.Tensor, packing: Sequence[int], order: Sequence[int]) -> torch.Tensor:
    """Packs weights into a row for each panel. `order` lists the dimension of N, and then those of K."""
    (nr, kr), matrix = packing, weights.permute(*order).flatten(1)
    n, k = matrix.shape
    if n % nr or k % kr:
        matrix = pad(matrix, (0, -k % kr, 0, -n % nr))
    words = matrix.reshape(-1, nr, -(-k // kr), kr).transpose(1, 2)
    return words.clone(memory_format=torch.contiguous_format).flatten(1)


def unpack(
    packed: torch.Tensor, packing: Sequence[int], order: Sequence[int], shape: Sequence[int]
) -> torch.Tensor:
    (nr, kr), sizes = packing, [shape[dim] for dim in order]
    matrix = packed.view(len(packed), -1, nr, kr).transpose(1, 2).flatten(0, 1).flatten(1)
    ordered = matrix[: sizes[0], : math.prod(sizes[1:])].reshape(sizes)
    return ordered.movedim(tuple(range(len(order))), tuple(order))


MATRIX_ORDER = (1, 0)


def filter_order(rank: int) -> tuple[int, ...]:
    return 0, *range(2, rank), 1


class Matmul(NamedTuple):
    """Takes `a`, and then `b` and a bias for each result, which is alpha a b + beta bias.

    A `b` may be int8. With a `quantization` it holds codes, and its scales, zero points, offsets and groups
    follow the bias.

    If `a` is int8 or uint8, the results are int32, and each b's zero points come in the place of its bias.
    """

    alpha: float = 1
    beta: float = 1
    packing: Packing | None = None  # of each b
    quantization: Quantization | None = None  # likewise
    zero_point: int = 0  # of an integer a

    def reference(self, shapes: Sequence[torch.Size], a: torch.Tensor, *rest: Any) -> list[torch.Tensor]:
        if self.quantization:
            return [
                quantized_matmul(a, *rest[at : at + 6], *self.quantization) for at in range(0, len(rest), 6)
            ]
        results = []
        for shape, b, bias in zip(shapes, rest[::2], rest[1::2], strict=True):
            matrix = unpack(b, self.packing, MATRIX_ORDER, (a.size(-1), shape[-1])) if self.packing else b
            if a.is_floating_point():
                results.append(
                    self.alpha * (a @ matrix.to(a.dtype)) + (0 if bias is None else self.beta * bias)
                )
            else:
                results.append(integer_matmul(a, matrix, bias, self.zero_point))
        return results


def grouped_matmul(a: torch.Tensor, b: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """Stands in a graph for `GroupedMatmul`. It needs torch alone, so a test can hold it."""
    bounds = [0, *ends.tolist()]
    groups = list(map(slice, bounds, bounds[1:]))
    if b.dim() == 2:
        return torch.stack([a[:, group] @ b[group] for group in groups])
    parts = [a[group] @ matrix for group, matrix in zip(groups, b, strict=True)]
    return torch.cat([*parts, a.new_zeros(len(a) - bounds[-1], b.size(2))])


class GroupedMatmul(NamedTuple):
    """Takes `a`, `b` and the end of each group.

    If `b` has a matrix for each group, the groups are rows of `a`, and later rows give zeros. Otherwise
    they are parts of K, and the result has a matrix for each.
    """

    def reference(self, _: Sequence[torch.Size], *operands: Any) -> list[torch.Tensor]:
        return [grouped_matmul(*operands)]


class Window(NamedTuple):
    """Each field is for the rows, and then the columns. An image of one dimension has a single row.

    The padding is that before the image. The one after it follows from the result's size.
    """

    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]
    kernel_size: tuple[int, int]

    def views(self, x: torch.Tensor, outputs: Sequence[int], outside: float) -> Iterator[torch.Tensor]:
        """Yields, for each filter position, the input pixel that each output pixel has there."""
        (stride_y, stride_x), (top, left) = self.stride, self.padding
        axes = zip(outputs, self.stride, self.dilation, self.kernel_size, strict=True)
        bottom, right = (count * stride + dilation * size for count, stride, dilation, size in axes)
        x = pad(x, (left, right, top, bottom), value=outside)
        for row, column in itertools.product(*map(range, self.kernel_size)):
            seen = x[..., row * self.dilation[0] :: stride_y, column * self.dilation[1] :: stride_x]
            yield seen[..., : outputs[0], : outputs[1]]


def input_gradient(
    grad: torch.Tensor, flipped: torch.Tensor, margins: Sequence[int], dilation: Sequence[int], groups: int
) -> torch.Tensor:
    """Stands in a graph for a gradient's `Convolution`. It needs torch alone, so a test can hold it."""
    axes = range(2, flipped.dim())
    filters = flipped.flip([*axes]).unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    padding = [dilation[d - 2] * (flipped.size(d) - 1) - margins[d - 2] for d in axes]
    return torch.convolution(grad, filters, None, [1], padding, dilation, True, [0], groups)


class Convolution(NamedTuple):
    """Takes the images, the filters and a bias. The kernel size may be 0 unless the filters are packed.

    Images of int8 or uint8 take int8 filters, with zero points in the place of the bias, and give int32.
    With the float32 filters of a depthwise convolution, they are dequantized as they are read instead.
    """

    window: Window
    groups: int = 1
    packing: Packing | None = None  # of the filters
    zero_point: int = 0  # of integer images
    scale: float = 1  # of those, if they are dequantized
    # The gradient of another convolution's input. Its padding stands for terms that the sum does not have,
    # and so the step computes it only if the filters are finite: zero times an infinity is NaN.
    is_gradient: bool = False

    def reference(self, shapes: Sequence[torch.Size], *operands: Any) -> list[torch.Tensor]:
        (shape,), (x, filters, bias) = shapes, operands
        if self.packing:
            filters = unpack(
                filters, self.packing, filter_order(4), (shape[1], x.size(1), *self.window.kernel_size)
            )
        if filters.is_floating_point() and not x.is_floating_point():
            x = (x.to(filters.dtype) - self.zero_point) * self.scale
        elif not x.is_floating_point():
            shift = 0 if bias is None else bias.view(-1, *[1] * (filters.dim() - 1))
            x, filters, bias = x.double() - self.zero_point, filters.double() - shift, None
        x, outputs = (x, shape[2:]) if x.dim() == 4 else (x.unsqueeze(2), (1, shape[2]))
        window = self.window._replace(
            kernel_size=(filters.size(2) if filters.dim() == 4 else 1, filters.size(-1))
        )
        windows = torch.stack(list(window.views(x, outputs, 0)), 2).unflatten(1, (self.groups, -1))
        y = torch.einsum("ngctyx,goct->ngoyx", windows, filters.flatten(2).unflatten(0, (self.groups, -1)))
        return [(y.flatten(1, 2) + (0 if bias is None else bias[:, None, None])).reshape(shape)]


def fold(
    values: torch.Tensor,
    bias: torch.Tensor | None,
    sizes: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    kernel_size: Sequence[int],
    dtype: torch.dtype,
) -> torch.Tensor:
    """Stands in a graph for `Fold`. It needs torch alone, so a test can hold it."""
    planes = (values if values.dim() == 4 else values.unsqueeze(2)).unflatten(1, (*kernel_size, -1))
    (rows, columns), (height, width) = planes.shape[-2:], (1, *sizes)[-2:]
    axes = zip((rows, columns), (height, width), stride, padding, dilation, kernel_size, strict=True)
    whole = planes.new_zeros(
        len(planes), planes.size(3), *(n * s + size + p + d * k for n, size, s, p, d, k in axes)
    )
    for y in range(kernel_size[0]):
        for x in range(kernel_size[1]):
            covered = whole[..., y * dilation[0] :: stride[0], x * dilation[1] :: stride[1]]
            covered[..., :rows, :columns] += planes[:, y, x]
    result: torch.Tensor = whole[..., padding[0] :, padding[1] :][..., :height, :width]
    result = result if bias is None else result + bias[:, None, None]
    return result.reshape(*result.shape[:2], *sizes).to(
        values.dtype if values.dtype == torch.float64 else dtype
    )


class Fold(NamedTuple):
    """Adds each window's values to the pixels that it covers, and a bias. The windows slide over the result.

    The values are float32 and channels-last. A window has all the channels of one filter position after
    another.
    """

    window: Window

    def reference(self, shapes: Sequence[torch.Size], values: Any, bias: Any) -> list[torch.Tensor]:
        return [fold(values, bias, shapes[0][2:], *self.window, values.dtype)]


def filter_gradient(
    grad: torch.Tensor,
    x: torch.Tensor,
    shape: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> torch.Tensor:
    """Stands in a graph for `FilterGradient`. It needs torch alone, so a test can hold it."""
    settings = stride, padding, dilation, False, [0], groups, [False, True, False]
    made: torch.Tensor = torch.ops.aten.convolution_backward(grad, x, x.new_zeros(shape), None, *settings)[1]
    return made


class FilterGradient(NamedTuple):
    """Takes the gradient of a convolution's result, and its images. Gives the gradient of its filters."""

    window: Window
    groups: int = 1

    def reference(self, shapes: Sequence[torch.Size], grad: Any, x: Any) -> list[torch.Tensor]:
        def forward(filters: torch.Tensor) -> torch.Tensor:
            return Convolution(self.window, self.groups).reference([grad.shape], x, filters, None)[0]

        return list(torch.func.vjp(forward, x.new_zeros(shapes[0]))[1](grad))


class DepthwiseBackward(NamedTuple):
    """Of a convolution with one filter for each channel. The window's kernel size may be 0.

    Takes the result's gradient, the images and the filters. Gives the gradients of those two and of a bias.
    """

    window: Window

    def reference(self, _: Sequence[torch.Size], grad: Any, x: Any, filters: Any) -> list[torch.Tensor]:
        forward, bias = Convolution(self.window, x.size(1)).reference, x.new_zeros(x.size(1))
        return list(torch.func.vjp(lambda *args: forward([grad.shape], *args)[0], x, filters, bias)[1](grad))


class Pooling(NamedTuple):
    """Takes the images. The result's shape says whether a last window hangs over the padding."""

    window: Window
    averages: bool = False
    counts_padding: bool = False
    divisor: int = 0  # 0: the number of pixels that count
    zero_point: int = 0  # of integer images, which are dequantized as they are read
    scale: float = 1  # likewise

    def reference(self, shapes: Sequence[torch.Size], x: torch.Tensor) -> list[torch.Tensor]:
        x = x if x.is_floating_point() else (x.double() - self.zero_point) * self.scale
        window, outputs, ones = self.window, shapes[0][2:], x.new_ones(x.shape[2:])
        if not self.averages:
            return [torch.stack(list(window.views(x, outputs, -math.inf))).amax(0)]
        top, left = window.padding
        counted = pad(ones, (left, left, top, top), value=self.counts_padding)
        counts = sum(window._replace(padding=(0, 0)).views(counted, outputs, 0))
        return [torch.stack(list(window.views(x, outputs, 0))).sum(0) / (self.divisor or counts)]


class AverageBackward(NamedTuple):
    """Takes the gradient of the result of a pooling that averages. Gives that of its images."""

    window: Window
    counts_padding: bool = False
    divisor: int = 0

    def reference(self, shapes: Sequence[torch.Size], grad: torch.Tensor) -> list[torch.Tensor]:
        forward = Pooling(self.window, True, self.counts_padding, self.divisor).reference
        return list(torch.func.vjp(lambda x: forward([grad.shape], x)[0], grad.new_zeros(shapes[0]))[1](grad))


class AdaptiveAverage(NamedTuple):
    """Takes the images, and averages them to the result's shape over windows that may differ in size."""

    def reference(self, shapes: Sequence[torch.Size], x: torch.Tensor) -> list[torch.Tensor]:
        return [torch.ops.aten._adaptive_avg_pool2d(x, shapes[0][2:])]


class Interpolation(NamedTuple):
    """Takes the images, and resizes them to the result's shape as `torch.nn.functional.interpolate` does."""

    is_cubic: bool
    aligns_corners: bool
    scales: tuple[float, float]  # for the rows and the columns; 0 where it follows from the sizes

    def reference(self, shapes: Sequence[torch.Size], x: torch.Tensor) -> list[torch.Tensor]:
        name = "linear1d" if x.dim() == 3 else "bicubic2d" if self.is_cubic else "bilinear2d"
        scales = [scale or None for scale in self.scales[4 - x.dim() :]]
        return [getattr(torch.ops.aten, f"upsample_{name}")(x, shapes[0][2:], self.aligns_corners, *scales)]


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    bias: torch.Tensor | None,
    keep: torch.Tensor | None,
    scale: float,
    fill: float,
    zeroes_hidden_rows: bool,
) -> torch.Tensor:
    """Stands in a graph for attention that was written out. It needs torch alone, so a test can hold it."""
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) if x.dim() == 4 else x for x in (k, v))
    scores = q @ k.mT * scale
    scores = scores if bias is None else scores + bias
    scores = scores if keep is None else scores.where(keep, fill)
    weights = torch.ops.aten._safe_softmax(scores, -1) if zeroes_hidden_rows else scores.softmax(-1)
    return weights.to(v.dtype) @ v


MOD_POINTS = 8192  # the most scores that a kernel of flex attention gets at a time
LONGEST_FLEX = 1 << 28


class Attention(NamedTuple):
    """Takes q, k, v, a bias and a boolean mask of the scores to keep. Gives the result and the log-sum-exp.

    A group of query heads may share a head of keys and values.

    With `blocks` it is torch's `flex_attention`, which defines it. Four more operands are then a block mask's
    `kv_num_blocks`, `kv_indices`, `full_kv_num_blocks` and `full_kv_indices`.
    """

    scale: float | None  # None: 1 / sqrt(head size)
    fill: float = -math.inf  # for a score that is not kept
    is_causal: bool = False
    zeroes_hidden_rows: bool = True  # where all scores are minus infinity; the result is NaN otherwise
    blocks: tuple[int, ...] = ()  # the queries and the keys in each

    def reference(self, _: Sequence[torch.Size], *operands: Any) -> list[torch.Tensor]:
        q, k, v, bias, keep = operands
        k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) if x.dim() == 4 else x for x in (k, v))
        scores = q @ k.mT * (q.size(-1) ** -0.5 if self.scale is None else self.scale) + (
            0 if bias is None else bias
        )
        scores = scores if keep is None else scores.where(keep, self.fill)
        if self.is_causal:
            scores = scores.where(scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril(), -math.inf)
        log_sums = scores.logsumexp(-1, keepdim=True)
        is_zeroed = log_sums.isneginf() & self.zeroes_hidden_rows
        return [scores.softmax(-1).where(~is_zeroed, 0) @ v, log_sums.where(~is_zeroed, 0)[..., 0]]


class AttentionBackward(NamedTuple):
    """Takes q, k, v, a bias, the result, its log-sum-exp and its gradient. Gives those of q, k and v."""

    scale: float | None
    is_causal: bool = False

    def reference(self, shapes: Sequence[torch.Size], *operands: Any) -> list[torch.Tensor]:
        *inputs, bias, _, _, grad = operands
        forward = Attention(self.scale, is_causal=self.is_causal).reference
        return list(torch.func.vjp(lambda *qkv: forward(shapes, *qkv, bias, None)[0], *inputs)[1](grad))


Operation: TypeAlias = (
    Matmul
    | GroupedMatmul
    | Convolution
    | Fold
    | FilterGradient
    | DepthwiseBackward
    | Pooling
    | AverageBackward
    | AdaptiveAverage
    | Interpolation
    | Attention
    | AttentionBackward
)


def name_of(operation: Operation) -> str:
    return re.sub(r"\B([A-Z])", r"_\1", type(operation).__name__).lower()


def result_count(operation: Operation) -> int:
    return {Attention: 2, AttentionBackward: 3, DepthwiseBackward: 3}.get(type(operation), 1)
