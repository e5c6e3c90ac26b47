"""Streaming the recorder's buffer to rotating files."""

import contextlib
import glob
import os
import queue
import threading
import time
from typing import Any

from .._faults import contained, ignoring_os_errors, report
from .._format import (
    EVALUATION,
    EVENT,
    GC_HEAD,
    HEADER,
    SEPARATOR,
    STATUS,
    encode,
    metadata,
    step_tid,
)
from .._options import Options
from .job import Job, Start
from .recorder import recorder

FLUSH_SECONDS = 1.0
ITEMS_PER_EVENT = 4
WAKE_AT_EVENTS = 1024
# The writer has to win the GIL back after each system call. Past this backlog, new events make way for it.
YIELD_AT_EVENTS = 32_000
YIELD_SECONDS = 1e-4
# Past this the disk is not keeping up, and events are dropped rather than hold up the job or fill its memory.
MAX_BUFFERED_EVENTS = 64_000
SEGMENTS_KEPT = 8
MAX_SEGMENT_BYTES = 32_000_000
# A range open for this long is named in the file, so that a job which hangs and is killed says where.
LONG_OPEN_NS = 1_000_000_000
MAX_OPEN_NAMED = 16
CLOSE_TIMEOUT_SECONDS = 30

_END = b"\n]\n"


