"""Finding attention that was written out as matmuls and a softmax."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from .._ir import contractions as ir
from .._ir.graph import Graph, Node, is_on_host
from .._ir.sizes import Shape
from .._lowering.contractions import contraction
from .._lowering.views import regrouped, transposed
from .._options import Options

aten = torch.ops.aten
VIEWS = (aten.view.default, aten._unsafe_view.default, aten.reshape.default)
RESHAPES = (*VIEWS, aten.expand.default)
_PRODUCTS = (aten.bmm.default, aten.mm.default)
_SOFTMAXES = (aten._softmax.default, aten._safe_softmax.default)
_SCALINGS = (aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar)
_LONGEST_CHAIN = 12


def _keeps_matrices(node: Node) -> bool:
    """Whether it passes its operand on, with at most the batch reshaped."""
    if node.op not in (*RESHAPES, aten.clone.default, aten.alias.default, aten.detach.default):
        return False
    new, old = node.type, node.args[0].type
    return bool((new.numel, *new.shape[-2:]) == (old.numel, *old.shape[-2:]))


def _is_cast(node: Node, dtype: torch.dtype) -> bool:
    is_copy = node.op is aten._to_copy.default and node.type.is_cpu and node.args[0].type.is_cpu
    return is_copy and node.type.dtype in (dtype, torch.float32)


def _number(value: Any) -> float | None:
    """The value of a number, or of a constant 0-dim tensor that holds one exactly."""
    if isinstance(value, Node) and value.op in (aten.scalar_tensor.default, aten.full.default):
        number = _number(value.args[value.op is aten.full.default])
        return (
            number
            if not value.type.rank and (value.type.dtype == torch.float32 or number == -math.inf)
            else None
        )
    return float(value) if type(value) in (int, float) else None


@dataclass
class _Scores:
    """What happens to the product of queries and keys before the softmax."""

    shape: Shape
    product: Node
    scale: float = 1
    bias: Node | None = None
    mask: Node | None = None
    mask_hides: bool = False
    fill: float = -math.inf


def _scores(graph: Graph, node: Any, dtype: torch.dtype, steps_left: int = _LONGEST_CHAIN) -> _Scores | None:
    """Matches a product that is scaled, then biased, then masked. A scale may also come after a mask."""
    if not isinstance(node, Node) or not graph.only_user(node) or not steps_left:
        return None
    if not is_on_host(kind := node.type) or kind.dtype not in (dtype, torch.float32):
        return None
    if node.function in _PRODUCTS:
        return _Scores(kind.shape, node) if kind.dtype == dtype else None
    if node.function is aten.baddbmm.default and isinstance(node.operation, ir.Matmul):
        fits = kind.dtype == dtype and node.operation.beta == 1 and math.isfinite(node.operation.alpha)
        return _Scores(kind.shape, node, node.operation.alpha, node.args[2]) if fits else None

    def of(operand: Any) -> _Scores | None:
        """Masks are applied in one shape, and broadcast to it."""
        found = _scores(graph, operand, dtype, steps_left - 1)
        if (
            not found
            or operand.type.shape != kind.shape
            or ((found.bias or found.mask) and found.shape != kind.shape)
        ):
            return None
        found.shape = kind.shape
        return found

    args = node.args
    if _keeps_matrices(node) or _is_cast(node, dtype):
        found = _scores(graph, args[0], dtype, steps_left - 1)
        if found and not (found.bias or found.mask):
            found.shape = kind.shape
        return found
    if node.op in _SCALINGS and (number := _number(args[1])) and (found := of(args[0])) and not found.bias:
        factor = 1 / number if node.op in _SCALINGS[2:] else number
        found.scale, found.fill = found.scale * factor, found.fill * factor if found.mask else found.fill
        return found if math.isfinite(factor) else None
    if node.op is aten.add.Tensor and not node.kwargs:
        for scores, bias in (args, args[::-1]):
            is_bias = isinstance(bias, Node) and getattr(bias.type, "dtype", None) in (dtype, torch.float32)
            if is_bias and (found := of(scores)) and not (found.bias or found.mask):
                found.bias = bias
                return found
    choices = []
    if node.op in (aten.masked_fill.Scalar, aten.masked_fill.Tensor):
        choices = [(args[0], args[1], args[2], True)]
    elif node.op is aten.where.self:
        choices = [(args[1], args[0], args[2], False), (args[2], args[0], args[1], True)]
    for scores, mask, other, hides in choices:
        if (fill := _number(other)) is not None and (found := of(scores)) and not found.mask:
            found.mask, found.mask_hides, found.fill = mask, hides, fill
            return found if mask.type.dtype == torch.bool else None
    return None


def _with_batch(node: Node, batch: Shape) -> Node:
    """The tensor as it was before matmul flattened its batch, which may have taken a copy."""
    shape, best, source = (*batch, *node.type.shape[-2:]), None, node
    while True:
        best = source if source.type.shape == shape else best
        if not _keeps_matrices(source):
            return best or regrouped(node, batch, 2)
        source = source.args[0]


def _as_attention(graph: Graph, last: Node) -> Node | None:
    """The attention that ends in this product of weights and values, with the batch that its scores had."""
    (weights, values), result = last.args[:2], last.type
    while graph.only_user(weights) and (_keeps_matrices(weights) or _is_cast(weights, result.dtype)):
        weights = weights.args[0]
    if weights.op not in _SOFTMAXES or not graph.only_user(weights) or last.args[0] is values:
        return None
    scores = (
        _scores(graph, weights.args[0], result.dtype)
        if weights.args[1] in (-1, weights.type.rank - 1)
        else None
    )
    if not scores or len(scores.shape) > 4 or weights.type.dtype not in (result.dtype, torch.float32):
        return None
    # Batches of flat matrices can be split again only if they were joined from equal ones.
    if scores.product.type.shape[:-2] != result.shape[:-2]:
        return None
    batch, keep = scores.shape[:-2], scores.mask
    q, k, v = (_with_batch(each, batch) for each in (*scores.product.args[:2], values))
    if keep and scores.mask_hides:
        keep = Node(aten.logical_not.default, (keep,), keep.type.new(keep.type.shape), source=last.source)
    operands, zeroes_hidden_rows = (
        (q, transposed(k), v, scores.bias, keep),
        weights.op is aten._safe_softmax.default,
    )
    kind = result.new([*batch, *result.shape[-2:]])
    call = Node(
        ir.attention, (*operands, scores.scale, scores.fill, zeroes_hidden_rows), kind, source=last.source
    )
    return contraction(call, ir.Attention(scores.scale, scores.fill, False, zeroes_hidden_rows), *operands)


def find_attention(graph: Graph, options: Options) -> Graph:
    if not graph.find(*_SOFTMAXES) or graph.updates_in_place:
        return graph
    replacements = {}
    for last in graph.find(ir.Matmul, *_PRODUCTS):
        fits = (
            last.function in _PRODUCTS and is_on_host(last.type) and last.type.dtype in options.matmul_dtypes
        )
        if fits and (made := _as_attention(graph, last)):
            replacements[last] = regrouped(made, last.type.shape[:-2], 2)
            restoring = (u for u in graph.users[last] if u.op in RESHAPES and u.type.shape == made.type.shape)
            replacements.update(dict.fromkeys(restoring, made))
    return graph.replace(replacements)
