"""The `online-dispatch` command. Only `run`, `watch` and `replay` load torch."""

import argparse
import importlib
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ._config import load_config
from ._console import first_line, say
from ._errors import InputError
from ._msprobe import shell
from ._present.diff import diff
from ._present.report import write_report
from ._present.watch_report import write_watch_report
from ._program import Program
from ._store.reader import open_watch
from ._version import __version__

_BAD_INPUT = 2
_RUN_STATUS = """exit status: the program's own if that is not 0; otherwise 1 if an op failed or -x stopped
it, 3 if nothing was checked, and 0 if all is well. Bad arguments give 2."""


def _load_torch() -> None:
    try:
        importlib.import_module("torch")
    except (ImportError, RuntimeError) as error:
        if "torch_npu" not in str(error):
            raise InputError(f"cannot import torch: {first_line(error)}") from None
        raise InputError(
            f"torch_npu is installed but does not load ({first_line(error.__cause__ or error)}). Install "
            "CANN and source its set_env.sh, or set TORCH_DEVICE_BACKEND_AUTOLOAD=0 to work on the CPU."
        ) from None


def _import_all(modules: list[str]) -> None:
    _load_torch()
    if modules:
        sys.path.insert(0, os.getcwd())
    for module in modules:
        try:
            importlib.import_module(module)
        except (ImportError, ValueError, TypeError) as error:
            raise InputError(f"--import {module}: {error}") from None


def _command(args: argparse.Namespace) -> list[str]:
    is_module = args.module is not None
    command = [*args.module, *args.script] if is_module else args.script[args.script[:1] == ["--"] :]
    if not command:
        raise InputError("name a script, or a module with -m")
    return command


def _watch(args: argparse.Namespace) -> int:
    command, is_module = _command(args), args.module is not None
    _load_torch()
    from ._api import watch
    from ._launch import launch

    watching = watch(args.out_dir, keep_mb=args.keep_mb, quiet=args.quiet)
    watching._command = ["-m"] * is_module + command
    return launch(watching, Program(command[0], command[1:], is_module=is_module), quiet=args.quiet)


def _run(args: argparse.Namespace) -> int:
    command, is_module = _command(args), args.module is not None
    _import_all(args.imports)
    from ._api import check, checker, fallback
    from ._intercept.attachment import AttachedMode
    from ._kept_run import KeptRun, load_own_step
    from ._launch import launch

    AttachedMode._imports = args.imports
    names = ("steps", "ops", "skip_ops", "modules", "sample", "stop_on_failure", "config", "kept_step")
    options = {name: getattr(args, name) for name in (*names, "dump_budget_mb", "max_op_mb") if name in args}
    if args.no_check and (given := [name for name, value in options.items() if value not in (None, False)]):
        raise InputError(f"--{given[0].replace('_', '-')} is about checking, which --no-check switches off")
    if args.no_check and not args.fallback:
        raise InputError("--no-check needs --fallback, with the ops that are to run on the CPU")
    options |= {"fallback": args.fallback, "quiet": args.quiet}
    run: Any
    if args.no_check:
        run = fallback(args.fallback, quiet=args.quiet)
    elif path := options.pop("kept_step"):
        if args.steps is not None:
            raise InputError("--kept-step checks that one step, so leave out --steps")
        kept = load_own_step(path)
        run = checker(KeptRun, args.out_dir, **options | {"steps": kept.step})
        run.restore(kept)
    else:
        run = check(args.out_dir, **options)
    return launch(run, Program(command[0], command[1:], is_module=is_module), quiet=args.quiet)


def _report(args: argparse.Namespace) -> int:
    target = args.output or (args.run if args.run.is_dir() else args.run.parent) / "report.html"
    if target.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"the page's name must end in .html, and {target} does not")
    watched = open_watch(args.run)
    summary = write_watch_report(args.run, watched, target) if watched else write_report(args.run, target)
    print(f"{summary.text()}\n\nWrote {target}")
    return 0


def _replay(args: argparse.Namespace) -> int:
    if args.script and args.script.suffix != ".py":
        raise InputError(f"the script's name must end in .py, and {args.script} does not")
    config = load_config(args.config)
    _import_all(args.imports)
    from ._present.replay import replay

    return int(replay(args.dump, args.device, config, args.script, args.imports, shrinks=args.shrink))


def _diff(args: argparse.Namespace) -> int:
    if not 0 <= (args.rtol or 0) < math.inf or args.limit < 1:
        raise InputError("--rtol must be 0 or more, and --limit 1 or more")
    return int(diff(args.a, args.b, args.rtol, args.limit, by_module=args.by_module))


