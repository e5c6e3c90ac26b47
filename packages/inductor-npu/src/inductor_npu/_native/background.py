"""Compiling on threads that a process never waits for at exit, as it would for an executor's."""

import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

_Result = TypeVar("_Result")


class _Pool:
    def __init__(self) -> None:
        self.jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self.unfinished: set[Future[Any]] = set()
        self.threads = 0

    def work(self) -> None:
        while True:
            self.jobs.get()()


_pool = _Pool()


def _forget_parents_threads() -> None:
    global _pool
    _pool = _Pool()


os.register_at_fork(after_in_child=_forget_parents_threads)


def submit(function: Callable[..., _Result], *args: Any, urgent: bool = False) -> Future[_Result]:
    """Only work that somebody waits for is `urgent`, and gets more than one thread."""
    future: Future[_Result] = Future()
    pool = _pool

    def job() -> None:
        try:
            future.set_result(function(*args))
        except Exception as error:
            future.set_exception(error)
        pool.unfinished.discard(future)

    pool.unfinished.add(future)
    pool.jobs.put(job)
    if pool.threads < (min(os.cpu_count() or 1, 8) if urgent else 1):
        pool.threads += 1
        threading.Thread(target=pool.work, name="inductor-npu compiler", daemon=True).start()
    return future


def is_idle() -> bool:
    return not _pool.unfinished


def result(future: Future[_Result], function: Callable[..., _Result], *args: Any) -> _Result:
    """Waits for all jobs, so that the machine is quiet. A job that a fork left behind is done again."""
    for each in list(_pool.unfinished):
        each.exception()
    return future.result() if future.done() else function(*args)
