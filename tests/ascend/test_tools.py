"""online-dispatch and mstx-patch beside the real torch_npu."""

import json

import pytest
import torch
import torch.nn.functional as F
import torch_npu

import online_dispatch
from tests.harness.ascend import cann, eager
from tests.harness.models import build_model, make_batch
from tests.harness.processes import run_python

from .support import on_npu

npu = torch.ops.npu


def rotary(x, cos, sin, *options):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def rms_norm(x, gamma, epsilon=1e-6):
    return F.rms_norm(x, gamma.shape, gamma, epsilon), (x.square().mean(-1, True) + epsilon).rsqrt()


def swiglu(x, dim=-1):
    gate, value = x.chunk(2, dim)
    return F.silu(gate) * value


# Each op, how the simulation computes it, and a call.
FUSED_OPS = {
    npu.npu_rotary_mul.default: (rotary, lambda x: torch_npu.npu_rotary_mul(x, x[:1].cos(), x[:1].sin())),
    npu.npu_rms_norm.default: (rms_norm, lambda x: torch_npu.npu_rms_norm(x, x[0, 0, 0] + 1)),
    npu.npu_swiglu.default: (swiglu, torch_npu.npu_swiglu),
    npu.npu_dtype_cast.default: (None, lambda x: torch_npu.npu_dtype_cast(x, torch.float16)),
}


def verdicts(folder):
    lines = [
        json.loads(line) for path in folder.rglob("calls*.jsonl") for line in path.read_text().splitlines()
    ]
    return [(line["op"], line["status"]) for line in lines if line["type"] == "call"]


def test_training_step_has_no_false_failure(tmp_path):
    model = build_model("llama", layers=1, attn_implementation="eager").npu()
    optimizer, batch = torch.optim.AdamW(model.parameters()), on_npu(make_batch("llama"))
    with online_dispatch.check(tmp_path) as run:
        model(**batch).loss.backward()
        optimizer.step()
    assert not run.failures
    assert {("aten.matmul.default", "pass"), ("aten.matmul_backward.default", "pass")} <= set(
        verdicts(tmp_path)
    )


@pytest.mark.parametrize("op", FUSED_OPS)
def test_fused_op_is_checked(op, tmp_path):
    right, call = FUSED_OPS[op]
    if right and cann.is_simulated():
        eager.compute_on_host(op, right)
    with online_dispatch.check(tmp_path):
        call(torch.randn(2, 3, 4, 16).npu())
    assert any(op.__name__.split(".")[0] in name and status == "pass" for name, status in verdicts(tmp_path))


def test_wrong_fused_op_is_blamed(tmp_path, events):
    eager.compute_on_host(npu.npu_swiglu.default, lambda *args: swiglu(*args) * 1.01)
    with online_dispatch.check(tmp_path) as run:
        torch_npu.npu_swiglu(torch.randn(4, 16).npu() + 1).sum()
    assert [failure.op for failure in run.failures] == ["npu.npu_swiglu.default"]


JOB = """
import sys, torch, torch_npu, mstx_patch
from tests.harness.ascend import cann
torch.npu.set_device(0)
settings = torch_npu.profiler._ExperimentalConfig(mstx=True)
with torch_npu.profiler.profile(experimental_config=settings):
    mstx_patch.apply_mstx_patch()
    cann.take_events()
    for batch in torch.utils.data.DataLoader(range(2)):
        pass
    torch.save(1, "one.pt")
    with mstx_patch.annotate("é" * 200):
        pass
    mstx_patch.remove_mstx_patch()
    print("\\n".join(cann.take_events()))
"""


def test_ranges_reach_mstx_once_each_and_within_its_limit(events, tmp_path):
    seen = [
        line[5:] for line in run_python("-c", JOB, cwd=tmp_path).stdout.splitlines() if line[:5] == "mstx "
    ]
    started = [line[6:] for line in seen if line.startswith("start")]
    assert started.count("save_checkpoint") == 1
    assert started.count("dataloader") == 4  # starting, two batches, and finding the end
    assert seen.count("end") == len(started)
    assert 100 < max(len(name.encode()) for name in started) <= 156
