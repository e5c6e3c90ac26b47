"""The steps that sum over a dimension or a window in blocks: matmul, convolution, pooling and attention.

Each `reference` defines what its step computes, from the operands in order. One that is absent is None.
`settings` are the numbers that the native core takes.
"""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.nn.functional import pad


class Packing(NamedTuple):
    """Weights in the order in which the micro-kernel reads them."""

    panel: int  # so many outputs lie side by side
    terms: int  # and so many terms of each


def pack(weights: torch.Tensor, packing: Sequence[int], order: Sequence[int]) -> torch.Tensor:
    """A row for each panel. `order` lists the dimension of the outputs, and then those of the terms."""
    (panel, terms), matrix = packing, weights.permute(*order).flatten(1)
    outputs, depth = matrix.shape
    if outputs % panel or depth % terms:
        matrix = pad(matrix, (0, -depth % terms, 0, -outputs % panel))
    words = matrix.reshape(-1, panel, -(-depth // terms), terms).transpose(1, 2)
    return words.clone(memory_format=torch.contiguous_format).flatten(1)


def unpack(
    packed: torch.Tensor, packing: Sequence[int], order: Sequence[int], shape: Sequence[int]
) -> torch.Tensor:
    (panel, terms), sizes = packing, [shape[dim] for dim in order]
    matrix = packed.view(len(packed), -1, panel, terms).transpose(1, 2).flatten(0, 1).flatten(1)
    ordered = matrix[: sizes[0], : math.prod(sizes[1:])].reshape(sizes)
    return ordered.movedim(tuple(range(len(order))), tuple(order))


def widened(weights: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Stands in a graph for the cast of int8 weights, which a matmul does as it reads."""
    return weights.to(dtype)


MATRIX_ORDER = (1, 0)
# Torch's library is faster where the depth is less than this, or both sides of the result are.
SHORTEST_MATMUL = 32


def filter_order(rank: int) -> tuple[int, ...]:
    return 0, *range(2, rank), 1


class Matmul(NamedTuple):
    """Takes `a`, and then `b` and a bias for each result, which is alpha a b + beta bias.

    A `b` may be int8.
    """

    alpha: float = 1
    beta: float = 1
    packing: Packing | None = None  # of each b

    @property
    def settings(self) -> tuple[float, ...]:
        return self.alpha, self.beta, bool(self.packing)

    def reference(self, shapes: Sequence[torch.Size], a: torch.Tensor, *rest: Any) -> list[torch.Tensor]:
        results = []
        for shape, b, bias in zip(shapes, rest[::2], rest[1::2], strict=True):
            matrix = unpack(b, self.packing, MATRIX_ORDER, (a.size(-1), shape[-1])) if self.packing else b
            results.append(self.alpha * (a @ matrix.to(a.dtype)) + (0 if bias is None else self.beta * bias))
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
    they are parts of the depth, and the result has a matrix for each.
    """

    @property
    def settings(self) -> tuple[float, ...]:
        return ()

    def reference(self, _: Sequence[torch.Size], *operands: Any) -> list[torch.Tensor]:
        return [grouped_matmul(*operands)]


class Window(NamedTuple):
    """Each field is for the rows, and then the columns. An image of one dimension has a single row.

    The padding is that before the image. The one after it follows from the number of places.
    """

    steps: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]
    taps: tuple[int, int]

    def views(self, x: torch.Tensor, places: Sequence[int], outside: float) -> Iterator[torch.Tensor]:
        """What each tap sees at all the places."""
        (down, along), (top, left) = self.steps, self.padding
        axes = zip(places, self.steps, self.dilation, self.taps, strict=True)
        bottom, right = (count * step + dilation * taps for count, step, dilation, taps in axes)
        x = pad(x, (left, right, top, bottom), value=outside)
        for row, column in itertools.product(*map(range, self.taps)):
            seen = x[..., row * self.dilation[0] :: down, column * self.dilation[1] :: along]
            yield seen[..., : places[0], : places[1]]


def zero_padded(x: torch.Tensor, widths: Sequence[int]) -> torch.Tensor:
    """Stands in a graph for the padding that a convolution does as it reads."""
    return pad(x, tuple(widths))


class Convolution(NamedTuple):
    """Takes the images, the filters and a bias. Unless those are packed, the window's taps may be 0."""

    window: Window
    groups: int = 1
    packing: Packing | None = None  # of the filters

    @property
    def settings(self) -> tuple[float, ...]:
        return *itertools.chain(*self.window), self.groups, bool(self.packing)

    def reference(self, shapes: Sequence[torch.Size], *operands: Any) -> list[torch.Tensor]:
        (shape,), (x, filters, bias) = shapes, operands
        if self.packing:
            filters = unpack(filters, self.packing, filter_order(4), (shape[1], x.size(1), *self.window.taps))
        x, places = (x, shape[2:]) if x.dim() == 4 else (x.unsqueeze(2), (1, shape[2]))
        window = self.window._replace(taps=(filters.size(2) if filters.dim() == 4 else 1, filters.size(-1)))
        taps = torch.stack(list(window.views(x, places, 0)), 2).unflatten(1, (self.groups, -1))
        y = torch.einsum("ngctyx,goct->ngoyx", taps, filters.flatten(2).unflatten(0, (self.groups, -1)))
        return [(y.flatten(1, 2) + (0 if bias is None else bias[:, None, None])).reshape(shape)]


class DepthwiseBackward(NamedTuple):
    """Of a convolution with one filter for each channel. The window's taps may be 0.

    Takes the result's gradient, the images and the filters. Gives the gradients of those two and of a bias.
    """

    window: Window

    @property
    def settings(self) -> tuple[float, ...]:
        return tuple(itertools.chain(*self.window))

    def reference(self, _: Sequence[torch.Size], grad: Any, x: Any, filters: Any) -> list[torch.Tensor]:
        forward, bias = Convolution(self.window, x.size(1)).reference, x.new_zeros(x.size(1))
        return list(torch.func.vjp(lambda *args: forward([grad.shape], *args)[0], x, filters, bias)[1](grad))


class Pooling(NamedTuple):
    """Takes the images. The result's shape says whether a last window hangs over the padding."""

    window: Window
    averages: bool = False
    counts_padding: bool = False
    divisor: int = 0  # 0: the number of taps that count

    @property
    def settings(self) -> tuple[float, ...]:
        return *itertools.chain(*self.window), self.averages, self.counts_padding, self.divisor

    def reference(self, shapes: Sequence[torch.Size], x: torch.Tensor) -> list[torch.Tensor]:
        window, places, ones = self.window, shapes[0][2:], x.new_ones(x.shape[2:])
        if not self.averages:
            return [torch.stack(list(window.views(x, places, -math.inf))).amax(0)]
        top, left = window.padding
        counted = pad(ones, (left, left, top, top), value=self.counts_padding)
        counts = sum(window._replace(padding=(0, 0)).views(counted, places, 0))
        return [torch.stack(list(window.views(x, places, 0))).sum(0) / (self.divisor or counts)]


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

    scale: float
    fill: float = -math.inf  # for a score that is not kept
    is_causal: bool = False
    zeroes_hidden_rows: bool = True  # where all scores are minus infinity; the result is NaN otherwise
    blocks: tuple[int, ...] = ()  # the queries and the keys in each

    @property
    def settings(self) -> tuple[float, ...]:
        return *self[:4], *self.blocks

    def reference(self, _: Sequence[torch.Size], *operands: Any) -> list[torch.Tensor]:
        q, k, v, bias, keep = operands
        k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) if x.dim() == 4 else x for x in (k, v))
        scores = q @ k.mT * self.scale + (0 if bias is None else bias)
        scores = scores if keep is None else scores.where(keep, self.fill)
        if self.is_causal:
            scores = scores.where(scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril(), -math.inf)
        log_sums = scores.logsumexp(-1, keepdim=True)
        is_zeroed = log_sums.isneginf() & self.zeroes_hidden_rows
        return [scores.softmax(-1).where(~is_zeroed, 0) @ v, log_sums.where(~is_zeroed, 0)[..., 0]]


class AttentionBackward(NamedTuple):
    """Takes q, k, v, a bias, the result, its log-sum-exp and its gradient. Gives those of q, k and v."""

    scale: float
    is_causal: bool = False

    @property
    def settings(self) -> tuple[float, ...]:
        return tuple(self)

    def reference(self, shapes: Sequence[torch.Size], *operands: Any) -> list[torch.Tensor]:
        *inputs, bias, _, _, grad = operands
        forward = Attention(self.scale, is_causal=self.is_causal).reference
        return list(torch.func.vjp(lambda *qkv: forward(shapes, *qkv, bias, None)[0], *inputs)[1](grad))


# A contraction reads through these. They are called only if something else needs their result.
READ_THROUGH = (unpack, widened, zero_padded)

Operation: TypeAlias = (
    Matmul | GroupedMatmul | Convolution | DepthwiseBackward | Pooling | Attention | AttentionBackward
)


def name_of(operation: Operation) -> str:
    return re.sub(r"\B([A-Z])", r"_\1", type(operation).__name__).lower()
