"""Real jobs with planted faults: a plain loop, Hugging Face's Trainer, and two ranks over gloo."""

import json
from pathlib import Path

import pytest

from tests.harness.processes import run_python

from .support import EXAMPLE, LOOPBACK, counts, summary, torchrun, verdicts

JOBS = Path(__file__).with_name("jobs")
RUN = ["-m", "mstx_patch", "run"]


@pytest.mark.parametrize(
    ("planted", "expected"),
    [
        ([], []),
        (["--slow", "loader"], [("waiting_on_input", [0])]),
        (["--slow", "save"], [("stalled_on_checkpoints", [0])]),
    ],
)
def test_a_plain_loop(trace, planted, expected):
    assert run_python(*RUN, "-o", trace, EXAMPLE, *planted).stderr == ""
    assert counts(trace) == {
        "step": 30,
        "dataloader": 36,
        "backward": 30,
        "optimizer": 30,
        "save_checkpoint": 3,
    }
    assert verdicts(trace) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("planted", "kind"),
    [
        ("evaluation", "slow_evaluation"),
        ("stall", "stalled_steps"),
        ("memory", "memory_growth"),
        ("module", "slow_module"),
        ("hook", "slowing_down"),
    ],
)
def test_a_plain_loops_other_problems(trace, planted, kind):
    run_python(*RUN, "-o", trace, EXAMPLE, "--slow", planted, env={"OMP_NUM_THREADS": "1"})
    assert verdicts(trace) == [(kind, [0])]


@pytest.mark.parametrize(
    ("delay", "expected"), [(0, []), pytest.param(0.05, [("waiting_on_input", [0])], marks=pytest.mark.slow)]
)
def test_the_trainer(trace, tmp_path, delay, expected):
    done = run_python(*RUN, "-o", trace, "--forward", JOBS / "trainer.py", tmp_path / "output", delay)
    assert "mstx-patch" not in done.stderr
    found = counts(trace)
    assert [found[name] for name in ("step", "optimizer", "backward", "forward")] == [16, 16, 48, 45]
    assert 48 < found["dataloader"] <= 50
    assert found["save_checkpoint"] == len(list((tmp_path / "output").glob("checkpoint-*"))) == 2
    assert verdicts(trace) == expected


@pytest.mark.parametrize("outermost", ["torchrun", pytest.param("mstx-patch", marks=pytest.mark.slow)])
def test_run_and_torchrun(trace, outermost):
    run = [*RUN, "-o", trace]
    launchers = [*torchrun(), *run] if outermost == "torchrun" else [*run, *torchrun()]
    run_python(*launchers, EXAMPLE, "--slow", "rank", env=LOOPBACK)
    assert sorted(file.name[:6] for file in trace.iterdir()) == ["rank0-", "rank1-"]
    result = summary(trace)
    assert ([rank["steps"] for rank in result["ranks"]], result["notes"]) == ([30, 30], [])
    assert verdicts(trace) == [("slow_rank", [1])]


def test_two_ranks(tmp_path, subtests):
    done = run_python(*torchrun(), JOBS / "two_ranks.py", tmp_path, env=LOOPBACK)
    assert "mstx-patch could not" not in done.stderr

    for name, expected, words in [
        ("healthy", [], ""),
        ("loader", [("waiting_on_input", [0, 1])], "Waiting on input"),
        ("save", [("stalled_on_checkpoints", [0])], "Stalled on checkpoints"),
        ("forward", [("slow_rank", [1])], "is in forward"),
        ("backward", [("slow_rank", [0])], "is in backward"),
        ("optimizer", [("slow_rank", [1])], "is in optimizer"),
        ("stall", [("stalled_steps", [1])], "two_ranks.py:"),
        ("sharded", [("slow_rank", [1])], "is in forward"),
    ]:
        with subtests.test(name):
            assert verdicts(tmp_path / name) == expected
            assert all(words in verdict["message"] for verdict in summary(tmp_path / name)["verdicts"])
            assert counts(tmp_path / name)["gradient_sync"] == 20

    with subtests.test("each collective is one range"):
        on_both = {"all_reduce": 4, "broadcast": 2, "all_gather": 4, "batch_isend_irecv": 2, "barrier": 2}
        assert counts(tmp_path / "collectives") == on_both | {"send": 1, "recv": 1}

    with subtests.test("torch.compile does the same work"):
        plain, patched = json.loads((tmp_path / "compiled0.json").read_text())
        assert plain["stats"]["unique_graphs"] >= 3
        assert patched == plain
        assert counts(tmp_path / "compiled")["backward"] == 8


def planted(tmp_path, framework, *problems):
    done = run_python(JOBS / "planted.py", tmp_path, framework, *problems)
    assert "mstx-patch" not in done.stderr
    return {problem: summary(tmp_path / problem) for problem in problems}


def kinds(result):
    return [verdict["kind"] for verdict in result["verdicts"]]


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["trainer", "lightning"])
def test_each_planted_problem_is_named_and_no_other(tmp_path, framework):
    named = ["slow_evaluation", "stalled_steps", "memory_growth", "recompiling"]
    results = planted(tmp_path, framework, "clean", "slow_loader", *named)
    expected = {"clean": [], "slow_loader": ["waiting_on_input", "slow_evaluation"]} | {
        each: [each] for each in named
    }
    assert {problem: kinds(result) for problem, result in results.items()} == expected
    assert results["slow_loader"]["verdicts"][0]["dataset"] == "Validation"
    (stall,) = results["stalled_steps"]["verdicts"]
    assert (stall["steps"], stall["phase"]) == ([4, 9, 14], "forward")
    evaluations = 2 + (framework == "lightning")  # It checks the validation loop before it trains.
    counted = {name: phase["count"] for name, phase in results["clean"]["phases"].items()}
    assert [counted[name] for name in ("step", "forward", "save_checkpoint")] == [16, 16, 2]
    assert [counted["evaluation"], counted["forward (evaluation)"]] == [evaluations, 2 * evaluations]


@pytest.mark.slow
def test_lightnings_training_step_is_not_the_optimizer_and_its_submodule_is_measured(tmp_path):
    derived, measured = planted(tmp_path, "lightning", "slow_step", "clean+forward").values()
    assert derived["phases"]["optimizer"]["share"] < 0.1 and derived["phases"]["forward"]["share"] > 0.6
    assert derived["breakdown"]["much_in_no_phase"]
    assert derived["breakdown"]["lines"][0]["function"] == "training_step"
    assert [measured["phases"]["forward"][name] for name in ("count", "derived")] == [15, False]
    assert kinds(derived) == kinds(measured) == []
