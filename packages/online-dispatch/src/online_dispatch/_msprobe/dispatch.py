"""`PtdbgDispatch`: our checks, with msprobe's arguments and files."""

import itertools
import os
import re
import time
from collections import Counter, deque
from concurrent.futures import Future
from pathlib import Path
from typing import NoReturn

import torch

from .._checker import MAX_OP_MB, Checker
from .._config import load_config
from .._console import say
from .._errors import DispatchException, InputError
from .._intercept.attachment import Aside
from .._intercept.processes import rank_and_world_size
from .._intercept.selection import Selection
from .._intercept.sites import Site
from .._judge.flow import Places, places_of
from .._judge.reference import registered_reference
from .._ops.evidence import Evidence, LiveCall, Uncheckable
from .._records import FAIL, Call
from .._store import msprobe_tables as tables
from .._store.streams import Stream, is_disk_full
from .outcome import FILE_MODE, Outcome, Task, perform
from .workers import Workers

_DUMP_MODES = ("OFF", "all", "list", "auto")
_FOLDER_MODE = 0o750
_MAX_WORKERS = 64
_BACKLOG_PER_WORKER = 4


def _refuse(message: str) -> NoReturn:
    raise DispatchException(DispatchException.INVALID_PARAMETER, message)


def _rank() -> int:
    """The local device's index, as in msprobe; without a device, the process's rank."""
    npu = getattr(torch, "npu", None)
    if npu is not None and getattr(npu, "is_initialized", bool)():
        return int(npu.current_device())
    return rank_and_world_size()[0]


