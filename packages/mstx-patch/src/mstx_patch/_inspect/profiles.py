"""Running torch's profiler, or torch_npu's, for a few steps when `mstx-patch profile` asks for it."""

import os
import sys
import threading
from time import perf_counter_ns as now
from typing import Any

import torch

from .._faults import is_from_signal_handler
from .._record.job import Job
from .._record.recorder import recorder
from .._record.sinks import accelerator_in_use
from .._requests import Request, read_request
from .inspection import NEVER, Inspection, Turn, note_examined


class Profiles(Inspection):
    action = "record a profile"
    due = NEVER

    def __init__(self, directory: str, job: Job) -> None:
        self._directory = directory
        self._job = job
        self._asked: Request | None = None
        self._running: _Run | None = None

    def look_for_request(self) -> bool:
        """For the sampler. Gives whether there is a new one."""
        request = read_request(self._directory)
        answered = (self._job.profile or {}).get("id")
        if request is None or request.id == answered or self.due != NEVER or not request.is_for(self._job):
            return False
        self._asked, self.due = request, 0
        self._job.profile = {"id": request.id, "state": "waiting"}
        return True

    def between_steps(self, turn: Turn) -> None:
        if (run := self._running) is not None:
            run.steps += 1
            # A profiler must be stopped by the thread that started it, and a server has several.
            if run.steps >= run.request.steps and run.thread == threading.get_ident():
                self.stop()
        elif (request := self._asked) is not None:
            self._asked = None
            try:
                self._running = _Run(request, self._directory, self._job)
                self._job.profile = {"id": request.id, "state": "running"}
            except Exception as error:
                self._failed(request, error)

    def stop(self) -> None:
        run, self._running = self._running, None
        if run is None:
            return
        try:
            run.finish()
            self._job.profile = {"id": run.request.id, "state": "done", "steps": run.steps, "path": run.path}
        except Exception as error:
            self._failed(run.request, error)
        finally:
            self.due = NEVER
            note_examined(run.start, now())

    def _failed(self, request: Request, error: Exception) -> None:
        self._job.profile, self.due = {"id": request.id, "state": "failed", "error": str(error)[:500]}, NEVER
        if is_from_signal_handler(error):
            raise error


class _Run:
    def __init__(self, request: Request, directory: str, job: Job) -> None:
        if recorder.sinks.profiler.is_prepared or torch.autograd._profiler_enabled():
            raise RuntimeError("the job is running a profiler of its own")
        self.request, self.steps, self.thread, self.start = request, 0, threading.get_ident(), now()
        self._on_npu = getattr(accelerator_in_use(), "__name__", None) == "torch_npu.npu"
        # Relative to the folder of traces, which may have another path where the command runs.
        self.path = os.path.join("profiles", request.id, f"rank{job.rank}" + ".json" * (not self._on_npu))
        self._output = os.path.join(directory, self.path)
        os.makedirs(os.path.dirname(self._output), exist_ok=True)
        if self._on_npu:
            npu = sys.modules["torch_npu"].profiler
            # Its analysis takes minutes, which the job must not wait for.
            keep = npu.tensorboard_trace_handler(self._output, analyse_flag=False)
            self._profiler: Any = npu.profile(on_trace_ready=keep, record_shapes=True)
        else:
            self._profiler = torch.autograd.profiler.profile(
                use_kineto=True,
                use_device=job.device if job.device in ("cuda", "xpu") else None,
                record_shapes=True,
            )
        self._profiler.__enter__()

    def finish(self) -> None:
        self._profiler.__exit__(None, None, None)
        if not self._on_npu:
            self._profiler.export_chrome_trace(self._output)
        if not os.path.exists(self._output):
            raise RuntimeError(f"the profiler did not write {self._output}")
