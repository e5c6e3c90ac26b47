"""From an ATen graph to its finished plan. Both backends come this way."""

import functools

from torch import fx

from .._checking.checker import with_checks
from .._ir.plan import Plan
from .._options import Options
from .._planning.channels_last import use_channels_last
from .._planning.dropout import split_dropout
from .._planning.in_place import update_in_place
from .._planning.memory import share_memory
from .._planning.whole_graph import GraphPlanner


def make_plan(module: fx.GraphModule, options: Options, *, is_training: bool) -> Plan:
    """The graph is changed on the way, and is of no further use."""
    split_dropout(module.graph)
    # In training, the copies with eager's strides would be saved for the backward too.
    if not is_training if options.layout_optimization is None else options.layout_optimization:
        use_channels_last(module.graph)
    update_in_place(module.graph)
    plan_body = functools.partial(make_plan, options=options, is_training=is_training)
    plan = GraphPlanner(module, options, plan_body).run()
    return share_memory(with_checks(plan, options) if options.check else plan, is_training=is_training)
