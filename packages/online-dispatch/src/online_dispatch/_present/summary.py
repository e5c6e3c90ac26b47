"""A running tally of a run, in bounded memory, and its text for the terminal."""

import math
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from .._console import counted
from .._records import (
    COMPILED,
    FAIL,
    FILTERED,
    LOSS,
    NOT_COMPUTING,
    PASS,
    RECEIVED,
    WARN,
    Call,
    Skip,
    does_harm,
    moment_of,
)
from .contrast import Contrast

NOTHING_CHECKED = "NOTHING WAS CHECKED, so this run says nothing about any operator"
SECTIONS = (
    "Failed: the kernel is wrong",
    "Warned: NaN or inf that does harm",
    "Warned: the dtype cannot hold it",
)
_MAX_MODULES = 64
_SHOWN = 10
_ROUTINE_SKIPS = (*NOT_COMPUTING, FILTERED)


@dataclass
class Culprit:
    """All the calls of one op that went wrong in one way."""

    first: Call
    calls: int = 0
    replaced: int = 0
    ratio: float = 0.0
    modules: set[str] = field(default_factory=set)
    reaches_loss: bool = False

    @property
    def section(self) -> int:
        """Its place in SECTIONS."""
        return 0 if self.first.status == FAIL else 1 if does_harm(self.first) else 2


def _earliness(call: Call) -> tuple[object, ...]:
    return call.step, call.kind == RECEIVED, call.index


def _listed(ops: list[str]) -> str:
    return ", ".join(ops[:3]) + (", ..." if len(ops) > 3 else "")


