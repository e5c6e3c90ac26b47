"""What `check()` and `PtdbgDispatch` share: the findings that they keep, and the summary that they print."""

import os
import warnings
from pathlib import Path

import torch

from ._config import Config
from ._console import say
from ._intercept.evidence import Evidence
from ._intercept.mode import CheckingMode
from ._intercept.selection import Selection
from ._intercept.sites import Site
from ._judge.non_finite import PROPAGATED
from ._present.summary import NOTHING_CHECKED, Summary
from ._records import FAIL, PASS, WARN, Call, Output, flag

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
                    flag(output, WARN, "nan", "its inputs hold NaN, which no checked op made")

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
