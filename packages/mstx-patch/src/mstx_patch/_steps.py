"""Where steps begin and end, and whether recording is on."""

import os
import weakref
from time import perf_counter_ns as now
from typing import Any

from ._format import CONTROL, DEFAULT_DOMAIN, PAUSED, PHASE, STEP, event_head, step_track
from ._options import Options
from ._recorder import recorder
from ._sinks import Profiler, Started

_STEP_HEAD = event_head("X", STEP, PHASE) + ',"args":{"step":%d}'
_PAUSED_HEAD = event_head("X", PAUSED, CONTROL)


class Cadence:
    """Tells which optimizer call ends an iteration, when a job has several optimizers.

    The newest optimizer does. If it falls idle, another takes over on its second call within one step.
    """

    def __init__(self) -> None:
        self._seen: dict[int, weakref.ref[Any]] = {}
        self._last: int | None = None
        self._called: set[int] = set()
        self._has_loader = False
        self._new_iteration = True

    def fetched(self) -> None:
        self._has_loader = self._new_iteration = True

    def computed_gradients(self) -> None:
        # A GAN goes backward twice for each batch, so batches are the better sign where there are any.
        self._new_iteration |= not self._has_loader

    def ends_step(self, optimizer: object) -> bool:
        key = id(optimizer)
        if key in self._seen:
            ends = key == self._last or key in self._called
        else:
            self._seen[key] = weakref.ref(optimizer, lambda _: self._seen.pop(key, None))
            self._last = key
            ends = self._new_iteration
        if ends:
            self._last = key
            self._called.clear()
            self._new_iteration = False
        else:
            self._called.add(key)
        return ends


class Steps:
    """A step runs from the end of one weight update to the end of the next. The first, from any work."""

    def __init__(self, options: Options) -> None:
        self.cadence = Cadence()
        self._options = options
        self._switched_on = not options.paused
        self._paused_at: int | None = None
        self._track = step_track(os.getpid())
        self._index = 0
        self._working = False
        # None while the step is not being recorded from its start to its end.
        self._start: int | None = None
        self._started: Started = []
        self._update()

    def work_began(self) -> None:
        if not self._working:
            self._begin()

    def optimizer_returned(self, optimizer: object) -> None:
        if not self.cadence.ends_step(optimizer):
            return
        start, end = self._start, now()
        self._end()
        if start is not None:
            recorder.emit(_STEP_HEAD % self._index, self._track, start, end - start)
            # Only an instant: as a range it would cut across the profiler's own, and corrupt their tree.
            recorder.sinks.profiler.mark(STEP, None, DEFAULT_DOMAIN)
        self._index += 1
        self._update()
        self._begin(end)

    def toggle(self) -> None:
        self._switched_on = not self._switched_on
        self._update()

    def close(self) -> None:
        """The step under way ends in the tools that were told of it. The file gets whole steps only."""
        self._switched_on = False
        self._update()
        self._end()

    def _end(self) -> None:
        started, self._started, self._start = self._started, [], None
        recorder.sinks.end(started, DEFAULT_DOMAIN)

    def forget_parent(self) -> None:
        self._track = step_track(os.getpid())
        self._working, self._start, self._started, self._paused_at = False, None, [], None

    def _begin(self, start: int | None = None) -> None:
        self._working = True
        if recorder.on:
            if recorder.sinks.attached:
                self._started = recorder.sinks.start(STEP, None, DEFAULT_DOMAIN, without=Profiler)
            self._start = start or now()

    def _update(self) -> None:
        first, stop = self._options.first_step, self._options.stop_step
        on = self._switched_on and self._index >= first and (stop is None or self._index < stop)
        if recorder.on and not on:
            self._start, self._paused_at = None, now()
        elif on and self._paused_at is not None:
            recorder.emit(_PAUSED_HEAD, self._track, self._paused_at, now() - self._paused_at)
            self._paused_at = None
        recorder.on = on
