"""Open ranges, and the buffer that finished ones wait in.

This is the hot path. It takes no lock, because signal handlers and the garbage collector re-enter it,
and relies on single list, deque and dict operations being atomic.
"""

import itertools
import threading
import weakref
from collections import deque
from collections.abc import Callable
from time import perf_counter_ns as now
from typing import Any, NamedTuple

from .._faults import report
from .._format import COLLECTIVE, GRADIENT_SYNC, event_head, event_track
from .dynamo import never_compiled
from .sinks import Sinks, Started

MAX_NAME_LENGTH = 1024
MAX_UNENDED_RANGES = 65536


class Label:
    """A range's name, with its JSON made once."""

    __slots__ = ("category", "domain", "for_tools", "head", "message")

    def __init__(
        self, message: str, domain: str, category: str | None = None, args: dict[str, Any] | None = None
    ) -> None:
        self.message = message[:MAX_NAME_LENGTH]
        self.domain = domain[:MAX_NAME_LENGTH]
        self.category = category or self.domain
        self.for_tools = True
        self.head = event_head("X", self.message, self.category, **({"args": args} if args else {}))


class ThreadState:
    __slots__ = ("__weakref__", "ident", "inside", "native_id", "stack", "syncing_since", "track")

    def __init__(self) -> None:
        self.ident = threading.get_ident()
        self.native_id = threading.get_native_id()
        self.track = event_track(self.native_id)
        # Each open span, with its label, start and tools. A list would reallocate each time it emptied.
        self.stack: deque[tuple[object, Label, int, Started | None]] = deque()
        # The groups of intercepted calls that the thread is inside, as bits.
        self.inside = 0
        # Since when the backward pass that is under way has been waiting for the other ranks.
        self.syncing_since: int | None = None


class _Local(threading.local):
    @never_compiled
    def __init__(self) -> None:
        self.thread = _threads[threading.get_ident()] = ThreadState()


_threads: weakref.WeakValueDictionary[int, ThreadState] = weakref.WeakValueDictionary()
local = _Local()


def all_threads() -> list[ThreadState]:
    return [thread for reference in _threads.valuerefs() if (thread := reference()) is not None]


class _Unended(NamedTuple):
    label: Label
    track: bytes
    start: int
    started: Started | None


class Recorder:
    __slots__ = ("_ids", "_unended", "events", "limit", "on", "routine", "sinks", "when_full")

    def __init__(self) -> None:
        self.on = False
        # The training thread, while its steps need nothing but their ranges. Its probes then skip their
        # callbacks. Whatever needs those, such as an evaluation or a reading of memory, sets this to None,
        # and the end of a step sets it again.
        self.routine: ThreadState | None = None
        self.sinks = Sinks()
        # Four items an event: its head, its track, and its start and duration in nanoseconds.
        self.events: list[Any] = []
        self.limit = 0
        self.when_full: Callable[[], object] = self.events.clear
        self._ids = itertools.count(1)
        self._unended: dict[int, _Unended] = {}

    def emit(self, head: bytes, track: bytes, start: int, duration: int) -> None:
        self.events.extend((head, track, start, duration))
        if len(self.events) > self.limit:
            self.when_full()

    def discard_events(self) -> None:
        """Until a writer takes over."""
        self.limit, self.when_full = 0, self.events.clear
        self.events.clear()

    def start_range(self, label: Label, stream: Any) -> int:
        """Open a range that any thread may end, in any order."""
        if len(self._unended) >= MAX_UNENDED_RANGES:
            report("keep every range open", OverflowError(f"{MAX_UNENDED_RANGES} lack their range_end"))
            for oldest in list(self._unended)[: MAX_UNENDED_RANGES // 2]:
                self.end_range(oldest)
        range_id = next(self._ids)
        started = self.sinks.start(label.message, stream, label.domain)
        self._unended[range_id] = _Unended(label, local.thread.track, now(), started)
        return range_id

    def end_range(self, range_id: int) -> None:
        if unended := self._unended.pop(range_id, None):
            self.finish(*unended, nested=False)

    def finish(
        self, label: Label, track: bytes, start: int, started: Started | None, *, nested: bool
    ) -> None:
        if started:
            self.sinks.end(started, label.domain)
        end = now()
        if nested:
            self.emit(label.head, track, start, end - start)
        else:
            self.emit_pair(label, track, start, end)

    def emit_pair(self, label: Label, track: bytes, start: int, end: int) -> None:
        """Perfetto drops ranges that partly overlap on a thread, but not asynchronous pairs."""
        pair = {"local": hex(next(self._ids))}
        self.emit(event_head("b", label.message, label.category, id2=pair), track, start, end - start)
        self.emit(event_head("e", label.message, label.category, id2=pair), track, end, 0)

    def open_before(self, moment: int) -> list[dict[str, Any]]:
        """The nested ranges that began before `moment` and are still open, each thread's outermost first."""
        found = []
        for thread in all_threads():
            ranges = [(label.category, label.message, start) for _, label, start, _ in thread.stack.copy()]
            if (since := thread.syncing_since) is not None:
                ranges.append((COLLECTIVE, GRADIENT_SYNC, since))
            found += [
                {"cat": category, "name": name, "tid": thread.native_id, "ts": start / 1e3}
                for category, name, start in ranges
                if start < moment
            ]
        return found

    def finish_all(self) -> None:
        for thread in all_threads():
            stack, thread.stack = thread.stack.copy(), deque()
            for _, label, start, started in reversed(stack):
                self.finish(label, thread.track, start, started, nested=True)
        for range_id in list(self._unended):
            self.end_range(range_id)

    def forget_parent(self) -> None:
        """After a fork: what is open is the parent's to finish."""
        self._unended.clear()
        _threads.clear()
        local.__init__()  # type: ignore[misc]


recorder = Recorder()
