"""Applying and removing the patch."""

import atexit
import os
import signal as signals
import sys
import threading
import warnings
from types import FrameType
from typing import Literal

from torch import nn

from ._faults import contained
from ._inspect.inspector import Inspector
from ._observe.hooks import Hooks
from ._observe.imports import ImportWatcher
from ._observe.intercept import Patches
from ._observe.steps import Steps
from ._options import DEFAULT_DIRECTORY, DEFAULT_MAX_MB, Options, check_options, new_run_id, prepare_directory
from ._record.dynamo import never_compiled
from ._record.interrupts import unraisable
from ._record.job import Job
from ._record.memory import memory
from ._record.recorder import recorder
from ._record.sinks import DeviceWait, Sinks, accelerator_in_use
from ._record.writer import TraceWriter

Model = nn.Module | Literal["auto"] | None


class _Session:
    def __init__(self, options: Options, run: str, imports: ImportWatcher, *, lazy: bool) -> None:
        self.options = options
        self.job = Job(run)
        self._patches = Patches()
        self._device_in_use = False
        recorder.sinks = Sinks()
        recorder.sinks.attached = (DeviceWait(),) if options.sync else ()
        self._steps = Steps(options, Inspector(options, self.job))
        self.hooks = Hooks(self._steps, self.job, self._patches, imports)
        self.hooks.install()
        if options.signal is not None:
            with contained("listen for its signal"):
                self._listen(options.signal)
        self._start_writer(forked=False, lazy=lazy)

    def _start_writer(self, *, forked: bool, lazy: bool) -> None:
        self._writer = None
        recorder.discard_events()
        if self.options.directory is not None:
            memory.open()
            with contained("start writing the trace"):
                writer = TraceWriter(self.options.directory, self.options, self.job, forked=forked, lazy=lazy)
                writer.start()
                self._writer = writer

    def _listen(self, number: int) -> None:
        previous = signals.getsignal(number)

        @never_compiled
        def toggle(received: int, frame: FrameType | None) -> None:
            if _session is self:
                self._steps.toggle()
            if callable(previous):
                previous(received, frame)

        def undo() -> None:
            # Only the main thread may. From another, the handler stays and only passes the signal on.
            if signals.getsignal(number) is toggle and threading.current_thread() is threading.main_thread():
                signals.signal(number, signals.SIG_DFL if previous is None else previous)

        signals.signal(number, toggle)
        self._patches.on_undo(undo)

    def before_fork(self) -> None:
        self._device_in_use = accelerator_in_use() is not None
        self._steps.inspector.before_fork()

    def after_fork_in_child(self) -> None:
        if self._device_in_use:
            recorder.sinks.attached = ()  # A device's runtime does not survive a fork.
        if self._writer is not None:
            self._writer.abandon()
        recorder.forget_parent()
        self._steps.forget_parent()
        self.hooks.evaluation.forget_parent()
        self._start_writer(forked=True, lazy=True)

    def close(self) -> None:
        self._patches.undo()
        with contained("finish the open ranges"):
            self.hooks.evaluation.finish()
            self.job.why_never_on = self._steps.why_never_on()
            self._steps.close()
            recorder.finish_all()
        memory.close()
        if self._writer is not None:
            self._writer.close()
        recorder.discard_events()


_session: _Session | None = None
_lock = threading.RLock()


class Applied:
    """As a context manager, removes the patch on exit, if the call that returned it had applied it."""

    def __init__(self, session: _Session | None) -> None:
        self._session = session

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, *_: object) -> None:
        with _lock:
            if _session is not None and self._session is _session:
                _session.job.raised = kind is not None
                remove_mstx_patch()


def apply_mstx_patch(
    output_dir: str | os.PathLike[str] | None = DEFAULT_DIRECTORY,
    *,
    model: Model = None,
    steps: tuple[int, int | None] | None = None,
    signal: int | str | None = None,
    paused: bool = False,
    sync: bool = False,
    max_mb: float = DEFAULT_MAX_MB,
) -> Applied:
    """Record the phases of training until `remove_mstx_patch()`, the end of a `with` block, or exit.

    If the patch is applied already, only `model` has any effect.

    Args:
        output_dir: The folder for trace files, or None to feed only MSTX, NVTX and torch.profiler.
        model: The root module whose calls are `forward`, or "auto" to find it at the first update.
        steps: `(first, stop)`: record from step `first` to before `stop` (or None), counted from 0.
        signal: A signal, such as "USR1", that switches recording off and on.
        paused: Start with recording switched off.
        sync: Wait for the device at both ends of each range, to get its times. It slows the job.
        max_mb: The megabytes of trace to keep for each rank. The oldest files are deleted.
    """
    options = check_options(output_dir, steps, signal, paused, sync, max_mb)
    if not (model is None or isinstance(model, nn.Module) or (isinstance(model, str) and model == "auto")):
        raise TypeError(f'model must be an nn.Module, "auto" or None, not {type(model).__name__}')
    with _lock:
        if _session is None:
            if options.signal is not None and threading.current_thread() is not threading.main_thread():
                raise ValueError("only the main thread can apply the patch with a signal")
            if options.directory is not None:
                prepare_directory(options.directory)
            return Applied(start_session(options, None, model, ImportWatcher()))
        if options not in (_session.options, check_options()):
            complaint = f"mstx-patch is already applied and keeps its options: {_session.options}"
            warnings.warn(complaint, stacklevel=2)
        if model is not None:
            _session.hooks.models.measure(model)
        return Applied(None)


def start_session(
    options: Options, launched_run: str | None, model: Model, imports: ImportWatcher
) -> _Session:
    """`launched_run` is the id that `mstx-patch run` gives to all of a job's processes."""
    global _session
    with _lock:
        _session = _Session(options, launched_run or new_run_id(), imports, lazy=launched_run is not None)
        if model is not None:
            _session.hooks.models.measure(model)
        atexit.register(_at_exit)
        return _session


def remove_mstx_patch() -> None:
    """Undo the patch, close any open ranges and finish the trace. Does nothing if it is not applied."""
    global _session
    with _lock:
        session, _session = _session, None
        if session is not None:
            atexit.unregister(_at_exit)
            session.close()


def _at_exit() -> None:
    if _session is not None:
        # Python sets `last_value` before it exits for an exception that nothing has caught.
        _session.job.raised = hasattr(sys, "last_value")
    remove_mstx_patch()


def _before_fork() -> None:
    if _session is not None:
        _session.before_fork()


def _after_fork_in_child() -> None:
    global _lock
    _lock = threading.RLock()
    if _session is not None:
        _session.after_fork_in_child()


def _follow_forks() -> None:
    os.register_at_fork(
        before=unraisable("prepare for a fork", _before_fork),
        after_in_child=unraisable("follow a fork", _after_fork_in_child),
    )


_follow_forks()
