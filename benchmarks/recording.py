#!/usr/bin/env python3
"""What one call of a torch function costs the caller, in eager and while `fuse` records it."""

import argparse
import json
import time
from pathlib import Path

import torch

import dvm_fusion

WEIGHT = torch.nn.Parameter(torch.ones(8, 8))
CALLS = {
    "`x.shape`": lambda x: x.shape,
    "`-x`": lambda x: -x,
    "`x * 2`": lambda x: x * 2,
    "`linear(x, w)`": lambda x: torch.nn.functional.linear(x, WEIGHT),
    "`x.view(8, 4)`": lambda x: x.view(8, 4),
    "`x.add_(1)`": lambda x: x.add_(1),
    "`x * w`, with gradients": lambda x: x * WEIGHT,
}


def seconds_a_call(call, wrap, count=500):
    def loop(x):
        x, start = x * 2, time.perf_counter()
        for _ in range(count):
            call(x)
        return (time.perf_counter() - start) / count

    # A new function each time, since one that does nothing else would step aside.
    return min(wrap(lambda x: min(loop(x), loop(x)))(torch.ones(4, 1, 8)) for _ in range(5))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="write the times here too")
    options, rows = parser.parse_args(), {}
    for name, call in CALLS.items():
        with torch.set_grad_enabled("gradients" in name):
            rows[name] = [seconds_a_call(call, wrap) for wrap in (lambda fn: fn, dvm_fusion.fuse)]
        print(f"{name:28}eager {rows[name][0] * 1e6:5.1f} us, recorded {rows[name][1] * 1e6:5.1f} us")
    if options.json:
        options.json.write_text(json.dumps(rows))


if __name__ == "__main__":
    main()
