"""From an ATen graph to its finished plan. Both backends come this way."""

import functools
from collections.abc import Collection

import torch
from torch import fx

from .._checking.checker import with_checks
from .._ir.contractions import Matmul
from .._ir.graph import Graph
from .._ir.plan import Plan
from .._lowering.contractions import lower_contractions
from .._lowering.from_fx import from_fx
from .._options import Options
from .._passes.absorbing import absorb_casts, absorb_padding
from .._passes.attention import find_attention
from .._passes.attention_copies import drop_attention_copies
from .._passes.channels_last import pool_in_channels_last, trains_faster_in_channels_last, use_channels_last
from .._passes.common_subexpressions import merge_common_subexpressions
from .._passes.convolutions import rewrite_convolutions
from .._passes.dropout import split_dropout
from .._passes.freezing import (
    determined_by,
    fold_batch_norms,
    hoist_constants,
    pack_weights,
    weights_to_repack,
)
from .._passes.in_place import update_inputs_in_place, update_intermediates_in_place
from .._passes.quantized.integers import multiply_in_integers
from .._passes.quantized.weights import has_codes, read_quantized_weights
from .._passes.random import draw_in_kernels
from .._planning.bands import join_in_bands
from .._planning.flex import lower_flex_attention
from .._planning.horizontal_fusion import fuse_horizontally
from .._planning.memory import share_memory
from .._planning.neighbours import join_neighbours
from .._planning.whole_graph import GraphPlanner
from .._targets.host.contractions import is_supported


def _with_quantized_operands(graph: Graph, options: Options, weights: Collection[int]) -> Graph:
    # Layers with the same input, such as attention's three projections, each quantize it for themselves.
    if any(node.type.dtype == torch.int32 for node in graph.find(Matmul)):
        graph = merge_common_subexpressions(graph)
    if options.matmul_dtypes:
        graph = multiply_in_integers(graph)
    return read_quantized_weights(graph, determined_by(graph, weights), options)


def optimize(graph: Graph, options: Options, *, is_training: bool, weights: Collection[int] = ()) -> Graph:
    """Runs the passes. `weights` are the positions of the inputs that seldom change."""
    weights = () if is_training else weights
    freezes = bool(weights) and options.freezing
    if not options.fallback_random:
        graph = draw_in_kernels(graph)
    graph = rewrite_convolutions(split_dropout(graph), options)
    if freezes:
        graph = fold_batch_norms(graph, weights)
    graph = lower_contractions(graph, functools.partial(is_supported, options))
    graph = drop_attention_copies(find_attention(graph, options))
    graph = lower_flex_attention(graph, options)
    is_faster = not is_training or trains_faster_in_channels_last(graph)
    if is_faster if options.layout_optimization is None else options.layout_optimization:
        graph = use_channels_last(graph)
    if options.layout_optimization is not False:
        graph = pool_in_channels_last(graph)
    if has_codes(graph) and not graph.updates_in_place:
        graph = _with_quantized_operands(graph, options, weights)
    if freezes:
        graph = hoist_constants(pack_weights(graph, weights, options), weights)
    elif repacked := weights_to_repack(graph):
        graph = hoist_constants(graph, repacked)
    graph = absorb_padding(absorb_casts(graph, options))
    return update_intermediates_in_place(update_inputs_in_place(graph))


def plan_graph(graph: Graph, options: Options, *, is_training: bool, weights: Collection[int] = ()) -> Plan:
    graph = optimize(graph, options, is_training=is_training, weights=weights)
    return plan_optimized(graph, options, is_training=is_training)


def plan_optimized(graph: Graph, options: Options, *, is_training: bool) -> Plan:
    plan_body = functools.partial(plan_graph, options=options, is_training=is_training)
    plan = join_neighbours(GraphPlanner(graph, options, plan_body).run(), is_training=is_training)
    plan = share_memory(with_checks(plan, options) if options.check else plan, is_training=is_training)
    return fuse_horizontally(plan if is_training else join_in_bands(plan, graph.example))


def make_plan(
    module: fx.GraphModule, options: Options, *, is_training: bool, weights: Collection[int] = ()
) -> Plan:
    return plan_graph(from_fx(module), options, is_training=is_training, weights=weights)
