"""Lowering an ATen op to Inductor's IR, by way of dvm-fusion's tensor graph.

Both compilers thus share one definition of each op, and Inductor's loops hold only primitives that
the VM has.
"""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch._inductor import ir
from torch._inductor.virtualized import V, ops
from torch.utils._pytree import tree_leaves, tree_map

from dvm_fusion._extension import Lowerer, choose_roots, primitives, tensor

Loader = Callable[[Sequence[sympy.Expr]], Any]

# Inductor's names for the primitives, where they differ.
INDUCTOR_NAMES = {
    "div": "truediv",
    "int_div": "truncdiv",
    "int_pow": "pow",
    "shift_left": "bitwise_left_shift",
    "shift_right": "bitwise_right_shift",
    **{f"bit_{name}": f"bitwise_{name}" for name in ("not", "and", "or", "xor")},
}
_CPU = torch.device("cpu")


def _ranges(shape: Sequence[Any]) -> list[sympy.Expr]:
    return [sympy.sympify(size) for size in shape]


def _broadcast(index: Sequence[sympy.Expr], node: tensor.Node) -> list[sympy.Expr]:
    trailing = index[len(index) - node.rank :]
    return [sympy.S.Zero if size == 1 else i for i, size in zip(trailing, node.shape, strict=True)]


class _Translator:
    def __init__(self, boxes: dict[tensor.Node, Any]) -> None:
        self.boxes = boxes  # the inputs, and what has been given a buffer
        self.loaders = {node: box.make_loader() for node, box in boxes.items()}

    def value(self, node: tensor.Node, index: Sequence[sympy.Expr]) -> Any:
        index = _broadcast(index, node)
        return self.loaders[node](index) if node in self.loaders else self.compute(node, index)

    def compute(self, node: tensor.Node, index: Sequence[sympy.Expr]) -> Any:
        op, attribute = node.op, node.attribute
        if op in primitives.ELEMENTWISE:
            return getattr(ops, INDUCTOR_NAMES.get(op, op))(*(self.value(arg, index) for arg in node.args))
        if op == "scalar":
            return (ops.index_expr if isinstance(attribute, sympy.Basic) else ops.constant)(
                attribute, node.dtype
            )
        if op == "iota":
            return ops.index_expr(index[0], node.dtype)
        if op == "cat":
            return self.cat(node, index)
        source, *positions = node.args
        if op == "view":
            index = [sympy.Add(a.offset, *(index[dim] * c for dim, c in a.terms)) for a in attribute]
        elif op == "reshape":
            index = ir.View.dynamic_reshape_indexer(_ranges(source.shape), _ranges(node.shape))(index)
        elif op == "gather":
            indices = (self.value(position, index) for position in positions)
            index = [
                ops.indirect_indexing(next(indices), size, wrap_neg=attribute.wraps)
                if dim is None
                else index[dim]
                for size, dim in zip(_ranges(source.shape), attribute.dims, strict=True)
            ]
        value = self.value(source, index)
        if op in ("convert", "cast"):
            return ops.to_dtype(value, node.dtype, src_dtype=source.dtype, use_compute_types=op == "convert")
        return value

    def cat(self, node: tensor.Node, index: Sequence[sympy.Expr]) -> Any:
        def is_negative(position: sympy.Expr) -> Any:
            return ops.lt(ops.index_expr(position, torch.int64), ops.constant(0, torch.int64))

        dim, result = node.attribute, None
        position = index[dim] - node.shape[dim]
        for number, part in reversed(list(enumerate(node.args))):
            inside = ends_later = None if result is None else is_negative(position)
            position += part.shape[dim]
            if number:
                has_begun = ops.bitwise_not(is_negative(position))
                inside = has_begun if inside is None else ops.bitwise_and(inside, has_begun)
            load = functools.partial(self.value, part, [*index[:dim], position, *index[dim + 1 :]])
            value = ops.masked(inside, load, 0)
            result = value if result is None else ops.where(ends_later, value, result)
        return result

    def pointwise(self, node: tensor.Node, evaluate: Callable[..., Any]) -> Any:
        inner = functools.partial(evaluate, node)
        return ir.Pointwise.create(device=_CPU, dtype=node.dtype, inner_fn=inner, ranges=_ranges(node.shape))

    def reduction(self, node: tensor.Node) -> Any:
        (source,), dims = node.args, node.attribute

        def inner(index: Sequence[sympy.Expr], reduced: Sequence[sympy.Expr]) -> Any:
            return self.value(
                source, [reduced[dims.index(d)] if d in dims else i for d, i in enumerate(index)]
            )

        # Not Reduction.create, which would unroll or split it: the VM decides the order.
        return ir.TensorBox.create(
            ir.Reduction(
                device=_CPU,
                dtype=node.dtype,
                inner_fn=inner,
                ranges=_ranges(node.shape),
                reduction_ranges=_ranges([source.shape[dim] for dim in dims]),
                reduction_type=node.op,  # type: ignore[arg-type]
                src_dtype=node.dtype,
                reduction_hint=ir.ReductionHint.DEFAULT,
            )
        )

    def store(self, node: tensor.Node) -> None:
        if node.op in primitives.REDUCTIONS:
            box = self.reduction(node)
        elif node.op == "cat":
            parts = [self.pointwise(part, self.value) for part in node.args]
            box = ir.TensorBox(ir.ConcatKernel.create(parts, node.attribute))
        else:
            box = self.pointwise(node, self.compute)
        box.realize()
        self.boxes[node], self.loaders[node] = box, box.make_loader()


