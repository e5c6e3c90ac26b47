"""The job's threads, and ours. The stack of dispatch modes belongs to one thread, so a new one has none."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any, TypeVar

_Result = TypeVar("_Result")
Surrounding = Callable[[], AbstractContextManager[object]]


class OwnThread(threading.Thread):
    """One that is never checked."""


def on_own_thread(work: Callable[[], _Result]) -> _Result:
    outcome: Future[_Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    OwnThread(target=run).start()
    return outcome.result()


def surround_new_threads(surrounding: Surrounding) -> Callable[[], None]:
    """Have each thread that starts from now on run inside this context. Returns the undo."""
    original = threading.Thread.start
    is_wanted = True

    def start(thread: threading.Thread) -> None:
        if is_wanted and not isinstance(thread, OwnThread):
            _surround(thread, surrounding)
        original(thread)

    def undo() -> None:
        nonlocal is_wanted
        is_wanted = False
        # Where another patch has been laid over ours, ours stays and does nothing.
        if threading.Thread.start is start:
            threading.Thread.start = original  # type: ignore[method-assign]

    threading.Thread.start = start  # type: ignore[method-assign, assignment]
    return undo


def _surround(thread: Any, surrounding: Surrounding) -> None:
    body = thread.run

    def run() -> None:
        try:
            with surrounding():
                body()
        finally:
            vars(thread).pop("run", None)  # It refers to the thread.

    thread.run = run
