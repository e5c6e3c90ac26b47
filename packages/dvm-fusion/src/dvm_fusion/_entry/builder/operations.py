"""What each builder method means, and what it refuses."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ... import _vm
from ..._ir import tensor as ir
from ..._ir.primitives import COMPUTE_DTYPE, dtype_name
from ..._ir.sizes import Shape, canonical, contiguous_strides, exact_quotient, product
from ..._ir.tensor import Node, Operand
from ..._lowering.promotion import exact, own, truth, widen
from .replay import Replay


def _tensor(x: Any) -> Node:
    if not isinstance(x, Node):
        raise TypeError(f"expected a tensor of this kernel, not {x!r}")
    return x


def _dtype(dtype: Any) -> torch.dtype:
    if not isinstance(dtype, torch.dtype) or dtype not in COMPUTE_DTYPE:
        raise TypeError(f"{dtype!r} is not one of {', '.join(map(dtype_name, COMPUTE_DTYPE))}")
    return dtype


def _shape(replay: Replay, sizes: Sequence[Any]) -> Shape:
    if len(sizes) > _vm.MAX_AXES:
        raise ValueError(f"a tensor may have {_vm.MAX_AXES} dimensions, not {len(sizes)}")
    return tuple(map(replay.size, sizes))


def _dims(replay: Replay, dims: Sequence[Any], x: Node) -> list[int]:
    replay.require(
        lambda: all(type(d) is int and -x.rank <= d < x.rank for d in dims),
        f"dimensions {dims} do not all exist in {x}",
    )
    return list(replay.decide(lambda: tuple(d % x.rank for d in dims)))


def _one_dtype(*operands: Operand) -> torch.dtype:
    dtypes = {x.dtype for x in operands if isinstance(x, Node)}
    if dtypes == {torch.bfloat16, torch.float32}:  # torch_npu widens bfloat16 operands
        return torch.float32
    if not dtypes:
        raise TypeError("one operand must be a tensor")
    if len(dtypes) > 1:
        raise TypeError(f"the operands are {' and '.join(sorted(map(dtype_name, dtypes)))}: cast one")
    return dtypes.pop()


def load(replay: Replay, position: int, shape: Sequence[int], dtype: Any, dynamic: bool) -> Node:
    if dynamic:
        actual = enumerate(replay.arguments[position].shape)
        shape = [replay.number(size, position, dim, nonnegative=True) for dim, size in actual]
    replay.tensor_positions.append(position)
    replay.inputs.append(ir.placeholder(len(replay.inputs), _shape(replay, shape), _dtype(dtype)))
    return replay.inputs[-1]


def scalar(replay: Replay, position: int) -> Any:
    return replay.number(replay.arguments[position], position, None)


def int_array(replay: Replay, position: int) -> list[Any]:
    return [replay.number(item, position, place) for place, item in enumerate(replay.arguments[position])]


def gather(replay: Replay, x: Node, index: Any, axis: int) -> Node:
    (axis,) = _dims(replay, [axis], x)
    if _tensor(index).dtype not in (torch.int32, torch.int64):
        raise TypeError(f"an index is int32 or int64, not {dtype_name(index.dtype)}")
    after = x.shape[axis + 1 :]
    dims = tuple(None if d == axis else d if d < axis else d + index.rank - 1 for d in range(x.rank))
    shape = (*x.shape[:axis], *index.shape, *after)
    return ir.gather(x, [ir.reshape(index, index.shape + (1,) * len(after))], shape, dims, wraps=False)


def store(replay: Replay, x: Any, strides: Sequence[Any] | None, dtype: Any) -> Node:
    x = _tensor(x) if dtype is None else cast(replay, x, dtype)
    if strides is not None and len(strides) != x.rank:
        raise ValueError(f"{len(strides)} strides for {x}")
    layout = contiguous_strides(x.shape) if strides is None or -1 in strides else _shape(replay, strides)
    replay.outputs.append(ir.Output(x, layout))
    return _tensor(x)


def cast(replay: Replay, x: Any, dtype: Any) -> Node:
    return ir.cast(_tensor(x), _dtype(dtype))


def unary(replay: Replay, op: str, x: Any) -> Node:
    dtype = _tensor(x).dtype
    if op == "copy":
        return _tensor(x)
    if op == "logical_not":
        return ir.convert(~truth(x), dtype)
    if op == "element_any":
        return ir.convert(
            ir.reshape(ir.reduce("max", ir.convert(truth(x), torch.float32), range(x.rank)), (1,)), dtype
        )
    if op != "abs" and not dtype.is_floating_point:
        raise TypeError(f"the operand is {dtype_name(dtype)}: cast it to a floating-point type")
    if op == "isfinite":
        return abs(exact(x, dtype)) < math.inf
    wide = exact(x, dtype) if op in ("round", "floor", "ceil", "trunc") else own(x)
    return ir.convert(1 / wide if op == "reciprocal" else ir.apply(op, wide), dtype)


def binary(replay: Replay, op: str, a: Operand, b: Operand) -> Node:
    dtype = _one_dtype(a, b)
    for x in (a, b):
        fractional = isinstance(x, float) and not x.is_integer()
        if fractional and not dtype.is_floating_point:
            raise TypeError(f"{x} is no {dtype_name(dtype)}")
    if op in ("eq", "ne", "lt", "le"):
        return ir.apply(op, exact(a, dtype), exact(b, dtype))
    if op.startswith("bit_"):
        return ir.convert(ir.apply(op, truth(exact(a, dtype)), truth(exact(b, dtype))), dtype)
    if op in ("div", "pow") and not dtype.is_floating_point:
        raise TypeError(f"the operands are {dtype_name(dtype)}: cast them to a floating-point type")
    return ir.convert(ir.apply(op, widen(a, dtype), widen(b, dtype)), dtype)


def select(replay: Replay, condition: Any, a: Any, b: Any) -> Node:
    dtype = _one_dtype(_tensor(a), _tensor(b))
    return ir.convert(ir.where(truth(_tensor(condition)), widen(a, dtype), widen(b, dtype)), dtype)


def full(replay: Replay, value: Any, shape: Sequence[Any], dtype: Any) -> Node:
    return ir.full(_shape(replay, shape), value, _dtype(dtype))


def reduce(replay: Replay, op: str, x: Any, dims: Sequence[Any], keepdims: bool) -> Node:
    dims = _dims(replay, dims, _tensor(x)) or range(x.rank)
    reduced = ir.convert(ir.reduce(op, own(x), dims), x.dtype)
    return reduced if keepdims else ir.reshape(reduced, [s for d, s in enumerate(x.shape) if d not in dims])


def broadcast(replay: Replay, x: Any, shape: Sequence[Any]) -> Node:
    kept = dict(zip(reversed(range(len(shape))), reversed(_tensor(x).shape), strict=False))
    inferred = replay.decide(lambda: tuple(size == -1 for size in shape))
    return ir.expand(x, _shape(replay, [kept.get(d, -1) if inferred[d] else s for d, s in enumerate(shape)]))


def reshape(replay: Replay, x: Any, shape: Sequence[Any]) -> Node:
    shape = list(shape)
    if (dim := replay.decide(lambda: shape.index(-1) if -1 in shape else None)) is not None:
        count, rest = product(_tensor(x).shape), product(_shape(replay, shape[:dim] + shape[dim + 1 :]))
        size = exact_quotient(count, rest)
        replay.require(lambda: size is not None, f"{x} cannot be reshaped to {shape}")
        shape[dim] = count // rest if size is None else size
    return ir.reshape(_tensor(x), _shape(replay, shape))


def permute(replay: Replay, x: Any, dims: Sequence[Any]) -> Node:
    return ir.permute(x, _dims(replay, dims, _tensor(x)))


def slice_all(replay: Replay, x: Any, starts: Sequence[Any], sizes: Sequence[Any]) -> Node:
    result = _tensor(x)
    replay.require(
        lambda: (
            len(starts) == len(sizes) == x.rank
            and all(0 <= a <= a + n <= limit for a, n, limit in zip(starts, sizes, x.shape, strict=True))
        ),
        f"a slice of {sizes} from {starts} does not fit {x}",
    )
    for dim, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        result = ir.narrow(result, dim, start, replay.size(size))
    return result


def slice_dim(replay: Replay, x: Any, dim: int, begin: Any, end: Any) -> Node:
    (dim,) = _dims(replay, [dim], _tensor(x))
    size = x.shape[dim]

    def clamped(index: Any) -> Any:
        zone = replay.decide(lambda: (index >= -size) + (index >= 0) + (index > size))
        return canonical((0, index + size, index, size)[zone])

    begin, end = clamped(begin), clamped(end)
    return ir.narrow(x, dim, begin, replay.size(end - begin if replay.decide(lambda: end > begin) else 0))


def split_part(replay: Replay, x: Any, dim: int, size: Any, parts: int, part: int) -> Node:
    (dim,) = _dims(replay, [dim], _tensor(x))
    replay.require(
        lambda: (parts - 1) * size < x.shape[dim] <= parts * size,
        f"{parts} parts of {size} do not make up dimension {dim} of {x}",
    )
    return slice_dim(replay, x, dim, part * size, (part + 1) * size)


def concat(replay: Replay, parts: Sequence[Any], dim: int) -> Node:
    if not parts:
        raise ValueError("nothing to concatenate")
    (dim,) = _dims(replay, [dim], _tensor(parts[0]))
    others = {ir.with_size(_tensor(part).shape, dim, 1) for part in parts}
    replay.require(lambda: len(others) == 1, f"{parts} differ in more than dimension {dim}")
    joined = ir.cat(parts, dim)
    return ir.expand(joined, _shape(replay, joined.shape))


def matmul(replay: Replay, a: Any, b: Any, transpose_a: bool, transpose_b: bool, bias: Any) -> Node:
    if min(_tensor(a).rank, _tensor(b).rank) < 2:
        raise ValueError(f"{a} and {b} must both be matrices")
    if a.dtype != b.dtype or not a.dtype.is_floating_point:
        raise TypeError(f"{a} and {b} must have one floating-point dtype")
    swapped = bool(transpose_a), bool(transpose_b)
    replay.require(
        lambda: a.shape[-1 - swapped[0]] == b.shape[swapped[1] - 2], f"the inner sizes of {a} and {b} differ"
    )
    result = ir.matmul(a, b, swapped)
    if bias is None:
        return result
    replay.require(lambda: _tensor(bias).shape == result.shape[-1:], f"the bias {bias} does not fit {result}")
    return ir.convert(own(result) + ir.convert(bias, own(result).dtype), a.dtype)


def bound(replay: Replay, load: Node, access: Node) -> Node:
    if load.dtype != access.dtype:
        raise TypeError(f"{load} cannot be bound to {access}")
    return ir.reshape(access, load.shape)


def grouped_matmul(
    replay: Replay, a: Any, b: Any, transpose_a: bool, transpose_b: bool, bias: Any, groups: Any, *kinds: int
) -> Node:
    if kinds not in ((0, 0), (0, 1), (2, 0), (2, 1)):
        raise ValueError("group_type must be 0, for rows, or 2, for K, and group_list_type 0 or 1")
    cuts_rows = kinds[0] == 0
    if (_tensor(a).rank, _tensor(b).rank, _tensor(groups).rank, groups.dtype) != (
        2,
        2 + cuts_rows,
        1,
        torch.int64,
    ):
        raise ValueError(
            f"expected {2 + cuts_rows} dimensions in {b}, two in {a}, and a list of int64 for {groups}"
        )
    whole = matmul(replay, a, b, transpose_a, transpose_b, None)
    (count,), shape = groups.shape, whole.shape[-2:]
    replay.require(lambda: count > 0 and b.shape[:-2] in ((), (count,)), f"{b} does not fit {count} groups")
    if bias is not None:
        replay.require(
            lambda: _tensor(bias).shape == (count, shape[1]), f"the bias {bias} needs a row for each group"
        )
    if 0 in shape:
        return ir.full(shape if cuts_rows else (count, *shape), 0, a.dtype)
    operands, swapped = (a, b, groups, *[bias] * (bias is not None)), (bool(transpose_a), bool(transpose_b))
    return ir.GroupedMatmul(
        operands, shape if cuts_rows else (count, *shape), a.dtype, swapped, bool(kinds[1])
    )