def lower(op: Any, *args: Any, **kwargs: Any) -> Any:
    node = V.graph.current_node
    lowerer = Lowerer(_CPU)
    boxes: dict[tensor.Node, Any] = {}
    traced: Any = fx.map_arg((node.args, node.kwargs), lambda arg: arg.meta["val"])

    def operand(arg: fx.Node) -> Any:
        example = arg.meta["val"]
        if not isinstance(example, torch.Tensor):
            return example
        placeholder = tensor.placeholder(len(boxes), lowerer.shape(example), example.dtype)
        boxes[placeholder] = V.graph.env[arg]
        return placeholder

    operands: Any = fx.map_arg((node.args, node.kwargs), functools.cache(operand))
    results = lowerer.call(op, traced, operands, node.meta["val"])

    outputs = tuple(tensor.Output(result, ()) for result in tree_leaves(results) if result is not None)
    graph = tensor.Graph(tuple(boxes), (), outputs)
    nodes = graph.nodes()
    roots = choose_roots(graph, nodes, set())
    _store_reused_inputs(nodes, boxes, outputs)
    translator = _Translator(boxes)
    made = [each for each in nodes if each in roots and each.op != "input"]
    for root in made:
        translator.store(root)

    def result_box(result: tensor.Node | None) -> Any:
        if result in made:
            made.remove(result)  # a second result with the same value needs memory of its own
            return boxes[result]
        return None if result is None else translator.pointwise(result, translator.value)

    return tree_map(result_box, results)


def _store_reused_inputs(
    nodes: Sequence[tensor.Node], boxes: dict[tensor.Node, Any], outputs: Sequence[tensor.Output]
) -> None:
    """An input may still be an unevaluated expression. Inductor decides whether to repeat it."""
    loops = len(outputs) + sum(node.op in primitives.REDUCTIONS for node in nodes)
    uses: Counter[tensor.Node] = Counter()
    for node in nodes:
        args = node.args[node.op == "gather" :]  # a gather looks at only a few of its source's elements
        broadcasts = node.op in primitives.ELEMENTWISE
        uses.update({arg: 1 + (broadcasts and arg.shape != node.shape) for arg in args})
    for node, box in boxes.items():
        if node.shape and (uses[node] > 1 or (uses[node] and loops > 2)):
            box.mark_reuse(2)
            box.realize_hint()
