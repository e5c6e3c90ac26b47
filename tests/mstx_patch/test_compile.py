"""torch.compile must do exactly the same work with and without the patch."""

import contextlib
import gc
import io
import re
import signal
import time

import pytest
import torch
from torch._dynamo.utils import counters

import mstx_patch
from mstx_patch import annotate, apply_mstx_patch, mark, range_end, range_start
from tests.harness.models import build_model, make_batch

from .support import counts, make_loader, make_model, summary

STEPS = 4


class Compiler:
    def __init__(self):
        torch._dynamo.reset()
        counters.clear()
        self.graphs = []

    def backend(self, graph, inputs):
        self.graphs.append([(node.op, str(node.target)) for node in graph.graph.nodes if "call" in node.op])
        return graph.forward

    def __call__(self, function, **options):
        return torch.compile(function, backend=self.backend, **options)

    def work(self):
        """The graphs, the count of breaks, the frames that Dynamo looked at, and the count of recompiles."""
        recompiles = sum(map(len, torch._dynamo.utils.guard_failures.values()))
        # Of the job, of its optimizer and of ours: others come and go with imports and finalizers.
        seen = [code for reference in torch._dynamo.convert_frame.input_codes.seen if (code := reference())]
        frames = [code.co_name for code in seen if re.search("mstx_patch|torch/optim/", code.co_filename)]
        return self.graphs, sum(counters["graph_break"].values()), frames, recompiles


