"""What is known about one checked call.

Users get these objects, so every field and method is public. The fields are also the stored format's keys.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

PASS, WARN, FAIL = "pass", "warn", "fail"
SEVERITY = {PASS: 0, WARN: 1, FAIL: 2}
# What an op's NaN or inf reaches, if that is not the loss, a gradient or the output.
NOTHING, FINITE_VALUES = "nothing", "finite values"
LOSS, OTHER_RANKS = "the loss", "other ranks"
RECEIVED = "received"
"""The kind of a warning for NaN or inf that another rank has made."""
# Reasons for a skip that leave nothing unchecked.
TRACED = "ran on fake tensors, or while being traced"
FILTERED = "is filtered out"
COMPILED = "torch.compile."
"""How the op of a compiled graph's call begins. The name of the backend follows."""
NOT_COMPUTING = ("computes nothing", "returns uninitialised memory", TRACED)
_NON_FINITE_KINDS = ("overflow", "nan", "inf", "non-finite", RECEIVED)


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}"


Stack = tuple[Frame, ...]
"""Outermost frame first, without torch's own frames: the last is the line that called the op."""


@dataclass
class Stats:
    """One side of a comparison. The figures are over its finite values."""

    max: float | None = None
    min: float | None = None
    mean: float | None = None
    norm: float | None = None
    nan: int = 0
    inf: int = 0


@dataclass
class Output:
    """One returned or modified tensor against its reference. `ratio` is error over tolerance."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    device: Stats
    reference: Stats
    status: str = PASS
    kind: str = ""
    reason: str = ""
    ratio: float | None = None
    cosine: float | None = None
    max_abs_error: float | None = None
    max_rel_error: float | None = None
    max_ulps: float | None = None
    error_map: tuple[str, ...] = ()
    """Where a failed output is wrong: rows of digits, from 0 for right to 9 for all wrong."""


@dataclass
class Call:
    """One checked call of an operator, and where in the program it happened."""

    index: int
    op: str
    outputs: list[Output]
    inputs: str = ""
    device: str = ""
    rank: int = 0
    step: int = 0
    phase: str = ""
    module: str = ""
    stack: Stack = ()
    forward_stack: Stack = ()
    dump: str | None = None
    layouts: str = ""
    process: str = ""
    """The name of the process that made the call, if the job started that one."""
    replaced: bool = False
    """Whether the job went on with the CPU's result."""
    reaches: str | None = None
    """Where the NaN or inf that it made has got to, once that is known."""
    self_checked: bool = False
    """Whether its reference came from the very kernel under test, for want of another implementation."""

    @property
    def worst(self) -> Output:
        """The output that decides the verdict."""
        if len(self.outputs) == 1:
            return self.outputs[0]
        return max(self.outputs, key=lambda output: (SEVERITY[output.status], output.ratio or 0.0))

    @property
    def status(self) -> str:
        return self.worst.status

    @property
    def kind(self) -> str:
        return self.worst.kind

    @property
    def reason(self) -> str:
        worst = self.worst
        return f"{worst.name}: {worst.reason}" if worst.reason and len(self.outputs) > 1 else worst.reason

    @property
    def source(self) -> Frame | None:
        """The line to look at: for a backward op, the forward line that it differentiates."""
        stack = self.forward_stack or self.stack
        return stack[-1] if stack else None

    def __str__(self) -> str:
        source = f"\n  at {self.source}" if self.source else ""
        return f"{place_of(self)}: {self.reason or self.status}{source}"


@dataclass
class Skip:
    """The calls of one op that were not checked, for one reason."""

    op: str
    reason: str
    detail: str = ""
    calls: int = 0


@dataclass
class StepFigures:
    """What `watch` has measured in one step: three figures for the whole, and three for each module."""

    step: int
    loss: float | None = None
    gradient: float | None = None
    update: float | None = None
    activations: dict[str, float] = field(default_factory=dict)
    gradients: dict[str, float] = field(default_factory=dict)
    updates: dict[str, float] = field(default_factory=dict)


STAGES = ("batch", "forward", "loss", "backward", RECEIVED, "update")


@dataclass
class Alarm:
    """A step of a watched run in which NaN or inf appeared, or a figure jumped."""

    step: int
    rank: int
    kind: str
    """"nan", for inf too, or "spike"."""
    reason: str
    stage: str
    """Where in the step it began: one of STAGES."""
    module: str = ""
    """The first that shows it."""
    detail: str = ""
    position: int = 0
    """How many modules came before that one in its stage."""
    kept: str | None = None
    """The file with the step's batch and random state."""

    def __str__(self) -> str:
        return f"step {self.step}, rank {self.rank}: {self.reason}. {self.detail}."


def moment_of(call: Call) -> str:
    return ", ".join(filter(None, (f"rank {call.rank}", call.process, f"step {call.step}", call.phase)))


def place_of(call: Call) -> str:
    module = f" in {call.module}" if call.module else ""
    return f"{call.op}{module} ({moment_of(call)})"


def makes_non_finite(call: Call) -> bool:
    return any(
        output.status != PASS
        and output.kind in _NON_FINITE_KINDS
        and (output.device.nan or output.device.inf)
        for output in call.outputs
    )


def does_harm(call: Call) -> bool:
    """Whether it makes NaN or inf that are not known to be thrown away."""
    return makes_non_finite(call) and call.reaches not in (NOTHING, FINITE_VALUES)


def set_reach(call: Call, reaches: str | None) -> None:
    """NaN or inf that came to nothing is no finding, unless the kernel was wrong to make it."""
    call.reaches = reaches
    for output in call.outputs:
        if reaches == NOTHING and output.status == WARN and output.kind in _NON_FINITE_KINDS:
            output.status = PASS
    if call.status == PASS:
        call.dump = None


def flag(output: Output, status: str, kind: str, reason: str) -> Output:
    """Record a finding, unless one at least as grave is known."""
    if not output.kind or SEVERITY[status] > SEVERITY[output.status]:
        output.status, output.kind, output.reason = status, kind, reason
    return output


def worse(first: float | None, second: float) -> float:
    """The larger, or NaN."""
    return second if first is None or not (second <= first or math.isnan(first)) else first
