"""What the host pays to drive an NPU: the calling thread's CPU time, with contenders taking turns.

It needs torch_npu, so run it as `python -m tests.harness.ascend --chip A2 --script benchmarks.ascend_host`.
On the simulation, DVM's binding and the task queue are the real ones, but CANN's operators are stubs. That
flatters eager.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

import torch
import torch_npu

from tests.harness.ascend import cann
from tests.harness.ascend.counts import compile_with
from tests.harness.models import build_model, make_batch


def race(contenders, calls=30, rounds=15):
    """The median seconds of a call of each."""
    times = {name: [] for name in contenders}
    for turn in range(-1, rounds):
        for name, fn in contenders.items():
            torch.npu.synchronize()
            start = time.thread_time()
            for _ in range(calls):
                fn()
            times[name] += [(time.thread_time() - start) / calls] * (turn >= 0)
    return {name: statistics.median(each) for name, each in times.items()}


def ways_of(fn, *args, **kwargs):
    def own(code_name):
        """With a code object of its own, so that no contender pays for another's guards."""

        def call():
            return fn(*args, **kwargs)

        call.__code__ = call.__code__.replace(co_name=code_name)
        return call

    torch.compiler.reset()
    return {
        "eager": own("eager"),
        "dvm": torch.compile(own("ours"), backend="dvm"),
        "reduce-overhead": torch.compile(own("captured"), backend="dvm", mode="reduce-overhead"),
        "torch_npu": compile_with("torch_npu", own("theirs")),
    }


def each_further_launch():
    """Of three ops. Each link has another shape than the last, so no backend can join two."""

    def chain(x, length):
        for _ in range(length):
            x = (x - x.amax(-1, keepdim=True)).exp()[1:]
        return x

    x, totals = torch.empty(64, 32, device="npu"), []
    for length in (4, 44):
        ways = ways_of(chain, x, length)
        del ways["reduce-overhead"]
        totals.append(race(ways))
        for name in ("dvm", "torch_npu") if cann.is_simulated() else ():
            before = cann.launches()
            ways[name]()
            assert (count := cann.launches() - before) == length, f"{name} makes {count} launches"
    return {name: (totals[1][name] - totals[0][name]) / 40 for name in totals[0]}


def forward_of(name):
    model, ids = build_model(name).eval().npu(), make_batch(name)["input_ids"].npu()
    mask = torch.zeros(len(ids), 1, ids.size(1), ids.size(1), dtype=torch.bool).npu()
    return race(ways_of(model, ids, attention_mask=mask, use_cache=False))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="write the times here too")
    options = parser.parse_args()
    torch_npu.npu.set_device(0)
    if cann.is_simulated():
        cann.stub_operators(True)
    with torch.no_grad():
        rows = {"each further launch, of three ops": each_further_launch()}
        rows |= {
            f"a small {title}'s forward": forward_of(name)
            for name, title in (("gpt2", "GPT-2"), ("llama", "Llama"))
        }
    for name, times in rows.items():
        print(f"{name:36}", *(f"{way} {seconds * 1e6:.1f} us " for way, seconds in times.items()))
    if options.json:
        options.json.write_text(json.dumps(rows))


if __name__ == "__main__":
    main()
