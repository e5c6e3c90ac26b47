"""The `mstx-patch` command."""

import argparse
import contextlib
import json
import math
import os
import re
import sys
from pathlib import Path

from . import __version__
from ._analyse.compare import compare
from ._analyse.reader import InputError
from ._analyse.recording import Recording
from ._analyse.runs import find_run
from ._analyse.summary import summarize
from ._launch import launch, torch_npu_lacks_cann
from ._options import DEFAULT_DIRECTORY, DEFAULT_MAX_MB, check_options, prepare_directory
from ._present.content import printable
from ._present.merge import merge
from ._present.page import check_destination, write_page
from ._present.text import comparison_text, summary_text
from ._present.watch import watch
from ._profile import profile
from ._requests import MAX_STEPS

DEFAULT_THRESHOLD_PERCENT = 10.0
EXIT_SLOWER = 1
EXIT_BAD_INPUT = 2
_CANN_ADVICE = (
    "torch_npu is installed but CANN is not set up (ASCEND_HOME_PATH is unset), so `import torch` may fail. "
    "Source CANN's set_env.sh, or set TORCH_DEVICE_BACKEND_AUTOLOAD=0 to run without the NPU."
)


def main() -> int:
    arguments = _parser().parse_args()
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")  # A range's name may not fit the locale.
    try:
        status: int = arguments.command(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # As under `| head`. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (InputError, OSError) as error:
        print(f"mstx-patch: {printable(str(error))}", file=sys.stderr)
        return EXIT_BAD_INPUT
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mstx-patch", description="See where a PyTorch job's time and memory go.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"mstx-patch {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, action: object, purpose: str, usage: str | None = None) -> argparse.ArgumentParser:
        description = purpose[0].upper() + purpose[1:] + "."
        added = commands.add_parser(
            name, help=purpose, description=description, usage=usage, allow_abbrev=False
        )
        added.set_defaults(command=action)
        return added

    usage = "%(prog)s [options] (SCRIPT | -m MODULE) [ARGS ...]"
    add = command("run", _run, "run a Python job and record it", usage).add_argument
    add("-o", "--output-dir", default=DEFAULT_DIRECTORY, metavar="DIR", help="default: %(default)s")
    add("--forward", action="store_true", help="measure training's forward passes too")
    add(
        "--steps",
        type=_window,
        metavar="FIRST:STOP",
        help="record only steps FIRST to STOP-1, counted from 0",
    )
    add("--signal", metavar="NAME", help="a signal, such as USR1, that switches recording off and on")
    add("--paused", action="store_true", help="start with recording off")
    add("--sync", action="store_true", help="wait for the device around each range, to get its times")
    add(
        "--max-mb",
        type=float,
        default=DEFAULT_MAX_MB,
        metavar="MB",
        help="kept per rank (default: %(default)s)",
    )
    add("-m", dest="module", action="store_true", help="the job is a module, as for `python -m`")
    add("job", nargs=argparse.REMAINDER, metavar="SCRIPT", help="the job, then its own arguments")

    add = command("summary", _summary, "show each phase's times, and what holds the job up").add_argument
    add("traces", type=Path, nargs="?", metavar="DIR", help="a folder of traces, or one trace file")
    add("--json", action="store_true", help="print JSON, which `compare` can read later")
    add(
        "--html",
        nargs="?",
        const="",
        metavar="FILE",
        help="also write a page with charts; default: DIR/summary.html",
    )
    add(
        "--peak-tflops",
        type=_teraflops,
        metavar="TFLOPS",
        help="the peak of one rank's hardware, to give FLOP/s as a share of it",
    )

    add = command(
        "profile", _profile, "make a running job record torch's profiler for a few steps"
    ).add_argument
    add("traces", type=Path, metavar="DIR", help="the job's folder of traces")
    add("--steps", type=_steps, default=3, metavar="N", help="default: %(default)s")
    add("--rank", type=int, action="append", default=[], metavar="R", help="only this rank; default: all")
    add("--timeout", type=_seconds, default=300.0, metavar="SECONDS", help="default: %(default)g")

    add = command("watch", _watch, "show a running job live, until it ends").add_argument
    add("traces", type=Path, metavar="DIR", help="the job's folder of traces, which need not exist yet")
    add(
        "--interval",
        type=_seconds,
        default=1.0,
        metavar="SECONDS",
        help="between redraws (default: %(default)g)",
    )

    add = command("merge", _merge, "put all ranks on one timeline, for Perfetto").add_argument
    add("traces", type=Path, metavar="DIR", help="a folder of traces")
    add(
        "-o", "--output", type=Path, metavar="FILE", help="default: DIR/merged.json; a .gz name is compressed"
    )

    add = command("compare", _compare, "exit with status 1 if run B is slower than run A").add_argument
    add("baseline", type=Path, metavar="A", help="a folder of traces, or the output of `summary --json`")
    add("candidate", type=Path, metavar="B", help="likewise")
    threshold = "the slowdown to allow (default: %(default)g)"
    add("--threshold", type=_percent, default=DEFAULT_THRESHOLD_PERCENT, metavar="PERCENT", help=threshold)
    add("--phase", action="append", default=[], metavar="NAME", help="hold this range's median to it too")
    add("--json", action="store_true", help="print JSON")
    return parser


def _window(text: str) -> tuple[int, int | None]:
    if found := re.fullmatch(r"(\d*):(\d*)", text.strip()):
        first, stop = int(found[1] or 0), int(found[2]) if found[2] else None
        if stop is None or first < stop:
            return first, stop
    raise argparse.ArgumentTypeError(f"{text!r} is not a window of steps such as 10:20, 10: or :20")


def _percent(text: str) -> float:
    try:
        if 0 <= (percent := float(text.removesuffix("%"))) < math.inf:
            return percent
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a percentage such as 5 or 12.5")


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= 3600:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds up to 3600, such as 2 or 0.5")


def _teraflops(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 1e-6 <= float(text) < 1e6:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of TFLOP/s, such as 313 or 0.4")


def _steps(text: str) -> int:
    with contextlib.suppress(ValueError):
        if 0 < int(text) <= MAX_STEPS:
            return int(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of steps from 1 to {MAX_STEPS}")


def _run(arguments: argparse.Namespace) -> int:
    job = arguments.job[1:] if arguments.job[:1] == ["--"] else arguments.job
    if not job:
        raise InputError("name the job: mstx-patch run train.py, or mstx-patch run -m package.module")
    if not arguments.module and not os.path.exists(job[0]):
        hint = ""
        if os.path.basename(job[0]).startswith("python"):
            hint = ": leave out `python`, and name the script"
        elif job[0] == "torchrun":
            hint = ": write `-m torch.distributed.run` for torchrun"
        raise InputError(f"there is no script {job[0]}{hint}")
    try:
        options = check_options(
            arguments.output_dir,
            arguments.steps,
            arguments.signal,
            arguments.paused,
            arguments.sync,
            arguments.max_mb,
        )
    except ValueError as error:
        raise InputError(error) from None
    assert options.directory is not None
    prepare_directory(options.directory)
    if torch_npu_lacks_cann():
        print(f"mstx-patch: {_CANN_ADVICE}", file=sys.stderr, flush=True)
    launch(["-m" if arguments.module else "--", *job], options, find_model=arguments.forward)


def _summary(arguments: argparse.Namespace) -> int:
    traces, page = arguments.traces, arguments.html
    if traces is None and page:  # `summary --html DIR`
        traces, page = Path(page), ""
    if traces is None:
        raise InputError("name the folder of traces: mstx-patch summary DIR")
    output = None if page is None else Path(page) if page else _beside(traces, "summary.html")
    if output is not None:
        check_destination(output)
    recording = Recording(traces)
    summary = summarize(recording, arguments.peak_tflops and arguments.peak_tflops * 1e12)
    if output is not None:
        write_page(recording, summary, output)
    print(json.dumps(summary, indent=2) if arguments.json else summary_text(summary))
    if output is not None:
        print(printable(f"Wrote {output}"), file=sys.stderr if arguments.json else sys.stdout)
    return 0


def _beside(traces: Path, name: str) -> Path:
    return (traces if traces.is_dir() else traces.parent) / name


def _watch(arguments: argparse.Namespace) -> int:
    watch(arguments.traces, arguments.interval)
    return 0


def _profile(arguments: argparse.Namespace) -> int:
    try:
        profile(arguments.traces, arguments.steps, arguments.rank, arguments.timeout)
    except KeyboardInterrupt:
        return 130
    return 0


def _merge(arguments: argparse.Namespace) -> int:
    traces = arguments.traces
    output = arguments.output or _beside(traces, "merged.json")
    run = find_run(traces)
    merge(run, output)
    print(*map(printable, [*run.notes, f"Wrote {output}. Open it at https://ui.perfetto.dev"]), sep="\n")
    return 0


def _compare(arguments: argparse.Namespace) -> int:
    comparison = compare(arguments.baseline, arguments.candidate, arguments.threshold, arguments.phase)
    print(json.dumps(comparison, indent=2) if arguments.json else comparison_text(comparison))
    return EXIT_SLOWER if comparison["slower"] else 0
