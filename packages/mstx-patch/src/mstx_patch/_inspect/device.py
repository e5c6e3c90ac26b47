"""Choosing the steps that are timed on the device."""

from collections import deque
from typing import Any

from .._record.device import Marks, device_clock, write_if_done
from .._record.job import Job
from .._record.sinks import accelerator_in_use, is_capturing
from .inspection import Inspection, Turn

FIRST_STEPS = 32
WAIT_NS = 250_000_000
MAX_STEPS_UNREAD = 64


class DeviceSteps(Inspection):
    action = "time the device"

    def __init__(self, job: Job) -> None:
        self._job = job
        self._steps = 0
        self._unread: deque[Marks] = deque()
        self._idle_streams: dict[int, Any] = {}

    def between_steps(self, turn: Turn) -> None:
        was_timing = device_clock.timing is not None
        if marks := device_clock.end_step():
            self._unread.append(marks)
        if self._job.device is None and turn.step == 0:
            return  # The first step's end tells where the model is.
        self.due = turn.moment + WAIT_NS
        device: Any = None if self._job.device == "cpu" else accelerator_in_use()
        if not hasattr(device, "Event") or is_capturing(device):
            return
        self._read()
        rests = was_timing and self._steps >= FIRST_STEPS
        if turn.recorded and not rests and len(self._unread) < MAX_STEPS_UNREAD:
            if (index := device.current_device()) not in self._idle_streams:
                self._idle_streams[index] = device.Stream()
            self._steps, self.due = self._steps + 1, 0
            device_clock.begin_step(device, self._idle_streams[index])

    def _read(self) -> None:
        while self._unread and write_if_done(self._unread[0]):
            self._unread.popleft()

    def stop(self) -> None:
        device_clock.timing = None
        try:
            if self._unread and not is_capturing(accelerator_in_use()):
                self._read()
        finally:
            self._unread.clear()
