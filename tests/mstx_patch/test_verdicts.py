"""Evaluation, stalls, recompiles and memory, on traces whose figures are known."""

import random

import pytest

from .support import cli, summary, verdicts
from .written import every, loop, memory, span, write, write_ranks


def evaluating(length, *, loader=0.0, period=5, steps=20):
    """10 ms steps, with an evaluation at the start of some."""
    gap = every(period, length)
    events = loop(steps, idle=gap)
    for step in [event for event in events if event["name"] == "step" and gap(event["args"]["step"])]:
        start = step["ts"] / 1e3
        events.append(span("evaluation", start, length))
        events.append(span("dataloader", start, length * loader, args={"dataset": "Validation"}))
        events.append(span("forward", start + length * loader, length * (1 - loader)))
    return events


def compiling(
    steps, *, length=300, total=20, reason="tensor 'x' size mismatch at index 0. expected 3, actual 4"
):
    events = loop(total, forward=lambda index: 4 + length * (index in steps))
    for step in [event for event in events if event["name"] == "step" and event["args"]["step"] in steps]:
        args = {"function": "forward", "file": "model.py", "line": 7}
        args |= {"reason": reason} if step["args"]["step"] else {}
        events.append(span("compile", step["ts"] / 1e3 + 1, length, args=args))
    return events


def using(megabytes, steps=40):
    events = loop(steps)
    return events + memory(events, megabytes)


STALL = every(5, 800)
UNEVEN = random.Random(0).choices(range(100, 900), k=200)


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        pytest.param([evaluating(200)], ["slow_evaluation"], id="evaluation"),
        pytest.param([evaluating(200, loader=0.9)], ["waiting_on_input", "slow_evaluation"], id="its loader"),
        pytest.param([evaluating(300, period=100, steps=400)], [], id="modest evaluation is no stall"),
        pytest.param([evaluating(60)], [], id="brief evaluation"),
        pytest.param(
            [evaluating(200), loop(wait=every(5, 200))], ["slow_evaluation"], id="one rank evaluates"
        ),
        pytest.param([loop(forward=lambda i: 4 + STALL(i))], ["stalled_steps"], id="stalls"),
        pytest.param([loop(100, backward=lambda i: 5 + every(5, 60)(i))], ["stalled_steps"], id="many brief"),
        pytest.param([loop(forward=lambda i: 1000 + STALL(i))], ["stalled_steps"], id="in long steps"),
        pytest.param([loop(idle=lambda i: 9000 * (i == 7))], ["stalled_steps"], id="one long stall"),
        pytest.param([loop(idle=lambda i: 900 * (i == 7))], [], id="one hiccup"),
        pytest.param([loop(5000, idle=every(1000, 300))], [], id="rare hiccups"),
        pytest.param([loop(200, forward=UNEVEN.__getitem__)], [], id="batches of many sizes"),
        pytest.param([loop(200, forward=lambda i: 100 + 400 * (i >= 150))], [], id="a change of pace"),
        pytest.param([compiling(range(20))], ["recompiling"], id="recompiles"),
        pytest.param([compiling(range(9), total=9000)], ["recompiling"], id="up to the limit in a long job"),
        pytest.param([compiling([0, 1, 9, 15])], [], id="a few recompiles are no stall"),
        pytest.param([using(lambda i: 300 + 40 * i)], ["memory_growth"], id="growth"),
        pytest.param([using(lambda i: 300 + 40 * i, 8)], ["memory_growth"], id="growth in a short job"),
        pytest.param(
            [using(lambda i: 300 + i / 10 + 90 * (i % 7), 2000)], ["memory_growth"], id="slow growth"
        ),
        pytest.param([using(lambda i: 300 + 40 * min(i, 20))], [], id="a cache fills"),
        pytest.param([using(lambda i: 300 + 40 * (i % 10))], [], id="freed each epoch"),
        pytest.param([using(lambda i: 300 + 900 * (i > 25))], [], id="one jump"),
        pytest.param([using(lambda i: 300 + i)], [], id="little growth"),
    ],
)
def test_verdicts(trace, ranks, expected):
    assert [kind for kind, _ in verdicts(write_ranks(trace, *ranks))] == expected


@pytest.mark.parametrize(
    ("plan", "phase"),
    [("forward", "forward"), ("backward", "backward"), ("optimizer", "optimizer"), ("idle", "no phase")],
)
def test_a_stall_names_its_steps_its_phase_and_the_rank_that_the_others_wait_for(trace, plan, phase):
    write_ranks(trace, loop(wait=STALL), loop(**{plan: lambda i: 1 + STALL(i)}), loop(wait=STALL))
    (verdict,) = summary(trace)["verdicts"]
    assert [verdict[name] for name in ("ranks", "steps", "period", "phase")] == [
        [1],
        [4, 9, 14, 19],
        5,
        phase,
    ]
    assert verdict["lost_ms"] == pytest.approx(3200)
    assert verdict["message"].startswith(
        "Stalled steps on rank 1: steps 4, 9, 14, 19 (one in every 5) lost 0.80 s each, "
        f"{verdict['share']:.0%} of the time, in {phase}. "
    )


@pytest.mark.parametrize(("plan", "phase"), [("wait", "gradient_sync"), ("optimizer", "optimizer")])
def test_a_stall_on_every_rank_is_one_verdict(trace, plan, phase):
    write_ranks(trace, *[loop(**{plan: lambda i: 1 + STALL(i)})] * 2)
    (verdict,) = summary(trace)["verdicts"]
    assert [verdict[name] for name in ("ranks", "steps", "phase")] == [[0, 1], [4, 9, 14, 19], phase]


def test_calls_in_a_frameworks_evaluation_before_training_are_no_second_one(trace):
    early = [span("step", at, 2, tid=2, args={"step": at // 2, "call": True}) for at in (1, 3)]
    write(trace, [span("evaluation", 0, 9), *early, *loop(start=10)])
    assert [summary(trace)["phases"][name]["count"] for name in ("evaluation", "step")] == [1, 20]


def test_long_compiles_that_stop_get_a_remark_and_no_verdict(trace):
    write(trace, compiling([0, 1]))
    assert "Compiling took 75% of the time, but no function keeps" in cli("summary", trace).out


def test_a_slow_loader_is_named_and_evaluations_is_not_taken_for_trainings(trace):
    write(trace, evaluating(200, loader=0.9))
    waiting, slow = summary(trace)["verdicts"]
    assert (waiting["loader"], waiting["dataset"]) == ("evaluation", "Validation")
    assert waiting["message"].startswith("Waiting on input: the evaluation loader of Validation takes 73%")
    assert [slow[name] for name in ("count", "mean_ms", "loader_share")] == [4, 200, pytest.approx(0.9)]


@pytest.mark.parametrize(
    ("reason", "advice"), [("tensor 'x' size mismatch", "dynamic=True"), ("self.step == 3", "as a tensor")]
)
def test_recompiling_gives_the_function_the_steps_and_the_reason(trace, reason, advice):
    write(trace, compiling(range(6), reason=reason))
    result = summary(trace)
    (verdict,) = result["verdicts"]
    assert [verdict[name] for name in ("function", "steps", "reason")] == ["forward", [1, 2, 3, 4, 5], reason]
    assert "(model.py:7)" in verdict["message"] and advice in verdict["message"]
    assert [(each["step"], each["reason"]) for each in result["recompiles"]] == [
        (i, reason) for i in range(1, 6)
    ]
    assert f"Recompiled forward in step 5: {reason}" in cli("summary", trace).out
