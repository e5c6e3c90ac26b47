"""From an ATen graph to its finished plan. Both backends come this way."""

import functools
from collections.abc import Collection

from torch import fx

from .._checking.checker import with_checks
from .._ir.plan import Plan
from .._options import Options
from .._planning.absorbing import absorb_casts, absorb_padding
from .._planning.attention import find_attention
from .._planning.channels_last import use_channels_last
from .._planning.dropout import split_dropout
from .._planning.experts import find_grouped_matmuls
from .._planning.flex import drop_transposed_blocks
from .._planning.freezing import Freezer
from .._planning.in_place import update_in_place
from .._planning.memory import share_memory
from .._planning.neighbours import join_neighbours
from .._planning.random import draw_in_kernels
from .._planning.stacking import stack_launches
from .._planning.whole_graph import GraphPlanner


def make_plan(
    module: fx.GraphModule, options: Options, *, is_training: bool, weights: Collection[int] = ()
) -> Plan:
    """The graph is changed on the way, and is of no further use. `weights` are the inputs to freeze."""
    graph = module.graph
    if not options.fallback_random:
        draw_in_kernels(graph)
    split_dropout(graph)
    find_attention(graph, options)
    drop_transposed_blocks(graph)
    find_grouped_matmuls(graph, options)
    if freezer := Freezer(graph, weights) if weights and not is_training else None:
        freezer.fold_batch_norms()
    # In training, the copies with eager's strides would be saved for the backward too.
    if not is_training if options.layout_optimization is None else options.layout_optimization:
        use_channels_last(graph, options)
    if freezer:
        freezer.pack_weights(options)
        freezer.hoist()
    absorb_casts(graph, options)
    update_in_place(graph)
    absorb_padding(graph, options)
    plan_body = functools.partial(make_plan, options=options, is_training=is_training)
    plan = join_neighbours(GraphPlanner(module, options, plan_body).run(), is_training=is_training)
    plan = share_memory(with_checks(plan, options) if options.check else plan, is_training=is_training)
    return stack_launches(plan)
