"""mstx-patch with the real torch_npu's MSTX, profiler, events and allocator."""

import contextlib
import ctypes
import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch_npu
from torch.nn import functional

import mstx_patch
from tests.harness.ascend import cann, stubbed
from tests.harness.processes import run_python
from tests.mstx_patch.support import cli, summary, wait_until

START = """
import json, sys, torch, torch_npu, mstx_patch
from unittest import mock
from tests.harness.ascend import cann
torch.npu.set_device(0)
"""
FILTERED = """
settings = torch_npu.profiler._ExperimentalConfig(mstx=True, mstx_domain_include=["data.load"])
with torch_npu.profiler.profile(experimental_config=settings), mstx_patch.apply_mstx_patch(None):
    cann.take_events()
    with mstx_patch.annotate("included", domain="data.load"), mstx_patch.annotate("left out", domain="other"):
        pass
    stream = torch.accelerator.current_stream()
    with mock.patch.object(torch_npu.npu.mstx, "range_start", wraps=torch_npu.npu.mstx.range_start) as start:
        with mstx_patch.annotate("on a stream", stream, "data.load"):
            mstx_patch.mark("instant", stream, "data.load")
    assert start.call_args.args[1] == torch.npu.current_stream()
    torch.npu.synchronize()
    with open("events.json", "w") as file:
        json.dump(cann.take_events(), file)
"""


def test_a_dotted_domain_passes_the_filter_and_the_accelerators_stream_is_taken(events, tmp_path):
    done = run_python("-c", START + FILTERED, cwd=tmp_path)
    seen = [line[5:] for line in json.loads((tmp_path / "events.json").read_text()) if line[:5] == "mstx "]
    assert seen == ["start included", "end", "start on a stream", "mark instant", "end"]
    assert "Invalid stream" not in done.stderr


DEFAULT_PROFILER = """
if sys.argv[1] == "transferred":
    from torch_npu.contrib import transfer_to_npu
profiler = torch.profiler if sys.argv[1] == "transferred" else torch_npu.profiler
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), foreach=False)
with mstx_patch.apply_mstx_patch(None):
    mstx_patch.mark("too early")
    with mstx_patch.annotate("began earlier"), profiler.profile():
        with mstx_patch.annotate("my range", domain="data"):
            for batch in torch.utils.data.DataLoader(torch.ones(2, 1)):
                optimizer.step()
        outlasting = mstx_patch.range_start("outlasts it")
    mstx_patch.range_end(outlasting)
    mstx_patch.mark("too late")
"""


@pytest.mark.parametrize("spelling", ["torch_npu", "transferred"])
def test_the_profiler_gets_ranges_with_its_default_settings(tmp_path, spelling):
    done = run_python("-c", START + DEFAULT_PROFILER, spelling, cwd=tmp_path)
    assert "mstx-patch could not" not in done.stderr
    (file,) = tmp_path.rglob("torch.op_range")
    recorded = file.read_bytes()
    expected = {"data/my range": 1, "dataloader": 4, "optimizer": 2, "outlasts it": 1}
    expected |= {"too early": 0, "began earlier": 0, "too late": 0}
    assert {name: recorded.count(name.encode()) for name in expected} == expected


def test_the_devices_memory_is_read_at_each_step(tmp_path):
    model, kept = torch.nn.Linear(1, 1), []
    model.register_forward_hook(
        lambda *_: kept.append(torch.empty(20 * 2**20, dtype=torch.uint8, device="npu"))
    )
    before = torch.npu.memory_allocated()
    with mstx_patch.apply_mstx_patch(tmp_path):
        for _ in range(8):
            model(torch.ones(1))
    result = summary(tmp_path)
    device = result["memory"]["device"]
    assert device["last_step_mb"] == pytest.approx(torch.npu.memory_allocated() / 1e6, abs=0.1)
    assert device["last_step_mb"] - before / 1e6 >= 8 * 20
    assert "device" in [verdict.get("memory") for verdict in result["verdicts"]]


def keep_busy(seconds):
    """The simulated device has so much more work in its queue. The host goes on at once."""
    stream = ctypes.c_void_p(torch.npu.current_stream().npu_stream)
    ctypes.CDLL("libascendcl.so").simulated_work(stream, ctypes.c_double(seconds))


