"""`online-dispatch run` and `watch`: a script or module under the checker."""

import atexit
import contextlib
import sys
import threading
import time
from collections.abc import Iterator

from ._console import say
from ._errors import OpFailedError
from ._program import INTERRUPTED, Program, shut_down
from ._run import Run
from ._threads import OwnThread
from ._unchecked import Unchecked
from ._watch.watch import Watch

FAILED, NOTHING_CHECKED = 1, 3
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


def _close(stack: contextlib.ExitStack) -> None:
    with contextlib.suppress(OpFailedError):
        stack.close()


def launch(run: Run | Unchecked | Watch, program: Program, *, quiet: bool) -> int:
    stack = contextlib.ExitStack()
    stack.enter_context(run)
    if isinstance(run, Run) and not quiet:
        stack.enter_context(_progress(run))
    # Handlers run last to first. So the program's are part of the run, and the device's come after it.
    atexit.register(_close, stack)
    try:
        status = program.run()
        shut_down()
    except KeyboardInterrupt:
        status = INTERRUPTED
    finally:
        _close(stack)
    if status or not isinstance(run, Run):
        return status
    counts = run.counts
    return (
        FAILED
        if counts["fail"] or run._stopped
        else 0
        if counts["pass"] + counts["warn"]
        else NOTHING_CHECKED
    )
