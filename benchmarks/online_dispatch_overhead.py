"""What checking and watching cost: a float32 AdamW step of a small GPT-2 (batch 4x64) against eager.

Run it on an idle machine. The variants take turns, and each figure is a ratio of medians.
"""

import argparse
import contextlib
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

import online_dispatch

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.harness.models import build_model, make_batch

TARGETS = {("checked", 128): 10.0, ("checked", 768): 6.0}
WATCH_TARGET = 1.03
"""For a step of about 100 ms."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=10)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--steps", type=int, default=4, help="timed steps in a turn")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--only", nargs="+", metavar="VARIANT", help="such as checked or watched")
    options = parser.parse_args()
    model = build_model("gpt2", layers=options.layers, width=options.width)
    optimizer = torch.optim.AdamW(model.parameters())
    batch = make_batch("gpt2", batch=4, length=64)

    def timed_step() -> float:
        start = time.perf_counter()
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
        return time.perf_counter() - start

    with tempfile.TemporaryDirectory() as out_dir:
        variants = {
            "eager": contextlib.nullcontext,
            "checked": lambda: online_dispatch.check(out_dir, quiet=True),
            "watched": lambda: online_dispatch.watch(out_dir, quiet=True),
            "filtered out": lambda: online_dispatch.check(out_dir, steps=0, quiet=True),
            "layer_norm falls back, unchecked": lambda: online_dispatch.fallback("layer_norm", quiet=True),
        }
        variants = {
            name: each for name, each in variants.items() if name in ("eager", *(options.only or variants))
        }
        seconds: dict[str, list[float]] = {name: [] for name in variants}
        for _ in range(options.turns):
            for name, context in variants.items():
                with context() as run:
                    timed_step()  # Step 0 warms up, and is the one that "filtered out" checks.
                    seconds[name] += [timed_step() for _ in range(options.steps)]
                if isinstance(run, online_dispatch.Run):
                    assert run.counts["pass"] and not run.failures, run.summary()

    eager = statistics.median(seconds["eager"])
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads; eager {eager * 1e3:.1f} ms a step")
    for name in list(variants)[1:]:
        ratio = statistics.median(seconds[name]) / eager
        target = TARGETS.get((name, options.width))
        if name == "watched" and 0.08 < eager < 0.125:
            target = WATCH_TARGET
        verdict = f" (target {target}x: {'met' if ratio <= target else 'MISSED'})" if target else ""
        print(f"{name}: {ratio:.3f}x eager{verdict}")


if __name__ == "__main__":
    main()
