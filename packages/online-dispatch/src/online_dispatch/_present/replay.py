"""`online-dispatch replay`: run a dumped call again, on any device."""

import math
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from .._config import Config
from .._console import figure, first_line
from .._errors import InputError
from .._judge.expectation import Expectation
from .._judge.guards import require_safe_inputs
from .._judge.reference import find_reference, rerun
from .._judge.verdict import judge
from .._ops.arguments import Arguments, map_tensors, with_tensors
from .._ops.evidence import Evidence, LiveCall, Uncheckable, capture_inputs, capture_outputs
from .._ops.tensors import strided_copy
from .._records import FAIL, Output
from .._store.dumps import load_dump, write_dump
from .repro import write_script
from .shrink import shrink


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


def _try(
    dump: Evidence, device: torch.device, config: Config, *, is_a_guess: bool = False
) -> tuple[Expectation, list[Output]]:
    """Run the call on the device, and judge it."""
    op = dump.op
    # As in a run, a dispatch mode that stands in for a device sees the call, but not its reference.
    with _disable_current_modes():
        arguments = _on_device(dump, device)
        live = LiveCall(arguments, op.tensors(arguments))
        evidence = capture_inputs(op, arguments, live.tensors, dump.positional, math.inf)
        if device.type == "cpu":
            require_safe_inputs(evidence)
        if is_a_guess:
            rerun(evidence, None)  # The CPU refuses sizes that do not fit together. A device may crash.
    try:
        live.result = op.call(op.function, arguments, dump.positional)
    except Exception as error:
        raise InputError(f"{op.name} does not run on {device}: {first_line(error)}") from None
    with _disable_current_modes():
        capture_outputs(evidence, live, math.inf)
        expected = Expectation(evidence, config)
        return expected, judge(expected)


def _failures(outputs: list[Output]) -> set[tuple[str, str]]:
    return {(output.name, output.kind) for output in outputs if output.status == FAIL}


def _shrunk(dump: Evidence, device: torch.device, config: Config, failures: set[tuple[str, str]]) -> Evidence:
    def still_fails(smaller: Evidence) -> bool:
        try:
            return bool(failures & _failures(_try(smaller, device, config, is_a_guess=True)[1]))
        except (Uncheckable, InputError):
            return False

    return shrink(dump, still_fails)


def replay(
    path: Path,
    device_name: str | None,
    config: Config,
    script: Path | None,
    imports: list[str],
    *,
    shrinks: bool,
) -> bool:
    """Print the verdict, and return whether the call fails."""
    dump, finding = load_dump(path)
    op = dump.op
    try:
        if op.skip_reason or find_reference(op) is None:
            advice = "has no reference; name the module that registers one with --import"
            raise Uncheckable(op.skip_reason or advice)
        device = _usable_device(device_name or dump.device)
        print(f"Dumped: {finding}\n\nReplaying {op.name}({dump.describe_inputs()[0]}) on {device}")
        expected, outputs = _try(dump, device, config)
        print(*map(_describe, outputs), sep="\n")
        if shrinks and (failures := _failures(outputs)):
            dump = _shrunk(dump, device, config, failures)
            expected, small = _try(dump, device, config)
            print(f"\nShrunk to {op.name}({dump.describe_inputs()[0]})", *map(_describe, small), sep="\n")
            with _disable_current_modes():
                write_dump(target := path.with_suffix(".small.npz"), dump, finding)
            print(f"Wrote {target}")
        elif shrinks:
            print(f"\nIt does not fail on {device}, so there is nothing to shrink.")
        with _disable_current_modes():
            for written in write_script(script, dump, finding, expected, imports) if script else ():
                print(f"Wrote {written}")
    except Uncheckable as error:
        detail = f" ({error.detail})" if error.detail else ""
        raise InputError(f"{op.name} cannot be replayed: it {error.reason}{detail}") from None
    return bool(_failures(outputs))
