#!/usr/bin/env python3
"""Predicts the speed-up of whole models on more cores than there are, and lists the steps that hold it back.

Each step is cut as it would be for so many threads, and one core times each thread's share in turn. A launch
then takes as long as its slowest share, plus the time to call its threads. All the rest stays serial. The
model has no limit on memory bandwidth, and in it no thread helps another. Where the cores exist, the speed-up
is measured too.
"""

import argparse
import collections
import json
import math
import statistics
import time
from pathlib import Path

import pretrained
import torch
import transformers as hf
from timing import compiled, in_turns, seconds

from dvm_fusion import _vm

COUNTS = 2, 8, 32, 96
TRANSFER = 0.1e-6  # assumed: the seconds for a cache line to go from one core to another
CALLED = 8  # by each member of a team


def prompt():
    return pretrained.OneTensor(
        hf.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32),
        use_cache=False,
        logits_to_keep=1,
    )


MODELS = {
    "MiniLM, 32 x 128": (pretrained.CASES["MiniLM, 8 x 128"].load, torch.randint(1000, 20000, (32, 128))),
    "SmolLM2-135M, a prompt of 512": (prompt, torch.randint(1000, 20000, (1, 512))),
    "ResNet-50, 16 images": (pretrained.CASES["ResNet-50"].load, torch.randn(16, 3, 224, 224)),
    "ResNet-50, 1 image": (pretrained.CASES["ResNet-50"].load, torch.randn(1, 3, 224, 224)),
}


def launch_cost(threads):
    """Calls go down a tree. Each thread changes one shared word as it enters, and again as it leaves."""
    return TRANSFER * (min(threads, CALLED) * math.ceil(math.log(threads, CALLED)) + 2 * threads)


def timed_call(fn, threads):
    """The steps, with one more for all that happens outside the plan."""
    start = time.perf_counter()
    ends = []
    steps = _vm.time_shares(threads, lambda: (fn(), ends.append(time.perf_counter())))
    return [*steps, ("Dynamo's guards and Python", ends[0] - start - sum(step[1] for step in steps), ())]


def predict(calls):
    """The seconds of the steps of each name. Each time is its least among the calls, against noise."""
    total = collections.Counter()
    for step in zip(*calls, strict=True):
        took = min(whole - sum(map(sum, launches)) for _, whole, launches in step)
        for launch in zip(*(launches for *_, launches in step), strict=True):
            took += max(map(min, zip(*launch, strict=True))) + launch_cost(len(launch[0]))
        total[step[0][0]] += took
    return total


def study(fn, cores, rounds):
    def predicted_for(threads):
        timed_call(fn, threads)  # this one prepares the steps
        return predict([timed_call(fn, threads) for _ in range(rounds)])

    def measured_on(threads):
        _vm.assume_cores(threads)
        return seconds(fn, (), 1)

    alone, many = predicted_for(1), {count: predicted_for(count) for count in COUNTS}
    real = [count for count in COUNTS if count <= cores]
    times = in_turns({count: lambda count=count: measured_on(count) for count in (1, *real)}, rounds)
    _vm.assume_cores(0)
    losses = collections.Counter(
        {name: (took - alone[name] / 32) / many[32].total() for name, took in many[32].items()}
    )
    return {
        "measured": {
            n: statistics.median(a / b for a, b in zip(times[1], times[n], strict=True)) for n in real
        },
        "predicted": {count: alone.total() / steps.total() for count, steps in many.items()},
        "losses": losses,
    }


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--steps", type=int, default=3, help="how many to list for each model")
    parser.add_argument("--json", type=Path, help="write the results here too")
    options, results = parser.parse_args(), {}
    for name in options.models:
        load, x = MODELS[name]
        fn = compiled(load().eval(), "dvm:frozen", dynamic=False)
        fn(x)
        result = results[name] = study(lambda fn=fn, x=x: fn(x), _vm.pool_threads(), options.rounds)
        result["losses"] = result["losses"].most_common(options.steps)
        print(name)
        for kind in ("measured", "predicted"):
            print(
                f"  {kind}:",
                ", ".join(f"{gain:.2f}x on {n} ({gain / n:.0%})" for n, gain in result[kind].items()),
            )
        print(
            *(f"  {share:4.0%} of the time on 32 is lost in {step}" for step, share in result["losses"]),
            sep="\n",
        )
    if options.json:
        options.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