def _parse(args: argparse.Namespace) -> int:
    return shell.execute(args) if "action" in args else shell.Shell().run()


def _add_run_options(run: argparse.ArgumentParser) -> None:
    add, unset = run.add_argument, argparse.SUPPRESS
    add("-o", "--out-dir", default="online-dispatch-out", metavar="DIR", help="for results (%(default)s)")
    add("--steps", help="the steps to check, from 0, as in 0,10-12,100-")
    add("--ops", action="append", help="check only these, as in linear,mm,*norm*")
    add("--skip-ops", action="append", metavar="OPS", help="do not check these")
    add("--modules", action="append", help="check only inside these, as in h.0.attn,*_proj")
    add("--sample", type=float, default=unset, metavar="RATE", help="the share of calls to check (1)")
    add("-x", "--stop-on-failure", action="store_true", help="stop at a failure, or at a NaN in the loss")
    add("--dump-budget-mb", type=float, default=unset, metavar="MB", help="disk for each rank's dumps (256)")
    add("--max-op-mb", type=float, default=unset, metavar="MB", help="skip calls with more data (1024)")
    add("-q", "--quiet", action="store_true", help="show no progress and no summary")
    text = "go on with the CPU's result for these ops, or for each call that has `failed`"
    add("--fallback", action="append", metavar="OPS", help=text)
    add("--no-check", action="store_true", help="only fall back: check nothing, and write nothing")
    add("--kept-step", type=Path, metavar="FILE", help="check just this step, which watch has kept")
    _add_program(run)


def _add_watch_options(watch: argparse.ArgumentParser) -> None:
    add = watch.add_argument
    add("-o", "--out-dir", default="online-dispatch-watch", metavar="DIR", help="for results (%(default)s)")
    add("--keep-mb", type=float, default=1024, metavar="MB", help="disk for each rank's kept steps (1024)")
    add("-q", "--quiet", action="store_true", help="show no alarms and no summary")
    _add_program(watch)


def _add_program(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")


def _parser() -> argparse.ArgumentParser:
    # With abbreviations, argparse would refuse a script's own `--s` as ambiguous.
    parser = argparse.ArgumentParser(
        allow_abbrev=False,
        prog="online-dispatch",
        description="Name the PyTorch operator that computes wrongly.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, handler: object, text: str, **more: Any) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=text, description=text, allow_abbrev=False, **more)
        subparser.set_defaults(handler=handler)
        return subparser

    usage = "%(prog)s [options] (script.py | -m module) [args ...]"
    run = command("run", _run, "Run a program, and check each of its ops.", usage=usage, epilog=_RUN_STATUS)
    _add_run_options(run)
    text = "Run a program at nearly full speed, and name the step and module where a NaN or a spike begins."
    _add_watch_options(command("watch", _watch, text, usage=usage, epilog="exit status: the program's own."))

    report = command("report", _report, "Summarise a run, and write it as one HTML page.")
    report.add_argument("run", type=Path, help="a run's folder, one rank's, or msprobe's folder or CSV")
    report.add_argument("-o", "--output", type=Path, help="the page (report.html in the run's folder)")

    replay = command("replay", _replay, "Run a dumped call again. Exits with 1 if it fails.")
    replay.add_argument("dump", type=Path, help="a file in a rank's dumps/ folder")
    replay.add_argument("-d", "--device", help="such as npu:0, cuda or cpu (the one that it was dumped on)")
    replay.add_argument("--script", type=Path, metavar="FILE.py", help="also write a stand-alone script")
    replay.add_argument("--shrink", action="store_true", help="cut the inputs down while it still fails")
    for subparser in (run, replay):
        subparser.add_argument("-c", "--config", metavar="YAML", help="a blacklist and tolerances")
        text = "import this first, for its device, ops or references"
        subparser.add_argument(
            "--import", dest="imports", action="append", default=[], metavar="MODULE", help=text
        )

    compare = command("diff", _diff, "Show where two runs part. Exits with 1 if they do.")
    compare.add_argument("a", type=Path, metavar="A", help="a run")
    compare.add_argument("b", type=Path, metavar="B", help="another run")
    compare.add_argument("--rtol", type=float, help="how far their figures may drift (set by the dtype)")
    compare.add_argument("--limit", type=int, default=5, help="differences to list of each kind (5)")
    compare.add_argument("--by-module", action="store_true", help="compare what modules return, not ops")

    shell.add_commands(command("parse", _parse, "Inspect dumped tensors: in a shell, or with one command."))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        return int(args.handler(args))
    except BrokenPipeError:
        # The reader has had enough, as `head` does. Python must not try to flush at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (InputError, OSError) as error:
        say(f"online-dispatch: error: {error}")
        return _BAD_INPUT
