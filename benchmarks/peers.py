#!/usr/bin/env python3
"""Inference on pretrained models: both backends beside what a user would pick instead, in one run.

Each result is checked against float32 eager before it is timed. ONNX Runtime has no bfloat16.
"""

import argparse
import copy
import functools
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import pretrained
import torch
from timing import EAGER, STOCK, compiled, seconds, settle, speedup

OURS = ("dvm", "dvm:frozen", "inductor_npu", "inductor_npu:frozen")
PEERS = (EAGER, STOCK, "onnxruntime", "openvino")


def onnxruntime(path, _):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime as ort

    ort.disable_telemetry_events()
    settings = ort.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    settings.add_session_config_entry("session.force_spinning_stop", "1")  # spin within a call only
    session = ort.InferenceSession(path, settings, ["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda x: torch.from_numpy(session.run(None, {name: x.numpy()})[0])


def openvino(path, dtype):
    sys.modules["openvino_telemetry"] = None
    import openvino as ov

    settings = {
        "INFERENCE_PRECISION_HINT": {torch.float32: "f32", torch.bfloat16: "bf16"}[dtype],
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_CPU_PINNING": False,
    }
    request = ov.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda x: torch.from_numpy(request.infer([x.numpy()], share_outputs=True)[0])


RUNTIMES = {"onnxruntime": onnxruntime, "openvino": openvino}


def export(model, inputs, folder):
    varying = {
        axis: torch.export.Dim.DYNAMIC
        for axis in range(inputs[0].dim())
        if len({x.size(axis) for x in inputs}) > 1
    }
    path = os.path.join(folder, "model.onnx")
    torch.onnx.export(
        model, (inputs[0],), path, dynamic_shapes=(varying,) if varying else None, verbose=False
    )
    return path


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
    parser.add_argument("--ours", nargs="+", choices=(*OURS, "fuse"), default=OURS)
    parser.add_argument("--peers", nargs="+", choices=(*PEERS, "dvm"), default=PEERS)
    parser.add_argument("--only", nargs="+", metavar="TEXT", default=[""], help="a part of a row's name")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--json", type=Path, help="write the times here too")
    options = parser.parse_args()
    dtype, rows = getattr(torch, options.dtype), {}
    peers = [peer for peer in options.peers if peer != "onnxruntime" or dtype == torch.float32]
    for name, case in pretrained.CASES.items():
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
