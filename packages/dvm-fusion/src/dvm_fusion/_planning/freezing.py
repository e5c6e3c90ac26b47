"""The option `freezing`: all that follows from the weights alone is computed once.

That is their packing for the micro-kernel, batch norms folded into convolutions, and any other arithmetic.
"""

import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from .. import _vm
from .._ir import contractions as ir
from .._ir.constants import constants_of
from .._lowering.registry import DVM_OP_REGISTRY
from .._options import Options
from .._torch import is_strided, mutates, storage_identity, tree_leaves
from .contractions import find_contraction
from .editing import erase_unused, insert, updates_in_place
from .origins import tensors_at, unfused_plan
from .support import traced

aten = torch.ops.aten
_FEWEST_CHANNELS = 8  # under so many, the filters are read in place and the windows are packed


def _is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.all_input_nodes[0])
    info = DVM_OP_REGISTRY.get(node.target)  # type: ignore[call-overload]
    return bool(info and info._is_view)


def _bytes(*nodes: fx.Node) -> int:
    """Of their memory, which is less than a broadcast's elements would take."""
    storages = {storage_identity(tensor): tensor.untyped_storage().nbytes() for tensor in tensors_at(*nodes)}
    return sum(storages.values())


def _is_static(value: Any) -> bool:
    is_plain = is_strided(value) and value.is_cpu and value.numel() != 0
    return is_plain and all(type(number) is int for number in (*value.shape, *value.stride()))


def _is_foldable(node: fx.Node) -> bool:
    """Reading a result that is larger than its operands would cost more than computing it."""
    is_known = node.target is operator.getitem or (
        node.target in DVM_OP_REGISTRY and not mutates(node.target)
    )
    results = tree_leaves(node.meta.get("val", 0))
    if not is_known or not all(is_strided(each) and type(each.numel()) is int for each in results):
        return False
    return all(map(_is_static, results)) and _bytes(node) <= max(_bytes(*node.all_input_nodes), 64)