class Timed(torch.nn.Linear):
    def __init__(self, launching, working):
        super().__init__(2, 2, device="npu")
        self.launching, self.working = launching, working

    def forward(self, inputs):
        time.sleep(self.launching)
        keep_busy(self.working)
        outputs = super().forward(inputs)
        outputs.register_hook(lambda _: keep_busy(2 * self.working))
        return outputs


@pytest.mark.every_chip
@pytest.mark.parametrize(("launching", "working", "bound"), [(0, 0.05, "device"), (0.05, 0.001, "host")])
def test_device_times_come_from_events_that_nothing_waits_for(events, tmp_path, launching, working, bound):
    model, inputs = Timed(launching, working), torch.ones(2, 2, device="npu")
    optimizer = torch.optim.SGD(model.parameters(), foreach=False)
    with mstx_patch.apply_mstx_patch(tmp_path):
        for _ in range(8):
            model(inputs).sum().backward()
            optimizer.step()
        assert "wait for an event" not in events()
        time.sleep(launching)  # a device that waits for its host finishes the last step meanwhile
        (end := torch.npu.Event()).record()
        end.synchronize()
    assert ("wait for an event" in events()) == (bound == "device")
    result = summary(tmp_path)
    assert result["device"]["bound"] == bound
    assert [verdict["kind"] for verdict in result["verdicts"]] == ["host_bound"] * (bound == "host")
    if bound == "device":
        times = result["device"]["phases"]
        assert [round(times[name]["device_ms"]) for name in ("forward", "backward")] == [50, 100]


class Attention(torch.nn.Linear):
    def forward(self, inputs):
        heads = super().forward(inputs).view(2, 8, 2, 16).transpose(1, 2)
        attended = functional.scaled_dot_product_attention(heads, heads, heads)
        return (attended @ heads.mT).sum()


def test_torch_npus_own_operators_have_the_flops_of_the_cpus(tmp_path):
    def count(device):
        model = Attention(32, 32, device=device, dtype=torch.bfloat16)
        inputs = torch.ones(2, 8, 32, device=device, dtype=torch.bfloat16)
        optimizer = torch.optim.SGD(model.parameters(), foreach=False)
        with mstx_patch.apply_mstx_patch(tmp_path / device):
            for _ in range(3):
                model(inputs).backward()
                optimizer.step()
        return summary(tmp_path / device)["throughput"]["flops_per_step"]

    with stubbed.real_kernels() if cann.is_simulated() else contextlib.nullcontext():
        assert count("npu") == count("cpu") > 0


def test_the_padding_of_a_mask_on_the_device(tmp_path):
    class Text(torch.nn.Linear):
        def forward(self, input_ids, attention_mask):
            return input_ids

    model, ids = Text(1, 1, device="npu"), torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0]]).npu()
    with mstx_patch.apply_mstx_patch(tmp_path):
        for _ in range(3):
            model(ids, ids)
            torch.npu.synchronize()
    assert summary(tmp_path)["throughput"]["padding_share"] == 0.25


def test_a_profile_on_demand_is_torch_npus(tmp_path):
    model, inputs = torch.nn.Linear(2, 2, device="npu"), torch.ones(2, 2, device="npu")
    optimizer = torch.optim.SGD(model.parameters(), foreach=False)

    def step():
        model(inputs).sum().backward()
        optimizer.step()

    with mstx_patch.apply_mstx_patch(tmp_path), ThreadPoolExecutor(1) as pool:
        wait_until(lambda: step() or cli("summary", tmp_path).status == 0)
        command = pool.submit(cli, "profile", tmp_path, "--steps", 2)
        wait_until(lambda: step() or command.done())
    assert command.result().status == 0 and "MindStudio Insight" in command.result().out
    (file,) = tmp_path.glob("profiles/*/rank0/**/torch.op_range")
    assert file.read_bytes().count(b"optimizer") == 2


def test_a_signal_handlers_exception_gets_through_torch_npus_mstx(monkeypatch):
    def times_out(number, frame):
        raise TimeoutError

    monkeypatch.setattr(torch_npu._C._mstx, "_mark_on_host", lambda *_: signal.raise_signal(signal.SIGALRM))
    previous = signal.signal(signal.SIGALRM, times_out)
    try:
        with mstx_patch.apply_mstx_patch(None), pytest.raises(TimeoutError):
            mstx_patch.mark("instant")
    finally:
        signal.signal(signal.SIGALRM, previous)
