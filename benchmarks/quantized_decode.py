#!/usr/bin/env python3
"""Generating text with quantized weights: `dvm` beside llama.cpp, and beside just reading the weights' bytes.

A static cache, a prompt, and then 32 tokens. int8 has a scale for each row, against llama.cpp's Q8_0. int4
has a float16 scale for each 32, as Q4_0 does. The logits are checked against eager's first.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

import llama_peer
import torch
import transformers as hf
from decode import MODEL, TOKENS
from timing import EAGER, compiled, in_turns, seconds, speedup
from torch.nn import functional as F


class Int8Linear(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.register_buffer("scale", weight.abs().amax(1) / 127)
        self.register_buffer("weight", (weight / self.scale[:, None]).round().to(torch.int8))

    def forward(self, x):
        return F.linear(x, self.weight.to(x.dtype)) * self.scale


class Int4Linear(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        groups = weight.unflatten(1, (-1, 32))
        self.register_buffer("scale", (groups.abs().amax(2, keepdim=True) / 7).clamp(min=1e-4).half())
        codes = ((groups / self.scale).round().clamp(-8, 7) + 8).to(torch.uint8)
        self.register_buffer("weight", codes[..., :16] | codes[..., 16:] << 4)

    def forward(self, x):
        codes = torch.cat([self.weight & 15, self.weight >> 4], 2).to(x.dtype)
        return F.linear(x, ((codes - 8) * self.scale.to(x.dtype)).flatten(1))


def small():
    return hf.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


def wide():
    """About 1.1B weights, in TinyLlama's sizes."""
    sizes = {
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
    }
    return hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=22, **sizes))


# The model, the format, the batch and the prompt.
ROWS = {
    "SmolLM2-135M, int8": (small, "int8", 1, 256),
    "SmolLM2-135M, int4": (small, "int4", 1, 256),
    "the same, batch 8, prompt 64": (small, "int4", 8, 64),
    "the same, batch 1, prompt 2,048": (small, "int4", 1, 2048),
    "1.1B random weights, int8, prompt 64": (wide, "int8", 1, 64),
    "1.1B random weights, int4, prompt 64": (wide, "int4", 1, 64),
}


def quantize(model, dtype):
    """Returns the bytes of the weights that a token reads."""
    names = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    for name in names:
        model.set_submodule(
            name, (Int8Linear if dtype == "int8" else Int4Linear)(model.get_submodule(name).weight)
        )
    return sum(buffer.nbytes for name in names for buffer in model.get_submodule(name).buffers())


def generator(model, contender, ids, prompt):
    """A function that feeds the prompt and so many tokens. It gives the last logits, and the two times."""

    def step(tokens, cache):
        return model(tokens, past_key_values=cache, logits_to_keep=1).logits[:, -1]

    cache = hf.StaticCache(model.config, prompt + TOKENS)
    config = model.config
    cache.early_initialization(len(ids), config.num_key_value_heads, config.head_dim, torch.float32, "cpu")
    first, later = (
        step if contender == EAGER else compiled(step, contender, dynamic=False) for _ in range(2)
    )
    opening, *tokens = (part.clone() for part in ids.split([prompt, *[1] * TOKENS], 1))

    def run(count=TOKENS):
        cache.reset()
        start = time.perf_counter()
        first(opening, cache)
        middle = time.perf_counter()
        for token in tokens[:count]:
            logits = later(token, cache)
        return logits, (middle - start, (time.perf_counter() - middle) / count)

    return run


def race(load, dtype, batch, prompt, rounds, folder):
    torch.compiler.reset()
    torch.manual_seed(0)
    model, ids = load().eval(), torch.randint(1000, 20000, (batch, prompt + TOKENS))
    llama_peer.write(model, dtype, path := f"{folder}/model.gguf")
    memory = torch.ones(quantize(model, dtype) // 4)
    ours, exact = generator(model, "dvm", ids, prompt), generator(model, EAGER, ids, prompt)(1)[0]
    if not (error := (ours(1)[0] - exact).norm() / exact.norm()) <= 1e-4:
        sys.exit(f"dvm has a relative error of {error:.2g}")
    timers = {
        "dvm": lambda: ours()[1],
        "llama.cpp": lambda: llama_peer.seconds(path, batch, prompt, TOKENS, torch.get_num_threads()),
        "limit": lambda: (0, seconds(memory.sum, (), 8)),
    }
    times = in_turns(timers, rounds)
    return {
        part: {name: [pair[at] for pair in pairs] for name, pairs in times.items()}
        for at, part in enumerate(("prompt", "token"))
    }


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", metavar="TEXT", default=[""], help="a part of a row's name")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, help="write the times here too")
    options, rows = parser.parse_args(), {}
    for name, settings in ROWS.items():
        if any(text in name for text in options.only):
            with tempfile.TemporaryDirectory() as folder:
                row = rows[name] = race(*settings, options.rounds, folder)
            ratios = (
                f"{part} {min(t['dvm']) * 1e3:.1f} ms, {speedup(t, 'dvm', 'llama.cpp'):.2f}"
                for part, t in row.items()
            )
            print(f"{name:40}{'  '.join(ratios)}", flush=True)
    if options.json:
        options.json.write_text(json.dumps(rows))


if __name__ == "__main__":
    main()
