"""Planning a saved program for this processor. What follows from its weights alone becomes weights too."""

from typing import NamedTuple

import torch

from ..._ir.constants import constants_of
from ..._ir.graph import INPUT, Graph, Node
from ..._ir.plan import Plan
from ..._loader import LoadedPlan
from ..._lowering.registry import registry_fingerprint
from ..._options import MICROKERNELS, Options
from ..._planning.origins import unfused_plan
from ..pipeline import optimize, plan_optimized
from .program import Program


class Planned(NamedTuple):
    plan: Plan  # it takes these weights in place of the program's
    weights: dict[str, torch.Tensor]


def cache_key(options: Options) -> str | None:
    """All that a plan depends on besides its program. None if that cannot be told."""
    code, processor = registry_fingerprint(), (MICROKERNELS[options.isa], options.matmul_dtypes)
    return f"{code} {torch.__version__} {options} {processor}" if code and not options.check else None


def plan_program(program: Program, options: Options) -> Planned:
    first = len(program.graph.inputs) - len(program.weights)
    graph = optimize(
        program.graph, options, is_training=False, weights=range(first, len(program.graph.inputs))
    )
    tensors = dict(zip(graph.inputs[first:], program.weights.items(), strict=True))
    replacements: dict[Node, Node] = {}
    for call in graph.find(constants_of):
        body, *operands = call.args
        compute = unfused_plan(body.inputs, (), body.nodes[len(body.inputs) : -1], body.output.args[0])
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            results = LoadedPlan(compute, options)(*(tensors[node][1] for node in operands))
        for at, picked in (graph.picks(call) or {}).items():
            replacements[picked] = Node(INPUT, (), picked.type, storage=picked.storage)
            tensors[replacements[picked]] = f"cache/{at}", results[at]

    calls = []
    for node in graph.nodes[len(graph.inputs) :]:
        if node not in replacements and node.op is not constants_of:
            calls.append(replacements.setdefault(node, node.with_operands(lambda x: replacements.get(x, x))))
    used = {operand for node in calls for operand in node.operands}
    weights = [node for node in tensors if node in used]
    graph = Graph((*graph.inputs[:first], *weights, *calls), graph.examples)
    return Planned(plan_optimized(graph, options, is_training=False), dict(map(tensors.__getitem__, weights)))
