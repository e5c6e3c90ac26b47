"""The checker in a process that the job has started. Its parent reads the results when its own run ends."""

import atexit
import contextlib
import functools
import importlib
import multiprocessing
import multiprocessing.util
import os
from pathlib import Path
from typing import Any

import torch

from ._intercept.processes import ENDED, Parent, rank_and_world_size
from ._intercept.selection import Selection
from ._intercept.sites import Site
from ._ops.facts import Op
from ._run import Run, make_run
from ._store.writer import new_process_folder
from ._unchecked import Unchecked
from ._watch.watch import Watch


class _ChildRun(Run):
    """It writes nothing until it has checked a call: most helper processes compute nothing."""

    parent: Parent

    def _open(self) -> None:
        pass

    def _invitation_settings(self) -> None:
        """Its own children find the same parent."""

    def _has_step(self, step: int) -> bool:
        return not self._steps.has_begun or self._selection.has_step(step)

    def _select(self, op: Op, other_modes: list[Any]) -> Site | None:
        if (parents_step := self.parent.step()) == ENDED:
            self._selection, self._is_checking = Selection(steps=()), False
            return None
        if not self._steps.has_begun:
            # A data loader's worker has no steps of its own.
            self._step = parents_step
            if not self._selection.has_step(parents_step):
                return None
        return super()._select(op, other_modes)

    def _have_files(self) -> None:
        self._rank = rank_and_world_size()[0]  # It may have joined a process group since the last call.
        if not self._was_opened:
            self._start_files(new_process_folder(self._out_dir, multiprocessing.current_process().name))

    def _close(self) -> None:
        if self._was_opened:
            self._summary.notes += self._settle_all()
            self._writer.close(self._summary.skips.values(), self._summary.notes, self._step)


class _UncheckedChild(Unchecked):
    def _invitation_settings(self) -> None:
        pass

    def _close(self) -> None:
        pass


class _ChildWatch(Watch):
    """It writes nothing until a model is called, and leaves the summary to its parent."""

    def _begin(self) -> None:
        pass

    def _new_folder(self) -> Path:
        return new_process_folder(self._out_dir, multiprocessing.current_process().name)

    def _conclude(self) -> None:
        pass


@functools.cache
def follow_forks() -> None:
    """From now on, a child that is forked during a run gets a run of its own."""
    os.register_at_fork(after_in_child=functools.partial(join_parent, is_forked=True))


def join_parent(*, is_forked: bool = False) -> None:
    """Do as the parent does, until this process ends."""
    try:
        parent = Parent()
    except (OSError, KeyError):
        return
    follow_forks()
    settings = parent.settings
    for module in settings.pop("imports"):
        importlib.import_module(module)
    if is_forked and "watch" not in settings:
        # The references have used OpenMP, whose threads are gone: a parallel op would wait for them for ever.
        torch.set_num_threads(1)
    mode: _ChildRun | _UncheckedChild | _ChildWatch
    if "watch" in settings:
        mode = _ChildWatch(Path(settings.pop("watch")), **settings)
    elif "folder" in settings:
        mode = make_run(_ChildRun, Path(settings.pop("folder")), **settings)
        mode.parent = parent
    else:
        mode = _UncheckedChild(settings["fallback"], quiet=True)
    mode.__enter__()
    pid = os.getpid()

    def leave() -> None:
        if pid == os.getpid() and (isinstance(mode, Watch) or mode._is_open):
            with contextlib.suppress(Exception):
                mode.__exit__(None, None, None)

    def leave_with_the_process(_: object) -> None:
        multiprocessing.util.Finalize(None, leave, exitpriority=0)

    # multiprocessing ends a forked child without running atexit's functions.
    atexit.register(leave)
    multiprocessing.util.register_after_fork(mode, leave_with_the_process)
