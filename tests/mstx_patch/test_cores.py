"""More threads than cores, a cgroup that throttles, and a machine that is only busy."""

import time
from pathlib import Path

import pytest

from mstx_patch import apply_mstx_patch
from mstx_patch._inspect import cores as reader
from tests.harness.processes import run_python

from .support import LOOPBACK, summary, torchrun, train, verdicts
from .written import cores, every, loop, write

JOB = Path(__file__).with_name("jobs") / "crowded.py"
RUN = ["-m", "mstx_patch", "run", "-o"]


def test_32_threads_on_two_cores(trace):
    run_python(*RUN, trace, JOB, 32)
    (verdict,) = summary(trace)["verdicts"]
    assert [verdict[name] for name in ("kind", "cause", "threads")] == ["oversubscribed", "threads", 32]
    assert f"Try torch.set_num_threads({verdict['cores']})" in verdict["message"] and verdict["cores"] <= 2


@pytest.mark.slow
@pytest.mark.parametrize(("threads", "expected"), [(1, []), (2, [("ranks", [0, 1])])])
def test_two_ranks_that_each_take_all_cores(trace, threads, expected):
    run_python(*torchrun(), *RUN, trace, JOB, threads, env=LOOPBACK)
    found = [each for each in summary(trace)["verdicts"] if each["kind"] == "oversubscribed"]
    assert [(each["cause"], each["ranks"]) for each in found] == expected


BUSY = {"waited": 0.5, "others_ran": 0.6}


@pytest.mark.parametrize(
    ("ranks", "expected", "words"),
    [
        pytest.param([BUSY | {"threads": 32}], [0], "32 threads on 2 cores", id="threads"),
        pytest.param([BUSY | {"threads": 2}], None, "", id="other processes"),
        pytest.param([{"threads": 32, "waited": 0.5}], None, "", id="threads that are not used"),
        pytest.param([{"threads": 32, "others_ran": 0.6}], None, "", id="threads that do no harm"),
        pytest.param(
            [BUSY | {"threads": 8, "cores": "0xff"}] * 4,
            [0, 1, 2, 3],
            "set_num_threads(2) or OMP_NUM_THREADS=2 in each",
            id="ranks",
        ),
        pytest.param([BUSY] * 3, [0, 1, 2], "fewer ranks", id="more ranks than cores"),
        pytest.param([BUSY] * 2, None, "", id="a core each"),
        pytest.param(
            [BUSY | {"threads": 2, "cores": each} for each in ("0x3", "0xc")], None, "", id="pinned"
        ),
        pytest.param([BUSY | {"threads": 2, "host": each} for each in "ab"], None, "", id="two hosts"),
        pytest.param(
            [{"threads": 2, "quota": 1.5, "throttled": 5000, "throttled_periods": 0.9}],
            [0],
            "allows it 1.5 cores",
            id="cgroup",
        ),
        pytest.param(
            [{"threads": 2, "quota": 1.5, "throttled": 10, "throttled_periods": 0.01}],
            None,
            "",
            id="a quota that suffices",
        ),
    ],
)
def test_verdicts(trace, ranks, expected, words):
    for rank, use in enumerate(map(dict, ranks)):
        host = use.pop("host", "node")
        write(
            trace,
            loop(50) + cores(loop(50), **use),
            rank=rank,
            world_size=len(ranks),
            run=f"run{rank}",
            host=host,
        )
    assert verdicts(trace) == [("oversubscribed", expected)] * bool(expected)
    assert all(words in each["message"] for each in summary(trace)["verdicts"])


@pytest.mark.parametrize(
    ("forward", "waited"),
    [
        pytest.param(lambda i: 4 + every(10, 300)(i), every(10, 0.96), id="stalls"),
        pytest.param(lambda i: 4 + i, lambda i: i / (10 + i), id="slowing"),
    ],
)
def test_what_other_processes_cause_gets_no_verdict_and_no_all_clear(trace, forward, waited):
    events = loop(50, forward=forward)
    write(trace, events)
    assert len(verdicts(trace)) == 1
    write(trace, events + cores(events, waited=waited))
    result = summary(trace)
    assert result["verdicts"] == [] and "waiting for a core" in result["headline"]["stands_out"][0]


@pytest.mark.parametrize(
    ("membership", "files", "stat"),
    [
        (
            "0::/pod/job",
            {"pod/cpu.max": "50000 100000", "pod/job/cpu.max": "max 100000"},
            "throttled_usec {0}000",
        ),
        ("0::/elsewhere", {"cpu.max": "50000 100000"}, "throttled_usec {0}000"),
        (
            "5:cpuset:/\n4:cpu,cpuacct:/job",
            {
                "cpu/job/cpu.cfs_quota_us": "50000",
                "cpu/job/cpu.cfs_period_us": "100000",
                "cpu/cpu.cfs_quota_us": "-1",
                "cpu/cpu.cfs_period_us": "100000",
            },
            "throttled_time {0}000000",
        ),
    ],
    ids=["version 2", "in a container", "version 1"],
)
def test_a_cgroups_files(trace, tmp_path, monkeypatch, membership, files, stat):
    for name, text in (files | {"own": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(reader, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(reader, "CGROUPS", tmp_path)

    def throttle(milliseconds):
        text = f"nr_periods {{0}}\nnr_throttled {{0}}\n{stat}\n".format(milliseconds)
        (tmp_path / "next").write_text(text)
        (tmp_path / "next").replace((tmp_path / next(iter(files))).with_name("cpu.stat"))

    throttle(0)
    with apply_mstx_patch(trace):
        train(3)
        time.sleep(0.25)
        throttle(5000)
        train(12)
    (verdict,) = [each for each in summary(trace)["verdicts"] if each["kind"] == "oversubscribed"]
    assert (verdict["cause"], verdict["cores"]) == ("cgroup", 0.5)
