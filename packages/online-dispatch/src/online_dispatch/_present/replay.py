"""`online-dispatch replay`: run a dumped call again, on any device."""

import math
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from .._config import Config
from .._console import figure, first_line
from .._errors import InputError
from .._intercept.evidence import Evidence, Uncheckable, capture_inputs, capture_outputs
from .._judge.expectation import Expectation
from .._judge.reference import find_reference
from .._judge.verdict import judge
from .._ops.arguments import Arguments, map_tensors, with_tensors
from .._ops.tensors import strided_copy
from .._records import FAIL, Output
from .._store.dumps import load_dump
from .repro import write_script


def _usable_device(name: str) -> torch.device:
    try:
        return torch.empty(1, device=name).device
    except Exception as error:
        raise InputError(
            f"cannot use device {name!r} ({first_line(error)}); choose one with --device"
        ) from None


def _on_device(dump: Evidence, device: torch.device) -> Arguments:
    def place(path: str, tensor: torch.Tensor) -> torch.Tensor:
        return strided_copy(tensor, tensor.stride(), "cpu" if path in dump.on_host else device)

    arguments = with_tensors(dump.arguments, map_tensors(dump.tensors, place))
    return {name: device if _means_device(dump, value) else value for name, value in arguments.items()}


def _means_device(dump: Evidence, value: Any) -> bool:
    """A `device` argument follows the call, unless it asked for a copy from a device to the host."""
    return isinstance(value, torch.device) and (value.type != "cpu" or dump.device == "cpu")


def _describe(output: Output) -> str:
    sides = [
        f"  {name:<10} max {figure(side.max)}, min {figure(side.min)}, mean {figure(side.mean)}"
        + (f", {side.nan:,} NaN, {side.inf:,} inf" if side.nan or side.inf else "")
        for name, side in (("device", output.device), ("reference", output.reference))
    ]
    return "\n".join(
        [
            f"{output.name} {output.dtype}{list(output.shape)}: {output.status} {output.reason}".rstrip(),
            f"  cosine {figure(output.cosine)}, max abs error {figure(output.max_abs_error)}, "
            f"max rel error {figure(output.max_rel_error)}, max ULPs {figure(output.max_ulps)}",
            *sides,
        ]
    )


def replay(path: Path, device_name: str | None, config: Config, script: Path | None) -> bool:
    """Print the verdict, and return whether the call fails."""
    dump, finding = load_dump(path)
    try:
        return _replay(dump, finding, device_name, config, script)
    except Uncheckable as error:
        detail = f" ({error.detail})" if error.detail else ""
        raise InputError(f"{dump.op.name} cannot be replayed: it {error.reason}{detail}") from None


def _replay(
    dump: Evidence, finding: str, device_name: str | None, config: Config, script: Path | None
) -> bool:
    op = dump.op
    if op.skip_reason or find_reference(op) is None:
        raise Uncheckable(
            op.skip_reason or "has no reference; name the module that registers one with --import"
        )
    device = _usable_device(device_name or dump.device)
    print(f"Dumped: {finding}\n\nReplaying {op.name}({dump.describe_inputs()}) on {device}")
    # As in a run, a dispatch mode that stands in for a device sees the call, but not its reference.
    with _disable_current_modes():
        arguments = _on_device(dump, device)
        tensors = op.tensors(arguments)
        evidence = capture_inputs(op, arguments, tensors, dump.positional, math.inf)
    try:
        result = op.call(op.function, arguments, dump.positional)
    except Exception as error:
        raise InputError(f"{op.name} does not run on {device}: {first_line(error)}") from None
    with _disable_current_modes():
        capture_outputs(evidence, arguments, tensors, result, math.inf)
        expected = Expectation(evidence, config)
        outputs = judge(expected)
        print(*map(_describe, outputs), sep="\n")
        for written in write_script(script, dump, finding, expected) if script else ():
            print(f"Wrote {written}")
    return any(output.status == FAIL for output in outputs)
