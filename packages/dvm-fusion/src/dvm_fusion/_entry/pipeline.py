"""From an ATen graph to its finished plan. Both backends come this way."""

import functools
from collections.abc import Collection

from torch import fx

from .._checking.checker import with_checks
from .._ir.graph import Graph
from .._ir.plan import Plan
from .._lowering.contractions import lower_contractions
from .._lowering.from_fx import from_fx
from .._options import Options
from .._passes.absorbing import absorb_casts, absorb_padding
from .._passes.attention import find_attention
from .._passes.attention_copies import drop_attention_copies
from .._passes.channels_last import use_channels_last
from .._passes.dropout import split_dropout
from .._passes.freezing import fold_batch_norms, hoist_constants, pack_weights
from .._passes.in_place import update_inputs_in_place, update_intermediates_in_place
from .._passes.random import draw_in_kernels
from .._planning.flex import lower_flex_attention
from .._planning.horizontal_fusion import fuse_horizontally
from .._planning.memory import share_memory
from .._planning.neighbours import join_neighbours
from .._planning.whole_graph import GraphPlanner
from .._targets.host.contractions import is_supported


def optimize(graph: Graph, options: Options, *, is_training: bool, weights: Collection[int] = ()) -> Graph:
    """Runs the passes. `weights` are the positions of the inputs to freeze."""
    freezes = bool(weights) and not is_training
    if not options.fallback_random:
        graph = draw_in_kernels(graph)
    graph = split_dropout(graph)
    if freezes:
        graph = fold_batch_norms(graph, weights)
    graph = lower_contractions(graph, functools.partial(is_supported, options))
    graph = drop_attention_copies(find_attention(graph, options))
    graph = lower_flex_attention(graph, options)
    # In training, the copies with eager's strides would be saved for the backward too.
    if not is_training if options.layout_optimization is None else options.layout_optimization:
        graph = use_channels_last(graph)
    if freezes:
        graph = hoist_constants(pack_weights(graph, weights, options), weights)
    graph = absorb_padding(absorb_casts(graph, options))
    return update_intermediates_in_place(update_inputs_in_place(graph))


def plan_graph(graph: Graph, options: Options, *, is_training: bool, weights: Collection[int] = ()) -> Plan:
    graph = optimize(graph, options, is_training=is_training, weights=weights)
    plan_body = functools.partial(plan_graph, options=options, is_training=is_training)
    plan = join_neighbours(GraphPlanner(graph, options, plan_body).run(), is_training=is_training)
    plan = share_memory(with_checks(plan, options) if options.check else plan, is_training=is_training)
    return fuse_horizontally(plan)


def make_plan(
    module: fx.GraphModule, options: Options, *, is_training: bool, weights: Collection[int] = ()
) -> Plan:
    return plan_graph(from_fx(module), options, is_training=is_training, weights=weights)
