#!/usr/bin/env python3
"""One token of SmolLM2-135M: both backends beside llama.cpp, and beside just reading the weights' bytes.

Batch 1, a static cache, 32 tokens after a prompt of 256, which is not timed. Stock Inductor, which needs
minutes to compile, runs in float32.
"""

import argparse
import copy
import json
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import llama_peer
import torch
import transformers as hf
from timing import EAGER, STOCK, compiled, in_turns, seconds, speedup

MODEL, PROMPT, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 256, 32
OURS = ("dvm", "inductor_npu")
TOLERANCES = {"float32": 1e-4, "bfloat16": 0.05}


def narrowed(wide, dtype):
    """The model, and the bytes of the weights that a token reads."""
    model = copy.deepcopy(wide).to(getattr(torch, dtype))
    return model, sum(m.weight.nbytes for m in model.modules() if isinstance(m, torch.nn.Linear))


def decoder(model, contender, ids):
    """A function that feeds the tokens after the prompt one by one. It gives their logits and the time."""

    def step(token, cache):
        return model(token, past_key_values=cache).logits[0, -1]

    fn, prompted = (
        step if contender == EAGER else compiled(step, contender),
        hf.StaticCache(model.config, PROMPT + TOKENS),
    )
    model(ids[:, :PROMPT], past_key_values=prompted)
    tokens = [token.clone() for token in ids[:, PROMPT:].split(1, 1)]

    @torch.no_grad()
    def run(_=None):
        cache, start = copy.deepcopy(prompted), time.perf_counter()
        logits = [fn(token, cache) for token in tokens]
        return torch.stack(logits).float(), (time.perf_counter() - start) / TOKENS

    return run


def from_two_threads(run):
    with ThreadPoolExecutor(2) as pool:
        return max(took for _, took in pool.map(run, range(2))) / 2


def race(wide, ids, dtype, rounds, folder):
    torch.compiler.reset()
    model, size = narrowed(wide, dtype)
    runs = {name: decoder(model, name, ids) for name in (*OURS, EAGER, *[STOCK] * (dtype == "float32"))}
    exact, _ = decoder(wide, EAGER, ids)() if dtype == "bfloat16" else runs[EAGER]()
    for name in OURS:
        if not (error := (runs[name]()[0] - exact).norm() / exact.norm()) <= TOLERANCES[dtype]:
            sys.exit(f"{name} has a relative error of {error:.2g}")
    llama_peer.write(wide, dtype, path := f"{folder}/model.gguf")
    memory = torch.ones(size // 4)
    timers = {name: lambda run=run: run()[1] for name, run in runs.items()}
    timers["two callers"] = lambda: from_two_threads(runs["dvm"])
    timers["llama.cpp"] = lambda: llama_peer.seconds(path, 1, PROMPT, TOKENS, torch.get_num_threads())[1]
    timers["limit"] = lambda: seconds(memory.sum, (), 8)
    return in_turns(timers, rounds)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtypes", nargs="+", choices=TOLERANCES, default=TOLERANCES)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, help="write the times here too")
    options, rows = parser.parse_args(), {}
    wide = hf.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    prompt = hf.AutoTokenizer.from_pretrained(MODEL)("The tide came in at noon. " * 64, return_tensors="pt")
    ids = wide.generate(prompt.input_ids[:, :PROMPT], min_new_tokens=TOKENS, max_new_tokens=TOKENS)
    for dtype in options.dtypes:
        with tempfile.TemporaryDirectory() as folder:
            times = rows[dtype] = race(wide, ids, dtype, options.rounds, folder)
        for name in OURS:
            ratios = "  ".join(
                f"{peer} {speedup(times, name, peer):.2f}" for peer in times if peer not in OURS
            )
            print(f"{dtype:10}{name:14}{statistics.median(times[name]) * 1e3:6.1f} ms  {ratios}", flush=True)
    if options.json:
        options.json.write_text(json.dumps(rows))


if __name__ == "__main__":
    main()
