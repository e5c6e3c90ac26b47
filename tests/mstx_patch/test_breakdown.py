"""Every moment has one owner, and time in no phase leads to the user's lines."""

import gc
import inspect
import itertools
import time

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mstx_patch import annotate, apply_mstx_patch
from mstx_patch._analyse import owners
from mstx_patch._observe import models

from .support import FIXTURES, cli, make_model, summary
from .written import COLLECTIVE, loop, span, write


def owned(trace):
    return {name: each["total_ms"] for name, each in summary(trace)["breakdown"]["owners"].items()}


def printed_shares(trace):
    *rows, total = cli("summary", trace).out.split("\n\n")[1].splitlines()[1:]
    assert total.split()[:2] == ["total", "100.0%"]
    return [round(float(word[:-1]) * 10) for row in rows for word in row.split() if word.endswith("%")]


def test_nested_time_goes_to_the_inner_range_but_evaluation_keeps_all_of_its_own(trace):
    inside = [span("gc", 1, 2), span("clip", 200, 5, "default"), span("epoch", 0, 400, "default")]
    evaluation = [span("evaluation", 300, 50), span("dataloader", 300, 20), span("forward", 320, 20)]
    write(trace, [*loop(10, loader=1, wait=3, optimizer=2), *inside, *evaluation])
    assert owned(trace) == {
        "backward": 50,
        "evaluation": 50,
        "forward (derived)": 38,
        "gradient_sync": 30,
        "optimizer": 20,
        "dataloader": 10,
        "clip": 5,
        "gc": 2,
        "no phase": 195,
    }
    text = cli("summary", trace).out
    assert "49% of the time is in no phase" in text and "Nothing stands out" not in text


ORDER = ["compile", "save_checkpoint", "gc", "all_reduce", "dataloader", "forward", "optimizer"]
RANGES = st.lists(st.tuples(st.sampled_from(ORDER), st.integers(0, 60), st.integers(1, 15)), min_size=1)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(RANGES)
def test_any_ranges_add_up_to_all_of_the_time(tmp_path_factory, ranges):
    trace = tmp_path_factory.mktemp("trace")
    events = [span(name, *times, *[COLLECTIVE] * (name == "all_reduce")) for name, *times in ranges]
    write(trace, [*events, span("step", 0, 80, tid=2, args={"step": 0})])
    expected = {"no phase": 0}
    for moment in range(80):
        open_now = [name for name, start, length in ranges if start <= moment < start + length]
        owner = min(open_now, key=ORDER.index, default="no phase")
        expected[owner] = expected.get(owner, 0) + 1
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owners, "BATCH", 8)
        assert owned(trace) == expected
    assert sum(printed_shares(trace)) == 1000


def test_a_stored_version_1_trace_adds_up():
    assert sum(printed_shares(FIXTURES / "trace-v1")) == 1000


def log_slowly():
    time.sleep(0.03)


@pytest.mark.parametrize("measured", [False, True])
def test_the_line_that_takes_the_time_is_named_even_in_the_gap_before_backward(trace, measured):
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters())
    with apply_mstx_patch(trace, model=model if measured else None):
        for _ in range(20):
            log_slowly()
            with annotate("named work"):
                time.sleep(0.002)
            model(torch.ones(4)).backward()
            optimizer.step()
    breakdown = summary(trace)["breakdown"]
    assert breakdown["much_in_no_phase"] and breakdown["owners"]["no phase"]["total_ms"] >= 19 * 30
    assert breakdown["owners"]["named work"]["total_ms"] >= 40
    line = inspect.getsourcelines(log_slowly)[1] + 1
    assert [breakdown["lines"][0][name] for name in ("file", "line", "function")] == [
        __file__,
        line,
        "log_slowly",
    ]
    assert f"{__file__}:{line} in log_slowly" in cli("summary", trace).out


def test_our_search_of_a_large_heap_is_not_blamed_on_the_users_line(trace, monkeypatch):
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters())
    # Built-in functions alone, so that no frame of this file is on top while it waits.
    slow = itertools.chain(filter(None, map(time.sleep, [1])), [optimizer])
    monkeypatch.setattr(gc, "get_objects", slow.__iter__)
    with apply_mstx_patch(trace):
        for _ in range(3):
            model(torch.ones(4)).backward()
            optimizer.step()
    first = summary(trace)["breakdown"]["lines"][0]
    assert first["file"] == models.__file__


@pytest.mark.parametrize("style", ["positional", "keyword"])
def test_a_closures_forward_and_backward_are_not_the_optimizers(trace, style):
    model = make_model()
    model.register_forward_hook(lambda *_: time.sleep(0.005))
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, lr=0.01)

    def closure():
        optimizer.zero_grad()
        (loss := model(torch.ones(4)).square().sum()).backward()
        return loss

    with apply_mstx_patch(trace):
        for _ in range(4):
            optimizer.step(closure) if style == "positional" else optimizer.step(closure=closure)
    result = summary(trace)
    phases, times = result["phases"], owned(trace)
    assert [phases[name]["count"] for name in ("step", "optimizer", "forward", "backward")] == [4, 4, 12, 12]
    assert phases["forward"]["total_ms"] >= times["forward"] >= 50
    assert sum(phases[name]["share"] for name in ("optimizer", "forward", "backward")) <= 1
    assert phases["optimizer"]["total_ms"] == pytest.approx(times["optimizer"], abs=times.get("gc", 0) + 0.01)
