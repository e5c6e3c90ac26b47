"""One call's inputs in a `.npz` file: raw bytes for each tensor, and a JSON manifest. Nothing is pickled."""

import contextlib
import json
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .._ops.evidence import Evidence
from .._ops.facts import find_op
from .._ops.tensors import Array, dtype_name, strided_copy
from .._records import FAIL, Call
from .dump_arrays import FORMAT, VERSION, opened

_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
# The manifest and the zip's own records, for each tensor and once more.
_OVERHEAD_BYTES = 1024

ScriptWriter = Callable[[Path, float], list[Path]]
"""Writes a script at this path if it fits in so many bytes, and returns the files that it has written."""


class Encoder:
    """Turns arguments into JSON values, and gathers the bytes of their tensors."""

    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}
        # The tensor is kept, or another could get its id.
        self._encoded: dict[int, tuple[dict[str, Any], torch.Tensor]] = {}

    def encode(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if id(value) not in self._encoded:
                self._encoded[id(value)] = (self._tensor(value), value)
            return self._encoded[id(value)][0]
        if isinstance(value, list | tuple):
            return [self.encode(item) for item in value]
        if isinstance(value, _CONSTANTS):
            return {"torch": str(value).removeprefix("torch.")}
        if isinstance(value, torch.device):
            return {"device": str(value)}
        if isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value)):
            return {type(value).__name__: repr(value)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        raise TypeError(f"an argument of type {type(value).__name__} cannot be saved")

    def _tensor(self, tensor: torch.Tensor) -> dict[str, Any]:
        key = f"t{len(self.arrays)}"
        dense = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
        dense.view(tensor.shape).copy_(tensor)
        self.arrays[key] = dense.view(torch.uint8).numpy()
        layout = {"shape": list(tensor.shape), "strides": list(tensor.stride())}
        return {"tensor": key, "dtype": dtype_name(tensor.dtype), **layout}


class DumpFolder:
    """Keeps within a budget, half of which is saved for ops that have not been dumped yet."""

    def __init__(self, folder: Path, budget: float) -> None:
        self._folder = folder
        self._budget = budget
        self._used = 0
        self._seen: set[tuple[str, str]] = set()
        self.missed = 0

    def save(self, call: Call, evidence: Evidence) -> str | None:
        is_new = (call.op, call.kind) not in self._seen
        if not self._budget or not (is_new or call.status == FAIL):
            return None
        size = sum(tensor.nbytes + _OVERHEAD_BYTES for tensor in evidence.tensors.values())
        share = 1.0 if is_new and call.status == FAIL else 0.5
        path = self._folder / f"{call.index:08}-{call.op}.npz"
        if self._used + size + _OVERHEAD_BYTES <= share * self._budget:
            with contextlib.suppress(OSError, TypeError):
                write_dump(path, evidence, str(call))
                if self._used + path.stat().st_size <= self._budget:
                    self._used += path.stat().st_size
                    self._seen.add((call.op, call.kind))
                    return str(path)
            with contextlib.suppress(OSError):
                path.unlink()
        self.missed += call.status == FAIL
        return None

    def save_script(self, call: Call, write: ScriptWriter) -> str | None:
        path = self._folder / f"{call.index:08}-{call.op}.py"
        with contextlib.suppress(OSError, TypeError):
            if self._budget and (files := write(path, self._budget - self._used)):
                self._used += sum(file.stat().st_size for file in files)
                return str(path)
        self.missed += bool(self._budget)
        return None

    def discard(self, dump: str, op: str, kind: str) -> None:
        """For a warning that was withdrawn."""
        self._seen.discard((op, kind))
        with contextlib.suppress(OSError):
            size = os.path.getsize(dump)
            os.unlink(dump)
            self._used -= size


def write_dump(path: Path, evidence: Evidence, finding: str) -> None:
    encoder = Encoder()
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "op": evidence.op.name,
        "arguments": {name: encoder.encode(value) for name, value in evidence.arguments.items()},
        "positional": evidence.positional,
        "device": evidence.device,
        "on_host": evidence.on_host,
        "finding": finding,
        "torch": torch.__version__,
    }
    write_archive(path, manifest, encoder)


def write_archive(path: Path, manifest: dict[str, Any], encoder: Encoder) -> None:
    arrays: dict[str, Any] = {"manifest": np.frombuffer(json.dumps(manifest).encode(), np.uint8)}
    arrays |= encoder.arrays
    path.parent.mkdir(exist_ok=True)
    np.savez(path, **arrays)


def load_dump(path: Path) -> tuple[Evidence, str]:
    """The call's inputs, and what was found when it was dumped."""
    with opened(path) as (manifest, arrays):
        tensors: dict[str, torch.Tensor] = {}
        arguments = {name: decode(value, arrays, tensors) for name, value in manifest["arguments"].items()}
        op, where = find_op(manifest["op"]), (str(manifest["device"]), tuple(manifest["on_host"]))
        evidence = Evidence(op, arguments, op.tensors(arguments), int(manifest["positional"]), *where)
        return evidence, str(manifest["finding"])


def _constant(name: str) -> Any:
    constant = vars(torch).get(name)
    if not isinstance(constant, _CONSTANTS):
        raise ValueError(f"{name!r} is not a dtype, layout or memory format")
    return constant


def decode(value: Any, arrays: Mapping[str, Array], tensors: dict[str, torch.Tensor]) -> Any:
    match value:
        case list():
            return [decode(item, arrays, tensors) for item in value]
        case {"tensor": key, "dtype": dtype, "shape": shape, "strides": strides}:
            if key not in tensors:
                data = torch.from_numpy(arrays[key].copy())
                dense = data.view(_constant(dtype)) if data.numel() else data.to(_constant(dtype))
                tensors[key] = strided_copy(dense.view(shape), tuple(strides))
            return tensors[key]
        case {"torch": name}:
            return _constant(name)
        case {"device": name}:
            return torch.device("cpu" if name == "cpu" else "meta")
        case {"float": text}:
            return float(text)
        case {"complex": text}:
            return complex(text)
        case dict():
            raise ValueError(f"unknown argument {value}")
    return value
