#!/usr/bin/env python3
"""From a new process to SmolLM2-135M's first token, by tracing and from a saved file. Caches start empty."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def next_logits(model, ids):
    return model(ids, use_cache=False).logits[:, -1]


def first_token(route, backend, path):
    """Prints the times at which the model was loaded, and at which the token was there."""
    import torch
    import transformers as hf

    torch.set_grad_enabled(False)
    model = hf.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    ids, loaded = torch.arange(1000, 1016)[None], time.time()
    if route == "trace":
        fn = torch.compile(next_logits, backend=backend)
    elif route == "save":
        from dvm_fusion import keep_savable_guards

        options = {"guard_filter_fn": keep_savable_guards}
        fn = torch.compile(next_logits, backend=backend, fullgraph=True, options=options)
        (fn := fn.aot_compile(((model, ids), {}))).save_compiled_function(path)
    else:
        with open(path, "rb") as file:
            fn = torch.compiler.load_compiled_function(file)
    logits = fn(model, ids)
    print(json.dumps([loaded, time.time()]))
    torch.testing.assert_close(logits, next_logits(model, ids), rtol=1e-3, atol=1e-3)


def in_new_process(*arguments):
    with tempfile.TemporaryDirectory() as caches:
        env = os.environ | {"TORCHINDUCTOR_CACHE_DIR": caches, "INDUCTOR_NPU_CACHE_DIR": f"{caches}/ours"}
        command, start = [sys.executable, __file__, "--child", *arguments], time.time()
        loaded, done = json.loads(subprocess.check_output(command, env=env))
    return {"start": done - start, "model": done - loaded}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    parser.add_argument("--json", type=Path, help="write the times here too")
    options = parser.parse_args()
    if options.child:
        first_token(*options.child)
        return
    rows = {"tracing alone (`aot_eager`)": in_new_process("trace", "aot_eager", "")}
    for backend in ("dvm", "inductor_npu"):
        with tempfile.TemporaryDirectory() as folder:
            rows[f"`{backend}`, tracing"] = in_new_process("trace", backend, "")
            in_new_process("save", backend, f"{folder}/saved")
            rows[f"`{backend}`, from a saved file"] = in_new_process("load", backend, f"{folder}/saved")
    for name, times in rows.items():
        print(f"{name:36}{times['start']:6.1f} s from the start{times['model']:6.1f} s from the loaded model")
    if options.json:
        options.json.write_text(json.dumps(rows))


if __name__ == "__main__":
    main()
