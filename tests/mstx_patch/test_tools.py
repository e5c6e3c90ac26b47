"""Ranges in torch.profiler, MSTX and NVTX. The last two are stand-ins here: no device is needed."""

import gc
import io
import json
import sys
import types
from collections import Counter
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader, dataloader

from mstx_patch import _session, annotate, apply_mstx_patch, mark, range_end, range_start
from mstx_patch._record import sinks as _sinks
from tests.harness.models import build_model, make_batch

from .support import cli, counts, in_fork, make_loader, make_model, summary, train


def test_the_profiler_gets_ranges_only_while_it_runs(trace):
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters())
    with apply_mstx_patch(trace, model=model):
        train(1, model, optimizer)
        with annotate("began earlier"), torch.profiler.profile() as profile:
            train(2, model, optimizer)
            with annotate("mine", domain="data"):
                torch.save(1, io.BytesIO())
            mark("instant")
    seen = Counter(event.name for event in profile.events() if event.is_user_annotation)
    expected = {"dataloader": 4, "forward": 2, "backward": 2, "optimizer": 2, "step": 2, "save_checkpoint": 1}
    expected |= {"data/mine": 1, "instant": 1, "began earlier": 0}
    assert {name: seen[name] for name in expected} == expected
    products = [event for event in profile.events() if event.name == "aten::linear"]
    assert {event.cpu_parent.name for event in products} == {"forward"}


def test_a_range_that_outlasts_a_profiler_cycle_ends_with_it(trace):
    cycles = []
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=1)
    with (
        apply_mstx_patch(trace),
        torch.profiler.profile(
            schedule=schedule, on_trace_ready=lambda done: cycles.append(done.events())
        ) as profile,
    ):
        for _ in range(6):
            with annotate("across"):
                profile.step()
                assert not _session.recorder.sinks.profiler._records
    assert [sum(event.name == "across" for event in cycle) for cycle in cycles[:3]] == [1, 1, 1]
    assert counts(trace)["across"] == 6


def module_tree(model, path):
    """Each module call, with the module that made it and the frames between the two."""
    with torch.profiler.profile(with_stack=True) as profile:
        model(**make_batch("gpt2")).loss.backward()
    profile.export_chrome_trace(str(path))
    frames = {
        event["args"]["Python id"]: event
        for event in json.loads(path.read_text())["traceEvents"]
        if event.get("cat") == "python_function"
    }

    def ancestry(frame):
        while frame := frames.get(frame["args"]["Python parent id"]):
            yield frame["name"]
            if frame["name"].startswith("nn.Module: "):
                return

    calls = sorted(
        (each for each in frames.values() if each["name"].startswith("nn.Module: ")),
        key=lambda each: each["ts"],
    )
    return [calls[0]["name"], *([call["name"], *ancestry(call)] for call in calls[1:])]


@pytest.mark.parametrize("watched", [False, True])
def test_the_profilers_module_tree_is_unchanged(trace, tmp_path, watched):
    model = build_model("gpt2", layers=1, width=16)
    plain = module_tree(model, tmp_path / "plain.json")
    with apply_mstx_patch(trace, model=model if watched else None):
        patched = module_tree(model, tmp_path / "patched.json")
    # Our two frames are directly beneath the root, and nowhere else.
    assert [frame.rpartition(": ")[2] for frame in patched[1][-3:-1]] == ["call", "call"]
    del patched[1][-3:-1]
    lm_head = next(call for call in patched[1:] if call[0].startswith("nn.Module: Linear"))
    del lm_head[-3:-1]
    assert patched == plain
    assert plain[0] == "nn.Module: GPT2LMHeadModel_0" and len(plain) > 10


