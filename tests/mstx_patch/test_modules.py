"""Time by module and line, and that finding it leaves the job as it was."""

import contextlib
import math
import sys
import time
import warnings

import pytest
import torch
from torch import nn
from torch.fx import traceback
from torch.utils.checkpoint import checkpoint

from mstx_patch import apply_mstx_patch
from mstx_patch._inspect import nodes, sampler
from mstx_patch._inspect.names import Names
from tests.harness.models import build_model, make_batch

from .jobs import corpus
from .support import in_fork, make_model, place, place_of, printed, summary, train
from .written import loop, sample, span, steps_of, write

pytestmark = pytest.mark.usefixtures("one_thread")


@pytest.fixture(autouse=True)
def short_jobs_with_many_samples(monkeypatch):
    monkeypatch.setattr(corpus, "SECONDS", 0.4)
    monkeypatch.setattr(sampler, "PACE", [(0.003, math.inf)])


def modules(trace):
    return {each["name"]: each for each in summary(trace)["code"]["modules"]}


class Product(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("matrix", torch.randn(512, 512) / 23)

    def forward(self, inputs):
        inputs = inputs.repeat(1, 64)
        inputs = inputs @ self.matrix
        return inputs[:, :8]


def test_an_operator_of_torchs_own_in_backward_leads_to_its_forwards_module_and_line(trace):
    with apply_mstx_patch(trace):
        corpus.fit(corpus.Net(Product(), 0), torch.randn(1024, 8))
    result, found = summary(trace), modules(trace)
    assert found["Net.middle"]["backward_ms"] > 0.6 * result["breakdown"]["owners"]["backward"]["total_ms"]
    backward = next(row for row in result["code"]["step"] if row["phase"] == "backward")
    assert (place(backward["line"]), backward["line"]["within"]) == (
        place_of(Product.forward, "@"),
        "MmBackward0",
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_module_that_is_computed_again_in_backward(trace, reentrant):
    class Saving(corpus.Net):
        def forward(self, inputs):
            return self.last(checkpoint(self.middle, self.first(inputs), use_reentrant=reentrant))

    with apply_mstx_patch(trace):
        corpus.fit(Saving(corpus.Net(nn.Tanh(), 0.005), 0), torch.ones(8))
    first = modules(trace)["Saving.middle.first"]
    assert min(first["forward_ms"], first["backward_ms"]) > 20


def test_evaluation_has_its_modules_too_and_a_loss_is_a_model_of_its_own(trace):
    class Loss(nn.Module):
        def forward(self, outputs):
            time.sleep(0.01)
            return outputs.sum()

    model, loss = corpus.Net(nn.ReLU(), 0.005), Loss()
    optimizer = torch.optim.SGD(model.parameters())
    with apply_mstx_patch(trace):
        for _ in range(10):
            loss(model(torch.ones(8))).backward()
            optimizer.step()
        with torch.no_grad():
            for _ in range(10):
                model.eval()(torch.ones(8))
    found = modules(trace)
    assert min(found["Net.last"][f"{phase}_ms"] for phase in ("forward", "evaluation")) > 10
    assert found["Loss"]["depth"] == 0 and found["Loss"]["total_ms"] > 40


def test_a_librarys_model_gets_its_own_lines_and_its_layers_are_shown_as_one(trace):
    model, batch = build_model("gpt2", layers=6, width=32), make_batch("gpt2")
    with apply_mstx_patch(trace), torch.no_grad():
        for _ in corpus.steps(100):
            model(**batch)
    assert {"GPT2LMHeadModel.transformer.h.*.attn", "GPT2LMHeadModel.transformer.h.*.mlp"} < modules(
        trace
    ).keys()
    assert any("modeling_gpt2.py" in line["file"] for line in summary(trace)["code"]["lines"])


def test_a_compiled_part_is_one_module_in_both_passes(trace):
    middle = Product()
    model = corpus.Net(torch.compile(middle, backend="aot_eager"), 0)
    model(inputs := torch.randn(1024, 8)).sum().backward()
    with apply_mstx_patch(trace):
        corpus.fit(model, inputs)
    found, owners = modules(trace)["Net.middle"], summary(trace)["breakdown"]["owners"]
    assert found["class"] == "Product"
    assert all(found[f"{phase}_ms"] > 0.5 * owners[phase]["total_ms"] for phase in ("forward", "backward"))


def test_names(monkeypatch):
    class Parallel(nn.Module):
        def __init__(self, module):
            super().__init__()
            self.module = module

    names, teacher, student = Names(), make_model(), make_model()
    monkeypatch.setattr(sys.modules["__main__"], "teacher", teacher, raising=False)
    monkeypatch.setattr(sys.modules["__main__"], "student", student, raising=False)
    assert [str(names.of(each)) for each in (Parallel(teacher), student, student[1])] == [
        "teacher",
        "student",
        "student.1 (ReLU)",
    ]
    assert [names.of(each).weights for each in (student, *student)] == [1, 0.82, 0, 0.18]
    first, second, whole = nn.Linear(1, 1), nn.Linear(1, 1), nn.ModuleDict()
    assert [names.of(each).model for each in (first, second)] == ["Linear", "Linear#2"]
    whole["part"], whole["itself"] = first, whole
    assert [str(names.of(each)) for each in (whole, first)] == ["ModuleDict", "ModuleDict.part (Linear)"]


def test_samples_divide_each_phases_exact_time(trace):
    events = loop(100, forward=6, backward=3)
    for index, (start, _) in enumerate(steps_of(events)):
        events.append(span("forward", start + 0.1, 6))
        events.append(sample(start + 1, 10, path=f"layers.{index % 4}.attention"))
        events.append(sample(start + 2, 20, path=f"layers.{index % 4}.mlp"))
        events.append(sample(start + 3, 30, path="head"))
        events += [sample(start + 7, 30, path="head")] * (index % 10 == 0)
    write(trace, events)
    assert (
        "time by module share forward backward Net 90% 60% 30% head (Head) 50% 20% 30% "
        "layers.* (Layer) 40% 40% 0% attention (Attention) 20% 20% 0% mlp (Mlp) 20% 20% 0% "
        "The hottest lines, from 310 samples of the stack: 50% train.py:30 in main (backward, forward) "
    ) in printed("summary", trace)


def anomaly_state():
    return torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled(), traceback.format_stack


def test_anomaly_mode_is_left_as_it_was_even_in_the_middle_of_a_step(trace):
    before, model = anomaly_state(), make_model()
    optimizer = torch.optim.SGD(model.parameters())

    def child():
        assert anomaly_state() == before

    with apply_mstx_patch(trace):
        train(3, model, optimizer)
        assert anomaly_state() == before
    with apply_mstx_patch(trace):
        train(1, model, optimizer)
        assert anomaly_state() != before
        in_fork(child)
    assert anomaly_state() == before


@pytest.mark.parametrize("switched_on", ["before", "around a step", "around backward", "directly"])
def test_the_jobs_own_anomaly_detection_works(trace, switched_on):
    def makes_nan():
        return (model(torch.ones(4)) * 0).sqrt()

    before, model = anomaly_state(), make_model()
    optimizer = torch.optim.SGD(model.parameters())
    with contextlib.ExitStack() as stack, warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        if switched_on == "before":
            stack.enter_context(torch.autograd.set_detect_anomaly(True))
        stack.enter_context(apply_mstx_patch(trace))
        train(1, model, optimizer)
        if switched_on == "directly":
            torch.set_anomaly_enabled(True)
            stack.callback(torch.set_anomaly_enabled, False)
        if switched_on == "around a step":
            stack.enter_context(torch.autograd.detect_anomaly())
        loss = (makes_nan() * 0).sum()
        if switched_on == "around backward":
            stack.enter_context(torch.autograd.detect_anomaly())
        with pytest.raises(RuntimeError, match="SqrtBackward0' returned nan"):
            loss.backward()
        optimizer.step()
        assert anomaly_state()[:2] == (True, True)
    assert "makes_nan" in str(seen[-1].message)
    assert anomaly_state() == before


@pytest.mark.parametrize("left_on", [False, True])
def test_anomaly_detection_that_is_left_on_stands_out(trace, left_on):
    with torch.autograd.set_detect_anomaly(left_on), apply_mstx_patch(trace):
        train(4)
    assert ("anomaly detection is on" in printed("summary", trace)) == left_on


def test_a_graph_that_is_kept_loses_our_hooks_and_a_huge_one_is_left_alone(trace, monkeypatch):
    model, calls = make_model(), []
    optimizer = torch.optim.SGD(model.parameters())
    monkeypatch.setattr(nodes, "now", lambda: calls.append(None) or 0)
    monkeypatch.setattr(nodes, "MAX_NODES", 100)
    with apply_mstx_patch(trace):
        (loss := model(torch.ones(4)).sum()).backward(retain_graph=True)
        assert calls
        calls.clear()
        for _ in range(100):
            loss = loss + 1
        assert not torch.is_anomaly_enabled()
        loss.backward()
        optimizer.step()
    assert not calls
