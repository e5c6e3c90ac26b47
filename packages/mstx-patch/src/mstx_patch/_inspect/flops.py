"""Counting the floating-point operations of one step.

FlopCounterMode would change the step: under a dispatch mode, operators decompose differently and compiled
functions run uncompiled. So torch's execution trace observer, which only looks on, writes down the shapes of
each operator. The formulas of FlopCounterMode are applied to those afterwards, on the sampler's thread.
"""

import ctypes
import os
import tempfile
import threading
from collections.abc import Callable
from typing import IO

import torch
from torch._C import _profiler

from .._observe.slots import dynamo_has_compiled
from .._record.job import Job
from .formulas import count_flops
from .inspection import NEVER, Inspection, Turn, note_examined

# A step that compiles, evaluates or forks is not a usual one, and the next is tried.
ATTEMPTS = 5
# About 200,000 operators.
MAX_BYTES = 256_000_000
_ERRORS_ONLY = 2


def _quietly(function: Callable[..., object], *args: object) -> object:
    """The observer logs a warning each time that it is added, or switched on or off."""
    level = ctypes.c_int.in_dll(ctypes.CDLL(torch._C.__file__), "FLAGS_caffe2_log_level")
    previous = level.value
    try:
        level.value = max(previous, _ERRORS_ONLY)
        return function(*args)
    finally:
        level.value = previous


class Flops(Inspection):
    action = "count a step's FLOPs"

    def __init__(self, job: Job) -> None:
        self._job = job
        job.flops = None
        self._attempts = self._thread = 0
        self._lock = threading.RLock()
        # The observer's file, from when it is added until it is removed.
        self._file: IO[bytes] | None = None
        self._counting: Turn | None = None
        # The start and the end of a step that was observed whole, until its count is known.
        self._whole: tuple[Turn, int] | None = None

    def between_steps(self, turn: Turn) -> None:
        with self._lock:
            if (began := self._counting) is not None:
                self._disable()
                note_examined(began.moment, turn.moment)
                # Where a server's threads take turns, the operators were those of parts of several steps.
                if self._thread == threading.get_ident():
                    self._whole, self.due = (began, turn.moment), NEVER
            elif self._attempts >= ATTEMPTS:
                self.due = NEVER
            # The first step sets things up, and in generation it reads the prompt.
            elif turn.recorded and turn.step > 0:
                self._attempts += 1
                self._begin(turn)

    def _begin(self, turn: Turn) -> None:
        self._remove()
        # It has no name, so even SIGKILL leaves nothing behind.
        file = tempfile.TemporaryFile()  # noqa: SIM115
        os.write(file.fileno(), b" ")
        added = _quietly(_profiler._add_execution_trace_observer, f"/dev/fd/{file.fileno()}")
        # A process has one observer. If the job has its own, our file has not been opened and emptied.
        if not added or os.fstat(file.fileno()).st_size == 1:
            file.close()
            self.due = NEVER
            return
        self._file, self._counting, self._thread = file, turn, threading.get_ident()
        _quietly(_profiler._enable_execution_trace_observer)

    def _disable(self) -> None:
        if self._counting is not None:
            _quietly(_profiler._disable_execution_trace_observer)
            self._counting = None

    def abandon_step(self) -> None:
        with self._lock:
            self._disable()

    def stop(self) -> None:
        with self._lock:
            self._disable()
            self._remove()

    def attend(self) -> None:
        """For the sampler. It removes the observer later than it is disabled, when no thread is within it."""
        if self._file is None:
            return
        with self._lock:
            if self._counting is None:
                self._remove()
            elif self._file is not None and os.fstat(self._file.fileno()).st_size > MAX_BYTES:
                self._disable()
                self.due = NEVER

    def _remove(self) -> None:
        (file, self._file), (whole, self._whole) = (self._file, None), (self._whole, None)
        if file is None:
            return
        with file:
            _profiler._remove_execution_trace_observer()
            if whole is not None:
                began, end = whole
                self._job.flops = {
                    "count": count_flops(file),
                    "step": began.step,
                    "ts": began.moment / 1e3,
                    "dur": (end - began.moment) / 1e3,
                    "compiled": dynamo_has_compiled(),
                }
