"""Compiled graphs against their eager selves."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import checkpoint

from online_dispatch import OpFailedError, check
from online_dispatch._intercept.compiled import COMPILES_UNDER_MODES
from tests.harness.models import build_model, make_batch
from tests.harness.processes import run_python
from tests.online_dispatch.saved import saved_calls

pytestmark = pytest.mark.skipif(not COMPILES_UNDER_MODES, reason="this torch runs checked steps uncompiled")
aten = torch.ops.aten


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()


class Layer(torch.nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.linear, self.norm, self.dropout = torch.nn.Linear(16, 16), torch.nn.BatchNorm1d(16), dropout

    def forward(self, x):
        hidden = self.norm(self.linear(x))
        hidden = F.silu(hidden)
        return x + F.dropout(hidden, self.dropout) * 2


SILU_LINE = inspect.getsourcelines(Layer.forward)[1] + 2
X = torch.randn(64, 16, generator=torch.Generator().manual_seed(0))


def layers(dropout=0.0):
    torch.manual_seed(0)
    return torch.nn.Sequential(Layer(dropout), Layer(dropout), Layer(dropout))


def rewriting(target, replacement, which=-1, when=lambda node: True):
    """A backend with a pass that changes one node of the graph that it is given."""

    def backend(graph, example_inputs):
        for node in [node for node in graph.graph.nodes if node.target == target][which:][:1]:
            if when(node):
                node.target = replacement
        graph.recompile()
        return graph.forward

    return backend


def other_masks(graph, example_inputs):
    """Right, but like Inductor it has a random stream of its own."""

    def run(*inputs):
        torch.rand(3)
        return graph.forward(*inputs)

    return run


def graph_calls(run):
    return [call for call in saved_calls(run.folder) if call.op.startswith("torch.compile.")]


def step(model, backend, x=X):
    return lambda: torch.compile(model, backend=backend)(x).square().mean().backward()


SCRIPT = """
import sys, torch, torch.nn.functional as F
from tests.harness.models import build_model, make_batch

def is_silu(node):
    return node.target is F.silu

def faulty(graph, example_inputs):
    for node in list(filter(is_silu, graph.graph.nodes))[-1:]:
        node.target = F.relu
    graph.recompile()
    return graph.forward

