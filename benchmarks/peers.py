#!/usr/bin/env python3
"""Inference on pretrained models: both backends beside what a user would pick instead, in one run.

Each result is checked against float32 eager before it is timed. ONNX Runtime has no bfloat16.
"""

import argparse
import copy
import functools
import json
import sys
import tempfile
import time
from pathlib import Path

import convnets
import pretrained
import torch
from runtimes import RUNTIMES, export
from timing import EAGER, STOCK, compiled, seconds, settle, speedup

OURS = ("dvm", "dvm:frozen", "inductor_npu", "inductor_npu:frozen")
PEERS = (EAGER, STOCK, "onnxruntime", "openvino")


def calls(model, inputs, contenders, dtype):
    """For each contender, a function that gives the results of the inputs one by one."""
    narrow = [x.to(dtype) if x.is_floating_point() else x for x in inputs]
    shared = copy.deepcopy(model).to(dtype)
    with tempfile.TemporaryDirectory() as folder:
        exported = functools.cache(lambda: export(model, inputs, folder))
        for name in contenders:
            if name in RUNTIMES:
                fn, given = RUNTIMES[name](exported(), dtype), inputs
            else:
                fn, given = shared if name == EAGER else compiled(shared, name), narrow
            yield name, functools.partial(map, fn, given)


def race(case, contenders, dtype, rounds):
    torch.compiler.reset()
    torch.manual_seed(0)
    model, inputs = case.load().float().eval(), case.inputs()
    exact, ready = [model(x) for x in inputs], {}
    for name, results in calls(model, inputs, contenders, dtype):
        run = functools.partial(lambda results: list(results()), results)
        run()
        deadline = time.perf_counter() + 0.5
        while time.perf_counter() < deadline:
            run()
        pairs = zip(results(), exact, strict=True)  # OpenVINO overwrites a result in its next call
        error = max((got.float() - want).norm() / want.norm() for got, want in pairs)
        if error <= (1e-4 if dtype == torch.float32 else 0.1):
            ready[name] = run
        elif name not in PEERS:
            sys.exit(f"{name} has a relative error of {error:.2g}")
        else:
            print(f"{name} is left out, with a relative error of {error:.2g}")
    count = max(1, int(0.05 / seconds(ready[contenders[0]], (), 2)))
    times = {name: [] for name in ready}
    for turn in range(rounds):
        for name in list(ready)[:: 1 if turn % 2 else -1]:
            settle()
            times[name].append(seconds(ready[name], (), count))
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--ours", nargs="+", choices=(*OURS, "fuse", "inductor_npu:tuned"), default=OURS)
    parser.add_argument("--peers", nargs="+", choices=(*PEERS, "dvm"), default=PEERS)
    parser.add_argument("--only", nargs="+", metavar="TEXT", default=[""], help="a part of a row's name")
    parser.add_argument("--convnets", action="store_true", help="take the nets of convnets.py instead")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--json", type=Path, help="write the times here too")
    options = parser.parse_args()
    dtype, rows = getattr(torch, options.dtype), {}
    peers = [peer for peer in options.peers if peer != "onnxruntime" or dtype == torch.float32]
    for name, case in (convnets if options.convnets else pretrained).CASES.items():
        if any(text in name for text in options.only):
            with torch.no_grad():
                times = rows[name] = race(case, [*options.ours, *peers], dtype, options.rounds)
            for ours in options.ours:
                ratios = (f"{peer} {speedup(times, ours, peer):.2f}" for peer in peers if peer in times)
                print(f"{name:30}{ours:22}{min(times[ours]) * 1e3:8.2f} ms  {'  '.join(ratios)}", flush=True)
    if options.json:
        options.json.write_text(json.dumps(rows))


if __name__ == "__main__":
    main()
