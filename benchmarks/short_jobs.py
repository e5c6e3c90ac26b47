#!/usr/bin/env python3
"""Short jobs, each in a new process: from the loaded model to the last result, with every wait included.

Each job then runs a second time, which tells how long it would have to be for torch.compile to win.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers as hf
from pretrained import MINILM
from restart import MODEL as CHAT_MODEL

WAYS = ("eager", "fuse", "dvm")


def first_call(speed_up):
    model = speed_up(hf.AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=torch.float32))
    return lambda ids: model(ids, use_cache=False).logits[0, -1], [torch.arange(1000, 1016)[None]]


def embed(speed_up):
    model = speed_up(hf.AutoModel.from_pretrained(MINILM))
    masks = [
        torch.arange(n) < torch.randint(n // 2, n + 1, (16, 1)) for n in torch.randint(12, 90, [60]).tolist()
    ]
    batches = [(torch.randint(1000, 20000, mask.shape), mask.long()) for mask in masks]
    return lambda batch: model(*batch)[0][:, 0], batches


def classify(speed_up):
    model = speed_up(hf.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50"))
    return lambda image: model(image).logits, torch.randn(100, 1, 3, 224, 224)


def transcribe(speed_up):
    model = speed_up(hf.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny"))
    settings = {"min_new_tokens": 12, "max_new_tokens": 12, "language": "en"}
    return lambda clip: model.generate(clip, **settings), torch.randn(8, 1, 80, 3000)


def chat(speed_up):
    model = speed_up(hf.AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=torch.float32))
    prompts = [torch.arange(1000, 1000 + length)[None] for length in (200, 37, 120)]
    return lambda ids: model.generate(ids, min_new_tokens=32, max_new_tokens=32, do_sample=False), prompts


def fine_tune(speed_up):
    model = hf.AutoModelForSequenceClassification.from_pretrained(MINILM).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)

    @speed_up
    @torch.enable_grad()
    def step(ids):
        optimizer.zero_grad()
        (loss := model(ids, labels=ids[:, 0] % 2).loss).backward()
        optimizer.step()
        return loss.detach()

    return step, torch.randint(1000, 20000, (20, 8, 64))


JOBS = {
    "one call of SmolLM2-135M": first_call,
    "60 batches of embeddings": embed,
    "100 images": classify,
    "8 clips through Whisper": transcribe,
    "3 chat prompts": chat,
    "20 steps of fine-tuning": fine_tune,
}


def child(job, way, path):
    def speed_up(model):
        if way == "fuse":
            import dvm_fusion

            return dvm_fusion.fuse(model)
        if way == "eager" or not isinstance(model, torch.nn.Module):
            return model if way == "eager" else torch.compile(model, backend=way)
        for module in (model, model.get_encoder()) if model.config.is_encoder_decoder else [model]:
            module.compile(backend=way)
        return model

    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    call, items = JOBS[job](speed_up)
    times, results = [], []
    for _ in range(2):
        start = time.perf_counter()
        results.append(torch.cat([call(item).flatten() for item in items]))
        times.append(time.perf_counter() - start)
    torch.save((times, len(items), results[0]), path)


def in_new_process(job, way):
    with tempfile.NamedTemporaryFile() as file:
        subprocess.run([sys.executable, __file__, "--child", job, way, file.name], check=True)
        return torch.load(file.name)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", metavar="TEXT", default=[""], help="a part of a row's name")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    parser.add_argument("--json", type=Path, help="write the times here too")
    options = parser.parse_args()
    if options.child:
        child(*options.child)
        return
    rows = {}
    for job in (job for job in JOBS if any(text in job for text in options.only)):
        runs = {
            way: in_new_process(job, way) for way in ("eager", *options.ways[options.ways[0] == "eager" :])
        }
        for _, _, result in runs.values():
            torch.testing.assert_close(result, runs["eager"][2], rtol=1e-3, atol=1e-3)
        rows[job] = {"calls": runs["eager"][1], **{way: times for way, (times, _, _) in runs.items()}}
        print(
            f"{job:28}",
            *(f"{way} {first:.2f} s, then {second:.2f} s; " for way, ((first, second), _, _) in runs.items()),
            flush=True,
        )
    if options.json:
        options.json.write_text(json.dumps(rows))


if __name__ == "__main__":
    main()
