"""The option `freezing`: all that follows from the weights alone is computed once.

That is their packing for the micro-kernel, batch norms folded into convolutions, and any other arithmetic.
Each pass takes the positions of the weights among the graph's inputs.
"""

import functools
from collections.abc import Collection
from typing import Any

import torch

from .. import _vm
from .._ir import contractions as ir
from .._ir.constants import constants_of
from .._ir.evaluate import leaves, symbols_in
from .._ir.graph import (
    CONSTANT,
    INPUT,
    PICK,
    Graph,
    Node,
    TensorType,
    has_static_layout,
    is_strided,
    pick,
    tensors_in,
)
from .._ir.sizes import span
from .._lowering.contractions import absorbing
from .._lowering.registry import info_of, is_view
from .._options import Microkernel, Options
from .._targets.host.contractions import is_left_to_library
from .quantized.repacking import REPACKINGS

aten = torch.ops.aten
_FEWEST_CHANNELS = 8  # under so many, the filters are read in place and the image's windows are packed


def folded_scale(weight: torch.Tensor | None, variance: torch.Tensor, eps: float) -> torch.Tensor:
    return (1 if weight is None else weight) / (variance + eps).sqrt()


def folded_filters(filters: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return filters * scale.view(-1, *[1] * (filters.dim() - 1))


def folded_bias(own: Any, mean: torch.Tensor, scale: torch.Tensor, shift: Any) -> torch.Tensor:
    return ((0 if own is None else own) - mean) * scale + (0 if shift is None else shift)


_ALWAYS_FOLDED = folded_scale, folded_filters, folded_bias, ir.pack, *REPACKINGS


def _is_view(node: Node) -> bool:
    return is_view(node.args[0].op if node.op is PICK else node.op)


def _bytes(tensors: list[TensorType]) -> int:
    """Of their memory, which is less than a broadcast's elements would take."""
    return sum(span(x.shape, x.strides) * x.dtype.itemsize for x in tensors)


def _is_worth_folding(node: Node) -> bool:
    """Reading a result that is larger than its operands would cost more than computing it."""
    results = list(leaves(node.type))
    operands = tensors_in([operand.type for operand in dict.fromkeys(node.operands)])
    return _is_view(node) or _bytes(results) <= max(_bytes(operands), 64)


def determined_by(graph: Graph, weights: Collection[int]) -> set[Node]:
    """The weights that the graph does not update, and the nodes that follow from those and literals."""
    changing = {node.operands[0].storage for node in graph.nodes if node.mutates}
    chosen = () if graph.updates_in_place else (x for at, x in enumerate(graph.inputs) if at in weights)
    found = {node for node in chosen if has_static_layout(node.type) and node.storage not in changing}
    for node in graph.nodes if found else ():
        is_known = node.op in (CONSTANT, PICK, *_ALWAYS_FOLDED) or (info_of(node.op) and not node.mutates)
        is_fixed = (
            is_known and found.issuperset(node.operands) and all(map(has_static_layout, leaves(node.type)))
        )
        if is_fixed and (node.op is CONSTANT or not symbols_in((node.args, node.kwargs))):
            found.add(node)
    return found


def _constants(graph: Graph, weights: Collection[int]) -> set[Node]:
    """Those of the determined nodes that are better computed once."""
    determined = determined_by(graph, weights)
    found = {node for node in determined if node.op is INPUT or node.op in _ALWAYS_FOLDED}
    for node in reversed(graph.nodes):
        found.update(node.operands if node in found else ())
    for node in graph.nodes:
        if (
            node in determined
            and node.operands
            and found.issuperset(node.operands)
            and _is_worth_folding(node)
        ):
            found.add(node)
    return found


def weights_to_repack(graph: Graph) -> set[int]:
    """The positions of the inputs that quantized weights are repacked from, even without `freezing`."""
    needed = set(graph.find(*REPACKINGS))
    for node in reversed(graph.nodes) if needed else ():
        needed.update(node.operands if node in needed else ())
    return {at for at, node in enumerate(graph.inputs) if node in needed}


def fold_batch_norms(graph: Graph, weights: Collection[int]) -> Graph:
    """Only in float32. In half precision a folded filter would be rounded, and may even underflow."""
    constants, replacements = _constants(graph, weights), {}
    for norm in graph.find(aten._native_batch_norm_legit_no_training.default):
        convolution, weight, shift, mean, variance, _, eps = norm.args
        if convolution.op is not aten.convolution.default or graph.only_user(convolution) is not norm:
            continue
        x, filters, bias, *settings = convolution.args
        is_plain = not convolution.named_arguments()["transposed"] and type(eps) is float
        is_constant = constants.issuperset(filter(None, (filters, bias, weight, shift, mean, variance)))
        if (
            is_plain
            and is_constant
            and filters.type.dtype == torch.float32
            and list(graph.picks(norm) or ()) == [0]
        ):
            vector = filters.type.new(filters.type.shape[:1])
            scale = Node(folded_scale, (weight, variance, eps), vector)
            filters = Node(
                folded_filters, (filters, scale), filters.type.new(filters.type.shape, filters.type.strides)
            )
            bias = Node(folded_bias, (bias, mean, scale, shift), vector)
            replacements[norm] = (
                Node(convolution.op, (x, filters, bias, *settings), norm.type[0], source=norm.source),
            )
    return graph.replace(replacements)


def _packing_order(node: Node, row: Microkernel) -> tuple[int, ...] | None:
    """The dimensions of the weights, with that of N first. None where they are better read in place."""
    x, weights = node.args[0].type, node.args[1].type
    if isinstance(node.operation, ir.Convolution):
        suits = node.operation.groups == 1 and x.strides[1] == 1 and weights.shape[1] >= _FEWEST_CHANNELS
        return ir.filter_order(weights.rank) if suits and not node.operation.is_gradient else None
    # A GEMV streams the weights in place, which is faster and rounds less.
    most = _vm.QUANTIZED_GEMV_COLUMNS if row.name == "int8" else _vm.GEMV_COLUMNS
    has_zero_points = row.dtype == torch.int8 and bool(node.args[2] or node.operation.zero_point)
    is_gemv = type(x.shape[0]) is int and x.shape[0] <= most and not has_zero_points
    return ir.MATRIX_ORDER if weights.rank == 2 and not is_gemv else None


def pack_weights(graph: Graph, weights: Collection[int], options: Options) -> Graph:
    constants, determined, replacements = _constants(graph, weights), determined_by(graph, weights), {}

    @functools.cache
    def packed(b: Node, packing: ir.Packing, order: tuple[int, ...]) -> Node:
        n, (nr, kr) = b.type.shape[order[0]], packing
        k = b.type.numel // n
        return Node(
            ir.pack,
            (b, tuple(packing), order),
            b.type.new([-(-n // nr), -(-k // kr) * kr * nr]),
        )

    for node in graph.find(ir.Matmul, ir.Convolution):
        x, b = node.args[:2]
        _, dtype, nr, kr = row = options.microkernel(x.type.dtype, b.type.dtype)
        # Filters are few beside the work on them, so quantized ones are worth widening once.
        is_fixed = b in (determined if isinstance(node.operation, ir.Convolution) else constants)
        if dtype != b.type.dtype or not is_fixed or x in constants or is_left_to_library(node, options):
            continue
        # A panel that is mostly empty would cost memory, and time.
        if (order := _packing_order(node, row)) and 4 * b.type.shape[order[0]] >= nr:
            packing = ir.Packing(nr, kr)
            unpack = Node(ir.unpack, (b, tuple(packing), order, b.type.shape), b.type)
            operation = node.operation._replace(packing=packing)
            replacements[node] = absorbing(node, 1, packed(b, packing, order), unpack, operation)
    return graph.replace(replacements)


def hoist_constants(graph: Graph, weights: Collection[int]) -> Graph:
    """Replaces the computed constants by one call of a graph, whose results the runtime remembers."""
    constants = _constants(graph, weights)
    returned, kept = {node.storage for node in graph.output.operands}, []
    for node in reversed(graph.nodes):
        if node in constants and node.op is not INPUT and not constants.issuperset(graph.users[node]):
            # The caller may change what is returned. A view costs nothing, and would keep its weight alive.
            if _is_view(node) or not is_strided(node.type) or node.storage in returned:
                constants.remove(node)
            else:
                kept.append(node)
    if not kept:
        return graph
    needed = set(kept)
    for node in reversed(graph.nodes):
        needed.update(node.operands if node in needed else ())
    body = Graph.of((), (node for node in graph.nodes if node in needed), tuple(kept))
    call = Node(constants_of, (body, *body.inputs), tuple(node.type for node in kept))
    first = next(node for node in graph.nodes if node.op is not INPUT)
    picks = [pick(call, number) for number in range(len(kept))]
    gone = {node: None for node in constants if node.op is not INPUT}
    return graph.replace(gone | dict(zip(kept, picks, strict=True)), before={first: picks})
