"""Where steps are cut, and switching the recording."""

import gc
import itertools
import signal

import pytest
import torch

from mstx_patch import annotate, apply_mstx_patch

from .support import contains, counts, make_loader, make_model, ranges, summary, train


def calls_per_step(trace, phase):
    return [sum(contains(step, each) for each in ranges(trace, phase)) for step in ranges(trace, "step")]


def test_accumulated_batches_make_one_step_and_steps_leave_no_gaps(trace):
    with apply_mstx_patch(trace):
        train(12, accumulate=4)
    assert calls_per_step(trace, "backward") == [4, 4, 4]
    assert calls_per_step(trace, "optimizer") == [1, 1, 1]
    for step, following in itertools.pairwise(ranges(trace, "step")):
        assert step["ts"] + step["dur"] == pytest.approx(following["ts"], abs=0.002, rel=0)


def test_accelerates_wrapper_is_no_step_while_it_accumulates(trace):
    from accelerate import Accelerator

    with apply_mstx_patch(trace):
        accelerator, model = Accelerator(gradient_accumulation_steps=3, cpu=True), make_model()
        model, optimizer, loader = accelerator.prepare(
            model, torch.optim.SGD(model.parameters()), make_loader(6)
        )
        for (inputs,) in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(inputs).sum())
                optimizer.step()
                optimizer.zero_grad()
    accelerator.state._reset_state(reset_partial_state=True)
    assert calls_per_step(trace, "backward") == [3, 3]
    assert counts(trace)["dataloader"] == 1 + 6 + 1


def test_an_optimizer_whose_step_a_scheduler_captured_earlier_is_seen_each_time(tmp_path):
    model = make_model()
    optimizer = torch.optim.RMSprop(model.parameters())
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    for attempt in "ab":
        with apply_mstx_patch(tmp_path / attempt):
            train(2, model, optimizer)
        assert calls_per_step(tmp_path / attempt, "optimizer") == [1, 1]


def test_a_new_optimizer_class_that_calls_its_parent_is_one_range(trace):
    model = make_model()
    torch.optim.SGD(model.parameters())
    with apply_mstx_patch(trace):

        class Clipped(torch.optim.SGD):
            def step(self, closure=None):
                return super().step(closure)

        optimizer = Clipped(model.parameters())
        train(2, model, optimizer)
        assert optimizer.step(lambda: 7) == 7
    assert counts(trace)["optimizer"] == 3


def two_optimizers():
    model = make_model()
    return model, torch.optim.SGD(model[0].parameters()), torch.optim.Adam(model[2].parameters())


@pytest.mark.parametrize("batches", [lambda: make_loader(4), lambda: [[torch.ones(4)]] * 4])
def test_two_optimizers_for_one_backward_share_a_step(trace, batches):
    model, first, second = two_optimizers()
    with apply_mstx_patch(trace):
        for (inputs,) in batches():
            model(inputs).sum().backward()
            first.step()
            second.step()
    assert calls_per_step(trace, "backward") == [1] * 4
    # The first optimizer ends the steps, so the second's update falls in the next.
    assert calls_per_step(trace, "optimizer") == [1, 2, 2, 2]


def test_a_gan_takes_one_step_for_each_batch(trace):
    model, *optimizers = two_optimizers()
    with apply_mstx_patch(trace):
        for (inputs,) in make_loader(4):
            for optimizer in optimizers:
                model(inputs).sum().backward()
                optimizer.step()
    assert calls_per_step(trace, "backward") == [1, 2, 2, 2]


@pytest.mark.parametrize(
    ("turns", "expected"),
    [
        ("aaabbbbbbbaa", [1, 1, 1, 8, 1]),
        ("abbbbbbbbbab", [1, 8, 1, 2]),
        ("abbbbbbbabbbbbbba", [1, 8, 8]),
        ("aa-bbb", [1, 1, 2, 1]),
    ],
    ids=[
        "seven turns are too few",
        "eight take over",
        "the leader's step starts the count again",
        "collected",
    ],
)
def test_another_optimizer_takes_over_from_an_idle_or_collected_leader(trace, turns, expected):
    model = make_model()
    with apply_mstx_patch(trace):
        optimizers = {name: torch.optim.SGD(model.parameters()) for name in "ab"}
        for turn in turns:
            if turn == "-":
                del optimizers["a"]
                gc.collect()
            else:
                optimizers[turn].step()
    assert calls_per_step(trace, "optimizer") == expected


def test_an_optimizer_that_steps_within_another_counts_for_nothing(trace):
    _, outer, inner = two_optimizers()
    with apply_mstx_patch(trace):
        for _ in range(3):
            outer.step(lambda: [inner.step() for _ in range(9)])
    assert calls_per_step(trace, "optimizer") == [1, 1, 1]


@pytest.mark.parametrize(("window", "kept"), [((2, 5), [2, 3, 4]), ((0, 2), [0, 1]), ((6, None), [6, 7])])
def test_a_window_records_only_its_steps(trace, window, kept):
    with apply_mstx_patch(trace, steps=window):
        train(16, accumulate=2)
    assert [step["args"]["step"] for step in ranges(trace, "step")] == kept
    assert counts(trace)["backward"] == summary(trace)["phases"]["forward"]["count"] == 2 * len(kept)


def test_a_signal_switches_recording_and_a_broken_step_is_left_out(trace):
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters())
    with apply_mstx_patch(trace, signal="USR1", paused=True):
        for index in range(10):
            if index in (1, 4, 7):
                signal.raise_signal(signal.SIGUSR1)
            with annotate(f"turn {index}"):
                train(1, model, optimizer)
    turns = [name for name in counts(trace) if name.startswith("turn")]
    assert turns == [f"turn {index}" for index in (1, 2, 3, 7, 8, 9)]
    assert [step["args"]["step"] for step in ranges(trace, "step")] == [2, 3, 8, 9]
    assert counts(trace)["paused"] == 1


def test_the_jobs_own_signal_handler_still_runs_and_is_put_back(trace):
    received = []

    def handler(number, frame):
        received.append(number)

    original = signal.signal(signal.SIGUSR2, handler)
    try:
        with apply_mstx_patch(trace, signal=signal.SIGUSR2), annotate("open across the switch"):
            signal.raise_signal(signal.SIGUSR2)
        assert received == [signal.SIGUSR2]
        assert signal.getsignal(signal.SIGUSR2) is handler
    finally:
        signal.signal(signal.SIGUSR2, original)
    assert counts(trace) == {"open across the switch": 1}
