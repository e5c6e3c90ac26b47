"""A range around a block. This is the hot path: see `recorder`.

Users get hold of these from `annotate`, so every attribute has a private name.
"""

from time import perf_counter_ns as now
from typing import Any

from torch.autograd import profiler

from .dynamo import never_compiled
from .interrupts import RaiseWhenDropped, raise_later, reaches_its_try
from .recorder import Label, ThreadState, all_threads, local, recorder


class Span:
    """A context manager that records a range. One instance may be open many times, on many threads."""

    # There is no __init__, so that `annotate` can make one without a Python call.
    __slots__ = ("_entered", "_label", "_stream")
    _entered: bool
    _label: Label | None
    _stream: Any

    @never_compiled
    def __enter__(self) -> None:
        if not recorder.on:
            return
        label = self._label
        if label is None and (label := self._late_label()) is None:
            return
        started = None
        if (recorder.sinks.attached or profiler._is_profiler_enabled) and label.for_tools:
            started = recorder.sinks.start(label.message, self._stream, label.domain)
        self._entered = True
        try:
            local.thread.stack.append((self, label, now(), started))
        except BaseException:  # A signal handler's, so no __exit__ will follow.
            self._finish_on(local.thread)
            raise

    @never_compiled
    @reaches_its_try
    def __exit__(self, kind: object, error: object, traceback: object) -> RaiseWhenDropped | None:
        try:
            if not self._entered:
                return None
            end = now()  # First, so that no call comes between recording the range and closing it.
            thread = local.thread
            stack = thread.stack
            if stack:
                span, label, start, started = stack[-1]
                if span is self and started is None:
                    # Recorder.finish and Recorder.emit for the usual case, without their calls.
                    events = recorder.events
                    events += (label.head, thread.track, start, end - start)
                    stack.pop()
                    if len(events) > recorder.limit:
                        recorder.when_full()
                    return None
            if not self._finish_on(thread) and self._may_change_thread():
                any(self._finish_on(other) for other in all_threads())
        except BaseException as interrupt:  # A signal handler's. The range may still be open.
            self._finish_on(local.thread)
            if kind is GeneratorExit:  # Python ignores what a generator raises as it is freed.
                return raise_later(interrupt)
            raise
        return None

    def _finish_on(self, thread: ThreadState) -> bool:
        stack = thread.stack
        for later, entry in enumerate(reversed(stack.copy())):
            span, label, start, started = entry
            if span is self:
                try:
                    stack.remove(entry)
                except ValueError:  # Another thread has just finished it.
                    return True
                recorder.finish(label, thread.track, start, started, nested=not later)
                return True
        return False

    def _late_label(self) -> Label | None:
        return None

    def _may_change_thread(self) -> bool:
        return False


def span_of(label: Label) -> Span:
    span = Span()
    span._label, span._stream, span._entered = label, None, False
    return span