def folded_filters(filters: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return filters * scale.view(-1, *[1] * (filters.dim() - 1))


def folded_scale(weight: torch.Tensor | None, variance: torch.Tensor, eps: float) -> torch.Tensor:
    return (1 if weight is None else weight) / (variance + eps).sqrt()


def folded_bias(own: Any, mean: torch.Tensor, scale: torch.Tensor, shift: Any) -> torch.Tensor:
    return ((0 if own is None else own) - mean) * scale + (0 if shift is None else shift)


class Freezer:
    def __init__(self, graph: fx.Graph, weights: Collection[int]) -> None:
        """`weights` are positions among the inputs. One that the graph updates is none."""
        self.graph, inputs = graph, graph.find_nodes(op="placeholder")
        updated = [node.all_input_nodes[0] for node in graph.nodes if mutates(node.target)]
        changing = {storage_identity(tensor) for tensor in tensors_at(*updated) if is_strided(tensor)}
        chosen = () if updates_in_place(graph) else (inputs[at] for at in sorted(weights) if at < len(inputs))
        static = (node for node in chosen if _is_static(node.meta.get("val")))
        self.constants = {node for node in static if storage_identity(traced(node)) not in changing}
        self.spread()

    def spread(self) -> None:
        for node in self.graph.nodes:
            if (
                node.all_input_nodes
                and self.constants.issuperset(node.all_input_nodes)
                and _is_foldable(node)
            ):
                self.constants.add(node)

    def add(self, before: fx.Node, target: Any, *args: Any, like: Any) -> fx.Node:
        """Nothing reads more of its example than the shape and the dtype."""
        with like.fake_mode:
            node = insert(before, target, *args, example=torch.empty_like(like))
        self.constants.add(node)
        return node

    def fold_batch_norms(self) -> None:
        norms = self.graph.find_nodes(
            op="call_function", target=aten._native_batch_norm_legit_no_training.default
        )
        for norm in norms:
            convolution, weight, shift, mean, variance, _, eps = norm.args
            results = [user for user in norm.users if user.users]
            if convolution.target is not aten.convolution.default or len(convolution.users) != 1:
                continue
            x, filters, bias, *settings = convolution.args
            given = filter(None, (filters, bias, weight, shift, mean, variance))
            # In half precision, a folded filter would be rounded, and may even underflow. The norm then stays
            # an epilogue, which computes in float32.
            is_plain = not settings[3] and type(eps) is float and traced(filters).dtype == torch.float32
            if (
                not is_plain
                or not self.constants.issuperset(given)
                or [r.args[1:] for r in results] != [(0,)]
            ):
                continue
            vector = traced(filters).new_empty(traced(filters).size(0))
            scale = self.add(norm, folded_scale, weight, variance, eps, like=vector)
            filters = self.add(norm, folded_filters, filters, scale, like=traced(filters))
            bias = self.add(norm, folded_bias, bias, mean, scale, shift, like=vector)
            example = traced(results[0])
            results[0].replace_all_uses_with(
                insert(norm, convolution.target, x, filters, bias, *settings, example=example)
            )
            for user in list(norm.users):
                erase_unused(user)

    def pack_weights(self, options: Options) -> None:
        panel, packed = _vm.PANEL_COLUMNS[_vm.INSTRUCTION_SETS.index(options.isa)], {}
        for node in list(self.graph.nodes):
            found = find_contraction(node, options)
            if not found or found.reason or not isinstance(found.operation, ir.Matmul | ir.Convolution):
                continue
            x, weights = found.arguments[:2]
            if x is None or weights is None or weights not in self.constants or x in self.constants:
                continue
            example = traced(weights)
            terms = {torch.float32: 1, torch.bfloat16: 2 * options.multiplies_pairs}.get(example.dtype)
            if isinstance(found.operation, ir.Convolution):
                suits = (
                    found.operation.groups == 1
                    and traced(x).stride(1) == 1
                    and example.size(1) >= _FEWEST_CHANNELS
                )
                order, position = ir.filter_order(example.dim()), 1
            else:
                # For a few vectors, streaming the weights in place is faster, and rounds less.
                is_thin = type(rows := traced(x).size(0)) is int and rows <= _vm.THIN_COLUMNS
                suits = example.dim() == 2 and not is_thin
                order, position = ir.MATRIX_ORDER, len(node.args) - 1
            # A panel that is mostly empty would cost memory, and time.
            if not terms or not suits or 4 * example.size(order[0]) < panel:
                continue
            if (weights, order) not in packed:
                outputs = example.size(order[0])
                words = -(-example.numel() // outputs // terms)
                like = example.new_empty(-(-outputs // panel), words * panel * terms)
                packed[weights, order] = self.add(node, ir.pack, weights, (panel, terms), order, like=like)
            how = (panel, terms), order, tuple(example.shape)
            node.update_arg(position, insert(node, ir.unpack, packed[weights, order], *how, example=example))

    def hoist(self) -> None:
        """Replaces the computed constants by one call, which remembers them."""
        self.spread()
        # The caller may change what is returned. A view costs nothing, and would keep its weight alive.
        returned = {
            storage_identity(t)
            for t in tensors_at(*self.graph.output_node().all_input_nodes)
            if is_strided(t)
        }
        kept = []
        for node in reversed(self.graph.nodes):
            if (
                node not in self.constants
                or node.op == "placeholder"
                or self.constants.issuperset(node.users)
            ):
                continue
            if _is_view(node) or not is_strided(value := traced(node)) or storage_identity(value) in returned:
                self.constants.remove(node)
            else:
                kept.append(node)
        if not kept:
            return
        needed = set(kept)
        for node in reversed(self.graph.nodes):
            needed.update(node.all_input_nodes if node in needed else ())
        weights = [node for node in self.graph.find_nodes(op="placeholder") if node in needed]
        first = next(node for node in self.graph.nodes if node.op != "placeholder")
        examples = tuple(map(traced, kept))
        call = insert(first, constants_of, unfused_plan(weights, (), kept), *weights, example=examples)
        for number, node in enumerate(kept):
            node.replace_all_uses_with(insert(first, operator.getitem, call, number, example=traced(node)))
        for node in reversed(self.graph.nodes):
            if node in self.constants and node.op != "placeholder" and not node.users:
                self.graph.erase_node(node)
