"""A run's files: their content, and what is left of them when things go wrong."""

import csv
import dataclasses
import errno
import gc
import json
import re
import shutil
import signal
import sys
import tracemalloc
from pathlib import Path

import pytest
import torch

from online_dispatch import PtdbgDispatch, _checker, _run, check
from online_dispatch._intercept import sites
from online_dispatch._store.reader import open_run
from tests.harness.processes import run_python
from tests.online_dispatch.devices import BAD_TANH, Device, aten, scaled
from tests.online_dispatch.saved import SAMPLES, saved_calls
from tests.online_dispatch.training import train


def strict_json(line):
    return json.loads(line, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


def test_the_files_say_what_the_run_does(checked):
    x = torch.tensor([1e38, -1e-40, 0.0])
    run = checked(lambda: (train(2), (x * 9).log(), x.double().pow(8).mul(1e4)), BAD_TANH)
    header, *records = map(strict_json, (run.folder / "calls.jsonl").read_text().splitlines())
    assert (header["format"], header["version"], records[-1]["type"]) == ("online-dispatch-run", 1, "end")

    (rank,) = open_run(run.folder.parent)
    calls = list(rank.calls())
    assert [call.index for call in calls] == list(range(sum(run.counts.values()) - run.counts["skip"]))
    assert {key: skip.calls for key, skip in rank.skips.items()} == run.skipped
    for ours in run.failures + run.warnings:
        saved = calls[ours.index]
        assert dataclasses.replace(saved, outputs=ours.outputs) == ours
        assert (saved.reason, saved.worst.shape) == (ours.reason, ours.worst.shape)
        for name, value in vars(ours.worst.device).items():
            assert getattr(saved.worst.device, name) == (value and pytest.approx(value, rel=1e-9))

    with (run.folder / "calls.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == sum(len(call.outputs) for call in calls)
    row, failure = next(row for row in rows if row["status"] == "fail"), run.failures[0]
    assert (row["op"], row["module"], row["source"]) == (failure.op, failure.module, str(failure.source))
    assert float(row["max_ulps"]) == pytest.approx(failure.worst.max_ulps)
    assert float(row["device_max"]) == pytest.approx(2 * float(row["reference_max"]))


def test_the_extremes_of_float64_are_stored_as_they_are(checked, cli):
    lowest = torch.finfo(torch.float64).min
    run = checked(lambda: torch.full((2,), lowest, dtype=torch.float64))
    (call,) = saved_calls(run.folder)
    assert call.worst.device.min == call.worst.device.mean == lowest
    assert cli("report", run.folder)[0] == 0
    page = (run.folder / "report.html").read_text()
    assert strict_json(re.search(r'id="data"[^>]*>(.*?)</script>', page)[1])["checked"] == 1


def test_names_stay_text(checked):
    name = '=cmd|"a",b\n\udcff'
    module = type(name[:-1], (torch.nn.Tanh,), {})()
    run = checked(
        lambda: exec(compile("module(torch.ones(2))", name, "exec"), {"module": module, "torch": torch}),
        BAD_TANH,
    )
    with (run.folder / "calls.csv").open(newline="") as file:
        row = list(csv.DictReader(file))[-1]
    assert row["module"] == f"'{name[:-1]}" and row["source"].startswith("'=cmd")
    assert (saved_calls(run.folder)[-1].module, saved_calls(run.folder)[-1].source.file) == (name[:-1], name)


def test_the_summary_ranks_the_culprits(tmp_path, capsys):
    x = torch.rand(9)
    kernels = {aten.exp: scaled(1.001), aten.sin: scaled(3), aten.cos: scaled(torch.nan)}
    with Device(kernels), check(tmp_path):
        x.exp(), x.exp(), x.sin(), x.cos(), x.tanh(), (x + 1).half() * 65000
    lines = capsys.readouterr().err.splitlines()
    assert (
        lines[0]
        == "online-dispatch: 8 calls checked: 4 failed, 1 warned, 3 passed; 100% of the calls that compute"
    )
    assert [line.split()[1] for line in lines if line[:4].strip().endswith(".")] == [
        *("aten.cos.default:", "aten.sin.default:", "aten.exp.default:", "aten.mul.Tensor:")
    ]


def test_a_second_run_keeps_the_first_and_is_the_one_that_is_read(checked, tmp_path):
    first, second = checked(torch.ones(2).exp), checked(torch.ones(2).sin)
    assert (first.folder.name, second.folder.name) == ("rank0", "rank0-2")
    assert [call.op for call in saved_calls(tmp_path / "out")] == ["aten.sin.default"]
    assert [call.op for call in saved_calls(first.folder)] == ["aten.exp.default"]


def test_ranks_of_an_earlier_larger_job_are_left_out_and_a_missing_one_is_named(
    checked, tmp_path, monkeypatch
):
    for rank, size in ((0, 4), (3, 4), (0, 2)):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", str(size))
        checked(torch.ones(2).exp)
    (saved,) = open_run(tmp_path / "out")
    assert "no results from [1]" in saved.notes[0]


def test_a_killed_job_leaves_a_readable_run(tmp_path, cli):
    script = f"""
import os, torch, online_dispatch
with online_dispatch.check({str(tmp_path)!r}):
    torch.ones(2).mul(1e38).mul(9).sin()
    os.kill(os.getpid(), 9)
"""
    assert run_python("-c", script, check=False).returncode == -signal.SIGKILL
    assert [call.status for call in saved_calls(tmp_path)] == ["pass", "pass", "warn", "warn"]
    status, printed = cli("report", tmp_path)
    assert status == 0 and "was killed" in printed and "aten.mul.Tensor: overflow" in printed


def test_a_file_cut_anywhere_gives_the_calls_before_the_cut(checked):
    path = checked(lambda: train(1), BAD_TANH).folder / "calls.jsonl"
    whole = path.read_bytes()
    for length in range(whole.index(b"\n"), len(whole), 397):
        path.write_bytes(whole[:length])
        lines = whole[: length + 1].split(b"\n")[:-1]
        assert len(saved_calls(path)) == sum(line.startswith(b'{"type":"call"') for line in lines)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text: text.replace('"version":1', '"version":2'), "upgrade online-dispatch"),
        (lambda text: text.replace('"outputs"', '"outs"', 1), "line 3: damaged record"),
        (lambda text: "[1, 2]\n", "is not a run"),
    ],
)
def test_a_damaged_or_newer_file_is_named(tmp_path, cli, damage, words):
    path = tmp_path / "calls.jsonl"
    path.write_text(damage((SAMPLES / "run-v1/rank0/calls.jsonl").read_text()))
    status, printed = cli("report", tmp_path)
    assert status == 2 and words in printed and str(path) in printed


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_does_not_stop_training(tmp_path, monkeypatch, capsys):
    for name in ("calls.jsonl", "calls.csv", "dumps/00000001-aten.tanh.default.npz"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).symlink_to("/dev/full")
    monkeypatch.setattr(_run, "new_rank_folder", lambda *_: tmp_path)
    with Device(BAD_TANH), check(tmp_path) as run:
        result = torch.ones(2).tanh().sum()
    assert result > 3 and [call.dump for call in run.failures] == [None]
    printed = capsys.readouterr().err
    assert printed.count("checking goes on") == 2 and "incomplete: No space left" in printed
    assert not list((tmp_path / "dumps").iterdir())


