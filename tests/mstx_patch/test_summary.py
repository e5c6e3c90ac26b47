"""Figures and verdicts, on traces whose times are known."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mstx_patch._analyse import intervals

from .support import cli, summary, verdicts
from .written import COLLECTIVE, every, loop, span, write, write_ranks


def test_each_phase_has_its_count_share_and_percentiles(trace):
    write(trace, loop(200, loader=lambda index: index + 1, forward=99.5, backward=150, optimizer=50))
    phases = summary(trace)["phases"]
    assert list(phases) == ["step", "dataloader", "forward", "backward", "optimizer"]
    assert phases["dataloader"] == {
        "kind": "phase",
        "count": 200,
        "share": pytest.approx(100.5 / 400),
        "total_ms": 20100,
        "p50_ms": 100,
        "p99_ms": 198,
        "max_ms": 200,
        "derived": False,
        "background": False,
    }
    assert (phases["forward"]["p50_ms"], phases["forward"]["derived"]) == (99.5, True)
    assert phases["step"]["share"] == pytest.approx(1)
    row = next(line for line in cli("summary", trace).out.splitlines() if line.startswith("dataloader"))
    assert row.split() == ["dataloader", "200", "25.1%", "100.000", "198.000", "200.000"]


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        pytest.param([loop()], [], id="healthy"),
        pytest.param([loop(warm_up=5000)], [], id="slow start"),
        pytest.param([[*loop(), span("dataloader", 200, 700)]], [], id="slow to stop workers"),
        pytest.param([loop(1, loader=500)], [], id="one step"),
        pytest.param([loop(loader=0.2, forward=0.1, backward=0.1, optimizer=0.1)], [], id="tiny job"),
        pytest.param([loop(save=every(10, 30))], [], id="brief saves"),
        pytest.param([loop(save=lambda i: {9: 250, 19: 30}.get(i, 0))], [], id="the first save imports"),
        pytest.param([loop(save=every(20, 2000))], [("stalled_on_checkpoints", [0])], id="one long save"),
        pytest.param([loop(1000, save=every(500, 300))], [], id="rare saves"),
        pytest.param([loop(wait=50), loop(wait=50)], [], id="slow network"),
        pytest.param([loop(wait=0.5), loop(forward=4.5)], [], id="ranks a little uneven"),
        pytest.param(
            [loop(wait=every(7, 90)), loop(forward=lambda i: 4 + every(7, 90)(i))], [], id="hiccups"
        ),
        pytest.param([loop(loader=5)], [("waiting_on_input", [0])], id="loader"),
        pytest.param([loop(loader=every(4, 20))], [("waiting_on_input", [0])], id="loader in bursts"),
        pytest.param([loop(loader=5), loop(loader=5)], [("waiting_on_input", [0, 1])], id="all loaders"),
        pytest.param([loop(save=every(10, 200))], [("stalled_on_checkpoints", [0])], id="save"),
        pytest.param([loop(save=20), loop(wait=20)], [("stalled_on_checkpoints", [0])], id="one rank saves"),
        pytest.param([loop(wait=3), loop(forward=7)], [("slow_rank", [1])], id="rank"),
        pytest.param(
            [loop(backward=9), loop(wait=4), loop(backward=9), loop(wait=4)],
            [("slow_rank", [0]), ("slow_rank", [2])],
            id="two ranks",
        ),
        pytest.param(
            [loop(backward=9), loop(backward=9), loop(backward=9), loop(wait=4)], [], id="one rank is fast"
        ),
        pytest.param(
            [loop(wait=9), loop(loader=9.1)], [("waiting_on_input", [1]), ("slow_rank", [1])], id="one loader"
        ),
    ],
)
def test_verdicts(trace, ranks, expected):
    assert verdicts(write_ranks(trace, *ranks)) == expected


@pytest.mark.parametrize("phase", ["forward", "backward", "optimizer"])
def test_a_slow_ranks_verdict_names_the_phase(trace, phase):
    times = {"forward": 4, "backward": 4, "optimizer": 4}
    write_ranks(trace, loop(wait=6, **times), loop(**times | {phase: 10}))
    assert summary(trace)["verdicts"][0]["message"] == (
        "Rank 1 is slow: its own work takes 18.1 ms a step, against 12.1 ms on rank 0. "
        f"The largest difference is in {phase}."
    )


def test_work_on_another_thread_holds_nothing_up(trace):
    background = [span("dataloader", 20, 100, tid=7), span("save_checkpoint", 20, 150, tid=8)]
    write(trace, loop() + background)
    result = summary(trace)
    assert result["verdicts"] == []
    assert result["phases"]["dataloader (background)"]["max_ms"] == 100
    assert "Nothing stands out." in cli("summary", trace).out


def test_a_job_without_steps_can_still_wait_on_input(trace):
    write(trace, [span("dataloader", 10 * index, 8) for index in range(10)])
    assert verdicts(trace) == [("waiting_on_input", [0])]


def test_time_with_recording_off_is_in_no_share(trace):
    pause = span("paused", 100, 9000, "mstx_patch.control", tid=2)
    later = [event | {"args": {"step": 99}} for event in loop(10, start=9100)]
    write(trace, [*loop(10), pause, *later])
    result = summary(trace)
    assert result["ranks"][0]["recorded_ms"] == pytest.approx(200)
    assert result["phases"]["backward"]["share"] == pytest.approx(0.5)
    assert "paused" not in result["phases"]


def test_a_users_range_never_passes_for_one_of_ours(trace):
    write(trace, [*loop(), span("dataloader", 20, 100, "default"), span("all_reduce", 1, 1, COLLECTIVE)])
    result = summary(trace)
    assert [result["phases"][name]["count"] for name in ("dataloader", "default/dataloader")] == [20, 1]
    assert result["phases"]["all_reduce"]["kind"] == "collective"
    assert result["verdicts"] == []


def test_names_cannot_steer_the_terminal_and_many_do_not_flood_it(trace):
    names = ["\x1b[2J\n\ud800", *(f"name {index}" for index in range(100))]
    write(trace, [span(name, 0, 200 - index, "default") for index, name in enumerate(names)])
    text = cli("summary", trace).out
    assert r"\x1b[2J\n\ud800" in text and "... and 61 more" in text
    assert list(summary(trace)["phases"]) == names


def test_only_the_latest_run_in_a_folder_is_shown(trace):
    for rank in range(4):
        write(trace, loop(5), rank=rank, world_size=4, run=f"old{rank}", started=0)
    for rank in range(2):
        write(trace, loop(6), rank=rank, world_size=2, run=f"older{rank}", started=50)
        write(trace, loop(7), rank=rank, world_size=2, run=f"new{rank}", started=100 + rank)
    result = summary(trace)
    assert [rank["steps"] for rank in result["ranks"]] == [7, 7]
    assert result["notes"] == ["The folder also holds earlier runs, which are left out."]


def test_a_rank_missing_from_the_latest_run_is_not_taken_from_an_earlier_one(trace):
    for rank, started in [(0, 0), (1, 1), (0, 100)]:
        write(trace, loop(), rank=rank, world_size=2, run=f"at{started}", started=started)
    assert summary(trace)["notes"][1] == "Only 1 of the job's 2 ranks have a trace here."


def test_after_a_restart_the_last_attempt_is_shown(trace):
    write(trace, loop(5), pid=1, started=0)
    write(trace, loop(7), pid=2, started=9)
    result = summary(trace)
    assert result["phases"]["step"]["count"] == 7
    assert "restart" in result["notes"][0]


def test_a_trace_with_no_ranges_has_no_verdict(trace):
    write(trace, [])
    assert "No verdict" in cli("summary", trace).out


INTERVALS = st.lists(st.tuples(st.integers(0, 50), st.integers(0, 20))).map(sorted)


@settings(derandomize=True, deadline=None)
@given(INTERVALS, INTERVALS)
def test_intervals_count_each_moment_once(pairs, windows):
    def packed(some):
        return intervals.Intervals(*np.array(some, float).reshape(-1, 2).T)

    covered = {moment for start, length in pairs for moment in range(start, start + length)}
    expected = [len(covered & set(range(start, start + length))) for start, length in windows]
    with mock.patch.object(intervals, "BATCH", 4):
        assert packed(pairs).cover(packed(windows)).tolist() == expected
        assert [packed(pairs).within(start, start + length) for start, length in windows] == expected
        assert set(np.flatnonzero(packed(pairs).contain(np.arange(80.0)))) == covered
