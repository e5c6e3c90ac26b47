"""The tensor graph: operations on whole tensors, with no loops or memory yet."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, TypeAlias

import sympy
import torch

from .primitives import COMPUTE_DTYPE, FLOATS, HALVES, NUMBERS, dtype_name, result_dtype
from .sizes import ZERO, Affine, Index, Shape, Size, canonical, product

Operand: TypeAlias = Any  # a Node, a number or a symbolic expression


class Unsupported(Exception):
    """Says why an op cannot be fused."""


def _operator(op: str, *, swapped: bool = False) -> Callable[[Node, Operand], Node]:
    return lambda a, b: apply(op, b, a) if swapped else apply(op, a, b)


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Node:
    args: tuple[Node, ...]
    shape: Shape
    dtype: torch.dtype

    __add__ = _operator("add")
    __radd__ = _operator("add", swapped=True)
    __sub__ = _operator("sub")
    __rsub__ = _operator("sub", swapped=True)
    __mul__ = _operator("mul")
    __rmul__ = _operator("mul", swapped=True)
    __truediv__ = _operator("div")
    __rtruediv__ = _operator("div", swapped=True)
    __lt__ = _operator("lt")
    __gt__ = _operator("lt", swapped=True)
    __le__ = _operator("le")
    __ge__ = _operator("le", swapped=True)
    __and__ = _operator("bit_and")
    __or__ = _operator("bit_or")
    __xor__ = _operator("bit_xor")

    def __neg__(self) -> Node:
        return apply("neg", self)

    def __invert__(self) -> Node:
        return apply("bit_not", self)

    def __abs__(self) -> Node:
        return apply("abs", self)

    def __bool__(self) -> bool:
        raise TypeError("a tensor's value is not known while its graph is built")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {type_text(self.dtype, self.shape)}>"

    @property
    def rank(self) -> int:
        return len(self.shape)


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Input(Node):
    position: int


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Scalar(Node):
    value: Any  # a number, or an expression in the graph's symbols


class Iota(Node):
    """The integers from 0."""


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Apply(Node):
    op: str  # one of ELEMENTWISE; its operands broadcast


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Convert(Node):
    rounds: bool  # before and after, as eager would; otherwise it may keep more than half precision


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class View(Node):
    index: Index  # the source's, affine in the result's


class Reshape(Node):
    """The same elements in row-major order."""


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Reduce(Node):
    op: str  # one of REDUCTIONS
    dims: tuple[int, ...]  # they stay, with size 1
    is_channels_last: bool = field(default=False, repr=False)  # its order in memory, should it be stored


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Scan(Node):
    op: str  # one of SCANS
    dim: int


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Cat(Node):
    dim: int


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Gather(Node):
    # For each dimension of the source: the result's dimension that runs along it, or None for the
    # next index operand. The index operands broadcast to the result's shape.
    dims: tuple[int | None, ...]
    wraps: bool  # negative indices count from the end


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Scatter(Node):
    """Its first operand, with the second put, in row-major order, where a `Gather` would read."""

    op: str  # one of REDUCTIONS, or empty to overwrite
    dims: tuple[int | None, ...]
    wraps: bool


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Matmul(Node):
    swapped: tuple[bool, bool]  # for each operand, whether its last two dimensions are swapped first


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class GroupedMatmul(Matmul):
    """As `contractions.GroupedMatmul`. A fourth operand has a row of biases for each group."""

    has_sizes: bool  # its third operand has the groups' sizes, not their ends


class Output(NamedTuple):
    node: Node
    strides: Shape
    into: int | None = None  # the input that is overwritten; nothing is returned then


@dataclass(frozen=True)
class Graph:
    inputs: tuple[Input, ...]
    symbols: tuple[sympy.Symbol, ...]  # their values follow the tensors in a call
    outputs: tuple[Output, ...]
    origins: dict[Node, int] = field(default_factory=dict)  # which of `labels` a node came from
    labels: tuple[str, ...] = ()
    layouts: dict[Node, Shape] = field(default_factory=dict)  # eager's strides, should a node be stored
    device: str = "cpu"

    def nodes(self) -> list[Node]:
        return in_order([*self.inputs, *(output.node for output in self.outputs)])

    def __str__(self) -> str:
        names = {node: f"%{number}" for number, node in enumerate(self.nodes())}
        lines = []
        for node, name in names.items():
            words = [names[arg] for arg in node.args]
            own = [getattr(node, each.name) for each in fields(node)[len(fields(Node)) :] if each.repr]
            words += [f"[{', '.join(map(str, node.index))}]"] if isinstance(node, View) else map(str, own)
            name_of_op = (
                words.pop(len(node.args))
                if isinstance(node, Apply | Reduce | Scan)
                else type(node).__name__.lower()
            )
            lines.append(f"{name}: {type_text(node.dtype, node.shape)} = {name_of_op}({', '.join(words)})")
        for node, _, into in self.outputs:
            lines.append(f"output {names[node]}" + ("" if into is None else f" into input {into}"))
        return "\n".join(lines)


def type_text(dtype: torch.dtype, shape: Shape) -> str:
    return f"{dtype_name(dtype)}[{', '.join(map(str, shape))}]"


def in_order(roots: Iterable[Node], known: Any = ()) -> list[Node]:
    """The nodes that `roots` depend on, operands first, stopping at those in `known`."""
    done: dict[Node, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, ready = stack.pop()
        if ready:
            done[node] = None
        elif node not in done and node not in known:
            stack.append((node, True))
            stack.extend((arg, False) for arg in reversed(node.args))
    return list(done)


def _unless_empty(node: Node) -> Node:
    """An empty tensor becomes a view of a number, so that no later pass has to index into nothing."""
    return View((scalar(0, node.dtype),), node.shape, node.dtype, ()) if 0 in node.shape else node


def placeholder(position: int, shape: Shape, dtype: torch.dtype) -> Input:
    if dtype not in COMPUTE_DTYPE:
        raise Unsupported(f"dtype {dtype_name(dtype)}")
    return Input((), shape, dtype, position)


def scalar(value: Any, dtype: torch.dtype) -> Node:
    if isinstance(value, sympy.Basic) and value.is_number:
        value = int(value) if value.is_Integer else float(value)
    if isinstance(value, sympy.Basic):
        return cast(Scalar((), (), torch.int64 if value.is_integer else torch.float64, value), dtype)
    if not isinstance(value, int | float):
        raise Unsupported(f"a {type(value).__name__} scalar")
    if dtype.is_floating_point:
        value = float(value)
    elif dtype == torch.bool:
        value = bool(value)
    elif not math.isfinite(value) or not -(2**63) <= value < 2**63:
        raise Unsupported(f"{value} does not fit {dtype_name(dtype)}")
    else:
        limits = torch.iinfo(dtype)
        value = (int(value) - limits.min) % 2**limits.bits + limits.min
    return Scalar((), (), dtype, value)


def iota(size: Size) -> Node:
    return _unless_empty(Iota((), (size,), torch.int64))


def broadcast_shapes(shapes: Iterable[Shape]) -> Shape:
    """Symbolic sizes that differ in form are taken to be equal, as tracing has established."""
    result: Shape = ()
    for shape in shapes:
        if not shape or shape == result:
            continue
        padding = len(shape) - len(result)
        pairs = list(zip((1,) * padding + result, (1,) * -padding + shape, strict=True))
        if any(type(a) is int and type(b) is int and a != b and 1 not in (a, b) for a, b in pairs):
            raise ValueError(f"shapes {list(result)} and {list(shape)} do not broadcast")
        result = tuple(b if a == 1 else a for a, b in pairs)
    return result


def apply(op: str, *operands: Operand) -> Node:
    """An elementwise primitive. Numbers take the dtype of the tensors beside them."""
    dtype = next(x.dtype for x in reversed(operands) if isinstance(x, Node))
    args = tuple(x if isinstance(x, Node) else scalar(x, dtype) for x in operands)
    shape = broadcast_shapes(x.shape for x in args)
    return _unless_empty(Apply(args, shape, result_dtype(op, [x.dtype for x in args]), op))


def where(condition: Node, a: Operand, b: Operand) -> Node:
    return apply("where", condition, a, b)


def convert(x: Node, dtype: torch.dtype) -> Node:
    return x if x.dtype == dtype else _unless_empty(Convert((x,), x.shape, dtype, rounds=False))


def cast(x: Node, dtype: torch.dtype) -> Node:
    if x.dtype not in HALVES and dtype not in HALVES:
        return convert(x, dtype)
    return _unless_empty(Convert((x,), x.shape, dtype, rounds=True))


def identity_index(shape: Shape) -> list[Affine]:
    return [ZERO if size == 1 else Affine.of(d) for d, size in enumerate(shape)]


def view(x: Node, shape: Sequence[Size], index: Sequence[Affine]) -> Node:
    shape = tuple(shape)
    if len(index) != x.rank:
        raise ValueError(f"{len(index)} indices for a tensor of rank {x.rank}")
    used: Index = tuple(Affine(tuple(t for t in i.terms if shape[t[0]] != 1), i.offset) for i in index)
    if shape == x.shape and list(used) == identity_index(shape):
        return x
    if isinstance(x, View):
        used = tuple(inner.substitute(used) for inner in x.index)
        x = x.args[0]
    return _unless_empty(View((x,), shape, x.dtype, used))


def expand(x: Node, shape: Sequence[Size]) -> Node:
    if x.shape == tuple(shape):
        return x
    extra = len(shape) - x.rank
    fits = extra >= 0 and all(
        a in (1, b) or type(a) is not int or type(b) is not int
        for a, b in zip(x.shape, shape[extra:], strict=True)
    )
    if not fits:
        raise ValueError(f"shape {list(x.shape)} does not broadcast to {list(shape)}")
    return view(x, shape, [ZERO if size == 1 else Affine.of(d + extra) for d, size in enumerate(x.shape)])


def full(shape: Sequence[Size], value: Any, dtype: torch.dtype) -> Node:
    return expand(scalar(value, dtype), shape)


def permute(x: Node, order: Sequence[int]) -> Node:
    if sorted(order) != list(range(x.rank)):
        raise ValueError(f"{list(order)} is no permutation of {x.rank} dimensions")
    return view(x, [x.shape[d] for d in order], [Affine.of(order.index(d)) for d in range(x.rank)])


def with_size(shape: Shape, dim: int, size: Size) -> Shape:
    return (*shape[:dim], size, *shape[dim + 1 :])


def narrow(x: Node, dim: int, start: Size, length: Size, step: Size = 1) -> Node:
    index = identity_index(x.shape)
    index[dim] = Affine.of(dim, step, canonical(start))
    return view(x, with_size(x.shape, dim, canonical(length)), index)


def reshape(x: Node, shape: Sequence[Size]) -> Node:
    shape = tuple(shape)
    if [size for size in x.shape if size != 1] == [size for size in shape if size != 1]:
        wide = (d for d, size in enumerate(shape) if size != 1)
        return view(x, shape, [ZERO if size == 1 else Affine.of(next(wide)) for size in x.shape])
    before, after = product(x.shape), product(shape)
    if type(before) is int and type(after) is int and before != after:
        raise ValueError(f"shape {list(x.shape)} cannot be reshaped to {list(shape)}")
    return (
        reshape(x.args[0], shape) if isinstance(x, Reshape) else _unless_empty(Reshape((x,), shape, x.dtype))
    )


def reduce(op: str, x: Node, dims: Iterable[int], *, is_channels_last: bool = False) -> Node:
    if x.dtype not in NUMBERS:
        raise TypeError(f"{op} is not defined for {dtype_name(x.dtype)}")
    dims = tuple(sorted({d for d in dims if x.shape[d] != 1}))
    shape = tuple(1 if d in dims else size for d, size in enumerate(x.shape))
    if 0 in x.shape:
        if op in ("max", "min") and 0 not in shape:
            raise ValueError(f"{op} over no elements")
        return full(shape, int(op == "prod"), x.dtype)
    if not dims:
        return x + 0 if op == "sum" else x  # a sum starts from +0
    return Reduce((x,), shape, x.dtype, op, dims, is_channels_last)


def scan(op: str, x: Node, dim: int) -> Node:
    if x.dtype not in (FLOATS if op == "logcumsumexp" else NUMBERS):
        raise TypeError(f"{op} is not defined for {dtype_name(x.dtype)}")
    if not x.rank or x.shape[dim] == 1 or 0 in x.shape:
        return x + 0 if op == "cumsum" and x.rank else x
    return Scan((x,), x.shape, x.dtype, op, dim)


def cat(parts: Sequence[Node], dim: int) -> Node:
    first = parts[0]
    for part in parts:
        if part.dtype != first.dtype or part.rank != first.rank:
            raise ValueError(f"cannot concatenate {first} and {part}")
    filled = tuple(part for part in parts if part.shape[dim] != 0) or (first,)
    shape = with_size(first.shape, dim, canonical(sum(part.shape[dim] for part in filled)))
    return filled[0] if len(filled) == 1 else _unless_empty(Cat(filled, shape, first.dtype, dim))


def gather(
    x: Node, indices: Sequence[Node], shape: Sequence[Size], dims: tuple[int | None, ...], *, wraps: bool
) -> Node:
    if 0 in x.shape and 0 not in shape:
        raise Unsupported("indexing into an empty tensor")
    return _unless_empty(Gather((x, *indices), tuple(shape), x.dtype, dims, wraps))


def scatter(
    x: Node, values: Node, indices: Sequence[Node], dims: tuple[int | None, ...], op: str, *, wraps: bool
) -> Node:
    if 0 in values.shape:
        return x
    if 0 in x.shape:
        raise Unsupported("indexing into an empty tensor")
    if values.dtype != x.dtype:
        raise TypeError(f"cannot put {dtype_name(values.dtype)} into {dtype_name(x.dtype)}")
    if op and x.dtype == torch.bool:
        op = {"sum": "max", "prod": "min"}.get(op, op)
        x, values = (convert(each, torch.uint8) for each in (x, values))
        return convert(scatter(x, values, indices, dims, op, wraps=wraps), torch.bool)
    return Scatter((x, values, *indices), x.shape, x.dtype, op, dims, wraps)


def matmul(a: Node, b: Node, swapped: tuple[bool, bool]) -> Node:
    batch = broadcast_shapes([a.shape[:-2], b.shape[:-2]])
    shape = (*batch, a.shape[swapped[0] - 2], b.shape[-1 - swapped[1]])
    return _unless_empty(Matmul((a, b), shape, a.dtype, swapped))
