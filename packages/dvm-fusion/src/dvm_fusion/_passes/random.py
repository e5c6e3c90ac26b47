"""Random numbers from inside the kernels. ATen only draws a key for each op, once in a call."""

import math
from collections.abc import Callable
from typing import Any

import torch

from .._ir.graph import INPUT, Graph, Node, TensorType, is_on_host
from .._ir.philox import philox
from .._ir.sizes import contiguous_strides
from .._lowering.contractions import are_numbers
from .._lowering.symbols import Symbols
from .._lowering.views import permuted, regrouped, selected
from .dropout import with_mask

aten = torch.ops.aten
_KEYS = 4  # for each op: a normal in float64 takes that many words
_PRECISION = {torch.bfloat16: 8, torch.float16: 11, torch.float32: 24, torch.float64: 53}


class _Source:
    """Builds the nodes for one random op. An element's place in memory is its position in the stream."""

    def __init__(self, node: Node, order: list[int], keys: Node, first_key: int) -> None:
        self.node, self.like, self.keys, self.next_key = node, _result(node), keys, first_key
        count = self.like.numel
        options = {"dtype": torch.int64, "device": torch.device("cpu")}
        flat = Node(
            aten.arange.default, (count,), self.like.new([count], dtype=torch.int64), options, node.source
        )
        dense = regrouped(flat, [self.like.shape[dim] for dim in order])
        self.positions = permuted(dense, [order.index(dim) for dim in range(len(order))])

    def call(self, op: Any, *args: Any, to: torch.dtype | None = None, **kwargs: Any) -> Node:
        """An elementwise op. Its result has the dtype `to`, or else that of its first operand."""
        kind = self.like.new(self.like.shape, self.like.strides, to or args[0].type.dtype)
        return Node(op, args, kind, kwargs, self.node.source)

    def cast(self, x: Node, dtype: torch.dtype) -> Node:
        return x if x.type.dtype == dtype else self.call(aten._to_copy.default, x, to=dtype, dtype=dtype)

    def bits(self) -> Node:
        self.next_key += 1
        return self.call(philox, selected(self.keys, 0, self.next_key - 1), self.positions, to=torch.int32)

    def is_below(self, probability: float) -> Node:
        bound = min(round(probability * 2**32), 2**32 - 1) - 2**31
        return self.call(aten.lt.Scalar, self.bits(), bound, to=torch.bool)

    def fraction(self, dtype: torch.dtype) -> Node:
        """A number in [0, 1). Every multiple of the dtype's spacing below 1 is as likely."""
        width = _PRECISION[dtype]
        whole = self.cast(self.call(aten.bitwise_and.Scalar, self.bits(), 2 ** min(width, 26) - 1), dtype)
        if width > 26:
            more = self.cast(self.call(aten.bitwise_and.Scalar, self.bits(), 2 ** (width - 26) - 1), dtype)
            whole = self.call(aten.add.Tensor, whole, more, alpha=2**26)
        return self.call(aten.mul.Tensor, whole, 2.0**-width)

    def scaled(self, x: Node, factor: float, shift: float) -> Node:
        return self.call(aten.add.Tensor, self.call(aten.mul.Tensor, x, factor), shift)

    def normal(self, mean: float = 0.0, std: float = 1.0) -> Node:
        """By the Box-Muller transform."""
        wide = torch.promote_types(self.like.dtype, torch.float32)
        logarithm = self.call(aten.log.default, self.scaled(self.fraction(wide), -1.0, 1.0))
        radius = self.call(aten.sqrt.default, self.call(aten.mul.Tensor, logarithm, -2.0))
        cosine = self.call(aten.cos.default, self.call(aten.mul.Tensor, self.fraction(wide), math.tau))
        return self.cast(self.scaled(self.call(aten.mul.Tensor, radius, cosine), std, mean), self.like.dtype)

    def uniform(self, low: float, high: float) -> Node:
        """A number in [low, high). One that rounding takes to the upper bound becomes the lower."""
        value = self.cast(self.scaled(self.fraction(self.like.dtype), high - low, low), self.like.dtype)
        return self.call(
            aten.masked_fill.Scalar, value, self.call(aten.ge.Scalar, value, high, to=torch.bool), low
        )


def _result(node: Node) -> Any:
    return node.type[0] if isinstance(node.type, tuple) else node.type


def _memory_order(tensor: TensorType, graph: Graph) -> list[int] | None:
    """Its dimensions from the outermost in memory to the innermost. None if it has gaps or overlaps."""
    order = sorted(range(tensor.rank), key=lambda dim: -(graph.example(tensor.strides[dim]) or 0))
    dims = zip(order, contiguous_strides([tensor.shape[dim] for dim in order]), strict=True)
    return (
        order if all(tensor.shape[dim] == 1 or tensor.strides[dim] == dense for dim, dense in dims) else None
    )


def _recipe(node: Node, graph: Graph) -> Callable[[_Source], Any] | None:
    """Says how to build the op's result. None leaves it to ATen, which also raises for bad arguments."""
    given, dtype = node.named_arguments(), _result(node).dtype
    p, name = given.get("p"), node.op.overloadpacket
    is_probability = isinstance(p, float) and 0 < p < 1
    if given.get("generator") is not None or given.get("pin_memory"):
        return None
    if node.op is aten.bernoulli.p and is_probability:
        return lambda source: source.cast(source.is_below(given["p"]), dtype)
    if dtype not in _PRECISION:
        return None
    if name is aten.native_dropout and is_probability and given["train"] is not False:
        is_unpacked = graph.picks(node) is not None
        return (lambda source: with_mask(node, source.is_below(1 - given["p"]))) if is_unpacked else None
    if name in (aten.rand, aten.rand_like):
        return lambda source: source.fraction(dtype)
    if name in (aten.randn, aten.randn_like):
        return _Source.normal
    if name is aten.normal_functional and are_numbers(given["mean"], given["std"]) and given["std"] >= 0:
        return lambda source: source.normal(given["mean"], given["std"])
    if name is aten.uniform and are_numbers(low := given["from"], high := given["to"]):
        fits = low < high and max(-low, high, high - low) <= torch.finfo(dtype).max
        return (lambda source: source.uniform(low, high)) if fits else None
    return None


def draw_in_kernels(graph: Graph) -> Graph:
    symbols, recipes = Symbols(graph), {}
    for node in graph.nodes:
        if torch.Tag.nondeterministic_seeded in getattr(node.op, "tags", ()) and is_on_host(
            result := _result(node)
        ):
            order = _memory_order(result, graph)
            is_known = order is not None and not symbols.unknown((*result.shape, *result.strides), node)
            if is_known and (recipe := _recipe(node, graph)):
                recipes[node] = recipe, order or []
    if not recipes:
        return graph
    count, options = _KEYS * len(recipes), {"dtype": torch.int64, "device": torch.device("cpu")}
    # The keys are drawn at the start, where the call cuts no group.
    start = next(node for node in graph.nodes if node.op is not INPUT)
    keys = Node(
        aten.randint.low,
        (-(2**63), 2**63 - 1, [count]),
        TensorType(torch.int64, (count,), (1,)),
        options,
        start.source,
    )
    replacements = {
        node: recipe(_Source(node, order, keys, _KEYS * number))
        for number, (node, (recipe, order)) in enumerate(recipes.items())
    }
    return graph.replace(replacements, before={start: [keys]})
