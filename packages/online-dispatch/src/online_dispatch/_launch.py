"""`online-dispatch run`: a script or module under the checker, as Python would run it."""

import contextlib
import importlib.util
import os
import re
import runpy
import sys
import threading
import time
import traceback
from collections.abc import Iterator

from ._console import say
from ._errors import InputError, OpFailedError
from ._intercept.threads import OwnThread
from ._run import Run
from ._unchecked import Unchecked

FAILED, NOTHING_CHECKED, INTERRUPTED = 1, 3, 130
_SHOWN_LIVE = 5
_TICK_SECONDS = 0.5
_LOG_SECONDS = 10


@contextlib.contextmanager
def _progress(run: Run) -> Iterator[None]:
    """One line that is redrawn on a terminal, or added to a log now and then; and the first failures."""
    is_terminal = sys.stderr.isatty()
    erase = "\r\033[K" if is_terminal else ""
    done = threading.Event()

    def report() -> None:
        shown, logged = 0, time.monotonic()
        while not done.wait(_TICK_SECONDS):
            for call in run.failures[shown:_SHOWN_LIVE]:
                say(f"{erase}online-dispatch: FAIL {call}")
                shown += 1
            counts = run.counts
            line = (
                f"online-dispatch: step {run.current_step}, {sum(counts.values()) - counts['skip']:,} calls "
                f"checked, {counts['fail']:,} failed, {counts['warn']:,} warned"
            )
            if is_terminal:
                say(erase + line, end="\r")
            elif time.monotonic() - logged >= _LOG_SECONDS:
                logged = time.monotonic()
                say(line)
        say(erase, end="")

    thread = OwnThread(target=report, name="online-dispatch progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _execute(target: str, is_module: bool) -> int:
    """The program's own exit status."""
    try:
        if is_module:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(target, run_name="__main__")
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0
        say(str(stop.code))
        return 1
    except OpFailedError:
        say("online-dispatch: stopped at the first failure")
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 1
    return 0


def _hint(command: str) -> str:
    name = os.path.basename(command)
    if name == "torchrun":
        return "put torchrun first, as in `torchrun --nproc-per-node 2 -m online_dispatch run train.py`"
    if re.fullmatch(r"python[\d.]*", name):
        return "leave out `python`, and name the script"
    return "to run a module, use -m"


def launch(run: Run | Unchecked, target: str, arguments: list[str], *, is_module: bool, quiet: bool) -> int:
    if not is_module and not os.path.exists(target):
        raise InputError(f"there is no script {target}; {_hint(target)}")
    sys.argv = [target, *arguments]
    sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(target)))
    package = target.partition(".")[0]
    if is_module and not (package and importlib.util.find_spec(package)):
        raise InputError(f"there is no module {target}")
    if isinstance(run, Unchecked):
        with run:
            return _execute(target, is_module)
    status = 0
    with contextlib.suppress(OpFailedError), run, contextlib.nullcontext() if quiet else _progress(run):
        status = _execute(target, is_module)
    counts = run.counts
    return status or (FAILED if counts["fail"] else 0 if counts["pass"] + counts["warn"] else NOTHING_CHECKED)