model = torch.compile(build_model("llama"), backend=faulty)
model(**make_batch("llama")).loss.backward()
"""


@pytest.mark.slow
def test_a_wrong_pass_in_a_llama_is_named_and_reproduced(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    done = run_python("-m", "online_dispatch", "run", "-o", "out", "train.py", cwd=tmp_path, check=False)
    assert done.returncode == 1 and "1. torch.compile.faulty: mismatch" in done.stderr, done.stderr
    assert "in LlamaForCausalLM.model.layers.1.mlp.act_fn" in done.stderr and "activations.py" in done.stderr
    assert "first op to differ is `silu`" in done.stderr and "--fallback" not in done.stderr
    (script,) = tmp_path.glob("out/rank0/dumps/*.py")
    assert "linear(" not in script.read_text().partition("class Graph")[2].partition("CALL =")[0]
    (tmp_path / "train.py").unlink()
    again = run_python(script, cwd=tmp_path, check=False)
    assert again.returncode == 1 and "output[0]: it is up to" in again.stdout, again.stderr


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_the_first_module_and_line_are_named(checked, dtype, dropout):
    def backend(graph, example_inputs):
        rewriting(F.silu, F.relu, which=1)(graph, example_inputs)
        return other_masks(graph, example_inputs)

    (call,) = checked(step(layers(dropout).to(dtype), backend, X.to(dtype))).failures
    assert (call.module, call.phase, call.source.line) == ("Sequential.1", "forward", SILU_LINE)


def wrong_silu_backward(graph, example_inputs):
    def backward(graph, example_inputs):
        for node in graph.graph.find_nodes(op="call_function", target=aten.silu_backward.default)[:1]:
            node.target = aten.gelu_backward.default
        graph.recompile()
        return graph.forward

    return aot_autograd(fw_compiler=lambda graph, _: graph.forward, bw_compiler=backward)(
        graph, example_inputs
    )


@pytest.mark.filterwarnings("ignore:.*boxed")
def test_a_wrong_backward_is_named_by_its_forward_line_and_reproduced(checked, cli):
    (call,) = checked(step(layers(), wrong_silu_backward)).failures
    assert (call.module, call.phase, call.source.line) == ("Sequential.2", "backward", SILU_LINE)
    assert "the backward of `silu`" in call.reason and call.reason.startswith("the gradient of ")
    script = {"__name__": "reproducer"}
    with open(call.dump) as file:
        exec(file.read().replace("    sys.exit(main(", "    pass\nTENSORS = (("), script)
    for backend, status in ((script["BACKEND"], 1), ("aot_eager", 0)):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("sys.argv", ["reproducer"])
            script["BACKEND"] = backend
            script["TENSORS"].seek(0)
            assert script["main"](script["TENSORS"]) == status
    assert "run it with python" in cli("replay", call.dump)[1]


def test_it_says_when_looking_inside_makes_the_fault_vanish(checked):
    in_a_module = rewriting(F.silu, F.relu, when=lambda node: len(node.users) == 1)
    (call,) = checked(step(layers(), in_a_module)).failures
    assert "fault vanish, unless" in call.reason and call.module == "Sequential.2" and call.dump

    whole = rewriting(F.silu, F.relu, when=lambda node: len(node.graph.output_node().args[0]) == 1)
    (call,) = checked(step(layers(), whole)).failures
    assert "fault vanish, so" in call.reason and call.module == "Sequential" and call.dump


@pytest.mark.parametrize(
    ("dropout", "words"),
    [
        (lambda x, p, *_: F.dropout(x, p) * (1 - p), "differs from eager"),
        (lambda x, p, *_: x / (1 - p), "it dropped 0.0% of the values, not 30.0%"),
        (lambda x, p, *_: F.dropout(x, p).detach() + F.dropout(x - x.detach(), p), "the gradient of"),
    ],
    ids=["unscaled", "none", "another mask in backward"],
)
def test_a_wrong_dropout_is_not_hidden_by_its_randomness(checked, dropout, words):
    def backend(graph, example_inputs):
        rewriting(F.dropout, dropout)(graph, example_inputs)
        return other_masks(graph, example_inputs)

    (call,) = checked(step(layers(0.3), backend)).failures
    assert words in call.reason


def test_a_compiled_optimizer_is_checked_and_steps_only_once(checked):
    def weight_after(backend):
        weight = torch.nn.Parameter(X.clone())
        weight.grad = torch.ones_like(weight)
        torch.compile(torch.optim.SGD([weight], lr=0.5).step, backend=backend)()
        found.append(weight.detach())

    found = []
    run = checked(lambda: weight_after("aot_eager"))
    assert [call.status for call in graph_calls(run)] == ["pass"] and torch.equal(found[0], X - 0.5)
    (call,) = checked(lambda: weight_after(rewriting("add_", "sub_"))).failures
    assert call.phase == "optimizer" and torch.equal(found[1], X + 0.5)


def test_a_buffer_that_is_left_stale_fails(checked):
    def forgetful(graph, example_inputs):
        return lambda *inputs: graph.forward(*(x if x.requires_grad else x.clone() for x in inputs))

    (call,) = checked(step(layers(), forgetful)).failures
    assert any(name in call.reason for name in ("norm.running_", "norm.num_batches_tracked"))


PROGRAMS = {
    "dropout": lambda model, compile: compile(model)(X),
    "a checkpoint inside": lambda model, compile: compile(
        lambda x: checkpoint(model[0].linear, F.dropout(x), use_reentrant=False)
    )(X),
    "inside a checkpoint": lambda model, compile: checkpoint(compile(model), X, use_reentrant=False),
    "an input in place": lambda model, compile: compile(lambda x, y: x.mul_(2) + y)(h := model(X), h[0]),
    "noise": lambda model, compile: compile(
        lambda x: model(x + torch.randn_like(x) * torch.empty(16).uniform_())
    )(X),
    "a graph break": lambda model, compile: compile(lambda x: model(x) * model(x).sum().tolist())(X),
    "sizes that change": lambda model, compile: sum(compile(model)(X[:rows]).sum() for rows in (8, 9, 10)),
    "autocast": lambda model, compile: torch.autocast("cpu")(compile(model))(X),
}


@pytest.mark.parametrize(
    ("program", "backend"), [*((name, other_masks) for name in PROGRAMS), ("dropout", "aot_eager")]
)
def test_a_right_backend_passes_and_the_job_is_unchanged(checked, program, backend):
    def results():
        torch._dynamo.reset()
        model = layers(0.3)
        loss = PROGRAMS[program](model, lambda f: torch.compile(f, backend=backend)).float().square().mean()
        loss.backward()
        return loss, model.state_dict(), [p.grad for p in model.parameters()], torch.get_rng_state()

    expected, found = results(), []
    run = checked(lambda: found.append(results()))
    assert not run.failures and {call.phase for call in graph_calls(run)} == {"forward", "backward"}, (
        run.summary()
    )
    torch.testing.assert_close(found[0], expected, rtol=0, atol=0)


def test_a_graph_from_before_the_run_is_checked_and_can_stop_the_job(tmp_path, recwarn):
    compiled = torch.compile(layers(), backend=rewriting(F.silu, F.relu))
    compiled(X)
    for _ in range(2):
        run = check(tmp_path, quiet=True, stop_on_failure=True)
        with pytest.raises(OpFailedError, match="first op to differ"), run:
            compiled(X)
    assert not [warning for warning in recwarn if "global hooks" in str(warning.message)]


def test_what_cannot_run_twice_is_counted_as_unchecked(checked):
    calls = []

    @torch.library.custom_op("od_compiled::counted", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        calls.append(1)
        return x.clone()

    counted.register_fake(torch.empty_like)
    run = checked(lambda: torch.compile(lambda x: counted(x).sin(), backend="eager")(X))
    assert len(calls) == 1 and "it holds a custom op" in run.summary() and "100%" not in run.summary()
    assert not graph_calls(checked(step(layers(), "eager"), skip_ops="compile"))


def test_a_nan_inside_a_graph_is_named(checked):
    model = layers()
    model[1].linear.weight.data.mul_(1e30)
    run = checked(
        lambda: torch.compile(lambda x: model[1].linear(model[0](x)).square().sum(), backend="eager")(
            X
        ).item(),
        ops="compile,item",
    )
    (call,) = run.warnings
    assert "`square` makes NaN or inf" in call.reason and call.reaches == "the loss" and not run.failures


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "autocast"])
@pytest.mark.parametrize("name", ["gpt2", "llama", "resnet"])
def test_inductor_raises_no_false_alarm(checked, name, precision):
    assert_no_false_alarm(checked, "inductor", name, precision)


def assert_no_false_alarm(checked, backend, name, precision, layers=2, steps=3):
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    model = build_model(name, layers=layers).to(dtype)
    compiled, optimizer = torch.compile(model, backend=backend), torch.optim.AdamW(model.parameters())

    def train():
        for seed in range(steps):
            batch = {
                key: x.to(dtype) if x.is_floating_point() else x
                for key, x in make_batch(name, seed=seed).items()
            }
            with torch.autocast("cpu", enabled=precision == "autocast"):
                loss = compiled(**batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    run = checked(train, ops="compile")
    phases = [call.phase for call in graph_calls(run)]
    assert not run.failures and phases.count("backward") >= steps, run.summary()
    assert not [reason for op, reason in run.skipped if op.startswith("torch.compile")], run.summary()
