"""What `watch()` makes: its hold on the job, its files, and what it says."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import _C
from torch._dynamo.eval_frame import skip_code

from .._console import first_line, say
from .._errors import InputError
from .._intercept import processes
from .._intercept.modules import BEFORE_MODULES
from .._intercept.settings import Settings
from .._intercept.sites import is_outermost_module
from .._intercept.steps import Steps, around_optimizers
from .._patches import wrapped
from .._present.watch_summary import WatchSummary, command_for
from .._records import RECEIVED, Alarm
from .._store.reader import open_watch
from .._store.watched import WatchWriter, alarms_of
from .._store.writer import new_rank_folder
from .alarms import NAN
from .observer import Observer

_SHOWN_LIVE = 10
_MAX_KEPT_ALARMS = 1000
# An alarm that follows another of its kind within this many steps is part of the same trouble.
_QUIET_STEPS = 10
_WAIT_FOR_OTHER_RANKS = 2.0
_open_watches: list["Watch"] = []


class _Aside:
    """The watch's own work: unseen by the job's modes, and never the cause of an exception in its code."""

    __slots__ = ("_guards", "_watch")

    def __init__(self, watch: "Watch") -> None:
        self._watch = watch

    def __enter__(self) -> None:
        self._watch._lock.acquire()
        self._guards: list[Any] = []
        if _C._len_torch_dispatch_stack() or _C._len_torch_function_stack():
            self._guards += _C._DisableTorchDispatch(), _C.DisableTorchFunction()
            for guard in self._guards:
                guard.__enter__()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        while self._guards:
            self._guards.pop().__exit__(None, None, None)
        self._watch._lock.release()
        if error is None or not isinstance(error, Exception):
            return False
        self._watch._note_error(error)
        return True


class Watch:
    """Keeps a few figures for each step and module, and raises alarms. Only `watch()` makes one."""

    _is_off: ClassVar[bool] = False
    """While a kept step is checked, the script's own `watch()` would write a run that never took place."""

    def __init__(self, out_dir: Path, keep_mb: float, quiet: bool, command: list[str] | None = None) -> None:
        self.alarms: list[Alarm] = []
        """The first 1,000 on this rank."""
        self._out_dir, self._keep_mb, self._quiet = out_dir, keep_mb, quiet
        self._command = command or _command_line()
        self._lock, self._patches = threading.RLock(), contextlib.ExitStack()
        self._steps = Steps(self._go_to_step)
        self._observer = Observer(
            keep_mb * 2**20, partial(_Aside, self), self._write_settings, self._raise_alarm
        )
        self._files: tuple[Path, WatchWriter] | None = None
        self._invitation: processes.Invitation | None = None
        self._rank = self._steps_seen = 0
        self._last_alarms: dict[str, int] = {}
        self._errors: set[str] = set()

    @property
    def folder(self) -> Path:
        """Where this rank's results are, once the run has begun."""
        if self._files is None:
            raise RuntimeError("a watch gets its folder as its `with` block begins")
        return self._files[0]

    def step(self) -> None:
        """End the current step. Once this is called, nothing else counts the steps."""
        if self in _open_watches:
            self._steps.end_by_hand()

    def __enter__(self) -> "Watch":
        if self._files is not None:
            raise RuntimeError("this watch has been used; call watch() again for another")
        if self._is_off:
            return self
        self._begin()
        observer, enter = self._observer, self._patches.enter_context
        enter(observer.batches.watching())
        # Before the hook that counts the steps, so that an update belongs to the step that it ends.
        enter(around_optimizers(self._guarded(observer.before_update), self._guarded(observer.after_update)))
        enter(self._steps.watching())
        enter(wrapped(torch.amp.GradScaler, "scale", self._scale))
        self._patches.callback(observer.remove_hooks)
        self._patches.callback(BEFORE_MODULES.switch, self._before_module, False)
        BEFORE_MODULES.switch(self._before_module, True, is_first=True)
        _open_watches.append(self)
        return self

    def _begin(self) -> None:
        self._writer()
        settings = {"watch": str(self.folder), "keep_mb": self._keep_mb, "quiet": self._quiet}
        try:
            self._invitation = processes.Invitation(settings | {"command": self._command, "imports": []})
        except OSError as error:
            say(f"online-dispatch: processes that the job starts will not be watched: {error}")

    def _new_folder(self) -> Path:
        return new_rank_folder(self._out_dir, self._rank)

    def _writer(self) -> WatchWriter:
        if self._files is None:
            self._rank = processes.rank_and_world_size()[0]
            folder = self._new_folder()
            # The arguments may hold secrets, so they are shown on the terminal and never stored.
            length = 1 + (self._command[:1] == ["-m"])
            program = self._command[:length] + ["ARGUMENTS"] * (len(self._command) > length)
            self._files = folder, WatchWriter(folder, processes.header() | {"program": program})
        return self._files[1]

    def __exit__(self, *_: object) -> None:
        if self not in _open_watches:
            return  # As in a forked child, which must leave its parent's files alone.
        with _Aside(self):
            self._end_step(self._observer.figures.step + 1)
        self._stand_down()
        if self._invitation:
            self._invitation.withdraw()
        if self._files:
            self._files[1].close(self._observer.figures.step - 1)
            self._conclude()

    def _stand_down(self) -> None:
        _open_watches.remove(self)
        self._patches.close()

    def _conclude(self) -> None:
        if self._quiet:
            return
        # A rank that has received a NaN may get here before the one that sent it has written its alarm.
        deadline = time.monotonic() + _WAIT_FOR_OTHER_RANKS
        while (summary := self._summary()).first_stage() == RECEIVED and time.monotonic() < deadline:
            time.sleep(0.1)
        say(f"{summary.text()}\n\nResults are in {self.folder}")

    def summary(self) -> str:
        """The alarms so far, with those of the other ranks that write to the same folder."""
        return self._summary().text()

    def _summary(self) -> WatchSummary:
        summary = WatchSummary(self._command, self._steps_seen, list(self.alarms))
        with contextlib.suppress(InputError, OSError):
            # With no alarm a rank has nothing to trace, and the other folders may be an earlier job's.
            is_joint = self.alarms and processes.rank_and_world_size()[1] > 1
            for saved in open_watch(self._out_dir if is_joint else self.folder):
                if saved.path.parent != self.folder:
                    summary.alarms += alarms_of(saved)
                    summary.processes += bool(saved.process)
        return summary

    def _guarded(self, listener: Callable[[Any], None]) -> Callable[[Any], None]:
        def tell(subject: Any) -> None:
            with _Aside(self):
                listener(subject)

        return tell

    def _scale(self, scale: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
        if scaler.is_enabled() and not torch.compiler.is_compiling():
            self._guarded(self._observer.loss_scaled)(outputs)
        return scale(scaler, outputs)

    def _before_module(self, module: torch.nn.Module) -> None:
        if is_outermost_module() and not torch.compiler.is_compiling():
            self._steps.before_outermost_call(module)

    def _go_to_step(self, step: int) -> None:
        BEFORE_MODULES.switch(
            self._before_module, self._steps.counts_calls and self in _open_watches, is_first=True
        )
        if step != self._observer.figures.step:
            with _Aside(self):
                self._end_step(step)

    def _end_step(self, next_step: int) -> None:
        figures = self._observer.end_step(next_step)
        if figures.activations or figures.gradients or figures.updates:
            self._steps_seen += 1
            self._writer().write_step(figures)

    def _write_settings(self, settings: Settings) -> None:
        self._writer().write({"type": "settings", "step": self._observer.figures.step, "values": settings})

    def _raise_alarm(self, alarm: Alarm, has_weights: bool) -> None:
        kinds = {alarm.kind, NAN} & self._last_alarms.keys()
        is_new = all(not 0 <= alarm.step - self._last_alarms[kind] <= _QUIET_STEPS for kind in kinds)
        self._last_alarms[alarm.kind] = alarm.step
        if not is_new:
            return
        writer, alarm.rank = self._writer(), processes.rank_and_world_size()[0]
        kept = self._observer.keeper.save(self.folder, alarm.kind, has_weights=has_weights)
        writer.write(
            {"type": "alarm", **vars(alarm), "kept": kept and kept.relative_to(self.folder).as_posix()}
        )
        alarm.kept = str(kept) if kept else None
        if len(self.alarms) < _MAX_KEPT_ALARMS:
            self.alarms.append(alarm)
        if len(self.alarms) <= _SHOWN_LIVE and not self._quiet:
            say(f"online-dispatch: {alarm}\n  {command_for(alarm, self._command)}")

    def _note_error(self, error: Exception) -> None:
        if (name := type(error).__name__) not in self._errors:
            self._errors.add(name)
            say(
                f"online-dispatch: watch has lost some figures ({name}: {first_line(error)}); the job goes on"
            )


skip_code(Watch._scale.__code__)


def _command_line() -> list[str]:
    """The program and its arguments, as `online-dispatch run` takes them."""
    spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    is_module = spec is not None and spec.name != "__main__"
    return ["-m", spec.name.removesuffix(".__main__"), *sys.argv[1:]] if spec and is_module else sys.argv[:]


def _after_fork() -> None:
    for watch in _open_watches[::-1]:
        watch._lock = threading.RLock()
        watch._stand_down()


os.register_at_fork(after_in_child=_after_fork)
