"""`fuse` under both tools."""

import json

import pytest

from tests.harness.processes import run_python

JOB = """
import json, torch, dvm_fusion
from tests.harness.compilers import watch

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 64))
optimizer = torch.optim.AdamW(model.parameters())

def step(x):
    optimizer.zero_grad()
    (loss := model(x).square().mean()).backward()
    optimizer.step()
    return loss

step = {wrap}(step)
losses = [step(torch.randn(256, 64)).item() for _ in range(5)]
json.dump([losses, watch(step, torch.randn(256, 64)).kernels], open("result.json", "w"))
"""


def run(folder, *tool, wrap="dvm_fusion.fuse"):
    (folder / "job.py").write_text(JOB.format(wrap=wrap))
    run_python(*tool, "job.py", cwd=folder)
    return json.loads((folder / "result.json").read_text())


@pytest.fixture(scope="module")
def eager_losses(tmp_path_factory):
    return pytest.approx(run(tmp_path_factory.mktemp("eager"), wrap="")[0], rel=1e-5)


def test_online_dispatch_checks_each_operator(tmp_path, eager_losses):
    losses, _ = run(tmp_path, "-m", "online_dispatch", "run", "-o", "check")
    (calls,) = (tmp_path / "check").glob("**/calls.jsonl")
    records = [json.loads(line) for line in calls.read_text().splitlines()]
    assert losses == eager_losses
    assert any(
        "gelu_backward" in each["op"] and each["status"] == "pass"
        for each in records
        if each["type"] == "call"
    )


def test_online_dispatch_watches_a_fused_job(tmp_path, eager_losses):
    losses, kernels = run(tmp_path, "-m", "online_dispatch", "watch")
    assert (losses, bool(kernels)) == (eager_losses, True)


def test_mstx_patch_counts_its_steps(tmp_path, eager_losses):
    losses, kernels = run(tmp_path, "-m", "mstx_patch", "run", "-o", "trace")
    summary = json.loads(run_python("-m", "mstx_patch", "summary", "--json", tmp_path / "trace").stdout)
    assert (losses, bool(kernels)) == (eager_losses, True)
    assert [summary["phases"][phase]["count"] for phase in ("backward", "optimizer")] == [6, 6]
