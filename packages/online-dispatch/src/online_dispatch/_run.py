"""`check()`: the checker that writes a run."""

import math
import os
import sys
import time
import warnings
from pathlib import Path

import torch

from . import __version__
from ._config import Config, load_config
from ._console import counted, say
from ._dumps import DumpFolder
from ._errors import InputError, OpFailedError
from ._evidence import Evidence
from ._judge import PROPAGATED, Judge
from ._mode import CheckingMode
from ._records import FAIL, PASS, WARN, Call, Output
from ._selection import Patterns, Selection, Steps, as_patterns
from ._sites import Site
from ._summary import NOTHING_CHECKED, Summary
from ._writer import RunWriter

MAX_OP_MB = 1024
_MAX_KEPT = 10_000


def rank_and_world_size() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return int(rank) if rank.isdecimal() else 0, int(size) if size.isdecimal() else 1


class Checker(CheckingMode):
    """Keeps the findings, whichever files they also go to."""

    def __init__(self, selection: Selection, config: Config, max_op_bytes: float) -> None:
        super().__init__(selection, config, max_op_bytes)
        self.failures: list[Call] = []
        """The first 10,000 calls whose kernel was wrong."""
        self.warnings: list[Call] = []
        """The first 10,000 calls whose result the dtype could not hold."""
        self._summary = Summary()
        self._rank = 0

    @property
    def counts(self) -> dict[str, int]:
        """How many calls had each outcome: "pass", "warn", "fail" and "skip"."""
        return {**self._summary.statuses, "skip": self._summary.skipped}

    @property
    def skipped(self) -> dict[tuple[str, str], int]:
        """How many calls were not checked, by op and reason."""
        return {key: skip.calls for key, skip in self._summary.skips.items()}

    def summary(self) -> str:
        """The culprits so far, ranked."""
        return self._summary.text()

    def _new_call(self, evidence: Evidence, site: Site) -> Call:
        module, phase, stack, forward_stack = site
        op, inputs, device = evidence.op.name, evidence.describe_inputs(), evidence.device
        return Call(0, op, [], inputs, device, self._rank, self._step, phase, module, stack, forward_stack)

    def _settle(self, call: Call, outputs: list[Output]) -> None:
        call.index, call.outputs = self._summary.checked, outputs
        if self._summary.first_non_finite is None:
            for output in outputs:
                if output.kind == PROPAGATED:
                    output.flag(WARN, "nan", "its inputs hold NaN, which no checked op made")

    def _keep(self, call: Call) -> None:
        self._summary.add(call)
        if call.status != PASS:
            kept = self.failures if call.status == FAIL else self.warnings
            if len(kept) < _MAX_KEPT:
                kept.append(call)

    def _skip(self, op: str, reason: str, detail: str = "") -> None:
        self._summary.add_skip(op, reason, detail)

    def _conclude(self, folder: Path, *, quiet: bool) -> None:
        if not quiet:
            say(f"{self.summary()}\n\nResults are in {folder}")
        if not self._summary.checked:
            message = f"online-dispatch: {NOTHING_CHECKED}. It ended in step {self._step}."
            warnings.warn(message, RuntimeWarning, stacklevel=4)


def _has_compiled_code() -> bool:
    dynamo = sys.modules.get("torch._dynamo.utils")
    return bool(dynamo and dynamo.counters.get("stats", {}).get("unique_graphs"))


class Run(Checker):
    """A TorchDispatchMode that checks each op against the CPU. `check()` makes one."""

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
        return self._writer.folder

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
        self._dumps = DumpFolder(self.folder / "dumps", self._dump_budget_bytes)
        self._was_opened = True

    def _examine(self, evidence: Evidence, site: Site) -> None:
        call = self._new_call(evidence, site)
        self._settle(call, Judge(evidence, self._config).verdict())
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
        Selection(steps, ops, [*as_patterns(skip_ops), *settings.blacklist], modules, sample),
        settings,
        stop_on_failure=stop_on_failure,
        dump_budget_bytes=dump_budget_mb * 2**20,
        max_op_bytes=max_op_mb * 2**20,
        quiet=quiet,
    )
