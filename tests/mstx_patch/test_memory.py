"""Readings of memory, on the host and on a stand-in for a device."""

import mmap
import os
import threading
from unittest import mock

import pytest
import torch
from torch import nn

from mstx_patch import apply_mstx_patch
from mstx_patch._record import memory

from .perfetto_engine import COMPLAINTS, query
from .support import cli, events, in_fork, make_model, summary, train, verdicts

MB = 10**6


def readings(trace, name="memory"):
    return [event["args"] for event in events(trace) if event["ph"] == "C" and event["name"] == name]


def touched(megabytes):
    """New pages, where malloc might hand out some that are resident already."""
    return torch.frombuffer(mmap.mmap(-1, megabytes * MB), dtype=torch.uint8).fill_(1)


@pytest.mark.parametrize("kept", [True, False])
def test_40_mb_kept_at_every_step_is_named(trace, kept):
    model, store = make_model(), []
    model.register_forward_hook(lambda *_: store.append(touched(40)) or (None if kept else store.clear()))
    with apply_mstx_patch(trace):
        train(12, model)
    assert len(readings(trace)) == 12
    growth = [each for each in summary(trace)["verdicts"] if each["kind"] == "memory_growth"]
    assert [(each["memory"], round(each["mb_per_step"], -1)) for each in growth] == [("host", 40)] * kept


class Greedy(nn.Linear):
    def forward(self, inputs):
        touched(200)
        return super().forward(inputs)


def test_a_peak_that_is_gone_by_the_phases_end_is_that_phases(trace):
    def job():  # A forked process has a high-water mark of its own.
        torch.set_num_threads(1)
        model = Greedy(4, 1)
        optimizer = torch.optim.SGD(model.parameters())
        with apply_mstx_patch(trace), torch.no_grad():
            for _ in range(3):
                model(torch.ones(4))
                optimizer.step()

    in_fork(job)
    host = summary(trace)["memory"]["host"]
    assert host["phase_peak_mb"]["forward"] - host["phase_peak_mb"]["optimizer"] == pytest.approx(200, abs=20)
    assert host["peak_mb"] == host["phase_peak_mb"]["forward"]


@pytest.mark.parametrize("begun_in", ["optimizer", "no phase"])
def test_a_sample_that_is_slow_to_read_is_not_charged_to_the_phase_it_began_in(trace, monkeypatch, begun_in):
    may_begin, begun, in_forward, read, over = (threading.Event() for _ in range(5))
    resident = memory.Memory._resident

    def slow(self):
        if threading.current_thread() is threading.main_thread() or not may_begin.is_set() or read.is_set():
            return resident(self)
        begun.set()
        assert in_forward.wait(60)
        size = resident(self)
        read.set()
        assert over.wait(60)
        return size

    def wait_for_a_sample(place):
        if place == begun_in:
            may_begin.set()
            assert begun.wait(60)

    def hold_memory(*_):
        if begun.is_set():
            _held = touched(200)
            in_forward.set()
            assert read.wait(60)

    class Waiting(torch.optim.SGD):
        def step(self):
            wait_for_a_sample("optimizer")

    monkeypatch.setattr(memory.Memory, "_resident", slow)
    model = nn.Linear(4, 1)
    model.register_forward_hook(hold_memory)
    optimizer = Waiting(model.parameters())
    with apply_mstx_patch(trace), torch.no_grad():
        model(torch.ones(4))
        optimizer.step()
        wait_for_a_sample("no phase")
        model(torch.ones(4))
        over.set()
    host = summary(trace)["memory"]["host"]
    others = [size for phase, size in host["phase_peak_mb"].items() if phase != "forward"]
    assert max(others) < host["first_step_mb"] + 100


def test_a_forked_process_reads_its_own(trace):
    def child():
        torch.set_num_threads(1)
        model, _kept = make_model(), touched(100)
        model(torch.ones(4))

    with apply_mstx_patch(trace):
        pid = in_fork(child)
    (reading,) = [event for event in events(trace) if event["name"] == "memory"]
    with open("/proc/self/statm") as file:
        own = int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    assert reading["pid"] == pid and reading["args"]["host"] != own


class Device:
    """Its allocator gains 30 MB in each forward pass, after a peak of 500 MB more."""

    current = peak = 0

    def forward(self, *_):
        self.peak = max(self.peak, self.current + 500 * MB)
        self.current += 30 * MB

    def memory_stats_as_nested_dict(self):
        return {"allocated_bytes": {"all": {"current": self.current, "peak": self.peak}}}


def test_a_devices_memory_is_read_beside_the_hosts(trace, monkeypatch):
    device, model = Device(), make_model()
    monkeypatch.setattr(memory, "accelerator_in_use", lambda: device)
    model.register_forward_hook(device.forward)
    with apply_mstx_patch(trace):
        train(10, model)
    assert [each["device"] for each in readings(trace)] == [30 * MB * step for step in range(1, 11)]
    result = summary(trace)
    peaks = result["memory"]["device"]["phase_peak_mb"]
    assert peaks["forward"] >= 560 and peaks["backward"] <= 300
    assert ("memory_growth", [0]) in verdicts(trace)
    assert "device peak MB" in cli("summary", trace).out


def test_a_device_that_cannot_be_read_is_reported_once(trace, monkeypatch, faults):
    device = mock.Mock(**{"memory_stats_as_nested_dict.side_effect": RuntimeError("no runtime")})
    monkeypatch.setattr(memory, "accelerator_in_use", lambda: device)
    with apply_mstx_patch(trace):
        train(3)
    assert summary(trace)["phases"]["step"]["count"] == 3
    assert len(faults()) == 1 and "no runtime" in faults()[0]


@pytest.mark.tools
@pytest.mark.parametrize("merged", [False, True])
def test_perfetto_shows_it_as_counter_tracks(trace, merged):
    with apply_mstx_patch(trace):
        train(5)
    (file,) = trace.iterdir()
    if merged:
        cli("merge", trace, "-o", file := trace / "merged.json")
    tracks = "select name, value from counter join counter_track on track_id = counter_track.id order by ts"
    found, complaints = query(file.read_bytes(), tracks, COMPLAINTS)
    assert [row["value"] for row in found if row["name"] == "memory host"] == [
        each["host"] for each in readings(trace)
    ]
    assert {row["name"] for row in found} == {"memory host", "peak memory host"} and complaints == []
