"""`check()`: the checker that writes a run."""

import math
import os
import sys
import time
from pathlib import Path

import torch

from . import __version__
from ._checker import MAX_OP_MB, Checker, rank_and_world_size
from ._config import Config, load_config
from ._console import counted
from ._errors import InputError, OpFailedError
from ._intercept.evidence import Evidence
from ._intercept.selection import Patterns, Selection, Steps, op_patterns
from ._intercept.sites import Site
from ._judge.expectation import Expectation
from ._judge.verdict import judge
from ._records import FAIL, PASS
from ._store.dumps import DumpFolder
from ._store.writer import RunWriter


def _has_compiled_code() -> bool:
    dynamo = sys.modules.get("torch._dynamo.utils")
    return bool(dynamo and dynamo.counters.get("stats", {}).get("unique_graphs"))


class Run(Checker):
    """A TorchDispatchMode that checks each op against the CPU. Only `check()` makes one."""

    def __init__(
        self,
        out_dir: Path,
        selection: Selection,
        config: Config,
        *,
        stop_on_failure: bool,
        dump_budget_bytes: float,
        max_op_bytes: float,
        quiet: bool,
    ) -> None:
        super().__init__(selection, config, max_op_bytes)
        self._out_dir = out_dir
        self._stop_on_failure = stop_on_failure
        self._dump_budget_bytes = dump_budget_bytes
        self._quiet = quiet
        self._was_opened = False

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
        """End the current step. Once this is called, optimizers no longer count the steps."""
        self._steps_by_hand += 1
        self._go_to_step(self._steps_by_hand)

    def _open(self) -> None:
        if self._was_opened:
            raise RuntimeError("this run has ended; call check() again for another")
        self._rank, world_size = rank_and_world_size()
        header = {
            "world_size": world_size,
            "started": time.time(),
            "online_dispatch": __version__,
            "torch": torch.__version__,
        }
        self._writer = RunWriter(self._out_dir, self._rank, header)
        self._dumps = DumpFolder(self._writer.folder / "dumps", self._dump_budget_bytes)
        self._was_opened = True

    def _examine(self, evidence: Evidence, site: Site) -> None:
        call = self._new_call(evidence, site)
        self._settle(call, judge(Expectation(evidence, self._config)))
        if call.status != PASS:
            call.dump = self._dumps.save(call, evidence)
        self._keep(call)
        self._writer.write_call(call)
        if call.status == FAIL and self._stop_on_failure:
            self._stop(OpFailedError(call))

    def _skip(self, op: str, reason: str, detail: str = "") -> None:
        skip = self._summary.add_skip(op, reason, detail)
        if skip.calls == 1:
            self._writer.write_skip(skip)

    def _close(self) -> None:
        notes = self._summary.notes
        if _has_compiled_code():
            notes.append(
                "this process uses torch.compile. Fused kernels bypass the dispatcher and are not checked; "
                "set TORCH_COMPILE_DISABLE=1 to check their ops one by one."
            )
        if missed := self._dumps.missed:
            notes.append(f"{counted(missed, 'failed call')} did not fit in dump_budget_mb or on the disk.")
        self._writer.close(self._summary)
        if self._writer.error:
            notes.append(f"the files are incomplete: {self._writer.error.strerror}.")
        self._conclude(self.folder, quiet=self._quiet)


def check(
    out_dir: str | os.PathLike[str],
    *,
    steps: Steps = None,
    ops: Patterns = None,
    skip_ops: Patterns = None,
    modules: Patterns = None,
    sample: float = 1.0,
    stop_on_failure: bool = False,
    config: str | os.PathLike[str] | None = None,
    dump_budget_mb: float = 256,
    max_op_mb: float = MAX_OP_MB,
    quiet: bool = False,
) -> Run:
    """Check each op in a `with` block against a CPU rerun that is one precision wider.

    Args:
        out_dir: Where results go, in a new folder for each rank and run.
        steps: The steps to check, from 0: `3`, `range(10)`, `[0, 100]` or `"0,10-12,100-"`. A step ends
            with `optimizer.step()`, or with `run.step()` if you call that.
        ops: Check only these: `"mm"`, `"aten.mm.default"` or `"*norm*"`.
        skip_ops: Do not check these.
        modules: Check only inside these modules, forward and backward: `"h.0.attn"` or `"*_proj"`.
        sample: The share of calls to check.
        stop_on_failure: Raise `OpFailedError` at the first failure.
        config: A YAML file with a blacklist and tolerances.
        dump_budget_mb: How much disk each rank may use for the inputs of failed calls. 0 saves none.
        max_op_mb: Skip a call whose inputs or outputs are larger, so that the host's memory suffices.
        quiet: Print no summary.
    """
    for name, megabytes in (("dump_budget_mb", dump_budget_mb), ("max_op_mb", max_op_mb)):
        if not isinstance(megabytes, int | float) or math.isnan(megabytes) or megabytes < 0:
            raise InputError(f"{name} must be a number of 0 or more, not {megabytes!r}")
    settings = load_config(config)
    return Run(
        Path(out_dir).absolute(),
        Selection(steps, ops, [*op_patterns(skip_ops), *settings.blacklist], modules, sample),
        settings,
        stop_on_failure=stop_on_failure,
        dump_budget_bytes=dump_budget_mb * 2**20,
        max_op_bytes=max_op_mb * 2**20,
        quiet=quiet,
    )
