"""Views, and operators that only rearrange or create elements."""

import functools
from collections.abc import Sequence
from typing import Any

import sympy
import torch

from .._ir import tensor as ir
from .._ir.primitives import HALVES
from .._ir.sizes import Affine, Size, canonical, surely_nonnegative
from .._ir.tensor import Node, Operand, Unsupported, where
from .pointwise import check_plain_memory
from .promotion import along, dimension, exact, fitting, own
from .registry import Result, lowers

views = functools.partial(lowers, view=True)

# Tracing has worked out the sizes, so the result's shape says it all.
views("view.default _unsafe_view reshape _reshape_alias squeeze unsqueeze")(
    lambda out, x, *sizes: ir.reshape(x, out.shape)
)
views("expand alias detach lift_fresh")(lambda out, x, *sizes, **options: x)
views("permute")(lambda out, x, dims: ir.permute(x, [dimension(d, x.rank) for d in dims]))


@views("t transpose.int")
def _transpose(out: Result, x: Node, a: int = 0, b: int = -1) -> Node:
    a, b = dimension(a, x.rank), dimension(b, x.rank)
    return ir.permute(x, [{a: b, b: a}.get(d, d) for d in range(x.rank)])


def position_in(index: Size, size: Size) -> Size:
    if surely_nonnegative(index):
        return index
    if surely_nonnegative(-1 - index):
        return canonical(index + size)
    return canonical(index + size * sympy.Min(1, sympy.Max(-index, 0)))


def slice_start(start: Size | None, size: Size) -> Size:
    position = position_in(start or 0, size)
    return position if surely_nonnegative(position) else canonical(sympy.Max(position, 0))


@views("slice.Tensor")
def _slice(out: Result, x: Node, dim: int = 0, start: Size = None, end: Size = None, step: Size = 1) -> Node:
    dim = dimension(dim, x.rank)
    return ir.narrow(x, dim, slice_start(start, x.shape[dim]), out.shape[dim], step)


@views("select.int")
def _select(out: Result, x: Node, dim: int, index: Size) -> Node:
    dim = dimension(dim, x.rank)
    return ir.reshape(ir.narrow(x, dim, position_in(index, x.shape[dim]), 1), out.shape)


@views("split.Tensor split_with_sizes unsafe_split unsafe_split_with_sizes")
def _split(out: list[Result], x: Node, sizes: Any, dim: int = 0) -> list[Node]:
    dim, start, parts = dimension(dim, x.rank), 0, []
    for result in out:
        parts.append(ir.narrow(x, dim, start, result.shape[dim]))
        start += result.shape[dim]
    return parts


@views("unbind.int")
def _unbind(out: list[Result], x: Node, dim: int = 0) -> list[Node]:
    return [_select(result, x, dim, index) for index, result in enumerate(out)]


