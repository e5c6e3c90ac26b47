"""Threads, processes, compiled code, and loops with no optimizer."""

import concurrent.futures
import os
import threading

import pytest
import torch

from online_dispatch import check
from online_dispatch._store.reader import open_run
from tests.harness.models import build_model
from tests.harness.processes import run_python
from tests.online_dispatch.devices import BAD_TANH, Device
from tests.online_dispatch.saved import saved_calls
from tests.online_dispatch.training import Net


def steps_of(run, op):
    return [call.step for call in saved_calls(run.folder) if call.op.startswith(f"aten.{op}.")]


def test_in_generate_each_token_is_a_step(checked):
    model, prompt = build_model("gpt2", layers=1).eval(), torch.tensor([[5, 6, 7]])
    options = {
        "max_new_tokens": 5,
        "min_new_tokens": 5,
        "do_sample": False,
        "use_cache": True,
        "pad_token_id": 1,
    }
    run = checked(lambda: model.generate(prompt, **options), steps="0,3")
    tanh = [(call.step, call.outputs[0].shape[1]) for call in saved_calls(run.folder) if ".tanh." in call.op]
    assert tanh == [(0, 3), (3, 1)] and steps_of(run, "argmax") == [0, 3]


def test_a_calls_step_takes_in_its_loss_and_backward(checked):
    model, loss = Net(), torch.nn.Softplus()
    run = checked(lambda: [loss(model(torch.ones(4))).backward() for _ in range(3)], steps=[0, 2])
    assert steps_of(run, "softplus") == [0, 2] and steps_of(run, "tanh_backward") == [0, 0, 2, 2]


@pytest.mark.parametrize("is_made_first", [True, False])
def test_with_an_optimizer_calls_are_not_steps(checked, is_made_first):
    model, teacher = Net(), Net()
    made = [torch.optim.SGD(model.parameters())] * is_made_first

    def program():
        model(torch.ones(4)), model(torch.ones(4))
        optimizer = made[0] if made else torch.optim.SGD(model.parameters())
        for _ in range(2):
            (teacher(torch.ones(4)) + model(torch.ones(4)) + model(torch.ones(4))).exp().backward()
            optimizer.step()

    run = checked(program)
    assert steps_of(run, "exp") == [0, 1] and steps_of(run, "tanh")[4:] == [0] * 6 + [1] * 6


def test_threads_are_checked_and_every_patch_is_undone(tmp_path):
    def state():
        hooks = (
            torch.nn.modules.module._global_forward_hooks,
            torch.nn.modules.module._global_forward_pre_hooks,
        )
        return threading.Thread.start, torch.optim.Optimizer.__init__, dict(os.environ), list(map(len, hooks))

    model, before = Net(), state()
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        with check(tmp_path, quiet=True) as run:
            list(pool.map(lambda _: model(torch.randn(4)).exp(), range(12)))
        assert pool.submit(torch.ones(1).exp).result() > 2
    assert len(steps_of(run, "exp")) == 12 and not run.failures and state() == before
    assert {call.module for call in saved_calls(tmp_path) if ".tanh." in call.op} == {
        "Net.blocks.0",
        "Net.blocks.1",
    }


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_data_loader_is_checked_in_its_parents_steps(tmp_path, cli):
    loader = torch.utils.data.DataLoader([torch.ones(2)] * 2, num_workers=1, collate_fn=lambda b: b[0].tanh())
    with Device(BAD_TANH), check(tmp_path, steps=1, ops="tanh", quiet=True) as run:
        for _ in range(3):
            list(loader)
            run.step()
    assert [(call.step, call.process[:8]) for call in run.failures] == [(1, "Process-")] * 2
    assert "no call matched" not in run.summary() and len(open_run(tmp_path)) == 2
    status, printed = cli("report", tmp_path)
    assert status == 0 and "2 failed" in printed and f"rank 0, {run.failures[0].process}, step 1" in printed
    with Device(BAD_TANH):
        assert cli("replay", run.failures[0].dump)[0] == 1


FAULT = """
import torch, warnings
warnings.simplefilter("ignore")
library = torch.library.Library("aten", "IMPL")
library.impl("sin", lambda x: torch.cos(x - torch.pi / 2) * (2 if x.dtype is torch.float32 else 1), "CPU")
"""
JOB = """
import subprocess, sys, torch

def work(rank):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    for step in range(3):
        print(f"sine {torch.ones(1).sin().item():.2f}", flush=True)
        optimizer.step()

if __name__ == "__main__":
    torch.multiprocessing.start_processes(work, start_method=sys.argv[1])
    subprocess.run([sys.executable, "-c", "import job; job.work(0); print(job.sys.customised)"], check=True)
    subprocess.run([sys.executable, "-c", "import sys; assert 'torch' not in sys.modules"], check=True)
"""


def run_job(folder, *options, method="spawn"):
    for name, text in (
        ("fault", FAULT),
        ("job", JOB),
        ("sitecustomize", "import sys; sys.customised = 'kept'"),
    ):
        (folder / f"{name}.py").write_text(text)
    environment = {"PYTHONPATH": os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])}
    command = ("-m", "online_dispatch", "run", "--import", "fault", *options, "job.py", method)
    return run_python(*command, cwd=folder, env=environment, check=False)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_new_interpreters_are_checked_in_their_own_steps(tmp_path, method):
    done = run_job(tmp_path, "--steps", "1", method=method)
    assert done.returncode == 1 and "aten.sin.default: mismatch in 2 of 2 calls" in done.stderr, done.stderr
    assert done.stdout.endswith("kept\n") and "NOTHING WAS CHECKED" not in done.stderr
    failed = [call for call in saved_calls(tmp_path / "online-dispatch-out") if call.status == "fail"]
    assert [(call.process.lower(), call.step) for call in sorted(failed, key=lambda call: call.process)] == [
        (f"{method}process-1", 1),
        ("process", 1),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_they_fall_back_too(tmp_path, method):
    done = run_job(tmp_path, "--fallback", "sin", "--no-check", method=method)
    assert done.returncode == 0 and done.stdout.count("sine 0.84") == 6, done.stderr


def test_a_model_is_not_compiled_again_for_each_checked_step(tmp_path):
    graphs, model = [], Net()
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    optimizer = torch.optim.SGD(model.parameters())
    try:
        with check(tmp_path, steps=range(0, 12, 2), quiet=True) as run:
            for _ in range(12):
                compiled(torch.ones(4)).backward()
                optimizer.step()
    finally:
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
    assert len(graphs) <= 2 and steps_of(run, "tanh")[::2] == [0, 2, 4, 6, 8, 10]
