"""Where steps begin and end, and whether recording is on."""

import os
import weakref
from time import perf_counter_ns as now
from typing import Any

from torch.autograd import profiler

from .._format import CONTROL, DEFAULT_DOMAIN, PAUSED, PHASE, STEP, event_head, event_track, step_tid
from .._options import Options
from .._record.recorder import recorder
from .._record.sinks import Profiler, Started

_STEP_HEAD = event_head("X", STEP, PHASE) + b',"args":{"step":%d}'
_PAUSED_HEAD = event_head("X", PAUSED, CONTROL)


class Steps:
    """A step runs from the end of one weight update to the end of the next. The first, from any work."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._switched_on = not options.paused
        self._paused_at: int | None = None
        self._track = event_track(step_tid(os.getpid()))
        self._index = 0
        self._working = False
        # None while the step is not being recorded from its start to its end.
        self._start: int | None = None
        self._started: Started = []

        # By id, since an optimizer need not be hashable.
        self._optimizers: dict[int, weakref.ref[Any]] = {}
        self._last_optimizer: int | None = None
        self._called: set[int] = set()
        self._has_loader = False
        self._new_iteration = True
        self._update()

    def working(self, _args: object) -> None:
        if not self._working:
            self._begin()

    def fetching(self, _args: object) -> None:
        self._has_loader = self._new_iteration = True
        if not self._working:
            self._begin()

    def going_backward(self) -> None:
        # A GAN goes backward twice for each batch, so batches are the better sign where there are any.
        if not self._has_loader:
            self._new_iteration = True
        if not self._working:
            self._begin()

    def optimizer_returned(self, optimizer: object) -> None:
        if id(optimizer) != self._last_optimizer and not self._takes_over(optimizer):
            return
        self._called.clear()
        self._new_iteration = False
        start, end = self._start, now()
        if self._started:
            self._end_in_tools()
        if start is not None:
            recorder.emit(_STEP_HEAD % self._index, self._track, start, end - start)
            if profiler._is_profiler_enabled:
                # Only an instant: as a range it would cut across the profiler's own, and corrupt their tree.
                recorder.sinks.profiler.mark(STEP, None, DEFAULT_DOMAIN)
        self._index += 1
        if self._index in (self._options.first_step, self._options.stop_step):
            self._update()
        self._begin(end)

    def _takes_over(self, optimizer: object) -> bool:
        """Whether this call ends a step, though another optimizer is expected to.

        Of several optimizers, the newest ends the steps. If it falls idle, one that is called twice does.
        """
        key = id(optimizer)
        if key not in self._optimizers:
            self._optimizers[key] = weakref.ref(optimizer, lambda _: self._optimizers.pop(key, None))
            self._last_optimizer = key
            return self._new_iteration
        if key in self._called:
            self._last_optimizer = key
            return True
        self._called.add(key)
        return False

    def toggle(self) -> None:
        self._switched_on = not self._switched_on
        self._update()

    def close(self) -> None:
        """The step under way ends in the tools that were told of it. The file gets whole steps only."""
        self._switched_on = False
        self._update()
        self._end_in_tools()

    def _end_in_tools(self) -> None:
        started, self._started = self._started, []
        recorder.sinks.end(started, DEFAULT_DOMAIN)

    def forget_parent(self) -> None:
        self._track = event_track(step_tid(os.getpid()))
        self._working, self._start, self._started, self._paused_at = False, None, [], None

    def _begin(self, start: int | None = None) -> None:
        self._working = True
        if recorder.on and recorder.sinks.attached:
            self._started = recorder.sinks.start(STEP, None, DEFAULT_DOMAIN, without=Profiler)
        self._start = (start or now()) if recorder.on else None

    def _update(self) -> None:
        first, stop = self._options.first_step, self._options.stop_step
        on = self._switched_on and self._index >= first and (stop is None or self._index < stop)
        if recorder.on and not on:
            self._start, self._paused_at = None, now()
        elif on and self._paused_at is not None:
            recorder.emit(_PAUSED_HEAD, self._track, self._paused_at, now() - self._paused_at)
            self._paused_at = None
        recorder.on = on