class Summary:
    def __init__(self) -> None:
        self.statuses = dict.fromkeys((PASS, WARN, FAIL), 0)
        self.skips: dict[tuple[str, str], Skip] = {}
        self.notes: list[str] = []
        self.first_non_finite: Call | None = None
        self._calls_by_op: Counter[str] = Counter()
        self._self_checked: Counter[str] = Counter()
        self._contrasts: defaultdict[str, Contrast] = defaultdict(Contrast)
        self._culprits: dict[tuple[str, str, str, bool], Culprit] = {}
        self._receivers: dict[int, Call] = {}

    @property
    def checked(self) -> int:
        return sum(self.statuses.values())

    @property
    def skipped(self) -> int:
        return sum(skip.calls for skip in list(self.skips.values()))

    @property
    def ops(self) -> set[str]:
        """All that were seen, checked or not."""
        return {*self._calls_by_op, *(op for op, _ in self.skips)}

    def add(self, call: Call) -> None:
        worst = call.worst
        self.statuses[worst.status] += 1
        self._calls_by_op[call.op] += 1
        if call.self_checked:
            self._self_checked[call.op] += 1
        if not call.op.startswith(COMPILED):
            self._contrasts[call.op].add(call, worst.status == FAIL)
        if worst.status == PASS:
            return
        culprit = self._culprits.setdefault(
            (call.op, worst.status, worst.kind, worst.status == WARN and does_harm(call)), Culprit(call)
        )
        if (call.step, call.index) < (
            culprit.first.step,
            culprit.first.index,
        ) and call.rank == culprit.first.rank:
            culprit.first = call  # An op that makes NaN or inf is added once it is known what they reach.
        culprit.calls += 1
        culprit.reaches_loss |= call.reaches == LOSS
        culprit.replaced += call.replaced
        culprit.ratio = max(culprit.ratio, worst.ratio or 0.0)
        if len(culprit.modules) < _MAX_MODULES:
            culprit.modules.add(call.module)
        self.add_origin(call)

    def add_origin(self, call: Call) -> None:
        """A candidate for the first NaN or inf. In its step, one that a rank has only received comes last."""
        if not does_harm(call):
            return
        if call.kind == RECEIVED and len(self._receivers) < _SHOWN:
            self._receivers.setdefault(call.rank, call)
        first = self.first_non_finite
        if first is None or _earliness(call) < _earliness(first):
            self.first_non_finite = call

    def origin_lines(self) -> list[str]:
        first = self.first_non_finite
        if first is None:
            return []
        lines = [f"First NaN or inf: {first}", *[f"  It reaches {first.reaches}."] * bool(first.reaches)]
        return lines + [
            f"  Rank {rank} receives it in step {call.step}, where it reaches {call.reaches or 'later ops'}."
            for rank, call in sorted(self._receivers.items())
            if first.kind != RECEIVED and rank != first.rank
        ]

    def add_skip(self, op: str, reason: str, detail: str = "", calls: int = 1) -> Skip:
        skip = self.skips.get((op, reason)) or self.skips.setdefault((op, reason), Skip(op, reason, detail))
        skip.calls += calls
        return skip

    def add_saved(self, skips: Iterable[Skip], notes: list[str]) -> None:
        for skip in skips:
            self.add_skip(**vars(skip))
        self.notes += [note for note in dict.fromkeys(notes) if note not in self.notes]

    def contrast_of(self, culprit: Culprit) -> str:
        return self._contrasts[culprit.first.op].text() if culprit.first.status == FAIL else ""

    def advice(self) -> str:
        """How to go on, if some failed calls did not fall back. msprobe's files lack the ops' full names."""
        failed = [item for item in self.culprits() if item.first.status == FAIL and item.first.phase]
        failed = [item for item in failed if not item.first.op.startswith(COMPILED)]
        if all(item.replaced == item.calls for item in failed):
            return ""
        ops = ",".join(dict.fromkeys(item.first.op.rpartition(".")[0] for item in failed))
        return (
            f"To go on with the CPU's results, run with --fallback {shlex.quote(ops)}, or pass check() "
            f"fallback={ops!r}. Add --no-check to do only that."
        )

    def caveat(self) -> str:
        """Which calls had no reference but their own kernel."""
        if not self._self_checked:
            return ""
        ops = [op for op, _ in self._self_checked.most_common()]
        return (
            f"{counted(self._self_checked.total(), 'call')} had no second opinion: the reference was the "
            f"very CPU kernel under test, so a fault in every dtype would pass ({_listed(ops)})."
        )

    def calls_of(self, op: str) -> int:
        return self._calls_by_op[op]

    def culprits(self) -> list[Culprit]:
        """Failures, with what is beyond measuring first and then by the size of the error. Then NaN and inf,
        with those that reach the loss first. Then the other warnings."""

        def rank(culprit: Culprit) -> tuple[object, ...]:
            first = culprit.first
            if culprit.section:
                return (
                    culprit.section,
                    first.kind == RECEIVED,
                    not culprit.reaches_loss,
                    first.step,
                    first.index,
                )
            is_measured = culprit.ratio > 1
            return 0, is_measured, -culprit.ratio * is_measured, first.step, first.index

        return sorted(self._culprits.values(), key=rank)

    def headline(self) -> str:
        if not self.checked:
            return NOTHING_CHECKED
        unchecked = sum(skip.calls for skip in list(self.skips.values()) if skip.reason not in NOT_COMPUTING)
        share = math.floor(1000 * self.checked / (self.checked + unchecked)) / 10
        return (
            f"{counted(self.checked, 'call')} checked: {self.statuses[FAIL]:,} failed, "
            f"{self.statuses[WARN]:,} warned, {self.statuses[PASS]:,} passed; "
            f"{f'{share:g}' if share else 'under 0.1'}% of the calls that compute"
        )

    def text(self) -> str:
        lines = [f"online-dispatch: {self.headline()}"]
        for section, title in enumerate(SECTIONS):
            culprits = [culprit for culprit in self.culprits() if culprit.section == section]
            if culprits:
                lines += ["", title]
            for number, culprit in enumerate(culprits[:_SHOWN], 1):
                lines += self._describe(number, culprit)
            if len(culprits) > _SHOWN:
                lines.append(f"  and {len(culprits) - _SHOWN} more")
        if origin := self.origin_lines():
            lines += ["", *origin]
        if advice := self.advice():
            lines += ["", advice]
        if caveat := self.caveat():
            lines += ["", caveat]
        if skips := self._skip_lines():
            lines += ["", "Skipped", *skips]
        return "\n".join(lines + [f"\nNote: {note}" for note in self.notes])

    def _describe(self, number: int, culprit: Culprit) -> list[str]:
        call = culprit.first
        size = (
            f", up to {culprit.ratio:.3g}x the tolerance"
            if 1 < culprit.ratio < 1e15 and call.status == FAIL
            else ""
        )
        others = len(culprit.modules) - 1
        more = "+" if len(culprit.modules) == _MAX_MODULES else ""
        module = f", in {call.module}" if call.module else ""
        module += f" (and {others}{more} other module{'s' * (others > 1)})" if others else ""
        details = [
            call.reason,
            self.contrast_of(culprit),
            call.phase and f"first on {moment_of(call)}{module}",
            call.source and f"{'forward line' if call.forward_stack else 'at'} {call.source}",
            call.dump and f"{'reproducer' if call.op.startswith(COMPILED) else 'dump'} {call.dump}",
        ]
        share = f"{culprit.calls:,} of {counted(self.calls_of(call.op), 'call')}"
        return [f"{number:>3}. {call.op}: {call.kind} in {share}{size}", *(f"     {d}" for d in details if d)]

    def _skip_lines(self) -> list[str]:
        by_reason: dict[str, list[Skip]] = {}
        for skip in sorted(self.skips.values(), key=lambda skip: -skip.calls):
            if not self.checked or skip.reason not in _ROUTINE_SKIPS:
                by_reason.setdefault(skip.reason, []).append(skip)
        lines = []
        for reason, skips in by_reason.items():
            ops = _listed([skip.op for skip in skips])
            detail = f" ({skips[0].detail})" if skips[0].detail else ""
            lines.append(
                f"  {counted(sum(skip.calls for skip in skips), 'call')} of {ops}: it {reason}{detail}"
            )
        return lines
