"""Jobs that have stopped making progress."""

import os
import socket
import subprocess
import sys
import time

import pytest

from mstx_patch import apply_mstx_patch
from mstx_patch._analyse.verdicts import hung
from mstx_patch._present import watch

from .support import EXAMPLE, LOOPBACK, free_port, printed, summary, train, verdicts, wait_until
from .written import COLLECTIVE, PHASE, every, loop, sample, span, write

END = 200  # Of `loop()`.


def stuck(trace, seconds, *ranges, rank=0, ranks=1, steps=None, functions=("upload",), **status):
    """The job has been sampled for so long since its last step, with these ranges open."""
    moments = range(END + 50, END + int(seconds * 1000) + 1, 50)
    samples = [sample(at, 7 + rank, functions[index % len(functions)]) for index, at in enumerate(moments)]
    still_open = [
        {
            "cat": PHASE
            if name in ("forward", "backward", "dataloader", "compile", "save_checkpoint")
            else COLLECTIVE,
            "name": name,
            "tid": 1,
            "ts": END * 1e3,
        }
        for name in ranges
    ]
    status = {"closed": False, "open": list(ranges), "open_ranges": still_open} | status
    write(
        trace,
        [*(loop() if steps is None else steps), *samples],
        rank=rank,
        world_size=ranks,
        run=f"run{rank}",
        status=status,
    )


def hung_ranks(trace):
    return [ranks for kind, ranks in verdicts(trace) if kind == "hung"]


def test_the_rank_its_line_how_long_and_who_waits_in_which_collective(trace):
    for rank, ranges in enumerate([["all_reduce"], [], ["all_reduce"]]):
        stuck(trace, 20, *ranges, rank=rank, ranks=3, functions=["main" if ranges else "upload"])
    result = summary(trace)
    (verdict,) = result["verdicts"]
    assert [verdict[name] for name in ("kind", "ranks", "seconds", "phase")] == ["hung", [1], 20, "no phase"]
    assert [(each["rank"], each["collective"]) for each in verdict["waiting"]] == [
        (0, "all_reduce"),
        (2, "all_reduce"),
    ]
    assert verdict["message"].startswith(
        "Hung: rank 1 has made no progress for 20 s, in no phase, at train.py:8 in upload. "
        "Rank 0 has waited for 20 s in all_reduce, at train.py:7 in main. "
    )
    assert printed("summary", trace).startswith("3 ranks, 20 steps, 20.20 s recorded")
    assert "all_reduce" not in result["phases"] and not result["headline"]["all_clear"]


