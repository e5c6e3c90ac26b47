"""Compiling in the background."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

from .compiler import stop_compilers

_Result = TypeVar("_Result")

_executors: dict[bool, ThreadPoolExecutor] = {}
_unfinished: set[Future[Any]] = set()
_is_exiting = threading.Event()


def _forget_parents_threads() -> None:
    _executors.clear()
    _unfinished.clear()


def _give_up() -> None:
    _is_exiting.set()
    for executor in _executors.values():
        executor.shutdown(wait=False, cancel_futures=True)
    while _unfinished:
        stop_compilers()
        wait(list(_unfinished), timeout=0.01)


os.register_at_fork(after_in_child=_forget_parents_threads)
# Python joins an executor's threads before `atexit` runs, and no process should wait for a compile.
threading._register_atexit(_give_up)  # type: ignore[attr-defined]


def submit(function: Callable[..., _Result], *args: Any, urgent: bool = False) -> Future[_Result]:
    """Only work that somebody waits for is `urgent`, and gets more than one thread."""
    if urgent not in _executors:
        _executors[urgent] = ThreadPoolExecutor(
            min(os.cpu_count() or 1, 8) if urgent else 1, "inductor-npu compiler"
        )
    if _is_exiting.is_set():
        return Future()  # `result` then does the work
    future = _executors[urgent].submit(function, *args)
    _unfinished.add(future)
    future.add_done_callback(_unfinished.discard)
    return future


def is_waited_for_at_exit() -> bool:
    return _is_exiting.is_set() and bool(_unfinished)


def is_idle() -> bool:
    """Never after the main thread has ended, so that threads which outlive it wait for no compile."""
    return not _unfinished and not _is_exiting.is_set()


def result(future: Future[_Result], function: Callable[..., _Result], *args: Any) -> _Result:
    """Waits for all jobs, so that the machine is quiet. One that a fork or the exit dropped is redone."""
    wait(list(_unfinished))
    return future.result() if future.done() and not _is_exiting.is_set() else function(*args)
