#!/usr/bin/env python3
"""A step of fine-tuning DistilBERT on 4 x 128 tokens: forward, backward and AdamW, all compiled."""

import argparse
import copy
import json
import statistics
import time
from pathlib import Path

import torch
import transformers as hf
from timing import EAGER, STOCK, compiled, settle, speedup

OURS = ("dvm", "inductor_npu")


def stepper(model, contender, dtype):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    ids = torch.randint(1000, 20000, (4, 128), generator=torch.Generator().manual_seed(0))
    parts = (lambda: model(input_ids=ids, labels=torch.arange(4) % 2).loss), optimizer.step
    forward, update = (part if contender == EAGER else compiled(part, contender) for part in parts)

    def step(seed):
        torch.manual_seed(seed)
        with torch.autocast("cpu", enabled=dtype == "bfloat16"):
            loss = forward()
        loss.backward()
        update()
        optimizer.zero_grad()
        return loss.item()

    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32", help="for autocast")
    parser.add_argument("--dropout", action="store_true", help="drawn by ATen, and inside the kernels")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--json", type=Path, help="write the times here too")
    options = parser.parse_args()
    torch.manual_seed(0)
    model = hf.AutoModelForSequenceClassification.from_pretrained("distilbert/distilbert-base-uncased")
    model.train(options.dropout)
    ours = [*OURS, *(f"{backend}:drawing" for backend in OURS if options.dropout)]
    steps = {name: stepper(copy.deepcopy(model), name, options.dtype) for name in (EAGER, STOCK, *ours)}
    losses = {name: [step(seed) for seed in range(3)] for name, step in steps.items()}
    for name in ours:
        # Other random numbers give another loss.
        tolerance = 0.2 if name not in OURS else 1e-3 if options.dtype == "float32" else 5e-2
        torch.testing.assert_close(losses[name], losses[EAGER], rtol=tolerance, atol=0)
    times = {name: [] for name in steps}
    for turn in range(options.rounds):
        for name in list(steps)[:: 1 if turn % 2 else -1]:
            settle()
            start = time.perf_counter()
            steps[name](turn)
            times[name].append(time.perf_counter() - start)
    for name in ours:
        ratios = (f"{peer} {speedup(times, name, peer):.2f}" for peer in (EAGER, STOCK))
        print(f"{name:22}{statistics.median(times[name]):6.3f} s  {'  '.join(ratios)}")
    if options.json:
        options.json.write_text(json.dumps({"DistilBERT": times}))


if __name__ == "__main__":
    main()
