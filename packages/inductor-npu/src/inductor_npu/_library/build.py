"""`inductor-npu build`: from a model file to a shared library, its header and its weights."""

import dataclasses
import hashlib
import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from dvm_fusion._extension import (
    TensorType,
    flags,
    model_files,
    model_planning,
    plan,
    reference,
    stored,
)

from .._native.compiler import find_compiler
from .._tuning.contractions import tuned
from . import wrapper

_LINE = 64  # bytes; each weight starts on a cache line
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]*")


def _refuse_calls(made: plan.Plan) -> None:
    """Whatever is not one of our kernels would need libtorch."""
    calls = [step for step in made.steps if isinstance(step, plan.Call)]
    # A view or a pick has no reason of its own, and is seldom the cause.
    causes = [step for step in calls if step.reason] or calls
    lines = dict.fromkeys(
        f"\n  {', '.join(step.origin.ops) or plan.target_name(step.target)}"
        + "".join(f" at {source}" for source in step.origin.sources[:1])
        + f": {step.reason}" * bool(step.reason)
        for step in causes
    )
    if lines:
        raise ValueError(
            "this model needs torch's own kernels, which a library does not have:" + "".join(lines)
        )


def _write_weights(path: Path, state: list[torch.Tensor], weights: list[torch.Tensor]) -> dict[str, Any]:
    """Returns the fields by which the library finds them."""
    records, digest = [], hashlib.sha256()
    with path.open("wb") as file:
        for number, tensor in enumerate([*state, *weights]):
            memory = reference.memory_of(tensor).view(torch.uint8)
            is_stored = number >= len(state) or bool(memory.any())
            layout = {
                "dtype": wrapper.dtype_number(tensor.dtype),
                "shape": tuple(tensor.shape),
                "strides": tensor.stride(),
            }
            records.append(
                layout | {"offset": file.tell() if is_stored else None, "is_state": number < len(state)}
            )
            if is_stored and len(memory):
                data = bytearray(len(memory) + -len(memory) % _LINE)
                torch.frombuffer(data, dtype=torch.uint8)[: len(memory)] = memory
                file.write(data)
                digest.update(data)
        file.write(digest.hexdigest().encode())
        return {"tensors": tuple(records), "bytes": file.tell(), "digest": digest.hexdigest()}


def build(model: Path, folder: Path, name: str | None = None, *, tunes: bool = True) -> list[Path]:
    """Returns the files that it has written. They are for processors with this one's instruction set."""
    if sys.platform != "linux":
        raise ValueError(f"a library can be built only on Linux, and this is {sys.platform}")
    name = name or re.sub(r"\W", "_", model.stem, flags=re.ASCII)
    if not _NAME.fullmatch(name) or name.lower() in ("dlpack", "c", "m"):
        raise ValueError(f"{name!r} cannot name a library and its C functions: choose another with --name")
    program, options = model_files.read_program(model)
    options = dataclasses.replace(options, cpu_matmul=True, check="")
    compiler, program = find_compiler(""), model_planning.with_fresh_outputs(program)
    paths, results = program.signature.results.paths("result"), program.graph.output.args[0]
    outputs = [(path, getattr(x, "type", x)) for path, x in zip(paths, results, strict=True) if x is not None]
    if others := [path for path, kind in outputs if not isinstance(kind, TensorType)]:
        raise ValueError(f"a library gives only tensors, and {others[0]} is none")
    planned = model_planning.plan_program(program, options)
    _refuse_calls(planned.plan)
    for _, kind in outputs:
        wrapper.dtype_number(kind.dtype)
    made = tuned(planned.plan, options) if tunes else planned.plan

    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".building") as temporary:
        work = Path(temporary)
        fields = _write_weights(
            work / f"{name}.weights", [*program.state.values()], [*planned.weights.values()]
        )
        text = wrapper.source(name, program.signature, stored(made, options, options.isa, fields))
        (work / f"{name}.cpp").write_text(text)
        (work / f"{name}.h").write_text(wrapper.header(name, program.signature, outputs))
        shutil.copyfile(flags.HEADERS / "third_party" / "dlpack.h", work / "dlpack.h")
        linking = "-O1", "-fopenmp", str(flags.CORE), "-Wl,--exclude-libs,ALL,--no-undefined"
        compiler.build(work / f"{name}.cpp", work / f"lib{name}.so", linking)
        # A program that is running keeps the files that it has mapped.
        return [file.replace(folder / file.name) for file in sorted(work.iterdir())]
