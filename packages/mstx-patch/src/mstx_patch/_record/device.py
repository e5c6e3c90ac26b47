"""How far the device is behind the host, from events that are read once the device has passed them."""

from time import perf_counter_ns as now
from typing import Any

from .._faults import report
from .._format import DEVICE_STEP, READING, event_head
from .dynamo import never_compiled
from .recorder import ThreadState, local, recorder
from .sinks import is_capturing

MAX_MARKS_IN_A_STEP = 512

# The host's time and an event. The first of a step is on an idle stream, and ties the two clocks together.
Marks = list[tuple[int, Any]]


class DeviceClock:
    def __init__(self) -> None:
        # The thread whose current step is timed, if one is.
        self.timing: ThreadState | None = None
        self._device: Any = None
        self._marks: Marks = []

    def begin_step(self, device: Any, idle_stream: Any) -> None:
        self._device, self._marks = device, []
        self._record(idle_stream)
        self.timing, recorder.routine = local.thread, None
        self.mark()

    @never_compiled
    def mark(self) -> None:
        """At either end of a phase."""
        if self.timing is not local.thread:
            return
        try:
            # An event that is recorded into a graph has no time.
            if len(self._marks) >= MAX_MARKS_IN_A_STEP or is_capturing(self._device):
                self.timing = None
            else:
                self._record(self._device.current_stream())
        except Exception as error:
            report("time the device", error)
            self.timing = None

    def end_step(self) -> Marks:
        """Gives no marks if the step was not timed from its start to its end."""
        self.mark()
        whole, self.timing = self.timing is local.thread, None
        marks, self._marks = self._marks, []
        return marks if whole else []

    def _record(self, stream: Any) -> None:
        event = self._device.Event(enable_timing=True)
        event.record(stream)
        self._marks.append((now(), event))


def write_if_done(marks: Marks) -> bool:
    """It never waits for the device."""
    if not all(event.query() for _, event in reversed(marks)):
        return False
    (origin, anchor), *rest = marks
    start = rest[0][0]
    lags = [
        [moment - start, max(round(anchor.elapsed_time(event) * 1e6) - (moment - origin), 0)]
        for moment, event in rest
    ]
    head = event_head("M", DEVICE_STEP, READING, args={"marks": lags})
    recorder.emit(head, local.thread.track, start, rest[-1][0] - start)
    return True


device_clock = DeviceClock()