@views("diagonal.default")
def _diagonal(out: Result, x: Node, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Node:
    starts = {dimension(dim1, x.rank): max(-offset, 0), dimension(dim2, x.rank): max(offset, 0)}
    others, last = iter(range(x.rank)), x.rank - 2
    index = [Affine.of(last, 1, starts[d]) if d in starts else Affine.of(next(others)) for d in range(x.rank)]
    return ir.view(x, out.shape, index)


@views("unfold")
def _unfold(out: Result, x: Node, dim: int, size: Size, step: Size) -> Node:
    if not x.rank:
        return x
    index, dim = ir.identity_index(x.shape), dimension(dim, x.rank)
    index[dim] = Affine(((dim, step), (x.rank, 1)))
    return ir.view(x, out.shape, index)


@lowers("flip prims::rev")
def _flip(out: Result, x: Node, dims: Sequence[int]) -> Node:
    for dim in {dimension(d, x.rank) for d in dims if x.rank}:
        x = ir.narrow(x, dim, x.shape[dim] - 1, x.shape[dim], -1)
    return x


@lowers("rot90")
def _rot90(out: Result, x: Node, k: int = 1, dims: Sequence[int] = (0, 1)) -> Node:
    x = _flip(out, x, ([], dims[1:], dims, dims[:1])[k % 4])
    return _transpose(out, x, *dims) if k % 2 else x


@lowers("repeat")
def _repeat(out: Result, x: Node, repeats: Sequence[Size]) -> Node:
    sizes = (1,) * (len(repeats) - x.rank) + x.shape
    spaced = ir.reshape(x, [n for size in sizes for n in (1, size)])
    return ir.reshape(
        ir.expand(spaced, [n for pair in zip(repeats, sizes, strict=True) for n in pair]), out.shape
    )


def _as_dtype(x: Node, dtype: torch.dtype) -> Node:
    return x if x.dtype == dtype else ir.cast(x, dtype)


@lowers("cat.default")
def _cat(out: Result, parts: list[Node], dim: int = 0) -> Node:
    rank = len(out.shape)  # an empty vector may join tensors of any rank
    return ir.cat([_as_dtype(part, out.dtype) for part in parts if part.rank == rank], dimension(dim, rank))


@lowers("stack")
def _stack(out: Result, parts: list[Node], dim: int = 0) -> Node:
    shape = ir.with_size(out.shape, dimension(dim, len(out.shape)), 1)
    return _cat(out, [ir.reshape(part, shape) for part in parts], dim)


@lowers("roll")
def _roll(out: Result, x: Node, shifts: Sequence[Size], dims: Sequence[int] = ()) -> Node:
    if 0 in x.shape or not x.rank:
        return x
    if not dims:
        return ir.reshape(_roll(out, along(x, 0, 1), shifts, [0]), out.shape)
    for shift, dim in zip(shifts, [dimension(d, x.rank) for d in dims], strict=True):
        size = x.shape[dim]
        moved = canonical(shift % size)
        x = ir.cat([ir.narrow(x, dim, size - moved, moved), ir.narrow(x, dim, 0, size - moved)], dim)
    return x


@lowers("constant_pad_nd")
def _pad(out: Result, x: Node, pad: Sequence[Size], value: Any = 0) -> Node:
    for dim, before, after in zip(reversed(range(x.rank)), pad[::2], pad[1::2], strict=False):
        cuts = [0 if surely_nonnegative(amount) else canonical(-amount) for amount in (before, after)]
        if not all(map(surely_nonnegative, cuts)):
            raise Unsupported("padding that may be negative or not")
        left, right = (
            ir.full(ir.with_size(x.shape, dim, 0 if cut != 0 else amount), fitting(value, x.dtype), x.dtype)
            for amount, cut in zip((before, after), cuts, strict=True)
        )
        length = canonical(x.shape[dim] - sum(cuts))
        if type(length) is int and length < 0:
            raise Unsupported("cutting off more than the tensor has")
        x = ir.cat([left, ir.narrow(x, dim, cuts[0], length), right], dim)
    return x


@lowers("slice_scatter")
def _slice_scatter(
    out: Result, x: Node, part: Node, dim: int = 0, start: Size = None, end: Size = None, step: Size = 1
) -> Node:
    dim = dimension(dim, x.rank)
    length, size = part.shape[dim], x.shape[dim]
    if length == 0:
        return x
    start = slice_start(start, size)
    if step != 1:
        steps = along(ir.iota(size), dim, x.rank) - start
        index = ir.apply("int_div", steps, step)
        taken = (steps >= 0) & (index < length) & ir.apply("eq", index * step, steps)
        dims = tuple(None if d == dim else d for d in range(x.rank))
        return where(
            taken,
            own(_as_dtype(ir.gather(part, [where(taken, index, 0)], x.shape, dims, wraps=False), x.dtype)),
            own(x),
        )
    if type(start) is not int or start:
        start = start if surely_nonnegative(size - start - length) else canonical(sympy.Min(start, size))
    rest = ir.narrow(x, dim, start + length, size - start - length)
    return ir.cat([ir.narrow(x, dim, 0, start), _as_dtype(part, x.dtype), rest], dim)


@lowers("select_scatter")
def _select_scatter(out: Result, x: Node, part: Node, dim: int, index: Size) -> Node:
    return _slice_scatter(
        out, x, ir.reshape(part, ir.with_size(x.shape, dimension(dim, x.rank), 1)), dim, index
    )


@lowers("diagonal_scatter")
def _diagonal_scatter(
    out: Result, x: Node, part: Node, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Node:
    if 0 in part.shape:
        return x
    dims = dimension(dim1, x.rank), dimension(dim2, x.rank)
    rows, columns = (along(ir.iota(x.shape[dim]), dim, x.rank) for dim in dims)
    taken, others = ir.apply("eq", columns - rows, offset), (d for d in range(x.rank) if d not in dims)
    index = where(taken, rows if offset >= 0 else columns, 0)
    return where(
        taken,
        own(_as_dtype(ir.gather(part, [index], x.shape, (*others, None), wraps=False), x.dtype)),
        own(x),
    )


lowers("diagonal_backward")(
    lambda out, grad, sizes, *where: _diagonal_scatter(out, ir.full(out.shape, 0, out.dtype), grad, *where)
)
lowers("detach_copy alias_copy")(lambda out, x: x)

for _name, _scatter in (("slice", _slice_scatter), ("select", _select_scatter)):
    lowers(f"{_name}_backward")(
        lambda out, grad, sizes, *where, scatter=_scatter: scatter(
            out, ir.full(out.shape, 0, out.dtype), grad, *where
        )
    )


def _triangle(out: Result, x: Node, diagonal: Size = 0, *, upper: bool) -> Node:
    rows, columns = x.shape[-2:]
    distance = ir.iota(columns) - along(ir.iota(rows), 0, 2)
    return where(distance >= diagonal if upper else distance <= diagonal, own(x), 0)


lowers("triu")(functools.partial(_triangle, upper=True))
lowers("tril")(functools.partial(_triangle, upper=False))


def _filled(out: Result, value: Operand, options: dict[str, Any]) -> Node:
    check_plain_memory(options)
    return exact(fitting(value, out.dtype), out.dtype)


lowers("zeros.default zeros_like new_zeros zero empty.memory_format empty_permuted empty_like new_empty")(
    lambda out, *args, **options: _filled(out, 0, options)
)
lowers("ones.default ones_like new_ones")(lambda out, *args, **options: _filled(out, 1, options))
lowers("full.default full_like new_full scalar_tensor fill")(
    lambda out, *args, **options: _filled(out, args[-1], options)
)


def _sequence(out: Result, start: Any, step: Any, options: dict[str, Any]) -> Node:
    check_plain_memory(options)
    if out.dtype.is_floating_point:
        wide = torch.float32 if out.dtype in HALVES else torch.float64
    elif any(isinstance(number, float) for number in (start, step)):
        raise Unsupported("an integer range with fractional bounds")
    else:
        wide = torch.int64
    positions = ir.convert(ir.iota(out.shape[0]), wide)
    return ir.cast(positions * step + start if start != 0 or step != 1 else positions, out.dtype)


lowers("arange.default")(lambda out, end, **options: _sequence(out, 0, 1, options))
lowers("arange.start arange.start_step")(
    lambda out, start, end, step=1, **options: _sequence(out, start, step, options)
)
lowers("prims::iota")(lambda out, length, *, start, step, **options: _sequence(out, start, step, options))


@lowers("eye")
def _eye(out: Result, *sizes: Size, **options: Any) -> Node:
    check_plain_memory(options)
    return ir.apply("eq", along(ir.iota(out.shape[0]), 0, 2), ir.iota(out.shape[1]))
