#!/usr/bin/env python3
"""`make bench`: measure both compilers, and write the figures of docs/performance.md and the README."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import torch
from headlines import PAGE, README, fill, headlines
from tables import BACKENDS, OURS, PLACES, draw_chart
from timing import COPY

HERE = Path(__file__).parent
TIMES = HERE.parent / "build" / "bench"
PAGES = {"scaling": PAGE.with_name("machines.md")}  # of the tables that stand elsewhere
FEATURES = torch.cpu.get_capabilities()

# A script and its arguments.
RUNS = {
    "peers": ["peers.py"],
    "convnets": [
        "peers.py",
        "--convnets",
        "--ours",
        "dvm",
        "dvm:frozen",
        "--peers",
        "eager",
        "onnxruntime",
        "openvino",
    ],
    "tuning": ["peers.py", "--ours", "inductor_npu:tuned", "--peers", "dvm", "--rounds", "15"],
    "saved": ["saved.py"],
    "short-jobs": ["short_jobs.py"],
    "fuse": ["peers.py", "--ours", "fuse", "--peers", "eager", "dvm"],
    "recording": ["recording.py"],
    "ascend-host": ["ascend_host.py", "--chip", "A2", "--script", "benchmarks.ascend_host"],
    "decode": ["decode.py"],
    "quantized-decode": ["quantized_decode.py"],
    "quantized": ["quantized.py"],
    "restart": ["restart.py"],
    "finetune": ["finetune.py"],
    "dropout": ["finetune.py", "--dropout"],
    "peak": ["peak.py"],
    "scaling": ["scaling.py"],
    "cold": ["speed.py", "cold", *BACKENDS],
    "small": ["speed.py", "kernels", *OURS, "--size", "small"],
    "medium": ["speed.py", "kernels", *OURS],
    "large": ["speed.py", "kernels", *OURS, COPY, "--size", "large", "--rounds", "9"],
    "huge-pages": ["speed.py", "kernels", *OURS, "--size", "large", "--rounds", "9"],
    "bfloat16": ["speed.py", "kernels", *OURS, "--dtype", "bfloat16"],
    "dynamic": ["speed.py", "kernels", *OURS, "--dynamic"],
    **{name: ["speed.py", name, *OURS] for name in ("chains", "layouts", "moves", "flex")},
    "regions": ["regions.py"],
    "models": ["speed.py", "models", *OURS],
    "training": ["speed.py", "models", *OURS, "--train"],
}
ENVIRONMENTS = {
    "huge-pages": {"THP_MEM_ALLOC_ENABLE": "1"},
    "quantized": {"PYTHONPATH": str(HERE.parent / ".envs" / "torchao")},
}
if FEATURES.get("avx512_bf16") or FEATURES.get("bf16"):
    RUNS |= {f"{name}-bfloat16": [*RUNS[name], "--dtype", "bfloat16"] for name in ("peers", "finetune")}


def measure(name):
    script, *arguments = RUNS[name]
    environment = ENVIRONMENTS.get(name, {})
    print(f"\n{name}", flush=True)
    command = [sys.executable, HERE / script, *arguments, "--json", TIMES / f"{name}.json"]
    if name == "ascend-host":  # it needs the environment that has torch_npu
        command = [HERE.parent / ".tools" / "bin" / "hatch", "run", "ascend:test", *arguments, *command[-2:]]
    if subprocess.run(command, env=os.environ | {"INDUCTOR_NPU_TIER": "auto"} | environment).returncode:
        sys.exit(f"the run {name!r} failed, and its tables are unchanged")
    return json.loads((TIMES / f"{name}.json").read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=RUNS, default=RUNS, help="the other tables stay")
    TIMES.mkdir(parents=True, exist_ok=True)
    processor = f"{FEATURES['cpu_name']} with {torch.backends.cpu.get_cpu_capability()}"
    runs = {}
    for name in parser.parse_args().only:
        runs[name] = measure(name)
        for place, (write, needed) in PLACES.items():
            if name in needed and runs.keys() >= set(needed):
                fill(
                    PAGES.get(place, PAGE),
                    place,
                    f"{write(*map(runs.get, needed))}\n\nMeasured on {processor}.",
                )
        fill(README, "headlines", headlines())
    if runs.keys() >= {"small", "medium", "large"}:
        draw_chart(runs, PAGE.with_suffix(".svg"))


if __name__ == "__main__":
    main()
