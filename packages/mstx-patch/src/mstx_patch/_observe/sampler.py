"""Looking now and then at the training thread's stack, to name the lines that run in no phase."""

import functools
import os
import queue
import site
import sys
import sysconfig
import threading
from time import perf_counter_ns as now
from types import FrameType

import torch

from .._faults import contained
from .._format import CLOSURE, COLLECTIVE, PHASE, READING, SAMPLE, event_head
from .._record.job import Job
from .._record.memory import memory
from .._record.recorder import ThreadState, local, recorder
from .groups import CLOSURES, FORWARDS

# A long job needs fewer samples a second than a short one.
SHORTEST_SECONDS = 0.04
LONGEST_SECONDS = 0.2
SAMPLES_BEFORE_SLOWING = 100
# Its multiples never repeat, so the samples cannot fall into step with the job.
_GOLDEN_RATIO = (1 + 5**0.5) / 2

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_RUNS_A_MODEL = {_TORCH + "nn/modules/module.py": "_call_impl", _TORCH + "_dynamo/eval_frame.py": None}
_LIBRARIES = (
    _OURS,
    _TORCH,
    "<frozen",
    *(os.path.join(path, "") for path in (sysconfig.get_path("stdlib"), site.getusersitepackages())),
    *(os.path.join(path, "") for path in site.getsitepackages()),
)


class Sampler:
    def __init__(self, job: Job) -> None:
        self.thread = local.thread
        self._job = job
        self._stop: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._worker = threading.Thread(target=self._run, name="mstx-patch sampler", daemon=True)

    def start(self) -> None:
        self._worker.start()

    def stop(self) -> None:
        if self._worker.is_alive():
            self._stop.put(None)
            self._worker.join()

    def _run(self) -> None:
        began = previous = now()
        jitter = 0.0
        with contained("sample the stack"):
            while True:
                usual = min(
                    max((previous - began) / 1e9 / SAMPLES_BEFORE_SLOWING, SHORTEST_SECONDS), LONGEST_SECONDS
                )
                jitter = (jitter + _GOLDEN_RATIO) % 1
                try:
                    return self._stop.get(timeout=usual * (0.5 + jitter))
                except queue.Empty:
                    moment = now()
                if recorder.on:
                    self._sample(self.thread, moment, moment - previous)
                previous = moment

    def _sample(self, thread: ThreadState, moment: int, weight: int) -> None:
        phase = None
        for _, label, _, _ in thread.stack.copy():
            if label.category in (PHASE, COLLECTIVE):
                phase = label.message
        # A derived forward pass has no range, but is a phase all the same.
        derived = self._job.forward != "measured"
        if phase in (None, CLOSURE) and not (derived and thread.inside & (FORWARDS | CLOSURES)):
            frame = sys._current_frames().get(thread.ident)
            if frame is not None and (head := _describe(frame, unless_in_model=derived)):
                recorder.emit(head, thread.track, moment, weight)
        memory.sample(phase, thread.track, moment)


def _describe(innermost: FrameType, *, unless_in_model: bool) -> bytes | None:
    """The innermost line of the user's own, and the library function that it has led to."""
    users = library = None
    frame: FrameType | None = innermost
    while frame is not None:
        code = frame.f_code
        file = code.co_filename
        if unless_in_model and _RUNS_A_MODEL.get(file, "") in (code.co_name, None):
            return None
        if users is None and not file.startswith(_LIBRARIES):
            users = frame
        elif users is None and library is None and not file.startswith(_OURS):
            library = frame
        frame = frame.f_back
    if (named := users or library) is None:
        return None
    within = (
        None if library in (None, named) else f"{library.f_globals.get('__name__')}.{library.f_code.co_name}"
    )
    return _head(named.f_code.co_filename, named.f_lineno, named.f_code.co_name, within)


@functools.lru_cache(maxsize=1024)
def _head(file: str, line: int, function: str, within: str | None) -> bytes:
    place = {"file": file, "line": line or 0, "function": function, "within": within}
    return event_head("M", SAMPLE, READING, args=place)
