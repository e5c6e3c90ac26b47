"""Ctrl-C at the worst moments: it reaches the job, and leaves no range open."""

import _thread
import gc
import signal

import pytest
import torch

from mstx_patch import annotate, apply_mstx_patch, mark
from mstx_patch._record.recorder import local

from .support import events, ranges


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
