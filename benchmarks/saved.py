#!/usr/bin/env python3
"""Saved models beside OpenVINO and ONNX Runtime, and a saved language model beside llama.cpp.

Each start is timed in a new process, from after the imports to the first answer, with the files in the page
cache. OpenVINO has its model cache. The memory is how much the process's resident set has grown by then.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import runtimes
import torch
from timing import in_turns, seconds, speedup

import dvm_fusion

sys.path.append(str(Path(__file__).parents[1] / "examples"))
MODELS = (
    "MiniLM, 1 x 16",
    "MiniLM, 8 lengths",
    "DistilBERT, 1 x 128",
    "Whisper-tiny's encoder",
    "ResNet-50",
    "MobileNetV2, random weights",
)
PROMPT, TOKENS = 256, 32


def opened(who, folder):
    if who == "saved":
        return dvm_fusion.load(f"{folder}/model.dvm")
    settings = {"CACHE_DIR": f"{folder}/cache"} if who == "openvino" else {}
    return runtimes.RUNTIMES[who](f"{folder}/model.onnx", torch.float32, **settings)


def resident_mb():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def start(who, folder):
    x = torch.load(f"{folder}/input.pt", weights_only=True)
    runtimes.import_all()
    before, began = resident_mb(), time.perf_counter()
    call = opened(who, folder)
    call(x)
    print(json.dumps([time.perf_counter() - began, resident_mb() - before]))


def race(case, rounds, folder):
    torch.manual_seed(0)
    model, inputs = case.load().float().eval(), case.inputs()
    program = torch.export.export(model, (inputs[0],), dynamic_shapes=runtimes.varying(inputs))
    dvm_fusion.save(program, f"{folder}/model.dvm")
    runtimes.export(model, inputs, folder), torch.save(inputs[0], f"{folder}/input.pt")
    calls = {who: opened(who, folder) for who in ("saved", *runtimes.RUNTIMES)}
    for who, call in calls.items():
        if not (error := max((call(x) - (want := model(x))).norm() / want.norm() for x in inputs)) <= 1e-4:
            sys.exit(f"{who} has a relative error of {error:.2g}")

    def timer(call):
        return lambda: seconds(lambda: [call(x) for x in inputs], (), 3)

    def starter(who):
        return lambda: json.loads(subprocess.check_output([sys.executable, __file__, "--child", who, folder]))

    starts = in_turns({who: starter(who) for who in calls}, 2)
    first, memory = (
        {who: statistics.median(x[at] for x in runs) for who, runs in starts.items()} for at in (0, 1)
    )
    return {
        "times": in_turns({who: timer(call) for who, call in calls.items()}, rounds),
        "first": first,
        "memory": memory,
    }


def race_tokens(dtype, rounds, folder):
    import llama_peer
    import quantized_decode
    import serve

    model, ids = quantized_decode.small().eval(), torch.randint(1000, 20000, (1, PROMPT + TOKENS))
    llama_peer.write(model, dtype, path := f"{folder}/model.gguf")
    quantized_decode.quantize(model, dtype)
    serve.save_decoder(model, Path(folder, "model.dvm"), PROMPT + TOKENS)
    state, (prompt, *tokens) = (
        dvm_fusion.load(f"{folder}/model.dvm").new_state(),
        ids.split([PROMPT, *[1] * TOKENS], 1),
    )

    def run():
        state.reset(), state(prompt)
        began = time.perf_counter()
        logits = [state(token) for token in tokens]
        return (time.perf_counter() - began) / TOKENS, logits[-1]

    want = model(ids).logits[:, -1]
    if not (error := (run()[1] - want).norm() / want.norm()) <= 1e-4:
        sys.exit(f"the saved model has a relative error of {error:.2g}")
    threads = torch.get_num_threads()
    return in_turns(
        {
            "saved": lambda: run()[0],
            "llama.cpp": lambda: llama_peer.seconds(path, 1, PROMPT, TOKENS, threads)[1],
        },
        rounds,
    )


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", metavar="TEXT", default=[""], help="a part of a row's name")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--json", type=Path, help="write the times here too")
    options, rows = parser.parse_args(), {"models": {}, "tokens": {}}
    if options.child:
        start(*options.child)
        return
    import pretrained  # it imports transformers, which a start must do without

    for name in (name for name in (*MODELS, "int8", "int4") if any(text in name for text in options.only)):
        with tempfile.TemporaryDirectory() as folder:
            if name in MODELS:
                row = rows["models"][name] = race(pretrained.CASES[name], options.rounds, folder)
                times, rest = row["times"], f"first answer {row['first']}, MB {row['memory']}"
            else:
                times = rows["tokens"][name] = race_tokens(name, options.rounds, folder)
                rest = ""
        ratios = (f"{peer} {speedup(times, 'saved', peer):.2f}" for peer in list(times)[1:])
        print(f"{name:30}{min(times['saved']) * 1e3:8.2f} ms  {'  '.join(ratios)}  {rest}", flush=True)
    if options.json:
        options.json.write_text(json.dumps(rows))


if __name__ == "__main__":
    main()
