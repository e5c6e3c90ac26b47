"""Judging one call for `PtdbgDispatch`, and saving its npy files. This is the work that workers share."""

import contextlib
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .._config import Config
from .._judge.expectation import Expectation
from .._judge.verdict import judge
from .._ops.arguments import leaves
from .._ops.evidence import Evidence
from .._ops.tensors import as_tensor, flat_values, to_numpy
from .._records import FAIL, Output
from .._store import msprobe_tables as tables

FILE_MODE = 0o640


@dataclass
class Task:
    evidence: Evidence
    config: Config
    folder: Path
    name: str
    """Such as `mm_3`."""
    dump: str
    """"always", "never" or "on failure"."""


@dataclass
class Outcome:
    outputs: list[Output]
    details: list[list[object]] = field(default_factory=list)
    save_error: str | None = None
    is_self_checked: bool = False


def perform(task: Task) -> Outcome:
    expected = Expectation(task.evidence, task.config)
    outcome = Outcome(judge(expected))
    for position, output in enumerate(outcome.outputs):
        pair = (task.evidence.outputs.get(output.name), expected.reference.get(output.name))
        outcome.details.append([f"{task.name}_output.forward.output.{position}", *_details(output, *pair)])
    outcome.is_self_checked = expected.is_self_checked
    failed = any(output.status == FAIL for output in outcome.outputs)
    if task.dump == "always" or (task.dump == "on failure" and failed):
        outcome.save_error = _save_all(task, expected.reference)
    return outcome


def _details(output: Output, actual: Any, reference: Any) -> list[object]:
    balance = worst_absolute = worst_relative = None
    if output.max_abs_error is not None and as_tensor(actual).numel():
        ours, theirs = (flat_values(as_tensor(side)).astype(np.float64) for side in (actual, reference))
        with np.errstate(all="ignore"):
            error = np.nan_to_num(ours - theirs, posinf=0.0, neginf=0.0)
            magnitude = np.nan_to_num(np.abs(theirs))
            balance = float(np.mean(error / np.maximum(magnitude, 1.0)))
            worst_absolute = int(np.abs(error).argmax())
            worst_relative = int(np.where(magnitude > 0, np.abs(error) / magnitude, 0).argmax())
    # Our tolerance differs by element. This is the one threshold that gives the same verdict.
    threshold = output.max_abs_error / output.ratio if output.max_abs_error and output.ratio else None
    return [
        reference.dtype if isinstance(reference, torch.Tensor) else "",
        f"torch.{output.dtype}",
        (int(np.prod(output.shape)),),
        *(_decimal(balance), _decimal(output.max_abs_error), worst_absolute),
        *(_decimal(output.max_rel_error), worst_relative, "", _decimal(threshold)),
        output.status != FAIL,
        tables.message(output),
    ]


def _decimal(value: float | None) -> str:
    """Fourteen decimals, as msprobe writes, unless that would lose a tiny value."""
    if value is None:
        return ""
    return f"{value:.14f}" if value == 0 or 1e-9 <= abs(value) < 1e15 else f"{value:.6e}"


def _dotted(path: str) -> str:
    return path.replace("[", ".").replace("]", "")


def _save_all(task: Task, reference: dict[str, Any]) -> str | None:
    evidence = task.evidence
    files: dict[str, Any] = {}
    for position, (name, argument) in enumerate(evidence.arguments.items()):
        stem = f"input.{position}" if position < evidence.positional else f"input_{name}"
        files |= {f"npu/{task.name}_{_dotted(path)}": value for path, value in leaves(stem, argument)}
    for side, outputs in (("npu", evidence.outputs), ("cpu", reference)):
        for name, value in outputs.items():
            stem = name if name.startswith("output") else f"output_{name}"
            files[f"{side}/{task.name}_{_dotted(stem)}"] = value
    for name, value in files.items():
        path = task.folder / f"{name}.npy"
        try:
            np.save(path, to_numpy(as_tensor(value)), allow_pickle=False)
            os.chmod(path, FILE_MODE)
        except OSError as error:
            with contextlib.suppress(OSError):
                path.unlink()
            return error.strerror or str(error)
    return None
