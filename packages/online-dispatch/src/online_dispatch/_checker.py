"""What `check()` and `PtdbgDispatch` share: the findings that they keep, and the summary that they print."""

import copy
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ._config import Config
from ._console import say
from ._graphs.graph import Graph, calls_of
from ._intercept.fallback import Fallback
from ._intercept.mode import CheckingMode
from ._intercept.modules import results_of
from ._intercept.selection import Selection, unmatched_ops
from ._intercept.sites import Site, is_outermost_module
from ._judge.flow import Flow, Places
from ._ops.arguments import Arguments
from ._ops.evidence import Evidence
from ._ops.facts import Op
from ._ops.tensors import is_ordinary, why_unreadable
from ._present.summary import NOTHING_CHECKED, Summary
from ._records import FAIL, PASS, WARN, Call, Output, set_reach

MAX_OP_MB = 1024
_MAX_KEPT = 10_000


class Checker(CheckingMode):
    """Keeps the findings, whichever files they also go to."""

    def __init__(
        self, selection: Selection, config: Config, max_op_bytes: float, fallback: Fallback | None = None
    ) -> None:
        super().__init__(selection, config, max_op_bytes, fallback)
        self.failures: list[Call] = []
        """The first 10,000 calls whose kernel was wrong."""
        self.warnings: list[Call] = []
        """The first 10,000 calls that made NaN or inf, or whose result the dtype could not hold."""
        self._summary = Summary()
        self._flow = Flow(self._origin_settled, self._origin_sent)
        self._rank = self._checked = 0

    @property
    def counts(self) -> dict[str, int]:
        """How many calls had each outcome: "pass", "warn", "fail" and "skip"."""
        counts = {**self._summary.statuses, "skip": self._summary.skipped}
        for call in self._flow.pending:
            counts[call.status] += 1
        return counts

    @property
    def skipped(self) -> dict[tuple[str, str], int]:
        """How many calls were not checked, by op and reason."""
        return {key: skip.calls for key, skip in self._summary.skips.items()}

    def summary(self) -> str:
        """The culprits so far, ranked."""
        with self._lock:
            summary = copy.deepcopy(self._summary) if self._flow.is_following else self._summary
            for call in self._flow.pending:
                summary.add(call)
            return summary.text()

    def _new_call(self, evidence: Evidence, site: Site) -> Call:
        module, phase, stack, forward_stack = site
        op, (inputs, layouts), device = evidence.op.name, evidence.describe_inputs(), evidence.device
        moment = self._rank, self._step, phase
        return Call(0, op, [], inputs, device, *moment, module, stack, forward_stack, None, layouts)

    def _settle(self, call: Call, outputs: list[Output]) -> None:
        call.index, call.outputs = self._checked, outputs
        self._checked += 1
        if call.phase == "backward":
            for output in outputs:
                # Some gradients are zero by construction, as that of a bias which a softmax cancels.
                if output.kind == "cancellation":
                    output.status = PASS

    def _keep(self, call: Call, evidence: Evidence, places: Places | None) -> bool:
        """Returns whether the verdict is final. Otherwise `_origin_settled` will get the call."""
        is_final = not (places and self._flow.follow(call, evidence, places))
        if is_final:
            self._summary.add(call)
        self._list(call)
        return is_final

    def _list(self, call: Call) -> None:
        if call.status != PASS:
            kept = self.failures if call.status == FAIL else self.warnings
            if len(kept) < _MAX_KEPT:
                kept.append(call)

    def _origin_settled(self, call: Call, reaches: str | None) -> None:
        was_warning = call.status == WARN
        set_reach(call, reaches)
        self._summary.add(call)
        if was_warning and call.status == PASS:
            self.warnings[:] = [other for other in self.warnings if other is not call]

    def _origin_sent(self, call: Call) -> None:
        pass

    def _send(self, op: Op, arguments: Arguments) -> Callable[[Any], None]:
        self._catch_up()
        return self._flow.send(op, arguments)

    def _catch_up(self) -> None:
        """Finish with every call so far."""

    def _step_ended(self) -> None:
        self._catch_up()
        self._flow.sweep()

    def _module_returned(self, result: Any) -> None:
        if is_outermost_module():
            self._catch_up()
            if self._flow.is_following:
                self._flow.returned(
                    item for _, item in results_of(result) if is_ordinary(item) and not why_unreadable(item)
                )

    def _run_graph(self, graph: Graph, compiled: Callable[..., Any], inputs: Sequence[Any]) -> Any:
        if self._is_checking:
            self._skip_graph(graph, "ran in compiled code, which only check() compares with eager")
        return compiled(*inputs)

    def _skip_graph(self, graph: Graph, reason: str, detail: str = "") -> None:
        """It counts as many calls as it has ops, so that the share of checked calls stays true."""
        self._skip(graph.op, reason, detail)
        self._summary.add_skip(graph.op, reason, calls=max(len(calls_of(graph.module)) - 1, 0))

    def _skip(self, op: str, reason: str, detail: str = "") -> None:
        self._summary.add_skip(op, reason, detail)

    def _settle_all(self) -> list[str]:
        """At the end of the run. Returns notes for the summary."""
        self._flow.sweep(is_last=True)
        return self._fallback.notes() if self._fallback else []

    def _unmatched(self) -> list[str]:
        fallback, seen = self._fallback, self._summary.ops
        notes = self._selection.unmatched(seen) + unmatched_ops(
            "tolerances", self._config.op_tolerances, seen
        )
        if fallback:
            notes += unmatched_ops(
                "fallback", fallback.patterns, {*seen, *fallback.replaced, *fallback.missed}
            )
        return notes

    def _conclude(self, folder: Path, unmatched: list[str], *, quiet: bool) -> None:
        if not quiet:
            say(f"{self.summary()}\n\nResults are in {folder}")
        if not self._summary.checked:
            message = f"online-dispatch: {NOTHING_CHECKED}. It ended in step {self._step}."
            warnings.warn(" ".join([message, *unmatched]), RuntimeWarning, stacklevel=4)
        elif quiet:
            for note in unmatched:
                say(f"online-dispatch: {note}")