@pytest.mark.parametrize(
    "make", [check, lambda path: PtdbgDispatch("all", dump_path=path)], ids=["ours", "msprobe's"]
)
def test_nor_does_a_disk_that_is_full_from_the_start(tmp_path, monkeypatch, capsys, make):
    def no_space(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "mkdir", no_space)
    with Device(BAD_TANH), make(tmp_path) as run:
        torch.ones(2).tanh()
    assert len(run.failures) == 1 and "checking goes on" in capsys.readouterr().err


def test_a_folder_that_cannot_be_made_is_an_error_at_the_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="cannot write results to"), check(tmp_path / "file" / "out"):
        pass


def test_memory_stays_flat(tmp_path, monkeypatch):
    monkeypatch.setattr(sites, "_MAX_NODES", 64)
    monkeypatch.setattr(_checker, "_MAX_KEPT", 8)
    x = torch.ones(4, requires_grad=True)

    def memory_after(iterations):
        for _ in range(iterations):
            torch.nn.Tanh()(x).sum().backward()
        # CPython's type cache keeps up to 4,096 of the attribute names that torch's C++ makes: 230 kB.
        sys._clear_type_cache()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        with Device(BAD_TANH), check(tmp_path, quiet=True, dump_budget_mb=0) as run:
            early, late = map(memory_after, (150, 400))  # From one place: each new stack is cached.
    finally:
        tracemalloc.stop()
    assert run.counts["fail"] == 550 and len(run.failures) == 8
    assert late - early < 10_000


@pytest.mark.slow
def test_memory_stays_flat_over_a_million_ops(tmp_path):
    script = f"""
import resource, torch, online_dispatch
x = torch.ones(4, requires_grad=True)
with online_dispatch.check({str(tmp_path)!r}) as run:
    for count in (100_000, 900_000):
        for _ in range(count):
            x.neg()
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
assert run.counts["pass"] == 10**6
"""
    early, late = map(int, run_python("-c", script, timeout=900).stdout.split())
    assert late - early < 4096  # KiB
    shutil.rmtree(tmp_path)


def test_the_stored_run_of_version_1_opens():
    (rank,) = open_run(SAMPLES / "run-v1")
    failure = next(call for call in rank.calls() if call.status == "fail")
    assert (failure.op, failure.module, failure.phase) == (
        "aten.tanh_backward.default",
        "Sequential.1",
        "backward",
    )
    assert (failure.source.file, failure.worst.max_rel_error) == ("train.py", 1.0)
    assert Path(failure.dump).is_file() and not rank.notes and rank.skips


def test_an_empty_file_is_called_empty(tmp_path, cli):
    (tmp_path / "rank0").mkdir()
    (tmp_path / "rank0/calls.jsonl").touch()
    for path in (tmp_path, tmp_path / "rank0", tmp_path / "rank0/calls.jsonl"):
        status, printed = cli("report", path)
        assert status == 2 and "calls.jsonl is empty" in printed


def test_the_header_gives_the_share_of_computing_calls(checked):
    x = torch.ones(2, 2)
    run = checked(lambda: (x.t().exp(), x[0].exp(), x.view(4).exp(), torch.empty(2), x.sin()), skip_ops="sin")
    assert run.summary().startswith("online-dispatch: 3 calls checked: 0 failed, 0 warned, 3 passed; 75% of")
