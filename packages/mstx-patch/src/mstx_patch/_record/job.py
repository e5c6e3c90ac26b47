"""The job that this process is part of."""

import os
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from .. import __version__
from .._format import TRACE_FORMAT, TRACE_VERSION


class Job:
    """What the process has learnt about it so far, for the trace's header and status."""

    def __init__(self, run: str) -> None:
        self.run = run
        self.rank = _number_in_environment("RANK", 0)
        self.world_size = max(_number_in_environment("WORLD_SIZE", 1), self.rank + 1)
        self.device: str | None = None
        self.wants_forward = False
        self.is_evaluating: Callable[[], bool] = bool
        self.why_never_on: str | None = None
        self.threads = 1
        self.raised = False
        self.detects_anomalies = False
        # These two go into the status as they are.
        self.flops: dict[str, Any] | None = None
        self.profile: dict[str, Any] | None = None

    def file_prefix(self) -> str:
        return f"rank{self.rank}-{self.run}"

    def header(self, started: "Start", segment: int, *, forked: bool, sync: bool) -> dict[str, Any]:
        return {
            "format": TRACE_FORMAT,
            "version": TRACE_VERSION,
            "writer": __version__,
            "run": self.run,
            "rank": self.rank,
            "world_size": self.world_size,
            "host": socket.gethostname(),
            "main_tid": threading.main_thread().native_id,
            "started_unix_ns": started.unix_ns,
            "unix_offset_ns": started.unix_offset_ns,
            "segment": segment,
            "forked": forked,
            "sync": sync,
        }


class Start:
    """The moment at which a process began to record."""

    def __init__(self) -> None:
        self.unix_ns = time.time_ns()
        self.unix_offset_ns = self.unix_ns - time.perf_counter_ns()


def _number_in_environment(name: str, default: int) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else default
