"""Device times from events, against a stand-in whose queue takes time. tests/ascend has torch_npu's."""

import time

import pytest
import torch
from torch import nn

from mstx_patch import apply_mstx_patch
from mstx_patch._inspect import device as steps
from mstx_patch._observe import updates

from .support import printed, summary


class Device:
    def __init__(self):
        self.busy_until, self.capturing, self.recorded = 0.0, False, 0
        device = self

        class Event:
            def __init__(self, enable_timing):
                assert enable_timing and not device.capturing

            def record(self, stream):
                device.recorded += 1
                self.time = max(time.perf_counter(), device.busy_until * (stream == "current"))

            def query(self):
                assert not device.capturing
                return self.time <= time.perf_counter()

            def elapsed_time(self, later):
                assert self.query() and later.query(), "this would wait for the device"
                return (later.time - self.time) * 1e3

        self.Event, self.Stream = Event, lambda: "idle"
        self.current_device, self.current_stream = lambda: 0, lambda: "current"
        self.is_current_stream_capturing = lambda: self.capturing

    def launch(self, seconds):
        self.busy_until = max(self.busy_until, time.perf_counter()) + seconds

    def wait(self):
        time.sleep(max(self.busy_until - time.perf_counter(), 0))


@pytest.fixture
def device(monkeypatch):
    device = Device()
    monkeypatch.setattr(steps, "accelerator_in_use", lambda: device)
    monkeypatch.setattr(updates, "parameters_of", lambda _: iter([torch.ones(1, device="meta")]))
    return device


def train(device, trace, *, launching=0.0, forward=0.0, backward=0.0, waits=True, count=10):
    class Model(nn.Linear):
        def forward(self, inputs):
            time.sleep(launching)
            device.launch(forward)
            outputs = super().forward(inputs)
            outputs.register_hook(lambda _: device.launch(backward))
            return outputs

    model = Model(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    with apply_mstx_patch(trace):
        for _ in range(count):
            model(torch.ones(1)).backward()
            optimizer.step()
            if waits:
                device.wait()
        device.wait()
    return summary(trace)


@pytest.mark.parametrize("waits", [True, False], ids=["item() in each step", "never waits"])
def test_a_device_that_is_the_bound(device, trace, waits):
    result = train(device, trace, forward=0.03, backward=0.06, waits=waits)
    times = result["device"]["phases"]
    assert (result["device"]["bound"], result["verdicts"]) == ("device", [])
    assert 30 <= round(times["forward"]["device_ms"]) < 45 and 55 < times["backward"]["device_ms"] < 75
    assert times["backward"]["host_ms"] < 30
    said = printed("summary", trace)
    assert "The device sets the pace. Most of its time goes to backward" in said
    assert "so the device is the bound" in said and "of the time is in no phase" not in said


def test_a_host_that_is_the_bound(device, trace):
    (verdict,) = train(device, trace, launching=0.03, forward=0.001, backward=0.001)["verdicts"]
    assert [verdict[name] for name in ("kind", "phase")] == ["host_bound", "forward"]
    assert verdict["line"]["function"] == "forward" and verdict["share"] > 0.7


def test_only_some_steps_of_a_long_job_are_timed(device, trace):
    start = time.monotonic()
    assert train(device, trace, count=500)["device"]["steps"] >= 30
    assert device.recorded <= 9 * (33 + (time.monotonic() - start) / 0.25)


def test_no_event_is_recorded_or_asked_about_during_a_capture(device, trace):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    with apply_mstx_patch(trace):
        for step in range(8):
            device.capturing = step >= 5
            model(torch.ones(1)).backward()
            optimizer.step()
    assert summary(trace)["device"]["steps"] == 3
