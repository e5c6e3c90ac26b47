"""Planning a saved program for this processor. What follows from its weights alone becomes weights too."""

from typing import NamedTuple

import torch

from ..._ir.constants import constants_of
from ..._ir.graph import COPY_INTO, INPUT, OUTPUT, PICK, Graph, Node, TensorType, map_nodes
from ..._ir.plan import Plan
from ..._ir.sizes import is_contiguous
from ..._loader import LoadedPlan
from ..._lowering.registry import is_view, registry_fingerprint
from ..._lowering.views import copied
from ..._options import MICROKERNELS, Options
from ..._planning.origins import unfused_plan_of
from ..pipeline import optimize, plan_optimized
from .program import Program


class Planned(NamedTuple):
    plan: Plan  # it takes these weights in place of the program's
    weights: dict[str, torch.Tensor]


def cache_key(options: Options) -> str | None:
    """All that a plan depends on besides its program. None if that cannot be told."""
    code, processor = registry_fingerprint(), (MICROKERNELS[options.isa], options.matmul_dtypes)
    return f"{code} {torch.__version__} {options} {processor}" if code and not options.check else None


def with_fresh_outputs(program: Program) -> Program:
    """Each result is then contiguous and has memory of its own, so that no view is left for ATen to make."""
    graph, seen = program.graph, set[object]()

    def fresh(x: Node) -> Node:
        maker = x.args[0] if x.op is PICK else x
        if not isinstance(x.type, TensorType):
            return x
        is_own = not (maker.op is INPUT or is_view(maker.op) or x.storage in seen)
        seen.add(x.storage)
        return x if is_own and is_contiguous(x.type.shape, x.type.strides) else copied(x)

    # The updates of the state come last, and the copies have to read what was there before.
    outputs = map_nodes(graph.output.args[0], fresh)
    first_update = next(node for node in graph.nodes if node.op in (COPY_INTO, OUTPUT))
    copies = [x for x in outputs if isinstance(x, Node) and x not in graph.position]
    output = graph.output.with_argument(0, outputs)
    return program._replace(graph=graph.replace({graph.output: output}, before={first_update: copies}))


def plan_program(program: Program, options: Options) -> Planned:
    first = len(program.graph.inputs) - len(program.weights)
    graph = optimize(
        program.graph, options, is_training=False, weights=range(first, len(program.graph.inputs))
    )
    tensors = dict(zip(graph.inputs[first:], program.weights.items(), strict=True))
    replacements: dict[Node, Node] = {}
    for call in graph.find(constants_of):
        body, *operands = call.args
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            results = LoadedPlan(unfused_plan_of(body), options)(*(tensors[node][1] for node in operands))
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