class TraceWriter:
    """One process's trace files.

    A forked process writes each event at once, since it may leave by `os._exit`. Any other has a thread
    for it. A `lazy` writer makes no file for garbage collection alone, so idle helper processes leave none.
    """

    def __init__(self, directory: str, options: Options, job: Job, *, forked: bool, lazy: bool) -> None:
        self._directory = directory
        self._options = options
        self._job = job
        self._forked = forked
        self._lazy = lazy
        self._pid = os.getpid()
        self._start = Start()
        self._segment_bytes = min(options.max_bytes // SEGMENTS_KEPT, MAX_SEGMENT_BYTES)

        self._file: int | None = None
        self._file_place = (job.rank, job.world_size)
        self._segments = 0
        self._room = 0
        self._named_threads: set[int | None] = set()
        self._written_status: dict[str, Any] = {}
        self._dropped = 0
        self._closed_at: float | None = None

        self._flushing = threading.Lock()
        # SimpleQueue.put is the one way to wake a thread that is safe in a signal handler or the collector.
        self._wake: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._flush_until_closed, name="mstx-patch", daemon=True)

    def start(self) -> None:
        if self._forked:
            recorder.limit, recorder.when_full = 0, self._flush
        else:
            self._thread.start()
            recorder.limit, recorder.when_full = WAKE_AT_EVENTS * ITEMS_PER_EVENT, self._buffer_filled

    def close(self) -> None:
        if self._thread.is_alive():
            self._wake.put(False)
            self._thread.join(CLOSE_TIMEOUT_SECONDS)
        else:
            self._finish()

    def abandon(self) -> None:
        """After a fork: the file is the parent's."""
        file, self._file = self._file, None
        if file is not None:
            with ignoring_os_errors():
                os.close(file)

    def _buffer_filled(self) -> None:
        recorder.limit = YIELD_AT_EVENTS * ITEMS_PER_EVENT
        if self._wake.empty():
            self._wake.put(True)
        waiting = len(recorder.events) // ITEMS_PER_EVENT
        if waiting > MAX_BUFFERED_EVENTS:
            del recorder.events[-ITEMS_PER_EVENT:]
            self._dropped += 1
        elif waiting > YIELD_AT_EVENTS:
            time.sleep(YIELD_SECONDS)

    def _flush_until_closed(self) -> None:
        running = True
        while running:
            with contextlib.suppress(queue.Empty):
                running = self._wake.get(timeout=FLUSH_SECONDS)
            if running:
                self._flush()
                recorder.limit = WAKE_AT_EVENTS * ITEMS_PER_EVENT
        self._finish()

    def _finish(self) -> None:
        self._closed_at = time.perf_counter_ns() / 1e3
        self._flush()
        with contained(f"finish the trace in {self._directory}"):
            self._end_segment()

    def _flush(self) -> None:
        # In a new child, a collection may get here before the fork has been dealt with.
        if os.getpid() != self._pid or not self._flushing.acquire(blocking=False):
            return
        try:
            self._write_buffer()
            while self._forked and recorder.events:  # Left by threads that found the lock taken.
                self._write_buffer()
        finally:
            self._flushing.release()

    def _write_buffer(self) -> None:
        batch = tuple(recorder.events)
        del recorder.events[: len(batch)]
        status = self._status()
        if self._lazy and not status["open"] and set(batch[::ITEMS_PER_EVENT]) <= {GC_HEAD}:
            return
        self._lazy = False
        count = len(batch) // ITEMS_PER_EVENT
        try:
            self._write(EVENT * count % batch, status)
        except Exception as error:
            self._dropped += count
            self.abandon()  # It may end inside an event, so the next write starts another.
            report(f"write the trace to {self._directory}", error)

    def _status(self) -> dict[str, Any]:
        job = self._job
        still_open = recorder.open_before(time.perf_counter_ns() - LONG_OPEN_NS)[:MAX_OPEN_NAMED]
        return {
            "device": job.device,
            "dropped": self._dropped,
            "open": [EVALUATION] * job.is_evaluating() + [each["name"] for each in still_open],
            "open_ranges": still_open,
            "recording": recorder.on,
            "closed": self._closed_at is not None,
            "closed_at": self._closed_at,
            "wants_forward": job.wants_forward,
            "never_on": job.why_never_on,
            "raised": job.raised,
            "detects_anomalies": job.detects_anomalies,
            "flops": job.flops,
            "profile": job.profile,
        }

    def _write(self, events: bytes, status: dict[str, Any]) -> None:
        if self._file is not None and (
            self._file_place != (self._job.rank, self._job.world_size) or not os.fstat(self._file).st_nlink
        ):
            self._end_segment()
        if self._file is None:
            self._begin_segment()
        data = events + self._news(status)
        while len(data) > self._room:
            # JSON escapes newlines, so the separator occurs only between events.
            cut = max(data.rfind(SEPARATOR, 0, self._room), 0)
            self._append(data[:cut])
            self._end_segment()
            self._begin_segment()
            data = data[cut:] + self._news(status)
        if data:
            self._append(data)

    def _news(self, status: dict[str, Any]) -> bytes:
        """Metadata that the current file lacks."""
        news = []
        for thread in threading.enumerate():
            if thread.native_id not in self._named_threads:
                self._named_threads.add(thread.native_id)
                news.append(metadata("thread_name", self._pid, {"name": thread.name[:64]}, thread.native_id))
        if status != self._written_status:
            self._written_status = status
            news.append(metadata(STATUS, self._pid, status))
        return b"".join(SEPARATOR + encode(event).encode() for event in news)

    def _append(self, data: bytes) -> None:
        assert self._file is not None
        self._room -= len(data)
        # A forked process gets no chance to end its file, so each write ends it and the next overwrites that.
        _write_all(self._file, data + _END if self._forked else data)
        if self._forked:
            os.lseek(self._file, -len(_END), os.SEEK_CUR)

    def _begin_segment(self) -> None:
        job, pid = self._job, self._pid
        rank, _ = self._file_place = (job.rank, job.world_size)
        family = os.path.join(self._directory, job.file_prefix())
        os.makedirs(self._directory, exist_ok=True)
        _remove_oldest(glob.escape(family) + "-*.json", self._options.max_bytes - self._segment_bytes)
        header = job.header(self._start, self._segments, forked=self._forked, sync=self._options.sync)
        opening = [
            metadata(HEADER, pid, header),
            metadata("process_name", pid, {"name": f"rank {rank}"}),
            metadata("thread_name", pid, {"name": "steps"}, step_tid(pid)),
        ]
        path = f"{family}-{pid}-{self._segments:04d}.json"
        self._segments += 1
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        self._room = self._segment_bytes - len(_END)
        self._named_threads, self._written_status = set(), {}
        try:
            self._append(b"[\n" + SEPARATOR.join(encode(event).encode() for event in opening))
        except OSError:
            os.unlink(path)  # Or a full disk would gain an empty file at every flush.
            raise

    def _end_segment(self) -> None:
        if self._file is not None:
            _write_all(self._file, _END)
            self.abandon()


def _write_all(file: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(file, rest) :]


def _remove_oldest(pattern: str, keep_bytes: int) -> None:
    # A rank's other processes may be doing the same.
    files = []
    for path in glob.glob(pattern):
        with contextlib.suppress(FileNotFoundError):
            found = os.stat(path)
            files.append((found.st_mtime_ns, path, found.st_size))
    for _, path, size in sorted(files, reverse=True):
        keep_bytes -= size
        if keep_bytes < 0:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
