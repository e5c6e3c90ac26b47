#!/usr/bin/env python3
"""The first call of a deep model, with and without `nested_compile_region` on its layer."""

import argparse
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

import timing
import torch
import transformers as hf
from tables import BACKENDS
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

LAYERS = 24


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="write the times here too")
    options = parser.parse_args()
    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_attention_heads": 4, "vocab_size": 1000}
    model = hf.LlamaModel(hf.LlamaConfig(num_hidden_layers=LAYERS, use_cache=False, **sizes)).eval()
    args, plain = (torch.randint(1000, (2, 64)),), LlamaDecoderLayer.forward
    forwards = {"whole": plain, "regions": torch.compiler.nested_compile_region(plain)}

    def fn(ids):
        return model(ids).last_hidden_state

    def first_and_later_call(backend, forward):
        LlamaDecoderLayer.forward = forward
        torch.compiler.reset()
        with tempfile.TemporaryDirectory() as os.environ["TORCHINDUCTOR_CACHE_DIR"], torch.no_grad():
            compiled, start = torch.compile(fn, backend=backend, fullgraph=True), time.perf_counter()
            result, first = compiled(*args), time.perf_counter() - start
            timing.check_model(backend, result, fn, args)
            return first, timing.seconds(compiled, args, 5)

    os.environ["INDUCTOR_NPU_TIER"], rows = "vm", {}
    for backend in BACKENDS:
        rounds = [{how: first_and_later_call(backend, f) for how, f in forwards.items()} for _ in range(3)]
        for how in forwards:
            first, later = map(statistics.median, zip(*(each[how] for each in rounds), strict=True))
            rows[f"`{backend}`, {how}"] = first, later
            print(f"{backend:14}{how:8}{first:8.2f} s, then {later * 1e3:.1f} ms", flush=True)
    if options.json:
        options.json.write_text(json.dumps(rows))


if __name__ == "__main__":
    main()
