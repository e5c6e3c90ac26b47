"""`python -m dvm_fusion`: each command writes a report, which begins with facts about the machine."""

import argparse
import functools
import importlib.metadata
import os
import platform
from collections.abc import Iterator
from pathlib import Path

import torch

from .. import _vm
from .._options import MICROKERNELS, Options
from .._targets.ascend import runtime
from .._version import __version__
from .bench import bench
from .doctor import examine


def _facts(device: str) -> Iterator[str]:
    yield f"dvm-fusion {__version__}"
    for name in ("inductor-npu", "torch", "torch-npu"):
        found = next(iter(importlib.metadata.distributions(name=name)), None)
        yield f"{name} {found.version if found else 'is not installed'}"
    yield f"Python {platform.python_version()} on {platform.platform()}"
    yield f"processor: {torch.cpu.get_capabilities().get('cpu_name', platform.machine())}"
    yield f"threads: {_vm.pool_threads()}, of {os.cpu_count()} logical cores"
    yield f"instruction set: {(isa := Options.read().isa)}, of {', '.join(_vm.INSTRUCTION_SETS)}"
    yield f"micro-kernels: {', '.join(row.name for row in MICROKERNELS[isa])}"
    if device != "cpu":
        yield f"device: {runtime.npu().get_device_name(device)}, {runtime.vector_cores(device)} vector cores"
        yield f"chip: {runtime.current_chip().name}"
    for name, value in sorted(os.environ.items()):
        if name.startswith(
            ("DVM_", "INDUCTOR_NPU_", "TASK_QUEUE_", "ASCEND_LAUNCH_", "OMP_", "CPU_AFFINITY_")
        ):
            yield f"{name}={value}"


def _device(parser: argparse.ArgumentParser, wanted: str | None) -> str:
    has_npu = hasattr(torch, "npu") and torch.npu.is_available()
    if wanted == "npu" and not has_npu:
        parser.error("torch finds no NPU. Install torch_npu, and source CANN's set_env.sh")
    return f"npu:{runtime.npu().current_device()}" if has_npu and wanted != "cpu" else "cpu"


def main() -> int:
    parser = argparse.ArgumentParser("python -m dvm_fusion")
    commands = parser.add_subparsers(dest="command", required=True)
    doctor = commands.add_parser("doctor", help="check each supported op on this machine, and time a few")
    doctor.add_argument("--device", choices=("cpu", "npu"), help="default: the NPU, if there is one")
    doctor.add_argument("--no-timing", action="store_true", help="check the results alone")
    commands.add_parser(
        "bench", help="time some layers and small models on 1 to all cores, and look for faster settings"
    ).set_defaults(device="cpu")
    for name, command in commands.choices.items():
        default = Path(f"dvm-fusion-{name}.txt")
        command.add_argument("--report", type=Path, default=default, help="default: %(default)s")
    options = parser.parse_args()
    command = commands.choices[options.command]
    device = _device(command, options.device)
    try:
        report = options.report.open("w", encoding="utf-8")
    except OSError as error:
        command.error(f"the report cannot be written: {error}")
    write = functools.partial(print, file=report, flush=True)
    with report:
        for fact in _facts(device):
            print(fact)
            write(fact)
        if command is doctor:
            return examine(device, report, is_timed=not options.no_timing)
        for line in bench():
            print(line, flush=True)
            write(line)
    print(f"The report is {options.report}")
    return 0
