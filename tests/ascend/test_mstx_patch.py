"""mstx-patch with the real torch_npu's MSTX, profiler and allocator."""

import json

import pytest
import torch

import mstx_patch
from tests.harness.processes import run_python
from tests.mstx_patch.support import summary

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
