"""Finding attention that was written out, and dropping the copies around attention of either kind."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from .._ir.contractions import attention
from .._options import Options
from .._torch import is_strided, statically_known_true
from .contractions import FLASH_ATTENTION, find_contraction
from .editing import empty_like, erase_unused, insert, retrace, updates_in_place
from .support import traced

aten = torch.ops.aten
_PRODUCTS = (aten.bmm.default, aten.mm.default)
_SOFTMAXES = (aten._softmax.default, aten._safe_softmax.default)
_VIEWS = (aten.view.default, aten._unsafe_view.default, aten.reshape.default)
_RESHAPES = (*_VIEWS, aten.expand.default)
_SCALINGS = (aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar)
_LONGEST_CHAIN = 12


def _is_same(a: Any, b: Any) -> bool:
    return len(a) == len(b) and all(statically_known_true(x == y) for x, y in zip(a, b, strict=True))


def _source(node: fx.Node) -> fx.Node:
    return node.all_input_nodes[0]


def _keeps_matrices(node: fx.Node) -> bool:
    """Whether it passes its operand on, with at most the batch reshaped."""
    if node.target not in (*_RESHAPES, aten.clone.default, aten.alias.default, aten.detach.default):
        return False
    new, old = traced(node), traced(_source(node))
    return _is_same([new.numel(), *new.shape[-2:]], [old.numel(), *old.shape[-2:]])


def _number(value: Any) -> float | None:
    if isinstance(value, fx.Node) and value.target in (aten.scalar_tensor.default, aten.full.default):
        number = _number(value.args[value.target is aten.full.default])
        is_exact = number is not None and not traced(value).dim() and traced(value).dtype == torch.float32
        return number if is_exact or (number == -math.inf and not traced(value).dim()) else None
    return float(value) if type(value) in (int, float) else None


@dataclass
class _Scores:
    """What happens to the product of queries and keys before the softmax."""

    shape: torch.Size
    product: fx.Node
    scale: float = 1
    bias: fx.Node | None = None
    mask: fx.Node | None = None
    mask_hides: bool = False
    fill: float = -math.inf


def _is_cast(node: fx.Node, dtype: torch.dtype) -> bool:
    is_copy = node.target is aten._to_copy.default and traced(node).is_cpu and traced(_source(node)).is_cpu
    return is_copy and traced(node).dtype in (dtype, torch.float32)


def _scores(node: Any, dtype: torch.dtype, steps_left: int = _LONGEST_CHAIN) -> _Scores | None:
    """They are scaled, then biased, then masked. A scale may also come after a mask."""
    if not isinstance(node, fx.Node) or len(node.users) != 1 or not steps_left:
        return None
    if not is_strided(value := node.meta.get("val")) or value.dtype not in (dtype, torch.float32):
        return None
    if node.target in _PRODUCTS:
        return _Scores(value.shape, node) if value.dtype == dtype else None

    def of(operand: Any) -> _Scores | None:
        """Masks are applied in one shape, and broadcast to it."""
        found = _scores(operand, dtype, steps_left - 1)
        if not found or not _is_same(traced(operand).shape, value.shape):
            return None
        if (found.bias or found.mask) and not _is_same(found.shape, value.shape):
            return None
        found.shape = value.shape
        return found

    args: Any = node.args
    if _keeps_matrices(node) or _is_cast(node, dtype):
        found = _scores(args[0], dtype, steps_left - 1)
        if found and not (found.bias or found.mask):
            found.shape = value.shape
        return found
    if (
        node.target in _SCALINGS
        and (number := _number(args[1]))
        and (found := of(args[0]))
        and not found.bias
    ):
        factor = 1 / number if node.target in _SCALINGS[2:] else number
        found.scale, found.fill = found.scale * factor, found.fill * factor if found.mask else found.fill
        return found if math.isfinite(factor) else None
    if node.target is aten.add.Tensor and not node.kwargs:
        for scores, bias in (args, args[::-1]):
            is_bias = isinstance(bias, fx.Node) and getattr(traced(bias), "dtype", None) in (
                dtype,
                torch.float32,
            )
            if is_bias and (found := of(scores)) and not (found.bias or found.mask):
                found.bias = bias
                return found
    choices = []
    if node.target in (aten.masked_fill.Scalar, aten.masked_fill.Tensor):
        choices = [(args[0], args[1], args[2], True)]
    elif node.target is aten.where.self:
        choices = [(args[1], args[0], args[2], False), (args[2], args[0], args[1], True)]
    for scores, mask, other, hides in choices:
        if (fill := _number(other)) is not None and (found := of(scores)) and not found.mask:
            found.mask, found.mask_hides = mask, hides
            found.fill = fill
            return found if traced(mask).dtype == torch.bool else None
    return None


def _in_shape(node: fx.Node, batch: Any, user: fx.Node) -> fx.Node:
    """Matmul flattened the batch, by a copy if need be. This gives the tensor as it was before."""
    shape, best, source = [*batch, *traced(node).shape[-2:]], None, node
    while True:
        best = source if _is_same(traced(source).shape, shape) else best
        if not _keeps_matrices(source):
            return best or insert(user, aten.view.default, node, shape)
        source = _source(source)


def _transposed(node: fx.Node, user: fx.Node) -> fx.Node:
    rank, dims = traced(node).dim(), node.args[1:]
    is_undone = node.target is aten.transpose.int and {dim % rank for dim in dims} == {rank - 2, rank - 1}
    return _source(node) if is_undone else insert(user, aten.transpose.int, node, -2, -1)


def _replace_written(last: fx.Node, options: Options) -> None:
    weights, values = last.all_input_nodes[0], last.all_input_nodes[-1]
    result = last.meta.get("val")
    if not is_strided(result) or not result.is_cpu or result.dtype not in options.matmul_dtypes:
        return
    while len(weights.users) == 1 and (_keeps_matrices(weights) or _is_cast(weights, result.dtype)):
        weights = _source(weights)
    if weights.target not in _SOFTMAXES or len(weights.users) != 1 or last.args[0] is last.args[1]:
        return
    rank = traced(weights).dim()
    scores = _scores(weights.args[0], result.dtype) if weights.args[1] in (-1, rank - 1) else None
    if not scores or len(scores.shape) > 4 or traced(weights).dtype not in (result.dtype, torch.float32):
        return
    # Batches of flat matrices can be split again only if they were joined from equal ones.
    if not _is_same(traced(scores.product).shape[:-2], result.shape[:-2]):
        return
    batch, (queries, keys) = scores.shape[:-2], scores.product.args
    q, k, v = (_in_shape(each, batch, last) for each in (queries, keys, values))  # type: ignore[arg-type]
    keep = insert(last, aten.logical_not.default, scores.mask) if scores.mask_hides else scores.mask
    settings = scores.scale, scores.fill, weights.target is aten._safe_softmax.default
    with result.fake_mode:  # type: ignore[attr-defined]
        example = result.new_empty([*batch, *result.shape[-2:]])
    node = insert(last, attention, q, _transposed(k, last), v, scores.bias, keep, *settings, example=example)
    for user in list(last.users):
        if user.target in _RESHAPES and _is_same(traced(user).shape, example.shape):
            user.replace_all_uses_with(node)
            last.graph.erase_node(user)
    if last.users:
        last.replace_all_uses_with(insert(last, aten.view.default, node, list(result.shape)))
    erase_unused(last)


def _before_repeating(node: fx.Node) -> fx.Node | None:
    """Of keys or values whose heads were repeated for each group: [batch, heads, 1, keys, size]."""
    chain = [node]
    for targets in (_VIEWS, [aten.clone.default], [aten.expand.default]):
        if chain[-1].target not in targets:
            return None
        chain.append(_source(chain[-1]))
    flat, grouped, single = (traced(chain[at]).shape for at in (0, 2, 3))
    if len(grouped) != 5 or traced(chain[3]).stride(-1) != 1:
        return None
    batch, heads, group, *rest = grouped
    fits = _is_same(flat, [batch, heads * group, *rest]) and _is_same(single, [batch, heads, 1, *rest])
    return chain[3] if fits else None


def _read_in_place(node: fx.Node) -> None:
    for position in range(3):
        operand: Any = node.args[position]
        is_copy = operand.target is aten.clone.default and len(operand.users) == 1
        if is_copy and statically_known_true(traced(_source(operand)).stride(-1) == 1):
            node.replace_input_with(operand, _source(operand))
            erase_unused(operand)
    repeated: Any = node.args[1:3]
    keys, values = (_before_repeating(each) if len(each.users) == 1 else None for each in repeated)
    if keys and values and _is_same(traced(keys).shape[:3], traced(values).shape[:3]):
        for position, single in enumerate((keys, values), 1):
            is_unsqueezed = single.target is aten.unsqueeze.default and single.args[1] == 2
            node.update_arg(
                position, _source(single) if is_unsqueezed else insert(node, aten.select.int, single, 2, 0)
            )
        for each in repeated:
            erase_unused(each)


def _is_permutation(node: fx.Node) -> bool:
    is_idle = node.target in _RESHAPES and _is_same(traced(node).shape, traced(_source(node)).shape)
    return is_idle or node.target in (aten.transpose.int, aten.permute.default)


def _write_in_place(result: fx.Node) -> None:
    """If the heads are only brought side by side and copied, the result takes the copy's order."""
    views = [result]
    while len(views[-1].users) == 1 and _is_permutation(user := next(iter(views[-1].users))):
        views.append(user)
    copy = next(iter(views[-1].users), result)
    if len(views[-1].users) != 1 or copy.target is not aten.clone.default or len(views) == 1:
        return
    # What is returned must be no view.
    if any(user.op == "output" for user in copy.users):
        return
    dims = list(range(traced(result).dim()))
    for view in views[1:]:
        args: Any = view.args
        if view.target is aten.permute.default:
            dims = [dims[dim] for dim in args[1]]
        elif view.target is aten.transpose.int:
            dims[args[1]], dims[args[2]] = dims[args[2]], dims[args[1]]
    strides = [traced(copy).stride(dims.index(dim)) for dim in range(len(dims))]
    result.meta["val"] = empty_like(traced(result), traced(result).shape, strides)
    for view in views[1:]:
        retrace(view)
    copy.replace_all_uses_with(views[-1])
    copy.graph.erase_node(copy)


def find_attention(graph: fx.Graph, options: Options) -> None:
    def calls(*targets: Any) -> list[fx.Node]:
        return [node for target in targets for node in graph.find_nodes(op="call_function", target=target)]

    if not calls(FLASH_ATTENTION, *_SOFTMAXES) or updates_in_place(graph):
        return
    for node in sorted(calls(*_PRODUCTS)) if calls(*_SOFTMAXES) else ():
        _replace_written(node, options)
    for node in calls(FLASH_ATTENTION, attention):
        if (found := find_contraction(node, options)) and (result := found.results[0]):
            _read_in_place(node)
            _write_in_place(result)
