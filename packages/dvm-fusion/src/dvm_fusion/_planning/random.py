"""Random numbers from inside the kernels. ATen only draws a key for each op, once in a call."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from .._ir.philox import philox
from .._torch import hint, is_strided, statically_known_true, tree_leaves
from .contractions import are_numbers, arguments_of
from .editing import insert
from .support import traced
from .symbols import Symbols

aten = torch.ops.aten
_KEYS = 4  # for each op: a normal in float64 takes that many words
_PRECISION = {torch.bfloat16: 8, torch.float16: 11, torch.float32: 24, torch.float64: 53}


class _Source:
    """Adds nodes before a random op. Each element's place in memory is its position in the stream."""

    def __init__(self, node: fx.Node, keys: fx.Node, first_key: int) -> None:
        self.node, self.keys, self.next_key = node, keys, first_key
        self.like = tree_leaves(traced(node))[0]

    def call(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        return insert(self.node, op, *args, kwargs=kwargs, fake_mode=self.like.fake_mode)

    def cast(self, x: fx.Node, dtype: torch.dtype) -> fx.Node:
        return x if traced(x).dtype == dtype else self.call(aten._to_copy.default, x, dtype=dtype)

    def bits(self) -> fx.Node:
        order = _memory_order(self.like)
        flat = self.call(aten.arange.default, self.like.numel(), dtype=torch.int64, device=self.like.device)
        dense = self.call(aten.view.default, flat, [self.like.shape[dim] for dim in order])
        positions = self.call(aten.permute.default, dense, [order.index(dim) for dim in range(len(order))])
        key = self.call(aten.select.int, self.keys, 0, self.next_key)
        self.next_key += 1
        with self.like.fake_mode:
            example = torch.empty_like(traced(positions), dtype=torch.int32)
        return insert(self.node, philox, key, positions, example=example)

    def is_below(self, probability: float) -> fx.Node:
        return self.call(aten.lt.Scalar, self.bits(), min(round(probability * 2**32), 2**32 - 1) - 2**31)

    def fraction(self, dtype: torch.dtype) -> fx.Node:
        """Every multiple of the dtype's spacing below 1 is as likely."""
        width = _PRECISION[dtype]
        whole = self.cast(self.call(aten.bitwise_and.Scalar, self.bits(), 2 ** min(width, 26) - 1), dtype)
        if width > 26:
            more = self.cast(self.call(aten.bitwise_and.Scalar, self.bits(), 2 ** (width - 26) - 1), dtype)
            whole = self.call(aten.add.Tensor, whole, more, alpha=2**26)
        return self.call(aten.mul.Tensor, whole, 2.0**-width)

    def scaled(self, x: fx.Node, factor: float, shift: float) -> fx.Node:
        return self.call(aten.add.Tensor, self.call(aten.mul.Tensor, x, factor), shift)

    def normal(self, mean: float = 0.0, std: float = 1.0) -> fx.Node:
        """By Box and Muller."""
        wide = torch.promote_types(self.like.dtype, torch.float32)
        logarithm = self.call(aten.log.default, self.scaled(self.fraction(wide), -1.0, 1.0))
        radius = self.call(aten.sqrt.default, self.call(aten.mul.Tensor, logarithm, -2.0))
        cosine = self.call(aten.cos.default, self.call(aten.mul.Tensor, self.fraction(wide), math.tau))
        return self.cast(self.scaled(self.call(aten.mul.Tensor, radius, cosine), std, mean), self.like.dtype)

    def uniform(self, low: float, high: float) -> fx.Node:
        """Rounding must not reach the upper bound."""
        value = self.cast(self.scaled(self.fraction(self.like.dtype), high - low, low), self.like.dtype)
        return self.call(aten.masked_fill.Scalar, value, self.call(aten.ge.Scalar, value, high), low)


def _memory_order(tensor: torch.Tensor) -> list[int]:
    return sorted(range(tensor.dim()), key=lambda dim: -(hint(tensor.stride(dim)) or 0))


def _is_plain(tensor: Any) -> bool:
    if not is_strided(tensor) or not tensor.is_cpu:
        return False
    span = 1
    for dim in reversed(_memory_order(tensor)):
        if not statically_known_true(tensor.shape[dim] == 1):
            if not statically_known_true(tensor.stride(dim) == span):
                return False
            span *= tensor.shape[dim]
    return True


def _dropout(source: _Source, x: fx.Node, p: float) -> list[fx.Node]:
    mask = source.is_below(1 - p)
    return [source.call(aten.native_dropout_backward.default, x, mask, 1 / (1 - p)), mask]


def _recipe(node: fx.Node) -> Callable[[_Source], Any] | None:
    """None leaves the op to ATen, which also has the errors for bad arguments."""
    given, dtype = arguments_of(node), tree_leaves(traced(node))[0].dtype
    p, name = given.get("p"), node.target.overloadpacket  # type: ignore[union-attr]
    is_probability = isinstance(p, float) and 0 < p < 1
    if given.get("generator") is not None or given.get("pin_memory"):
        return None
    if node.target is aten.bernoulli.p and is_probability:
        return lambda source: source.cast(source.is_below(given["p"]), dtype)
    if dtype not in _PRECISION:
        return None
    if name is aten.native_dropout and is_probability and given["train"] is not False:
        is_unpacked = all(user.target is operator.getitem for user in node.users)
        return (lambda source: _dropout(source, given["input"], given["p"])) if is_unpacked else None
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


def draw_in_kernels(graph: fx.Graph) -> None:
    random = [n for n in graph.nodes if torch.Tag.nondeterministic_seeded in getattr(n.target, "tags", ())]
    symbols, recipes = Symbols(graph), {}
    for node in random:
        result = tree_leaves(node.meta.get("val"))[0]
        is_known = _is_plain(result) and symbols.known_for([*result.shape, *result.stride()], node)
        if is_known and (recipe := _recipe(node)):
            recipes[node] = recipe
    if not recipes:
        return
    # At the start, where the call cuts no group.
    start, like = (
        next(n for n in graph.nodes if n.op != "placeholder"),
        tree_leaves(traced(next(iter(recipes))))[0],
    )
    bounds, options = (-(2**63), 2**63 - 1), {"dtype": torch.int64, "device": like.device}
    keys = insert(
        start, aten.randint.low, *bounds, [_KEYS * len(recipes)], kwargs=options, fake_mode=like.fake_mode
    )
    for number, (node, recipe) in enumerate(recipes.items()):
        made = recipe(_Source(node, keys, _KEYS * number))
        for user in list(node.users) if isinstance(made, list) else ():
            user.replace_all_uses_with(made[user.args[1]])
            graph.erase_node(user)
        if not isinstance(made, list):
            node.replace_all_uses_with(made)
        graph.erase_node(node)
