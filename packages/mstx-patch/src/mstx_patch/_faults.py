"""A fault of ours is logged and never reaches the job. An exception of the job's own always does."""

import functools
import inspect
import itertools
import logging
import signal
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType

log = logging.getLogger("mstx_patch")
_reported: set[str] = set()


def report(action: str, error: Exception) -> None:
    """Log that `action` failed, unless that has been said before.

    If the error is not ours but a signal handler's, it is raised again. So call this before you give up on
    whatever failed.
    """
    if is_from_signal_handler(error):
        raise error
    if action not in _reported:
        _reported.add(action)
        log.warning(
            "mstx-patch could not %s (%s: %s). The job goes on.",
            action,
            type(error).__name__,
            error,
            exc_info=log.isEnabledFor(logging.DEBUG),
        )


@contextmanager
def contained(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        report(action, error)


@contextmanager
def ignoring_os_errors() -> Iterator[None]:
    """For the job's own threads, where an alarm's handler may raise TimeoutError, which is an OSError."""
    try:
        yield
    except OSError as error:
        if is_from_signal_handler(error):
            raise


def is_from_signal_handler(error: BaseException) -> bool:
    """Python runs a handler on top of whatever the main thread is doing, which may be our code."""
    if not isinstance(error, Exception):  # We raise no SystemExit or KeyboardInterrupt.
        return True
    if threading.current_thread() is not threading.main_thread():
        return False
    handlers = {_code(signal.getsignal(number)) for number in signal.valid_signals()}
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(
        frame.f_code in handlers or _was_given(frame, caller) for caller, frame in itertools.pairwise(frames)
    )


def _code(handler: object) -> CodeType | None:
    while isinstance(handler, functools.partial):
        handler = handler.func
    if callable(handler) and not inspect.isroutine(handler):
        handler = type(handler).__call__
    return getattr(handler, "__code__", None)


def _was_given(frame: FrameType, caller: FrameType) -> bool:
    """A handler that has uninstalled itself is known by its last argument, the frame that it interrupted.

    One that has deleted both of its arguments, as some style guides ask for unused ones, is known by that.
    """
    names, rest, _, values = inspect.getargvalues(frame)
    given = [values.get(name) for name in names]
    if rest and isinstance(values.get(rest), tuple):
        given += values[rest]
    deleted = len(names) >= 2 and not any(name in values for name in names[-2:])
    return deleted or any(each is caller for each in given)
