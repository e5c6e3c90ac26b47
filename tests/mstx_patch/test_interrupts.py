"""Signals at the worst moments: what their handlers raise reaches the job, and leaves no range open."""

import _thread
import functools
import gc
import os
import signal
import sys
import weakref

import pytest
import torch
from torch._dynamo.mutation_guard import GenerationTracker

from mstx_patch import _session, annotate, apply_mstx_patch, mark
from mstx_patch._observe import collector, steps
from mstx_patch._record import memory, sinks
from mstx_patch._record.recorder import local

from .support import counts, events, make_loader, make_model, ranges, train


@pytest.fixture(autouse=True)
def ctrl_c_raises():
    """A test runner may have had it ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


class LongOperator:
    """`LongOperator() @ SIGINT` stands for a matmul during which the signal comes."""

    __matmul__ = staticmethod(_thread.interrupt_main)


class InterruptingGarbage:
    __del__ = staticmethod(_thread.interrupt_main)

    def __init__(self):
        self.cycle = self


@pytest.mark.parametrize("profiled", [False, True])
def test_during_the_last_operator_of_a_block(trace, profiled):
    with apply_mstx_patch(trace), torch.autograd.profiler.profile(enabled=profiled):
        with pytest.raises(KeyboardInterrupt), annotate("block"):
            LongOperator() @ signal.SIGINT
        mark("later")
    (block,) = ranges(trace)
    (later,) = [event for event in events(trace) if event["ph"] == "i"]
    assert block["ts"] + block["dur"] <= later["ts"]


@pytest.fixture
def nothing_else_runs_in_the_collector():
    """Hypothesis's callback, and the finalizers of earlier tests' garbage, would swallow the interrupt."""
    while gc.collect():
        pass
    others = gc.callbacks.copy()
    gc.callbacks.clear()
    yield
    gc.callbacks[:0] = others


def test_during_a_garbage_collection(trace, nothing_else_runs_in_the_collector):
    with apply_mstx_patch(trace):
        with pytest.raises(KeyboardInterrupt):
            InterruptingGarbage()
            gc.collect()
        mark("later")
    (later,) = [event for event in events(trace) if event["ph"] == "i"]
    assert any(pause["ts"] < later["ts"] for pause in ranges(trace, "gc"))


def nested_blocks():
    with annotate("outer"), annotate("inner"):
        pass


def backward():
    torch.ones(1, requires_grad=True).backward()


@pytest.mark.parametrize("work", [nested_blocks, backward])
def test_at_any_moment(work):
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    gc.disable()  # Other code's finalizers would swallow the interrupt.
    try:
        with apply_mstx_patch(None):
            work()
            for microseconds in range(20, 520):
                with pytest.raises(KeyboardInterrupt):
                    signal.setitimer(signal.ITIMER_REAL, microseconds / 1e6)
                    for _ in range(100_000):
                        work()
                assert not local.thread.stack
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
        gc.enable()


class Preempted(Exception):
    pass


def exits(number, frame):
    sys.exit(143)


def times_out(*_):
    raise TimeoutError(143)


def uninstalls_itself(*given):
    signal.signal(given[0], signal.SIG_IGN)
    raise Preempted(143)


def deletes_its_arguments(number, frame):
    del number, frame
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise Preempted(143)


class Saver:
    def __call__(self, status, number, frame):
        frame = None  # noqa: F841
        raise Preempted(status)


@pytest.fixture(
    params=[
        (exits, SystemExit),
        (times_out, TimeoutError),
        (uninstalls_itself, Preempted),
        (deletes_its_arguments, Preempted),
        (functools.partial(Saver(), 143), Preempted),
    ],
    ids=lambda each: getattr(each[0], "__name__", "partial"),
)
def terminated(request, nothing_else_runs_in_the_collector):
    """Installs a handler of SIGTERM, and gives a block that its exception must end."""
    handler, kind = request.param
    previous = signal.signal(signal.SIGTERM, handler)
    yield pytest.raises(kind, match="143")
    signal.signal(signal.SIGTERM, previous)


TERMINATE = functools.partial(_thread.interrupt_main, signal.SIGTERM)


class Terminating:
    """The signal comes as this is freed, and waits for the next function that starts."""

    __del__ = staticmethod(TERMINATE)


def go_on():
    pass


def signal_in(monkeypatch, owner, name):
    """The signal comes during the next call of this function."""
    original = getattr(owner, name)

    def interrupted(*args):
        monkeypatch.setattr(owner, name, original)
        TERMINATE()
        return original(*args)

    monkeypatch.setattr(owner, name, interrupted)


def test_a_handlers_exception_at_the_end_of_a_collection(trace, terminated):
    with apply_mstx_patch(trace), terminated:
        garbage = Terminating()
        garbage.cycle = garbage
        del garbage
        gc.collect()
        go_on()
    assert ranges(trace, "gc")


def test_at_its_start_it_waits_for_the_finalizers(trace, terminated, monkeypatch):
    finalized = []

    class Garbage:
        def __del__(self):
            finalized.append(True)

    with apply_mstx_patch(trace), terminated:
        gc.collect()
        garbage = Garbage()
        garbage.cycle = garbage
        del garbage
        signal_in(monkeypatch, collector, "now")
        gc.collect()
        go_on()
    assert finalized == [True]


@pytest.mark.parametrize(
    "place", [(steps, "now"), (memory, "pread"), (memory, "accelerator_in_use"), (sinks, "_with_domain")]
)
def test_in_our_code_it_is_not_taken_for_a_fault(trace, terminated, monkeypatch, place):
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters())
    monkeypatch.setattr(memory.Memory, "sample", lambda *_: None)  # It would call `pread` on another thread.
    with apply_mstx_patch(trace), torch.autograd.profiler.profile() as profile:
        with terminated:
            signal_in(monkeypatch, *place)
            train(2, model, optimizer)
        train(3, model, optimizer)
    # The interrupted step may be lost, but the readings and the profiler go on.
    assert sum(each["name"] == "memory" for each in events(trace)) == counts(trace)["step"] >= 2
    assert sum(each.name == "backward" for each in profile.function_events) >= 3


@pytest.mark.parametrize("freed", ["model", "optimizer", "generator", "batches"])
def test_as_something_that_we_follow_is_freed(trace, terminated, freed):
    if freed == "generator" and sys.version_info < (3, 11):
        pytest.skip("Python 3.10 runs the handler in the job's own generator, as for any `with` block there")

    class Loader(torch.utils.data.DataLoader):
        def __iter__(self):
            return map(int, "123")

    def annotated():
        with annotate("block"):
            yield

    with apply_mstx_patch(trace):
        model = make_model()
        alive = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
        alive |= {"generator": annotated(), "batches": iter(Loader(make_loader(1).dataset))}
        train(2, model, alive["optimizer"])
        next(alive["generator"]), next(alive["batches"])
        # A list frees its last item first, and no Python code runs between the two.
        last = [alive.pop(freed), Terminating()]
        reference = weakref.ref(last[0])
        del model
        # Once Dynamo has run, a callback of its own would swallow the exception, as it does without us.
        GenerationTracker.generation_values.clear()
        with terminated:
            del last
            go_on()
        assert reference() is None


def test_before_a_fork(trace, terminated, monkeypatch):
    """The hooks of Python's own library would swallow it next, as they do without us, so ours runs alone."""
    hooks = {}
    monkeypatch.setattr(os, "register_at_fork", hooks.update)
    _session._follow_forks()
    with apply_mstx_patch(trace):
        signal_in(monkeypatch, _session, "accelerator_in_use")
        waiting = [hooks["before"]()]
        with terminated:
            waiting.clear()
            go_on()


@pytest.mark.parametrize("handler", [exits, times_out])
def test_a_job_that_makes_much_garbage_never_trains_on(trace, handler, nothing_else_runs_in_the_collector):
    model, kept = make_model(), []
    optimizer = torch.optim.SGD(model.parameters())
    previous = signal.signal(signal.SIGALRM, handler)
    try:
        with apply_mstx_patch(trace):
            train(3, model, optimizer)
            for microseconds in range(100, 3000, 15):
                # An optimizer that is interrupted may leave gradients switched off.
                with torch.enable_grad(), pytest.raises((SystemExit, TimeoutError)):
                    signal.setitimer(signal.ITIMER_REAL, microseconds / 1e6)
                    for _ in range(1000):
                        kept = [*kept[-3000:], *[{"step": []} for _ in range(1500)]]
                        torch.ones(1, requires_grad=True).backward()
                        optimizer.step()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
