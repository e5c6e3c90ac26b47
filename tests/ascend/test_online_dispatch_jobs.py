"""Watching, and checking compiled graphs, with tensors on the device."""

import pytest
import torch
import torch.nn.functional as F

import online_dispatch
from online_dispatch._store.kept_steps import load_step
from tests.online_dispatch.test_compiled import rewriting


def model():
    return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.SiLU(), torch.nn.Linear(8, 8)).npu()


def test_a_step_is_watched_and_kept(tmp_path, capsys):
    net = model()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1, foreach=False)
    with online_dispatch.watch(tmp_path, quiet=True) as watching:
        for step in range(3):
            net(torch.full((4, 8), torch.nan if step == 2 else 1.0).npu()).sum().backward()
            optimizer.step()
    (alarm,) = watching.alarms
    assert (alarm.step, alarm.stage, alarm.module) == (2, "batch", "Sequential.0")
    assert load_step(alarm.kept).random_states["Sequential"].keys() == {"cpu", "npu:0"}
    assert "has lost some figures" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("backend", "blamed"), [("aot_eager", []), (rewriting(F.silu, F.relu), ["Sequential.1"])]
)
def test_a_compiled_graph_is_compared_with_eager(tmp_path, backend, blamed):
    compiled, x = torch.compile(model(), backend=backend), torch.randn(8, 4).npu().t()
    with online_dispatch.check(tmp_path, ops="compile", quiet=True) as run:
        compiled(x).sum().backward()
    assert [call.module for call in run.failures] == blamed, run.summary()
    assert run.counts["pass"] == (0 if blamed else 2)
