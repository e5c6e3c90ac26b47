"""Where steps begin and end, and whether recording is on."""

import os
from time import perf_counter_ns as now

from torch.autograd import profiler

from .._format import CONTROL, DEFAULT_DOMAIN, PAUSED, PHASE, STEP, event_head, event_track, step_tid
from .._inspect.inspection import Turn
from .._inspect.inspector import Inspector
from .._options import Options
from .._record.device import device_clock
from .._record.memory import memory
from .._record.recorder import ThreadState, recorder
from .._record.sinks import Profiler, Started

_UPDATE_HEAD = event_head("X", STEP, PHASE) + b',"args":{"step":%d}'
_CALL_HEAD = event_head("X", STEP, PHASE) + b',"args":{"step":%d,"call":true}'
_PAUSED_HEAD = event_head("X", PAUSED, CONTROL)


class Steps:
    """A step runs from the end of one weight update to the end of the next. The first, from any work.

    Until the job has an optimizer, calls of its model take the place of updates.
    """

    def __init__(self, options: Options, inspector: Inspector) -> None:
        self.inspector = inspector
        self.by_calls = True
        self.begun = False
        self._head = _CALL_HEAD
        self._options = options
        self._edges = (options.first_step, options.stop_step)
        self._switched_on = not options.paused
        self._was_on = False
        self._paused_at: int | None = None
        self._track = event_track(step_tid(os.getpid()))
        self._index = 0
        # None while the step is not being recorded from its start to its end.
        self._start: int | None = None
        self._started: Started = []
        self._update()

    def begin(self) -> None:
        """The job has started its work."""
        if self.begun:
            return
        self.begun = True
        memory.look_closely()
        self._open(start := now())
        self.inspector.start(Turn(start, self._index, recorder.on, not self.by_calls))

    def count_updates(self) -> None:
        """The job has an optimizer. Calls that were taken for steps do not shift the numbers of its own."""
        if not self.by_calls:
            return
        self.by_calls, self._head = False, _UPDATE_HEAD
        self.inspector.start_again()
        if self._index:
            self._end_in_tools()
            self._index, self._start, self.begun = 0, None, False
            self._update()
        elif self.begun:
            self.inspector.start(Turn(now(), 0, recorder.on, trains=True))

    def end(self, routine: ThreadState | None = None) -> None:
        """`routine` is this thread if the next step needs nothing but its ranges. See `Recorder.routine`."""
        recorder.routine = routine
        start, end = self._start, now()
        if self._started:
            self._end_in_tools()
        if start is not None and start <= end:  # A server's threads may overtake one another.
            memory.step_ended(self._track, end, end - start)
            events = recorder.events
            events += (self._head % self._index, self._track, start, end - start)
            if len(events) > recorder.limit:
                recorder.when_full()
            if profiler._is_profiler_enabled or recorder.sinks.profiler.on_npu:
                # Only an instant: as a range it would cut across the profiler's own, and corrupt their tree.
                recorder.sinks.profiler.mark(STEP, None, DEFAULT_DOMAIN)
        if routine is None:
            self.inspector.follow_this_thread()
        self._index += 1
        if self._index in self._edges:
            self._update()
        if recorder.on and not recorder.sinks.attached:  # `_open` for the usual case, without its call.
            self._start = end
        else:
            self._open(end)
        if end >= self.inspector.due:
            self.inspector.between_steps(Turn(end, self._index, recorder.on, not self.by_calls))

    def toggle(self) -> None:
        self._switched_on = not self._switched_on
        self._update()

    def why_never_on(self) -> str | None:
        if self._was_on:
            return None
        if self._index < (first := self._options.first_step):
            return f"the job took {self._index} steps, and recording was to start at step {first}"
        return "it started paused, and no signal switched it on"

    def close(self) -> None:
        """The step under way ends in the tools that were told of it. The file gets whole steps only."""
        self.inspector.close()
        self._switched_on, recorder.routine = False, None
        self._update()
        self._end_in_tools()

    def forget_parent(self) -> None:
        self._track = event_track(step_tid(os.getpid()))
        self.begun, self._start, self._started, self._paused_at = False, None, [], None
        recorder.routine = device_clock.timing = None
        self.inspector.forget_parent()

    def _end_in_tools(self) -> None:
        started, self._started = self._started, []
        recorder.sinks.end(started, DEFAULT_DOMAIN)

    def _open(self, start: int) -> None:
        if recorder.on and recorder.sinks.attached:
            self._started = recorder.sinks.start(STEP, None, DEFAULT_DOMAIN, without=Profiler)
        self._start = start if recorder.on else None

    def _update(self) -> None:
        first, stop = self._edges
        on = self._switched_on and self._index >= first and (stop is None or self._index < stop)
        if recorder.on and not on:
            self._start, self._paused_at = None, now()
        elif on and self._paused_at is not None:
            recorder.emit(_PAUSED_HEAD, self._track, self._paused_at, now() - self._paused_at)
            self._paused_at = None
        recorder.on = on
        self._was_on |= on
