"""Writing elements at computed positions, into a copy of a tensor."""

import functools
import math
from typing import Any

import torch

from .._ir import tensor as ir
from .._ir.sizes import Shape, Size
from .._ir.tensor import Node, Operand, Unsupported, where
from .indexing import indexed
from .promotion import along, dimension, equal, fitting, maximum, own, widen
from .registry import Result, lowers

_REDUCTIONS = {"add": "sum", "multiply": "prod", "amax": "max", "amin": "min"}


def _as_stored(value: Operand, dtype: torch.dtype) -> Node:
    return value if isinstance(value, Node) else ir.scalar(fitting(value, dtype), dtype)


def _identity(op: str, dtype: torch.dtype) -> Any:
    if op in ("sum", "prod") or dtype == torch.bool:
        return op in ("prod", "min")
    if dtype.is_floating_point:
        return math.inf if op == "min" else -math.inf
    return torch.iinfo(dtype).max if op == "min" else torch.iinfo(dtype).min


def _along_one_dimension(
    x: Node, dim: int, index: Node, values: Operand, shape: Shape, how: str = "", include_self: bool = True
) -> Node:
    """`index` and `values` broadcast to `shape`."""
    base, shape, op = x if x.rank else ir.reshape(x, (1,)), shape or (1,), _REDUCTIONS.get(how, how)
    dims = tuple(None if d == dim else d for d in range(base.rank))

    def put(into: Node, what: Operand, op: str) -> Node:
        return ir.scatter(
            into, ir.expand(_as_stored(what, into.dtype), shape), [index], dims, op, wraps=False
        )

    if op == "mean":
        if not x.dtype.is_floating_point:
            raise Unsupported("a mean of integers")
        counts = put(ir.full(base.shape, int(include_self), torch.int64), 1, "sum")
        total = own(put(base if include_self else put(base, 0, ""), values, "sum"))
        return ir.reshape(total / ir.convert(maximum(counts, 1), total.dtype), x.shape)
    return ir.reshape(
        put(base if include_self else put(base, _identity(op, x.dtype), ""), values, op), x.shape
    )


@lowers("scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_reduce.two")
def _scatter(
    out: Result,
    x: Node,
    dim: int,
    index: Node,
    values: Operand,
    reduce: str = "",
    *,
    include_self: bool = True,
) -> Node:
    if 0 in index.shape:
        return x
    shape = index.shape or (1,)
    if isinstance(values, Node) and values.rank:
        values = ir.view(values, shape, ir.identity_index(shape))
    return _along_one_dimension(x, dimension(dim, x.rank), index, values, shape, reduce, include_self)


lowers("scatter_add.default")(functools.partial(_scatter, reduce="sum"))


@lowers("index_copy.default index_reduce.default")
def _whole_slices(
    out: Result,
    x: Node,
    dim: int,
    index: Node,
    values: Operand,
    reduce: str = "",
    *,
    include_self: bool = True,
) -> Node:
    dim = dimension(dim, x.rank)
    index = along(index, dim, x.rank or 1)
    shape = ir.with_size(x.shape, dim, index.shape[dim])
    return _along_one_dimension(x, dim, index, values, shape, reduce, include_self)


@lowers("index_fill.int_Scalar index_fill.int_Tensor")
def _index_fill(out: Result, x: Node, dim: int, index: Node, value: Operand) -> Node:
    size = x.shape[dimension(dim, x.rank)] if x.rank else 1
    value = ir.cast(value, x.dtype) if isinstance(value, Node) else value
    return _whole_slices(out, x, dim, where(index < 0, index + size, index), value)


@lowers("index_add.default")
def _index_add(out: Result, x: Node, dim: int, index: Node, values: Node, *, alpha: Any = 1) -> Node:
    if alpha != 1:
        values = ir.convert(own(values) * widen(alpha, x.dtype), x.dtype)
    return _whole_slices(out, x, dim, index, values, "sum")


@lowers("index_put.default _unsafe_index_put.default")
def _index_put(
    out: Result, x: Node, indices: list[Node | None], values: Node, accumulate: bool = False
) -> Node:
    (dim, mask), *others = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    later = x.rank - dim - mask.rank
    outer = max(values.rank - later, 0)
    if mask.dtype == torch.bool and not others and all(size == 1 for size in values.shape[:outer]):
        value = own(ir.reshape(values, values.shape[outer:]))
        return where(
            ir.reshape(mask, mask.shape + (1,) * later), own(x) + value if accumulate else value, own(x)
        )
    shape, positions, dims = indexed(x, indices)
    values = ir.reshape(values, values.shape[max(values.rank - len(shape), 0) :])
    return ir.scatter(x, ir.expand(values, shape), positions, dims, "sum" * accumulate, wraps=True)


@lowers("embedding_dense_backward")
def _embedding_backward(
    out: Result, grad: Node, indices: Node, rows: Size, padding: Size, by_frequency: bool
) -> Node:
    indices = ir.reshape(ir.convert(indices, torch.int64), (*indices.shape, 1))
    terms = own(grad)
    if by_frequency:
        ones = ir.full(indices.shape, 1, torch.int64)
        counts = ir.scatter(ir.full((rows,), 0, torch.int64), ones, [indices], (None,), "sum", wraps=False)
        terms *= 1 / ir.convert(
            ir.gather(counts, [indices], indices.shape, (None,), wraps=False), terms.dtype
        )
    if padding != -1:
        terms = where(equal(indices, padding), 0, terms)
    zeros, dims = ir.full(out.shape, 0, out.dtype), (None, grad.rank - 1)
    return ir.scatter(zeros, ir.convert(terms, out.dtype), [indices], dims, "sum", wraps=False)