class PtdbgDispatch(Checker):
    """A replacement for `msprobe.pytorch.online_dispatch.PtdbgDispatch`.

    Args:
        dump_mode: Whose tensors to save: "OFF", "all", "list" (those in `api_list`) or "auto" (failed ops).
        api_list: Bare op names, such as "mm" and "add_".
        debug: Print each call's verdict and time.
        dump_path: An existing folder, in which the results get a folder of their own.
        tag: Goes into that folder's name.
        process_num: How many worker processes compare and save.
        config: A YAML file in place of msprobe's built-in `torch_ops_config.yaml`.
    """

    def __init__(
        self,
        dump_mode: str = "OFF",
        api_list: list[str] | None = None,
        debug: bool = False,
        dump_path: str | os.PathLike[str] | None = None,
        tag: str | None = None,
        process_num: int = 0,
        *,
        config: str | os.PathLike[str] | None = None,
    ) -> None:
        if dump_mode not in _DUMP_MODES:
            _refuse(f"dump_mode must be one of {', '.join(_DUMP_MODES)}, not {dump_mode!r}")
        names = [] if api_list is None else api_list
        if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
            _refuse(f"api_list must be a list of op names, not {api_list!r}")
        if not isinstance(debug, bool):
            _refuse(f"debug must be True or False, not {debug!r}")
        if not isinstance(dump_path, str | os.PathLike) or not os.path.isdir(dump_path):
            _refuse(f"dump_path must be an existing folder, not {dump_path!r}")
        if tag is not None and not (isinstance(tag, str) and re.fullmatch(r"[A-Za-z0-9_-]{0,128}", tag)):
            _refuse(f"tag may hold up to 128 of A-Z, a-z, 0-9, _ and -, not {tag!r}")
        if type(process_num) is not int or not 0 <= process_num <= _MAX_WORKERS:
            _refuse(f"process_num must be a whole number from 0 to {_MAX_WORKERS}, not {process_num!r}")
        try:
            settings = load_config(config)
        except InputError as error:
            _refuse(str(error))
        super().__init__(Selection(), settings, MAX_OP_MB * 2**20)
        self._selection.blacklist = tuple(settings.blacklist)
        if dump_mode == "list":
            for name in names:
                if not (hasattr(torch.ops.aten, name) or hasattr(torch.ops.npu, name)):
                    say(f"online-dispatch: api_list names {name!r}, which is not an op of aten or npu")
        self._dump_mode, self._api_list, self._debug = dump_mode, frozenset(names), debug
        self._process_num = min(process_num, os.cpu_count() or 1)
        self._calls_by_name: Counter[str] = Counter()
        self._backlog: deque[tuple[Call, Task, Places, Future[Outcome | Uncheckable | None] | None]] = deque()
        self._can_save = self._keeps_evidence = True
        self._rank = _rank()
        self._make_folder(Path(dump_path).absolute(), f"msprobe_{f'{tag}_' if tag else ''}rank{self._rank}_")

    def _make_folder(self, parent: Path, prefix: str) -> None:
        # Another checker may have been made in the same second.
        for moment in itertools.count(int(time.time())):
            stamp = time.strftime("%Y%m%d%H%M%S", time.localtime(moment))
            self.folder = parent / f"{prefix}{stamp}"
            self._result_path = self.folder / f"{tables.RESULT_PREFIX}{stamp}.csv"
            self._details_path = self.folder / f"{tables.DETAILS_PREFIX}{stamp}.csv"
            headers = {self._result_path: tables.RESULT_COLUMNS, self._details_path: tables.DETAILS_COLUMNS}
            try:
                for folder in (self.folder, self.folder / "npu", self.folder / "cpu"):
                    folder.mkdir(_FOLDER_MODE)
                for path, columns in headers.items():
                    path.touch(FILE_MODE)
                    path.write_bytes(f"{','.join(columns)}\r\n".encode("utf-8-sig"))
            except FileExistsError:
                continue
            except OSError as error:
                if not is_disk_full(error):
                    _refuse(f"cannot write to dump_path {parent}: {error.strerror}")
            return

    def _open(self) -> None:
        self._results, self._details = Stream(self._result_path), Stream(self._details_path)
        self._workers = Workers(self._process_num) if self._process_num else None

    def _examine(self, evidence: Evidence, site: Site, live: LiveCall) -> None:
        op = evidence.op
        self._calls_by_name[op.bare_name] += 1
        is_listed = self._dump_mode == "all" or (self._dump_mode == "list" and op.bare_name in self._api_list)
        dump = "always" if is_listed else "on failure" if self._dump_mode == "auto" else "never"
        name = f"{op.bare_name}_{self._calls_by_name[op.bare_name]}"
        task = Task(evidence, self._config, self.folder, name, dump if self._can_save else "never")
        # A worker knows neither the user's custom ops nor their references.
        is_portable = op.namespace == "aten" and not registered_reference(op)
        future = self._workers.submit(task) if self._workers and is_portable else None
        self._backlog.append((self._new_call(evidence, site), task, places_of(evidence, live), future))
        self._work_off(leaving=_BACKLOG_PER_WORKER * self._process_num)
        if self._flow.is_crowded:
            self._step_ended()

    def _work_off(self, leaving: int) -> None:
        """In order, so that the files are the same with and without workers."""
        while len(self._backlog) > leaving:
            call, task, places, future = self._backlog.popleft()
            start = time.perf_counter()
            with Aside(self, task.evidence.op.name):
                outcome = (future.result() if future else None) or perform(task)
                if isinstance(outcome, Uncheckable):
                    raise outcome
                self._record(call, task, places, outcome)
                if self._debug:
                    milliseconds = (time.perf_counter() - start) * 1e3
                    say(f"online-dispatch: {task.name} {call.status} in {milliseconds:.1f} ms {call.reason}")

    def _catch_up(self) -> None:
        self._work_off(leaving=0)

    def _record(self, call: Call, task: Task, places: Places, outcome: Outcome) -> None:
        name = task.name
        self._settle(call, outcome.outputs)
        call.self_checked = outcome.is_self_checked
        self._keep(call, task.evidence, places)
        self._details.write_rows(outcome.details)
        # Backward ops have rows of their own, so msprobe's third column has always been "Nan".
        self._results.write_rows([(f"{name}_output", call.status != FAIL, "Nan", tables.message(call.worst))])
        if outcome.save_error and self._can_save:
            self._can_save = False
            self._summary.notes.append(f"no tensors were saved from {name} on: {outcome.save_error}.")

    def _close(self) -> None:
        try:
            self._work_off(leaving=0)
        finally:
            if self._workers:
                self._workers.close()
            self._results.close()
            self._details.close()
        self._summary.notes += self._settle_all() + (unmatched := self._unmatched())
        self._conclude(self.folder, unmatched, quiet=False)
