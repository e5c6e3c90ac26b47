"""Reading the process's memory, and the device's, into counter events."""

import os
import re
from collections import deque
from os import pread
from time import perf_counter_ns as now
from typing import Any

from .._faults import ignoring_os_errors, report
from .._format import MEMORY, PEAK_MEMORY, READING, event_head
from .dynamo import never_compiled
from .recorder import ThreadState, local, recorder
from .sinks import accelerator_in_use

# Reading at both ends of every phase would cost a short step too much, so only some steps get that.
FIRST_DETAILED_STEPS = 3
DETAIL_EVERY_NS = 2_000_000_000
LONG_STEP_NS = 200_000_000
READINGS_IN_DETAIL = 32
# No phase that takes much memory can begin and end within this time.
PROMPT_READING_NS = 1_000_000

_HOST = b',"args":{"host":%d}'
_BOTH = b',"args":{"host":%d,"device":%d}'
_STEP_HOST, _STEP_BOTH = (event_head("C", MEMORY, READING) + args for args in (_HOST, _BOTH))
_PEAK_HOST, _PEAK_BOTH = (event_head("C", PEAK_MEMORY, READING) + args for args in (_HOST, _BOTH))
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_HIGH_WATER = re.compile(rb"VmHWM:\s*(\d+)")


class StepReading:
    """Stands in for the text of a `memory` event. The writer's thread parses and formats it later, which
    costs less there than at the end of a step, when the processor's caches are cold."""

    __slots__ = ("device", "statm")
    statm: bytes
    device: int | None

    def __bytes__(self) -> bytes:
        host = _resident(self.statm)
        return _STEP_HOST % host if self.device is None else _STEP_BOTH % (host, self.device)


def _resident(statm: bytes) -> int:
    return int(statm.split()[1]) * _PAGE_BYTES


class Memory:
    """Resident bytes on the host, and bytes in tensors on the device.

    A peak between two readings shows in the high-water marks, if it is the highest so far. They are never
    reset, because the job may be reading them too.
    """

    def __init__(self) -> None:
        # The number of readings that are still to be taken, one at each start or end of a phase.
        self.wanted = 0
        self._statm: int | None = None
        self._status: int | None = None
        self._device: Any = None
        self._marks = (0, 0)
        self._steps = 0
        self._next_detail = 0
        self._sampled: dict[str | None, int] = {}

    def open(self) -> None:
        self.close()
        self._steps, self._next_detail, self._sampled = 0, 0, {}
        with ignoring_os_errors():  # Only Linux has them.
            self._status = os.open("/proc/self/status", os.O_RDONLY)
            self._statm = os.open("/proc/self/statm", os.O_RDONLY)

    def close(self) -> None:
        files, self._statm, self._status = (self._statm, self._status), None, None
        self.wanted, self._device = 0, None
        for file in filter(None, files):
            with ignoring_os_errors():
                os.close(file)

    def step_ended(self, track: bytes, moment: int, duration: int) -> None:
        if self._statm is None:
            return
        reading = StepReading()
        try:
            reading.statm = pread(self._statm, 64, 0)
            reading.device = None if self._device is None else self._on_device()[0]
        except Exception as error:
            self._give_up(error)
            return
        recorder.events += (reading, track, moment, 0)
        self.wanted = 0
        if moment > self._next_detail or duration > LONG_STEP_NS:
            self._steps += 1
            self._next_detail = moment + DETAIL_EVERY_NS * (self._steps >= FIRST_DETAILED_STEPS)
            self.look_closely()

    def look_closely(self, *_: object) -> None:
        """Take readings at both ends of the next few phases."""
        if self._statm is None or not recorder.on:
            return
        try:
            if self._device is None and hasattr(
                device := accelerator_in_use(), "memory_stats_as_nested_dict"
            ):
                self._device = device
            if not self.wanted:
                self._marks = self._host_mark(), self._on_device()[1]
            self.wanted, recorder.routine = READINGS_IN_DETAIL, None
        except Exception as error:
            self._give_up(error)

    @never_compiled
    def read_peak(self) -> None:
        """Record the most that is known to have been in use since the last reading."""
        self.wanted = max(self.wanted - 1, 0)
        if not recorder.on:
            return
        try:
            host, host_mark, (device, device_mark) = self._resident(), self._host_mark(), self._on_device()
        except Exception as error:
            self._give_up(error)
            return
        host = max(host, host_mark * (host_mark > self._marks[0]))
        device = max(device, device_mark * (device_mark > self._marks[1]))
        self._marks = host_mark, device_mark
        head = _PEAK_HOST % host if self._device is None else _PEAK_BOTH % (host, device)
        recorder.emit(head, local.thread.track, now(), 0)

    def sample(self, phase: str | None, thread: ThreadState, ranges: deque[Any]) -> None:
        """From another thread, while `thread` has these ranges open. Only a new high is worth an event."""
        if self._statm is None:
            return
        moment, host = now(), self._resident()
        # The job runs on during the reading, which must not be charged to a phase that it has left.
        is_timely = thread.stack == ranges and (phase is not None or now() - moment < PROMPT_READING_NS)
        if is_timely and host > self._sampled.get(phase, 0):
            self._sampled[phase] = host
            recorder.emit(_PEAK_HOST % host, thread.track, moment, 0)

    def _resident(self) -> int:
        assert self._statm is not None
        return _resident(pread(self._statm, 64, 0))

    def _host_mark(self) -> int:
        # Not getrusage, whose mark starts at that of the process which launched this one.
        assert self._status is not None
        found = _HIGH_WATER.search(pread(self._status, 4096, 0))
        return int(found[1]) * 1024 if found else 0

    def _on_device(self) -> tuple[int, int]:
        # memory_allocated() would flatten and sort all of the allocator's figures.
        figures = self._device and self._device.memory_stats_as_nested_dict()
        if not figures:
            return 0, 0
        allocated = figures["allocated_bytes"]["all"]
        return allocated["current"], allocated["peak"]

    def _give_up(self, error: Exception) -> None:
        report("read the memory in use, and has stopped trying", error)
        self.close()


memory = Memory()
