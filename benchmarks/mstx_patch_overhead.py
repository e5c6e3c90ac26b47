"""What mstx-patch costs, as ratios to its peers in the same run. Exits with 1 if a target is missed.

python benchmarks/mstx_patch_overhead.py
"""

import contextlib
import itertools
import statistics
import sys
import tempfile
import time

import nvtx
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from viztracer import VizTracer

from mstx_patch import annotate, apply_mstx_patch

RANGES = 100_000
WARM_UP_STEPS = 8
STEP_SECONDS = 0.010


def time_ranges(make_range, finish=lambda: None):
    """Seconds of CPU time per range, on all threads."""
    start = time.process_time()
    for _ in range(RANGES):
        with make_range("phase"):
            pass
    finish()
    return (time.process_time() - start) / RANGES


def ours_recording():
    """Until the last range is in the file."""
    with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as patch:
        patch.enter_context(apply_mstx_patch(directory))
        return time_ranges(annotate, finish=patch.close)


def viztracer_recording():
    """Into memory only, with function tracing off: its quickest way."""
    tracer = VizTracer(tracer_entries=RANGES, log_sparse=True, verbose=0, register_global=False)
    try:
        return time_ranges(tracer.log_event)
    finally:
        sys.setprofile(None)  # A VizTracer installs a profile function, which slows all Python code.


def ours_off():
    with apply_mstx_patch(None, signal="USR1", paused=True):
        return time_ranges(annotate)


def nvtx_off():
    return time_ranges(nvtx.annotate)


class Model(nn.Module):
    """Multiplies matrices until a deadline. That evicts the caches as a real model does, and unlike a fixed
    amount of arithmetic it does not vary by more than the 1% that is to be measured."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 1)
        self.large = torch.randn(64, 64, 512)
        self.small = torch.randn(512, 8)

    def forward(self, inputs):
        deadline, turn = time.perf_counter() + STEP_SECONDS, 0
        while (left := deadline - time.perf_counter()) > 0:
            if left > 0.0005:
                self.large[(turn := turn + 1) % 64] @ self.small
        return self.layer(inputs)


def train(steps, recorded, watched=False):
    """The median step, and the CPU time that other threads took for each step."""
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = DataLoader(TensorDataset(torch.randn(WARM_UP_STEPS + steps, 16)))
    with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as patch:
        if recorded:
            patch.enter_context(apply_mstx_patch(directory, model=model if watched else None))
        elsewhere, ends = time.process_time() - time.thread_time(), []
        for (inputs,) in loader:
            model(inputs).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            ends.append(time.perf_counter())
        elsewhere = time.process_time() - time.thread_time() - elsewhere
    times = [end - start for start, end in itertools.pairwise(ends[WARM_UP_STEPS - 1 :])]
    return statistics.median(times), elsewhere / len(ends)


def infer(steps, recorded):
    """The median call of a model that has no optimizer."""
    model, inputs, ends = Model(), torch.randn(16), []
    with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as patch, torch.no_grad():
        if recorded:
            patch.enter_context(apply_mstx_patch(directory))
        for _ in range(WARM_UP_STEPS + steps):
            model(inputs)
            ends.append(time.perf_counter())
    return statistics.median(end - start for start, end in itertools.pairwise(ends[WARM_UP_STEPS - 1 :]))


def side_by_side(ours, peer, rounds):
    """The median of each, and of their ratio, over rounds that alternate which goes first."""
    results = []
    for turn in range(rounds):
        times = {measure: measure() for measure in ((ours, peer) if turn % 2 else (peer, ours))}
        results.append((times[ours], times[peer], times[ours] / times[peer]))
    return map(statistics.median, zip(*results, strict=True))


def main():
    torch.set_num_threads(1)
    # The deadline and the median would hide the threads that write and sample, so their CPU time is
    # added to each step. It is highest at the start of a job, as here.
    _, writing = train(600, recorded=True)

    def step_recorded():
        return train(12, recorded=True)[0] + writing

    def step_watched():
        return train(12, recorded=True, watched=True)[0] + writing

    def step_plain():
        return train(12, recorded=False)[0]

    def call_recorded():
        return infer(12, recorded=True) + writing

    def call_plain():
        return infer(12, recorded=False)

    cases = [
        ("a range, recorded", "viztracer log_event", ours_recording, viztracer_recording, 15, 0.5),
        ("a range, switched off", "nvtx.annotate", ours_off, nvtx_off, 15, 1.0),
        ("a 10 ms step", "no patch", step_recorded, step_plain, 61, 1.015),
        ("... with --forward", "no patch", step_watched, step_plain, 61, 1.015),
        ("... of inference", "no patch", call_recorded, call_plain, 61, 1.015),
    ]
    print(f"{'':22} {'peer':20} {'ours us':>10} {'peer us':>10} {'ratio':>7} {'target':>7}")
    missed = False
    for name, peer_name, ours, peer, rounds, target in cases:
        mine, theirs, ratio = side_by_side(ours, peer, rounds)
        missed |= ratio > target
        figures = f"{mine * 1e6:10.2f} {theirs * 1e6:10.2f} {ratio:7.4f} {target:7.3f}"
        print(f"{name:22} {peer_name:20} {figures}{'  MISSED' * (ratio > target)}")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
