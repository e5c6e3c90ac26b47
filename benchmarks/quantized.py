#!/usr/bin/env python3
"""The recipes of docs/quantization.md under `dvm`, frozen, beside float32 and the peers' own quantizers.

ONNX Runtime has `quantize_dynamic`, and OpenVINO has NNCF's `quantize`. An error is the distance of the
output from the float32 model's, relative to its size. Ours must be as small as that of the same quantized
model in eager.
"""

import argparse
import copy
import functools
import json
import sys
import tempfile
from pathlib import Path

import pretrained
import runtimes
import torch
from timing import compiled, in_turns, seconds, speedup
from torchao import quantization as ao
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86


def with_config(config, model, _):
    ao.quantize_(model, config)
    return model


def static(model, x):
    quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config())
    observed = prepare_pt2e(torch.export.export(model, (x,)).module(), quantizer)
    observed(x)
    return convert_pt2e(observed)


RECIPES = {
    "dynamic int8": functools.partial(with_config, ao.Int8DynamicActivationInt8WeightConfig()),
    "static int8": static,
    "int8 weights": functools.partial(with_config, ao.Int8WeightOnlyConfig()),
    "int4 weights": functools.partial(with_config, ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32))),
    "float8 weights": functools.partial(with_config, ao.Float8WeightOnlyConfig()),
}
ROWS = [
    *((name, "dynamic int8") for name in ("MiniLM, 1 x 16", "MiniLM, 8 x 128", "DistilBERT, 1 x 128")),
    ("ResNet-50", "static int8"),
    *(("MiniLM, 1 x 16", recipe) for recipe in RECIPES if recipe.endswith("weights")),
]


def onnxruntime(path, _):
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    program = onnx.load(path)
    del program.graph.value_info[:]  # its quantizer infers them again, and refuses the exporter's
    quantize_dynamic(program, f"{path}.int8", op_types_to_quantize=["MatMul", "Gemm"], per_channel=True)
    return runtimes.onnxruntime(f"{path}.int8", torch.float32)


def openvino(path, x):
    sys.modules["openvino_telemetry"] = None
    import nncf
    import openvino as ov

    kind = None if x.dim() == 4 else nncf.ModelType.TRANSFORMER
    model = nncf.quantize(
        ov.Core().read_model(path), nncf.Dataset([x.numpy()]), model_type=kind, subset_size=1
    )
    return runtimes.openvino(model, torch.float32)


def race(case, recipe, rounds, folder):
    torch.compiler.reset()
    torch.manual_seed(0)
    wide, (x,) = case.load().float().eval(), case.inputs()
    model, exact = RECIPES[recipe](copy.deepcopy(wide), x), wide(x)
    ready = {"dvm": compiled(model, "dvm:frozen"), "float32": compiled(wide, "dvm:frozen")}
    if recipe.endswith("int8"):
        path = runtimes.export(wide, [x], folder)
        ready |= {peer.__name__: peer(path, x) for peer in (onnxruntime, openvino)}
    errors = {
        name: float((fn(x) - exact).norm() / exact.norm()) for name, fn in {**ready, "eager": model}.items()
    }
    if not errors["dvm"] <= 1.25 * errors["eager"]:
        sys.exit(f"dvm has a relative error of {errors['dvm']:.2g}, and eager {errors['eager']:.2g}")
    count = max(1, int(0.05 / seconds(ready["dvm"], [x], 3)))
    timers = {name: functools.partial(seconds, fn, [x], count) for name, fn in ready.items()}
    return {"times": in_turns(timers, rounds), "errors": errors}


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", metavar="TEXT", default=[""], help="a part of a row's name")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--json", type=Path, help="write the times here too")
    options, rows = parser.parse_args(), {}
    for case, recipe in ROWS:
        if any(text in (name := f"{case}, {recipe}") for text in options.only):
            with tempfile.TemporaryDirectory() as folder:
                rows[name] = race(pretrained.CASES[case], recipe, options.rounds, folder)
            times = rows[name]["times"]
            ratios = (f"{peer} {speedup(times, 'dvm', peer):.2f}" for peer in times if peer != "dvm")
            print(f"{name:40}{min(times['dvm']) * 1e3:8.2f} ms  {'  '.join(ratios)}", flush=True)
    if options.json:
        options.json.write_text(json.dumps(rows))


if __name__ == "__main__":
    main()
