"""Looking now and then at the training thread's stack, to name the modules and lines that take the time."""

import functools
import math
import sys
import threading
from collections.abc import Callable
from time import perf_counter_ns as now

from .._faults import contained, report
from .._format import BACKWARD, COLLECTIVE, PHASE, READING, SAMPLE, event_head
from .._record.job import Job
from .._record.memory import memory
from .._record.recorder import ThreadState, local, recorder
from .cores import Cores
from .inspection import golden_sequence
from .names import Names
from .nodes import BackwardNodes
from .places import Place, checksum, read_stack

# A sample costs a hundred times what a range does. A short job needs many, and a long one gathers enough at a
# slow pace. Each pair is the seconds between samples, and the seconds of recording until which that holds.
PACE = ((0.025, 1), (0.05, 2.5), (0.1, 600), (0.4, math.inf))
PAUSED_SECONDS = 0.1
SAMPLES_FOR_A_MEMORY_READING = 3
SAMPLES_FOR_A_CORES_READING = 12
# The sampler may be held up by a disk that hangs.
STOP_SECONDS = 30


class Sampler:
    def __init__(self, job: Job, names: Names, nodes: BackwardNodes, chores: Callable[[int], object]) -> None:
        """`chores` is other work for this thread. It is called before each sample, with the time."""
        self.thread = local.thread
        self._job, self._names, self._nodes, self._chores = job, names, nodes, chores
        self._count = 0
        # It is held until the sampler is to stop. No other wait with a timeout costs as little.
        self._stop = threading.Lock()
        self._stop.acquire()
        self._worker = threading.Thread(target=self._run, name="mstx-patch sampler", daemon=True)

    def start(self) -> None:
        self._worker.start()

    def stop(self) -> None:
        if self._worker.is_alive():
            self._stop.release()
            self._worker.join(STOP_SECONDS)

    def _run(self) -> None:
        with contained("sample the stack"):
            cores, previous, sampled = Cores(self._job), now(), 0.0
            # The waits vary, so that the samples cannot fall into step with the job.
            for turn, jitter in enumerate(golden_sequence()):
                if turn % SAMPLES_FOR_A_CORES_READING == 0:
                    cores.read(self.thread)
                wait = (
                    next(each for each, until in PACE if sampled < until) if recorder.on else PAUSED_SECONDS
                )
                if self._stop.acquire(timeout=wait * (0.5 + jitter)):
                    break
                moment = now()
                if recorder.on:
                    sampled += wait
                    try:
                        self._sample(self.thread, moment, moment - previous)
                    except Exception as error:
                        report("take one of its samples", error)
                self._chores(moment)
                previous = moment
            cores.read(self.thread)

    def _sample(self, thread: ThreadState, moment: int, weight: int) -> None:
        """A sample stands for the time since the last."""
        frames, phase, ranges = sys._current_frames(), None, thread.stack.copy()
        for _, label, _, _ in ranges:
            if label.category in (PHASE, COLLECTIVE):
                phase = label.message
        backward = phase == BACKWARD and thread.syncing_since is None
        stack = read_stack(frames.get(thread.ident), self._names, backward=backward)
        if backward:
            engine = self._nodes.thread
            if stack.in_node and engine != thread.ident and engine in frames:
                stack = read_stack(frames[engine], self._names, backward=True)
            place = self._nodes.locate(stack)
        else:
            place = stack.place
        del frames  # It keeps the job's frames, and their tensors, alive.
        if place.line is not None:
            recorder.emit(_head(place), thread.track, moment, weight)
        self._count += 1
        if self._count % SAMPLES_FOR_A_MEMORY_READING == 1:
            memory.sample(phase, thread, ranges)


@functools.lru_cache(maxsize=4096)
def _head(place: Place) -> bytes:
    assert place.line is not None
    args = place.line._asdict() | {"checksum": checksum(*place.line[:2])}
    return event_head("M", SAMPLE, READING, args=args | {"module": place.module and place.module._asdict()})
