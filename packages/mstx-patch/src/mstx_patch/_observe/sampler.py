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
from .._record.memory import memory
from .._record.recorder import ThreadState, local, recorder
from .intercept import is_callback

# A sample costs a hundred times what a range does. So the wait for the next grows after each that finds the
# thread in a phase, and shrinks after each that does not.
SHORTEST_SECONDS = 0.04
LONGEST_SECONDS = 1.0
AFTER_A_PHASE = 1.5
AFTER_NO_PHASE = 0.25
# Its multiples never repeat, so the samples cannot fall into step with the job.
_GOLDEN_RATIO = (1 + 5**0.5) / 2

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_LIBRARIES = (
    _OURS,
    _TORCH,
    "<frozen",
    *(os.path.join(path, "") for path in (sysconfig.get_path("stdlib"), site.getusersitepackages())),
    *(os.path.join(path, "") for path in site.getsitepackages()),
)


class Sampler:
    def __init__(self) -> None:
        self.thread = local.thread
        self._stop: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._worker = threading.Thread(target=self._run, name="mstx-patch sampler", daemon=True)

    def start(self) -> None:
        self._worker.start()

    def stop(self) -> None:
        if self._worker.is_alive():
            self._stop.put(None)
            self._worker.join()

    def _run(self) -> None:
        previous, wait, jitter = now(), SHORTEST_SECONDS, 0.0
        with contained("sample the stack"):
            while True:
                jitter = (jitter + _GOLDEN_RATIO) % 1
                try:
                    return self._stop.get(timeout=wait * (0.5 + jitter))
                except queue.Empty:
                    moment = now()
                found = recorder.on and self._sample(self.thread, moment, moment - previous)
                wait *= AFTER_NO_PHASE if found else AFTER_A_PHASE
                previous, wait = moment, min(max(wait, SHORTEST_SECONDS), LONGEST_SECONDS)

    def _sample(self, thread: ThreadState, moment: int, weight: int) -> bool:
        """Gives whether the thread was in no phase. A sample stands for the time since the last."""
        phase, ranges = None, thread.stack.copy()
        for _, label, _, _ in ranges:
            if label.category in (PHASE, COLLECTIVE):
                phase = label.message
        head = _describe(sys._current_frames().get(thread.ident)) if phase in (None, CLOSURE) else None
        if head is not None:
            recorder.emit(head, thread.track, moment, weight)
        memory.sample(phase, thread, ranges)
        return head is not None


def _describe(frame: FrameType | None) -> bytes | None:
    """The innermost line of the user's own, and the library function that it has led to."""
    users = library = None
    while frame is not None and users is None:
        file = frame.f_code.co_filename
        # Our own work, such as a search of a large heap for the optimizer, is not the fault of their line.
        if not file.startswith(_LIBRARIES) or is_callback(frame):
            users = frame
        elif library is None and not file.startswith(_OURS):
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
