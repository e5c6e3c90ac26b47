"""The job's threads, and ours. The stack of dispatch modes belongs to one thread, so a new one has none."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from ._patches import wrapped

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


def surrounding_new_threads(surrounding: Surrounding) -> AbstractContextManager[None]:
    """Each thread that starts meanwhile runs inside a context of that kind."""

    def start(original: Callable[[threading.Thread], None], thread: threading.Thread) -> None:
        if not isinstance(thread, OwnThread):
            _surround(thread, surrounding)
        original(thread)

    return wrapped(threading.Thread, "start", start)


def _surround(thread: Any, surrounding: Surrounding) -> None:
    body = thread.run

    def run() -> None:
        try:
            with surrounding():
                body()
        finally:
            vars(thread).pop("run", None)  # It refers to the thread.

    thread.run = run