class FakeMstx:
    """Holds to the limits that MSTX documents, and remembers its calls."""

    def __init__(self):
        self.started, self.marks, self.open, self.collecting = [], [], {}, True

    def check(self, message, domain):
        assert 0 < len(message.encode()) < 156 and "\0" not in message
        assert 0 < len(domain.encode()) < 255 and "\0" not in domain

    def range_start(self, message, stream=None, domain="default"):
        self.check(message, domain)
        if not self.collecting:
            return 0
        self.started.append((message, stream, domain))
        self.open[len(self.started)] = domain
        return len(self.started)

    def range_end(self, range_id, domain="default"):
        assert self.open.pop(range_id) == domain

    def mark(self, message, stream=None, domain="default"):
        self.check(message, domain)
        self.marks.append((message, stream, domain))

    def counts(self):
        return dict(Counter(message for message, _, _ in self.started if message != "gc"))


# Behaves as torch_npu 2.13's patch does: it wraps the iterator's class anew for each epoch, around the
# function that it found at import, and leaves its range open when that function raises.
THEIR_PATCH = """
def ranged(name, function):
    def call(*args):
        range_id = torch_npu.npu.mstx.range_start(name)
        result = function(*args)
        torch_npu.npu.mstx.range_end(range_id)
        return result
    return call

def start_epoch(loader):
    batches = original_iter(loader)
    type(batches).__next__ = ranged("dataloader", original_next)
    return batches
"""


@pytest.fixture
def import_torch_npu(monkeypatch, tmp_path):
    """Gives a function that imports a stand-in for torch_npu, and gives its MSTX."""
    root = tmp_path / "site" / "torch_npu"
    (root / "profiler").mkdir(parents=True)
    (root / "__init__.py").write_text("from . import npu\nfrom .profiler import _add_mstx_patch")
    (root / "npu.py").write_text("from fake_mstx import mstx")
    (root / "profiler" / "_add_mstx_patch.py").write_text("import torch_npu\n" + THEIR_PATCH)
    monkeypatch.syspath_prepend(root.parent)
    monkeypatch.setitem(sys.modules, "fake_mstx", types.SimpleNamespace(mstx=FakeMstx()))
    iterator = dataloader._SingleProcessDataLoaderIter

    def load():
        import torch_npu

        theirs = torch_npu.profiler._add_mstx_patch
        theirs.original_iter, theirs.original_next = DataLoader.__iter__, iterator.__next__
        monkeypatch.setattr(DataLoader, "__iter__", theirs.start_epoch)
        monkeypatch.setattr(torch.serialization, "save", theirs.ranged("save_checkpoint", torch.save))
        return torch_npu.npu.mstx

    yield load
    if "__next__" in vars(iterator):
        del iterator.__next__
    for name in [name for name in sys.modules if name.split(".")[0] == "torch_npu"]:
        del sys.modules[name]


@pytest.mark.parametrize("imported", ["before", "after"])
def test_each_range_reaches_mstx_once_beside_torch_npus_own_patch(trace, import_torch_npu, imported):
    mstx = import_torch_npu() if imported == "before" else None
    with apply_mstx_patch(trace):
        mstx = mstx or import_torch_npu()
        model = make_model()
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(2):
            train(3, model, optimizer)
            torch.save(1, io.BytesIO())
            torch.serialization.save(1, io.BytesIO())
    expected = {"dataloader": 10, "backward": 6, "optimizer": 6, "step": 6, "save_checkpoint": 4}
    assert counts(trace) == expected
    # MSTX must be told when a step begins, before anyone knows that there will be another.
    assert mstx.counts() == expected | {"step": 7}
    assert not mstx.open

    mstx.started.clear()
    next(iter(make_loader(1)))
    torch.serialization.save(1, io.BytesIO())
    assert mstx.counts() == {"dataloader": 1, "save_checkpoint": 1}


