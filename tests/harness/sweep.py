"""Every architecture against eager, compiled and under `fuse`, in inference and for one training step."""

import argparse
import copy
import functools
import multiprocessing
import os
import statistics
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import torch

from .architectures import ARCHITECTURES, build
from .compilers import KERNEL_PREFIXES, PLUMBING, in_float64, one_rounding_away, speed_up, tensors_in
from .model_checks import assert_each_close

BACKENDS = ("dvm", "inductor_npu", "fuse")
OPERATORS = ("aten::", "transformers::")


class Outcome(NamedTuple):
    problem: str
    shares: Counter  # of the time, by ATen operator


def infer(model, forward, batch):
    model.eval()
    with torch.no_grad():
        return [tensors_in(forward(**batch).to_tuple())]


def train(model, forward, batch):
    """Seeded, with dropout and batch statistics."""
    model.train().zero_grad()
    torch.manual_seed(1)
    loss = forward(**batch).loss
    loss.backward()
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters()]
    return [loss], gradients, [torch.rand(2), *model.buffers()]


def time_in_aten(run, calls=3):
    with torch.autograd.profiler.profile(use_kineto=False) as profile:
        start = time.perf_counter()
        for _ in range(calls):
            run()
        microseconds = (time.perf_counter() - start) * 1e6
    events, shares = profile.function_events, Counter()
    assert any(event.name.startswith(KERNEL_PREFIXES) for event in events), "no kernel of ours ran"
    for event in events:
        is_inner = event.cpu_parent and event.cpu_parent.name.startswith(OPERATORS)
        if (
            event.name.startswith(OPERATORS)
            and not is_inner
            and (op := event.name.split("::")[1]) not in PLUMBING
        ):
            shares[op] += event.cpu_time_total / microseconds
    return shares


def one_rounding_off(name, seed):
    model, _ = build(name)
    for weight, moved in zip(
        weights := tensors_in(list(model.parameters())), one_rounding_away(weights, seed), strict=True
    ):
        weight.copy_(moved)
    return model


def check(name, backend, step):
    """Raises unless the results are eager's. Returns each ATen operator's share of the time."""
    torch.compiler.reset()
    eager, batch = build(name)
    model = copy.deepcopy(eager)
    compiled = speed_up(model, backend)
    nearby = functools.cache(lambda seed: step(moved := one_rounding_off(name, seed), moved, batch))
    exact = functools.cache(lambda: step(wide := build(name)[0].double(), wide, in_float64(batch)))
    for part, (got, want) in enumerate(
        zip(step(model, compiled, batch), step(eager, eager, batch), strict=True)
    ):
        assert_each_close(
            got,
            want,
            nearby=lambda part=part: [nearby(seed)[part] for seed in range(4)],
            exact=lambda part=part: exact()[part],
        )
    step(model, compiled, batch)  # some models change their config in the first call, and are traced again
    return time_in_aten(lambda: step(model, compiled, batch))


def outcome_of(case):
    try:
        return Outcome("", check(*case))
    except Exception:
        return Outcome(traceback.format_exc(), Counter())


def start_worker():
    os.environ["INDUCTOR_NPU_TIER"] = "vm"  # a compiler in the background would disturb the shares
    torch.set_num_threads(1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(ARCHITECTURES), help="default: all")
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    options = parser.parse_args()
    if unknown := set(options.names) - set(ARCHITECTURES):
        parser.error(f"unknown architectures: {', '.join(sorted(unknown))}")
    columns = [(backend, step) for backend in options.backends for step in (infer, train)]
    print("The share of the time that is spent in ATen\n")
    print(f"{'':47}", *(f"{f'{backend} {step.__name__}':>18}" for backend, step in columns))
    rows = {}
    with ProcessPoolExecutor(None, multiprocessing.get_context("spawn"), start_worker) as pool:
        outcomes = pool.map(outcome_of, [(name, *column) for name in options.names for column in columns])
        for name in options.names:
            rows[name] = [next(outcomes) for _ in columns]
            cells = (
                f"{'WRONG' if problem else f'{shares.total():.0%}':>18}" for problem, shares in rows[name]
            )
            print(f"{name:30} {ARCHITECTURES[name].family:16}", *cells, flush=True)
            print(*(problem for problem, _ in rows[name]), sep="", end="", flush=True)
    by_column = list(zip(*rows.values(), strict=True))
    print(f"{'median':47}", *(f"{statistics.median(o.shares.total() for o in c):18.0%}" for c in by_column))
    for (_, step), column in zip(columns[:2], by_column, strict=False):
        costliest = sum((outcome.shares for outcome in column), Counter()).most_common(10)
        print(
            f"\nMean shares, {step.__name__}:", ", ".join(f"{op} {t / len(rows):.2%}" for op, t in costliest)
        )
    right = sum(not any(outcome.problem for outcome in row) for row in rows.values())
    print(f"\n{right} of {len(rows)} architectures match eager")
    return right != len(rows)


if __name__ == "__main__":
    raise SystemExit(main())
