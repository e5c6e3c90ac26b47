"""The graph, and what the passes and the planner promise about it."""

import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from dvm_fusion._entry.pipeline import optimize, plan_graph
from dvm_fusion._ir.graph import INPUT, Graph, Node, TensorType
from dvm_fusion._loader import LoadedPlan
from dvm_fusion._lowering.from_fx import from_fx
from dvm_fusion._options import Options
from dvm_fusion._planning.planner import Planner

aten = torch.ops.aten
OPTIONS = Options(cpu_matmul=True)


def graph_of(fn, *args):
    return from_fx(make_fx(fn, tracing_mode="fake")(*args))


def test_a_graph_that_was_never_traced_is_planned_and_runs():
    kind = TensorType(torch.float32, (40, 40), (40, 1))
    x = Node(INPUT, (), kind)
    product = Node(aten.mm.default, (x, x), kind)
    result = Node(aten.relu.default, (product,), kind)
    plan = plan_graph(Graph.of([x], [product, result], result), OPTIONS, is_training=False)
    (step,) = plan.steps
    assert (step.origin.name, step.epilogue.origin.name) == ("dvm::matmul", "dvm_relu")
    real = torch.randint(-3, 4, (40, 40)).float()
    assert torch.equal(LoadedPlan(plan, OPTIONS)(real), (real @ real).relu())


def test_passes_leave_the_graph_that_they_are_given_unchanged():
    def fn(image, filters):
        return F.conv2d(F.pad(image, (1, 1, 1, 1)), filters).relu()

    graph = graph_of(fn, torch.ones(1, 16, 8, 8), torch.ones(16, 16, 3, 3))
    before = str(graph)
    after = str(optimize(graph, OPTIONS, is_training=False))
    assert str(graph) == before
    assert ("constant_pad_nd" in before, "constant_pad_nd" in after) == (True, False)
    assert "padding=(1, 1)" in after


def test_replacing_a_node_drops_what_only_it_needed():
    graph = graph_of(lambda x: x.sin().cos().exp(), torch.ones(3))
    (x,), (cosine,) = graph.inputs, graph.find(aten.cos.default)
    replaced = graph.replace({cosine: Node(aten.neg.default, (x,), cosine.type)})
    assert [node.op for node in replaced.nodes[1:-1]] == [aten.neg.default, aten.exp.default]


def test_a_repeated_layer_is_scheduled_once(monkeypatch):
    def layers(x, weight, scales):
        for scale in scales:
            x = (x @ weight).tanh() * scale
        return x

    scheduled, schedule = [], Planner.schedule
    monkeypatch.setattr(Planner, "schedule", lambda *args: scheduled.append(1) or schedule(*args))
    args, scales = (torch.randn(40, 40), torch.randn(40, 40) / 6), (2.0, 0.0, -0.0, 2.0, 2.0, 0.0, -0.0)
    plan = plan_graph(graph_of(lambda *args: layers(*args, scales), *args), OPTIONS, is_training=False)
    assert len(scheduled) == 3  # 0.0 and -0.0 are different layers
    assert torch.equal(LoadedPlan(plan, OPTIONS)(*args).signbit(), layers(*args, scales).signbit())