@pytest.mark.parametrize(
    ("seconds", "ranges", "options", "is_hung"),
    [
        pytest.param(6, [], {}, True, id="at one line"),
        pytest.param(6, ["dataloader"], {}, True, id="in its loader"),
        pytest.param(6, ["forward"], {}, True, id="in its model"),
        pytest.param(4, [], {}, False, id="not for long"),
        pytest.param(20, [], {"functions": "abc"}, False, id="other work"),
        pytest.param(70, [], {"functions": "abc"}, True, id="other work without end"),
        pytest.param(20, ["save_checkpoint"], {}, False, id="a long save"),
        pytest.param(70, ["save_checkpoint"], {}, True, id="a save without end"),
        pytest.param(300, ["compile"], {}, False, id="a compile"),
        pytest.param(20, ["forward"], {"steps": []}, False, id="a long first step"),
        pytest.param(70, ["forward"], {"steps": []}, True, id="a first step without end"),
        pytest.param(20, [], {"steps": loop(4, forward=9000, start=-36_000)}, False, id="long steps"),
        pytest.param(20, [], {"recording": False}, False, id="recording is off"),
        pytest.param(20, [], {"closed": True, "closed_at": 20.3e6}, False, id="it ended well"),
        pytest.param(20, [], {"closed": True, "closed_at": 20.3e6, "raised": True}, True, id="Ctrl-C"),
        pytest.param(
            90,
            [],
            {
                "steps": [
                    span("step", at, 9, tid=2, args={"step": at // 10, "call": True})
                    for at in range(0, END, 10)
                ]
            },
            False,
            id="an idle server",
        ),
    ],
)
def test_one_rank(trace, seconds, ranges, options, is_hung):
    stuck(trace, seconds, *ranges, **options)
    assert hung_ranks(trace) == [[0]] * is_hung
    assert not summary(trace)["headline"]["all_clear"]


def busy(trace):
    evaluating = [span("forward", at, 90) for at in range(END, 20_200, 100)]
    write(trace, [*loop(), *evaluating], rank=1, world_size=2, run="run1", status={"closed": False})


@pytest.mark.parametrize(
    ("other", "blamed", "words"),
    [
        (busy, None, ""),
        (lambda trace: stuck(trace, 20, "compile", rank=1, ranks=2), None, ""),
        (lambda trace: stuck(trace, 20, "save_checkpoint", rank=1, ranks=2), None, ""),
        (lambda trace: stuck(trace, 20, rank=1, ranks=2, functions="abc"), [1], "has made no progress"),
        (lambda trace: stuck(trace, 0, rank=1, ranks=2), [1], "rank 1 has ended, has been stopped"),
        (lambda trace: stuck(trace, 0, rank=1, ranks=2, closed=True), [1], "the same number of batches"),
        (lambda trace: None, [1], "or never started"),
        (
            lambda trace: stuck(trace, 20, "barrier", rank=1, ranks=2),
            [0, 1],
            "Rank 1 has waited for 20 s in barrier",
        ),
    ],
    ids=[
        "evaluating",
        "compiling",
        "saving",
        "working",
        "silent",
        "finished",
        "absent",
        "another collective",
    ],
)
def test_what_a_waiting_rank_waits_for(trace, other, blamed, words):
    stuck(trace, 20, "all_reduce", ranks=2)
    other(trace)
    assert hung_ranks(trace) == [blamed] * bool(blamed)
    assert words in printed("summary", trace)


def test_a_waiter_whose_collective_failed_when_the_other_was_killed(trace):
    status = {"closed_at": 21e6, "raised": True}
    write(
        trace, [*loop(), span("all_reduce", END, 20_000, COLLECTIVE)], world_size=2, run="run0", status=status
    )
    stuck(trace, 20, rank=1, ranks=2)
    (verdict,) = summary(trace)["verdicts"]
    assert (verdict["ranks"], [each["collective"] for each in verdict["waiting"]]) == ([1], ["all_reduce"])


def test_a_trace_that_only_names_its_open_ranges(trace):
    """As mstx-patch 0.1 wrote them, with no sample inside a phase."""
    write(
        trace,
        loop(wait=every(1, 0.1)),
        world_size=2,
        run="run0",
        status={"closed": False, "open": ["backward"]},
    )
    stuck(trace, 20, rank=1, ranks=2)
    assert "Rank 0 has waited for 20 s in gradient_sync" in printed("summary", trace)


def test_a_hang_that_has_outlasted_the_oldest_files(trace):
    samples = [sample(at, 7, "upload") for at in range(500_000, 590_001, 400)]
    write(trace, samples, segment=9, status={"closed": False})
    assert [(each["kind"], each["seconds"]) for each in summary(trace)["verdicts"]] == [("hung", 90)]


def test_watch_sees_a_living_process_that_writes_nothing(trace):
    """It may be stuck with the GIL held."""
    header = {"host": socket.gethostname(), "pid": os.getpid(), "offset_ms": int(time.time() * 1e3) - 30_000}
    write(trace, loop(), status={"closed": False}, **header)
    lines, running = watch._picture(trace, 1000)
    assert running and any(line.startswith("Hung: rank 0 has made no progress for ") for line in lines)


def test_ctrl_c_in_a_hung_job(trace, monkeypatch):
    def upload_metrics():
        time.sleep(1.2)
        raise KeyboardInterrupt

    monkeypatch.setattr(hung, "HUNG_US", 500_000)
    monkeypatch.setattr(hung, "ENDING_US", 600_000)
    train(1)
    with pytest.raises(KeyboardInterrupt), apply_mstx_patch(trace):
        train(5)
        upload_metrics()
    # On a busy machine, the loader can really take much of five such short steps, which is another verdict.
    (verdict,) = [each for each in summary(trace)["verdicts"] if each["kind"] == "hung"]
    assert verdict["line"]["function"] == "upload_metrics"


@pytest.mark.slow
def test_two_real_ranks_while_it_lasts_and_after_they_are_killed(trace):
    meeting = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    command = [sys.executable, "-m", "mstx_patch", "run", "-o", trace, EXAMPLE, "--slow", "hang"]
    ranks = [
        subprocess.Popen(
            command, env=os.environ | LOOPBACK | meeting | {"RANK": rank}, stdout=subprocess.DEVNULL
        )
        for rank in "01"
    ]

    def is_shown():
        time.sleep(0.5)
        return verdicts(trace) == [("hung", [1])] and "Rank 0 has waited" in printed("summary", trace)

    try:
        wait_until(lambda: len(list(trace.glob("rank*.json"))) >= 2, 120)
        wait_until(is_shown)
        lines, running = watch._picture(trace, 1000)
    finally:
        for rank in ranks:
            rank.kill()
        for rank in ranks:
            rank.wait()
    assert running and any("Hung: rank 1" in line and "upload_metrics" in line for line in lines[:8])
    (verdict,) = summary(trace)["verdicts"]
    assert (verdict["ranks"], verdict["line"]["function"]) == ([1], "upload_metrics") and verdict[
        "seconds"
    ] >= 5
    assert [(each["rank"], each["collective"]) for each in verdict["waiting"]] == [(0, "gradient_sync")]