def test_mstx_gets_streams_domains_and_text_within_its_limits(trace, import_torch_npu):
    mstx, stream, long = import_torch_npu(), object(), "训练" * 100
    with apply_mstx_patch(trace), annotate("block", stream, "mine"):
        range_end(range_start(long, stream=stream, domain="data.load"))
        mark("a\0b", stream, "d" * 300)
        gc.collect()
    assert [each for each in mstx.started if each[0] != "gc"] == [
        ("block", stream, "mine"),
        (long[:51], stream, "data.load"),
    ]
    assert ("gc", None, "default") in mstx.started
    assert mstx.marks == [("a b", stream, "d" * 254)]
    assert not mstx.open
    assert long in counts(trace)


def test_mstx_may_begin_collecting_inside_a_range(trace, import_torch_npu):
    mstx = import_torch_npu()
    mstx.collecting = False
    with apply_mstx_patch(trace), annotate("missed"):
        mstx.collecting = True
        with annotate("seen"):
            pass
    assert (mstx.counts(), counts(trace)) == ({"seen": 1}, {"missed": 1, "seen": 1})


def test_a_tool_that_fails_is_dropped_and_the_file_goes_on(trace, import_torch_npu, faults):
    mstx = import_torch_npu()
    mstx.range_start = mock.Mock(side_effect=RuntimeError("no runtime"))
    with apply_mstx_patch(trace):
        train(2)
    assert (mstx.range_start.call_count, counts(trace)["step"]) == (1, 2)
    assert len(faults()) == 1 and "MSTX" in faults()[0] and "no runtime" in faults()[0]


@pytest.mark.parametrize("device_in_use", [False, True])
def test_a_fork_reaches_mstx_unless_the_parent_had_the_device(
    trace, import_torch_npu, monkeypatch, device_in_use
):
    mstx = import_torch_npu()
    monkeypatch.setattr(_session, "accelerator_in_use", lambda: mock.Mock() if device_in_use else None)

    def child():
        mark("from the child")
        assert len(mstx.marks) == (not device_in_use)

    with apply_mstx_patch(trace):
        in_fork(child)
    assert summary(trace)["marks"] == {"from the child": 1}


def test_a_cuda_build_gets_nvtx_ranges(trace, monkeypatch):
    nvtx = FakeMstx()
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    bindings = types.SimpleNamespace(rangeStartA=nvtx.range_start, rangeEnd=nvtx.range_end, markA=nvtx.mark)
    monkeypatch.setattr(torch.cuda.nvtx, "_nvtx", bindings)
    with apply_mstx_patch(trace), annotate("block", domain="mine"):
        train(1)
        mark("instant")
    assert nvtx.counts() == {"mine/block": 1, "dataloader": 3, "backward": 1, "optimizer": 1, "step": 2}
    assert (nvtx.marks, nvtx.open) == ([("instant", None, "default")], {})


@pytest.mark.parametrize(
    ("sync", "capturing", "waits"), [(True, False, 2), (True, True, 0), (False, False, 0)]
)
def test_sync_waits_for_the_stream_at_both_ends(trace, monkeypatch, sync, capturing, waits):
    device, stream = mock.Mock(**{"is_current_stream_capturing.return_value": capturing}), mock.Mock()
    monkeypatch.setattr(_sinks, "accelerator_in_use", lambda: device)
    with apply_mstx_patch(trace, sync=sync), annotate("current"), annotate("given", stream):
        gc.collect()
    assert device.current_stream().synchronize.call_count == stream.synchronize.call_count == waits


@pytest.mark.parametrize(
    ("device", "sync", "clock", "words"),
    [
        ("cpu", True, "host", "Times are the host's. The model is on the CPU"),
        ("meta", False, "host", "Record with --sync"),
        ("meta", True, "device", "Times are the device's"),
    ],
)
def test_the_summary_says_whose_times_it_shows(trace, device, sync, clock, words):
    with apply_mstx_patch(trace, sync=sync):
        torch.optim.SGD(make_model().to(device).parameters()).step()
    assert (summary(trace)["clock"], summary(trace)["devices"]) == (clock, [device])
    assert words in " ".join(cli("summary", trace).out.split())