class Net(torch.nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.layers, self.breaks = make_model(), breaks

    def forward(self, inputs):
        inputs = inputs.sin()
        if self.breaks:
            torch._dynamo.graph_break()
        return self.layers(inputs)


def loop(forward, update):
    for (inputs,) in make_loader(STEPS):
        forward(inputs).sum().backward()
        update()


def compiled_module(compile, model, optimizer):
    loop(compile(model), optimizer.step)


def full_graph(compile, model, optimizer):
    model.breaks = False
    loop(compile(model, fullgraph=True), optimizer.step)


def module_in_full_graph(compile, model, optimizer):
    model.breaks = False
    loop(compile(lambda inputs: model(inputs) * 2, fullgraph=True), optimizer.step)


def compiled_optimizer(compile, model, optimizer):
    loop(model, compile(optimizer.step))


def scheduled_optimizer(compile, model, optimizer):
    torch.optim.lr_scheduler.StepLR(optimizer, 100)
    loop(model, compile(lambda: optimizer.step()))


def whole_step(compile, model, optimizer):
    @compile
    def step(inputs):
        model(inputs).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    for (inputs,) in make_loader(STEPS):
        step(inputs)


def whole_loop(compile, model, optimizer):
    @compile
    def epoch(loader):
        for (inputs,) in loader:
            model(inputs).sum().backward()
            optimizer.step()
            gc.collect(0)
        torch.save(model.state_dict(), io.BytesIO())

    epoch(make_loader(STEPS))


def backward_and_save_as_breaks(compile, model, optimizer):
    @compile
    def step(batches):
        (inputs,) = next(batches)
        model(inputs).sum().backward()
        torch.save(inputs.cos(), io.BytesIO())

    batches = iter(make_loader(STEPS))
    for _ in range(STEPS):
        step(batches)
        optimizer.step()


@pytest.mark.parametrize(
    ("job", "forwards"),
    [
        (compiled_module, STEPS),
        (full_graph, STEPS),
        (module_in_full_graph, 0),
        (compiled_optimizer, STEPS),
        (scheduled_optimizer, STEPS),
        (whole_step, STEPS),
        (whole_loop, STEPS),
        (backward_and_save_as_breaks, STEPS),
    ],
)
def test_graphs_breaks_and_recompiles_are_the_same(trace, job, forwards):
    def run(patched):
        compile, model = Compiler(), Net(breaks=True)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        with apply_mstx_patch(trace, model=model) if patched else contextlib.nullcontext():
            job(compile, model, optimizer)
        return compile.work(), model.state_dict()

    (plain, plain_weights), (patched, patched_weights) = run(False), run(True)
    assert plain[0]
    assert patched == plain
    torch.testing.assert_close(patched_weights, plain_weights, rtol=0, atol=0)
    found = counts(trace)
    assert [found["step"], found["backward"], found["optimizer"]] == [STEPS] * 3
    assert found.get("forward", 0) == forwards


class Called(torch.nn.Linear):
    def __call__(self, *args):
        return super().__call__(*args)


def hooked():
    model = Net()
    model.register_forward_hook(lambda module, inputs, output: output + 1)
    return model


@pytest.mark.parametrize("build", [Net, hooked, lambda: Called(4, 1)], ids=["plain", "hook", "__call__"])
@pytest.mark.parametrize("order", ["+ecvc", "+cevec", "c+cevec-c"])
def test_finding_the_model_changes_no_compile(trace, build, order):
    """The letters: apply, remove, an eager step, a compiled one, and an evaluation."""

    def work(patched):
        compile, model = Compiler(), build()
        optimizer, compiled = torch.optim.SGD(model.parameters()), compile(lambda x: model(x), fullgraph=True)
        for action in order:
            if action in "ec":
                loop(model if action == "e" else compiled, optimizer.step)
            elif action == "v":
                with torch.no_grad():
                    model.eval()(torch.ones(4))
                model.train()
            elif patched:
                apply_mstx_patch(trace) if action == "+" else mstx_patch.remove_mstx_patch()
        mstx_patch.remove_mstx_patch()
        return compile.work()

    assert work(True) == work(False)
    assert counts(trace)["step"] >= 2 * STEPS


def test_a_closure_in_a_compiled_update_changes_no_compile(trace):
    def work(recording):
        compile, model = Compiler(), Net()
        update = compile(torch.optim.SGD(model.parameters()).step)
        with recording:
            for (inputs,) in make_loader(STEPS):
                update(lambda inputs=inputs: model(inputs).sum().backward())
        return compile.work()

    assert work(contextlib.nullcontext()) == work(apply_mstx_patch(trace))
    assert counts(trace)["step"] == STEPS


@pytest.mark.parametrize(("dynamic", "recompiles"), [(False, 5), (None, 1)])
def test_each_compile_is_a_range_and_each_recompile_has_its_reason(trace, dynamic, recompiles):
    model = Net()
    compiled, optimizer = Compiler()(model, dynamic=dynamic), torch.optim.SGD(model.parameters())
    with apply_mstx_patch(trace):
        for rows in range(2, 8):
            compiled(torch.ones(rows, 4)).sum().backward()
            optimizer.step()
    result = summary(trace)
    assert result["phases"]["compile"]["count"] == 1 + recompiles
    assert [(each["step"], each["function"], each["reason"]) for each in result["recompiles"]] == [
        (step, "forward", f"tensor 'inputs' size mismatch at index 0. expected {step + 1}, actual {step + 2}")
        for step in range(1, 1 + recompiles)
    ]
    assert [verdict["kind"] for verdict in result["verdicts"]] == ["recompiling"] * (recompiles > 1)


def test_this_file_would_notice_a_hook_that_harms_compilation():
    def work(hooked):
        compile, model = Compiler(), Net()
        if hooked:
            model.layers.register_forward_pre_hook(lambda *_: time.perf_counter_ns() and None)
        compile(model)(torch.ones(4))
        return compile.work()

    assert work(hooked=False) == work(hooked=False) != work(hooked=True)


def test_a_transformer_is_one_graph_and_applying_or_removing_recompiles_nothing(trace):
    compile, model = Compiler(), build_model("llama", layers=1, width=16)
    compiled = compile(model, fullgraph=True)
    compiled(**make_batch("llama")).loss.backward()
    warm = repr(compile.work())
    with apply_mstx_patch(trace, model=compiled):
        compiled(**make_batch("llama")).loss.backward()
    compiled(**make_batch("llama")).loss.backward()
    assert repr(compile.work()) == warm
    assert len(compile.graphs) == 1
    assert counts(trace) == {"step": 1, "forward": 1, "backward": 1}


@annotate("helper")
def decorated(x):
    return x.cos()


def annotated(x):
    with mstx_patch.annotate("block", domain="mine"):
        range_id = range_start("by id")
        mark("mark")
        x = decorated(x.sin())
        range_end(range_id)

    @annotate("named")
    @annotate
    def inner(x):
        return torch.nn.functional.relu(x)

    return inner(x)


def test_annotations_add_nothing_to_a_full_graph_whether_on_or_off(trace):
    compile = Compiler()
    compile(lambda x: torch.nn.functional.relu(x.sin().cos()), fullgraph=True)(torch.ones(2))
    expected = (compile.graphs, 0, ["annotated"], 0)

    compile = Compiler()
    compiled = compile(annotated, fullgraph=True)
    with apply_mstx_patch(trace, signal="USR1"):
        compiled(torch.ones(2))
        signal.raise_signal(signal.SIGUSR1)
        compiled(torch.ones(2))
    annotated(torch.ones(2))
    torch.testing.assert_close(compiled(torch.ones(2)), torch.ones(2).sin().cos())
    assert compile.work() == expected
    assert counts(trace) == {"compile": 1}


def test_a_message_that_changes_recompiles_nothing(trace):
    compile = Compiler()

    @compile
    def function(x, message):
        with annotate(message):
            mark(message)
            return x.sin()

    with apply_mstx_patch(trace):
        for message in "abc":
            function(torch.ones(2), message)
    graphs, compile = len(compile.graphs), Compiler()
    # Dynamo before 2.13 may guard on a string's text when it is asked only for its type.
    asks_for_the_type = compile(lambda x, message: x.sin() if isinstance(message, str) else x)
    for message in "abc":
        asks_for_the_type(torch.ones(2), message)
    assert graphs == (1 if torch.__version__ >= "2.13" else len(compile.graphs))


def test_a_block_around_a_graph_break_keeps_both_graphs(trace):
    def work(block):
        def function(x):
            with block("block"):
                x = x.sin()
                torch._dynamo.graph_break()
                return x.cos()

        compile = Compiler()
        compiled = compile(function)
        for _ in range(2):
            compiled(torch.ones(2))
        return compile.work()

    plain = work(lambda _: contextlib.nullcontext())
    with apply_mstx_patch(trace):
        assert work(annotate) == plain
    assert len(plain[0]) == 2


@pytest.mark.parametrize("outermost", ["annotate", "compile"])
def test_a_decorator_around_a_compiled_function_is_recorded(trace, outermost):
    def function(x):
        return x.sin()

    compile = Compiler()
    compile(function, fullgraph=True)(torch.ones(2))
    plain, compile = compile.work(), Compiler()
    if outermost == "annotate":
        both = annotate("whole")(compile(function, fullgraph=True))
    else:
        both = compile(annotate("whole")(function), fullgraph=True)
    with apply_mstx_patch(trace):
        both(torch.ones(2))
        both(torch.ones(2))
    assert compile.work() == plain
    assert counts(trace) == {"whole": 2, "compile": 1}


def test_export_sees_nothing_of_us_even_while_the_profiler_runs(trace):
    class Annotated(Net):
        def forward(self, inputs):
            with annotate("block"):
                return super().forward(inputs)

    def exported(model):
        return [str(node.target) for node in torch.export.export(model, (torch.ones(4),)).graph.nodes]

    plain, model = exported(Net()), Annotated()
    with apply_mstx_patch(trace, model=model), torch.profiler.profile():
        assert exported(model) == plain
