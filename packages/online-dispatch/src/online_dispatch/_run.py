"""The checker that `check()` makes, which writes a run."""

import contextlib
import dataclasses
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from ._config import load_config
from ._console import counted
from ._errors import InputError, OpFailedError
from ._intercept.attachment import Aside
from ._intercept.fallback import Fallback
from ._intercept.modules import results_of
from ._intercept.processes import header, rank_and_world_size
from ._intercept.selection import Patterns, Selection, Steps
from ._intercept.settings import Settings
from ._intercept.sites import Site
from ._judge.expectation import Expectation
from ._judge.flow import places_of
from ._judge.verdict import judge, summarise
from ._ops.evidence import Evidence, LiveCall
from ._ops.tensors import is_ordinary, why_unreadable
from ._records import FAIL, LOSS, NOTHING, PASS, RECEIVED, Call, makes_non_finite
from ._run_graphs import GraphChecker
from ._run_settings import RunSettings
from ._store.dumps import DumpFolder, ScriptWriter
from ._store.reader import SavedRank, open_run, processes_of
from ._store.writer import RunWriter, new_rank_folder

_Run = TypeVar("_Run", bound="Run")
_RESULTS_OF_A_MODULE = 4


class Run(GraphChecker):
    """A TorchDispatchMode that checks each op against the CPU. Only `check()` makes one."""

    def __init__(self, out_dir: Path, selection: Selection, options: dict[str, Any]) -> None:
        fallback = Fallback(options["fallback"]) if options["fallback"] else None
        config = load_config(options["config"])
        selection.blacklist = tuple(config.blacklist)
        super().__init__(selection, config, options["max_op_mb"] * 2**20, fallback)
        self._out_dir = out_dir
        self._options = options
        self._was_opened = False
        self._settings = RunSettings(self._write_settings, self._aside_from_the_job)

    @property
    def folder(self) -> Path:
        """Where this rank's results are, once the run has begun."""
        if not self._was_opened:
            raise RuntimeError("a run gets its folder as its `with` block begins")
        return self._writer.folder

    @property
    def current_step(self) -> int:
        """The step under way, counted from 0."""
        return self._step

    def step(self) -> None:
        """End the current step. Once this is called, nothing else counts the steps."""
        self._steps.end_by_hand()

    def _open(self) -> None:
        if self._was_opened:
            raise RuntimeError("this run has ended; call check() again for another")
        self._rank = rank_and_world_size()[0]
        self._start_files(new_rank_folder(self._out_dir, self._rank))

    def _start_files(self, folder: Path) -> None:
        self._writer = RunWriter(folder, header())
        self._dumps = DumpFolder(folder / "dumps", self._options["dump_budget_mb"] * 2**20)
        self._was_opened = True

    def _wanted_patches(self) -> Iterator[contextlib.AbstractContextManager[None]]:
        yield from super()._wanted_patches()
        yield self._settings.watching()

    @contextlib.contextmanager
    def _aside_from_the_job(self) -> Iterator[None]:
        with Aside(self, "the job's settings"), torch._C.DisableTorchFunction():
            yield

    def _write_settings(self, settings: Settings) -> None:
        self._have_files()
        self._writer.write_settings(self._step, settings)

    def _step_ended(self) -> None:
        super()._step_ended()
        self._settings.begin_step()

    def _invitation_settings(self) -> dict[str, Any] | None:
        return {"folder": str(self.folder), **self._selection.as_options(), **self._options}

    def _examine(self, evidence: Evidence, site: Site, live: LiveCall) -> Expectation | None:
        self._have_files()
        call, expected = self._new_call(evidence, site), Expectation(evidence, self._config)
        self._settle(call, judge(expected))
        call.self_checked = expected.is_self_checked
        if fallback := self._fallback:
            call.replaced = fallback.covers(evidence.op) or (fallback.on_failure and call.status == FAIL)
            if call.replaced and call.status == FAIL and makes_non_finite(call):
                call.reaches = NOTHING
        is_followed = self._flow.is_following or any(out.device.nan or out.device.inf for out in call.outputs)
        is_final = self._keep(call, evidence, places_of(evidence, live) if is_followed else None)
        status = call.status
        if status != PASS:
            call.dump = self._dumps.save(call, evidence)
        self._writer.write_call(call, is_final)
        if is_followed and self._flow.is_crowded:
            self._flow.sweep()
        if status == FAIL and self._options["stop_on_failure"] and not call.replaced:
            self._stop(OpFailedError(call))
        return expected if call.replaced else None

    def _record_graph(self, call: Call, is_final: bool, script: ScriptWriter | None) -> None:
        self._have_files()
        call.dump = script and self._dumps.save_script(call, script)
        self._writer.write_call(call, is_final)
        if call.status == FAIL and self._options["stop_on_failure"]:
            self._stop(OpFailedError(call))

    def _have_files(self) -> None:
        """Before the first record. A run's own process has had them from the start."""

    def _origin_settled(self, call: Call, reaches: str | None) -> None:
        dump, kind = call.dump, call.kind
        super()._origin_settled(call, reaches)
        if dump and not call.dump:
            self._dumps.discard(dump, call.op, kind)
        self._writer.write_reach(call, is_final=True)
        if reaches == LOSS and self._options["stop_on_failure"] and not self._stopped:
            self._stop(OpFailedError(call))

    def _origin_sent(self, call: Call) -> None:
        """The record is on the disk before the values arrive, so the other ranks can name this call."""
        self._writer.write_reach(call, is_final=False)

    def _module_returned(self, result: Any) -> None:
        """Note its results, and later their gradients, for `diff --by-module`."""
        super()._module_returned(result)
        if self._selection.is_thinned or not self._was_opened:
            return
        site = self._locator.locate()
        if site.phase == "backward" or not self._selection.has_module(site.module):
            return
        tensors = {name: item for name, item in results_of(result) if self._is_readable(item)}
        tensors = dict(list(tensors.items())[:_RESULTS_OF_A_MODULE])
        self._note_module(site.module, "forward", tensors)
        # Only the first: others, such as attention's weights, come and go with the implementation.
        for name, tensor in list(tensors.items())[:1]:
            if tensor.grad_fn is not None:
                tensor.register_hook(torch.compiler.disable(partial(self._note_gradient, site.module, name)))

    def _is_readable(self, tensor: torch.Tensor) -> bool:
        return is_ordinary(tensor) and not why_unreadable(tensor) and tensor.nbytes <= self._max_op_bytes

    def _note_gradient(self, module: str, name: str, gradient: torch.Tensor | None) -> None:
        with Aside(self, "a module's gradient"):
            if self._is_checking and gradient is not None and self._is_readable(gradient):
                self._note_module(module, "backward", {f"the gradient of {name}": gradient})

    def _note_module(self, module: str, phase: str, tensors: dict[str, torch.Tensor]) -> None:
        if outputs := [summarise(name, tensor) for name, tensor in tensors.items()]:
            self._writer.write_module(module, self._step, phase, outputs)

    def _skip(self, op: str, reason: str, detail: str = "") -> None:
        skip = self._summary.add_skip(op, reason, detail)
        if skip.calls == 1 and self._was_opened:
            self._writer.write_skip(skip)

    def _settle_all(self) -> list[str]:
        notes = super()._settle_all()
        if missed := self._dumps.missed:
            notes.append(f"{counted(missed, 'failed call')} did not fit in dump_budget_mb or on the disk.")
        return notes

    def _close(self) -> None:
        notes = self._summary.notes
        notes += self._settle_all()
        own_skips = [dataclasses.replace(skip) for skip in self._summary.skips.values()]
        self._take_in_processes()
        self._trace_to_other_ranks()
        notes += (unmatched := self._unmatched())
        self._writer.close(own_skips, notes, self._step)
        if self._writer.error:
            notes.append(f"the files are incomplete: {self._writer.error.strerror}.")
        self._conclude(self.folder, unmatched, quiet=self._options["quiet"])

    def _trace_to_other_ranks(self) -> None:
        first = self._summary.first_non_finite
        if first and first.kind == RECEIVED:
            with contextlib.suppress(InputError, OSError):  # They may write to disks of their own.
                for saved in self._other_ranks():
                    for call in saved.findings():
                        if call.step <= first.step and call.reaches:
                            self._summary.add_origin(call)

    def _other_ranks(self) -> list[SavedRank]:
        return [saved for saved in open_run(self._out_dir) if saved.path.parent != self.folder]

    def _take_in_processes(self) -> None:
        for saved in processes_of(self.folder, self._rank):
            try:
                for call in saved.calls():
                    self._summary.add(call)
                    self._list(call)
                    self._selection.has_module(call.module)
            except (InputError, OSError) as error:
                saved.notes.append(f"the results of a process are incomplete: {error}")
            self._summary.add_saved(saved.skips.values(), saved.notes)


def make_run(
    kind: type[_Run],
    out_dir: Path,
    *,
    steps: Steps,
    ops: Patterns,
    skip_ops: Patterns,
    modules: Patterns,
    sample: float,
    **options: Any,
) -> _Run:
    return kind(out_dir, Selection(steps, ops, skip_ops, modules, sample), options)
