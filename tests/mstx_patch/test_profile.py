"""`mstx-patch profile`, against a job in this process."""

import json
import os
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from mstx_patch import _profile, apply_mstx_patch
from mstx_patch._inspect import inspector
from mstx_patch._record import writer
from mstx_patch._requests import Request, read_request

from .support import FIXTURES, cli, make_model, summary, train, wait_until
from .written import loop, write


@pytest.fixture
def ask(trace, monkeypatch):
    """Gives a function that runs the command while `each_step` is called again and again."""
    monkeypatch.setattr(writer, "FLUSH_SECONDS", 0.02)
    monkeypatch.setattr(inspector, "REQUEST_WAIT_NS", 0)
    monkeypatch.setattr(_profile, "POLL_SECONDS", 0.05)
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters())

    def step():
        train(1, model, optimizer)

    def ask(*options, each_step=step):
        with ThreadPoolExecutor(1) as pool:
            command = pool.submit(cli, "profile", trace, *options)
            while not command.done():
                each_step()
                time.sleep(0.01)
        assert not (trace / "profile-request").exists()
        return command.result()

    ask.step = step
    with apply_mstx_patch(trace):
        train(3, model, optimizer)
        wait_until(lambda: cli("summary", trace).status == 0)
        yield ask


def test_a_running_job_records_as_many_steps_as_asked_and_again(trace, ask):
    for steps in (2, 4):
        done = ask("--steps", steps)
        assert done.status == 0, done.err
        path = done.out.split()[1].rstrip(".")
        assert path.startswith(f"{trace}/profiles/") and path.endswith("/rank0.json")
        with open(path) as file:
            names = Counter(event.get("name") for event in json.load(file)["traceEvents"])
        assert [names[name] for name in ("aten::addmm", "backward", "optimizer")] == [2 * steps, steps, steps]
        assert not torch.autograd._profiler_enabled()
    result = summary(trace)
    assert result["steady_steps"]["count"] <= result["phases"]["step"]["count"] - 8
    assert not any("Not traces" in note for note in result["notes"])


@pytest.mark.parametrize("state", ["running", "warming up"])
def test_the_jobs_own_profiler_is_left_alone(ask, state):
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=1) if state == "warming up" else None
    with torch.profiler.profile(schedule=schedule) as theirs:
        done = ask()
        theirs.step()
        ask.step()
    assert done.status == 2 and "rank 0 could not record a profile: the job is running a profiler" in done.err
    assert any(event.name == "aten::addmm" for event in theirs.events())


def test_ours_ends_early_when_the_job_starts_its_own(ask):
    found = []

    def step():
        ask.step()
        if torch.autograd._profiler_enabled():
            with torch.profiler.profile() as theirs:
                ask.step()
            found.append(sum(event.name == "aten::addmm" for event in theirs.events()))

    assert (ask("--steps", 1000, each_step=step).status, found) == (0, [2])


def test_a_job_that_takes_no_step_is_given_up_on(ask):
    done = ask("--timeout", 0.5, each_step=lambda: None)
    assert done.status == 2 and "in 0.5 s" in done.err


def test_bad_requests(trace):
    path = write(trace, loop())
    for arguments, complaint in [
        ([trace], "is not running"),
        ([trace, "--rank", 3], "has no trace of rank 3: it has rank 0"),
        ([trace, "--steps", 0], "is not a number of steps"),
        ([path], "name the folder"),
        ([trace / "absent"], "does not exist"),
    ]:
        done = cli("profile", *arguments)
        assert done.status == 2 and complaint in done.err
    write(
        trace,
        loop(),
        status={"closed": False},
        host=socket.gethostname(),
        pid=os.getpid(),
        run="later",
        started=9,
    )
    assert "rank 0 did not answer in 0.1 s" in cli("profile", trace, "--timeout", 0.1).err


@pytest.mark.parametrize("change", [{"id": "../up"}, {"steps": 0}, {"version": 2}, {"runs": 1}, None])
def test_a_stored_version_1_request_is_read_and_a_damaged_one_is_none(tmp_path, change):
    assert read_request(FIXTURES) == Request("20270102T060000_0a1b2c", 3, ["20270102T055900_3d4e5f"], [0, 1])
    stored = (FIXTURES / "profile-request").read_text()
    (tmp_path / "profile-request").write_text(
        json.dumps(json.loads(stored) | change) if change else stored[:30]
    )
    assert read_request(tmp_path) is None
