"""Timing the garbage collector's pauses."""

from threading import get_native_id
from time import perf_counter_ns as now

from .._format import DEFAULT_DOMAIN, GC, GC_HEAD, event_track
from .._record.dynamo import never_compiled
from .._record.interrupts import RaiseWhenDropped, reaches_its_try, settle
from .._record.recorder import recorder
from .._record.sinks import DeviceWait, Started


class GarbageCollection:
    """For `gc.callbacks`. Collections never overlap, so one start time serves all threads."""

    def __init__(self) -> None:
        self._start: int | None = None
        self._started: Started = []
        self._interrupts: list[RaiseWhenDropped | None] = []

    @never_compiled
    @reaches_its_try
    def __call__(self, event: str, details: dict[str, int]) -> RaiseWhenDropped | None:
        # All of it is within the `try`, since Python 3.10 also runs signal handlers at a branch.
        try:
            if event == "start":
                self._begin(details["generation"])
                return None
            self._end()
            return self._interrupts.pop() if self._interrupts else None
        except BaseException as error:  # The collector would swallow it.
            self._end()
            self._interrupts.append(settle("time a garbage collection", error))
            # It is held until the collection has ended, or one of its finalizers would swallow it.
            return self._interrupts.pop() if event == "stop" else None

    def _begin(self, generation: int) -> None:
        # Young collections are too many and too brief for the other tools' timelines.
        if recorder.on and generation == 2:
            self._started = recorder.sinks.start(GC, None, DEFAULT_DOMAIN, without=DeviceWait)
        self._start = now() if recorder.on else None

    def _end(self) -> None:
        start, started, self._start, self._started = self._start, self._started, None, []
        if started:
            recorder.sinks.end(started, DEFAULT_DOMAIN)
        if start is not None:
            # Not from `local`: a collection may interrupt the making of a thread's state.
            recorder.emit(GC_HEAD, event_track(get_native_id()), start, now() - start)
