"""Telling a NaN or a spike from a run's usual figures, and finding where in the step it begins."""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from .._records import RECEIVED, Alarm, StepFigures

NAN, SPIKE = "nan", "spike"
_WINDOW = 64
_MIN_HISTORY = 5
_JUMP = 10
_CREEP = 100
Figures = Sequence[tuple[str, float]]
"""By module, in the order of the step."""


class History:
    """One figure's latest values."""

    def __init__(self, *, is_steady: bool = False) -> None:
        """A steady figure, as a loss is, may also spike by leaving its usual spread far behind."""
        self._values: deque[float] = deque(maxlen=_WINDOW)
        self._record = 0.0
        self._is_steady = is_steady

    def add(self, what: str, value: float) -> tuple[str, str] | None:
        """The kind of alarm and its reason, if this value is cause for one."""
        if not math.isfinite(value):
            return NAN, f"{what} is {'NaN' if math.isnan(value) else value}"
        usual = self._usual_if_spike(value) if len(self._values) >= _MIN_HISTORY else None
        self._values.append(value)
        self._record = max(self._record, value)
        return None if usual is None else (SPIKE, f"{what} jumps from {usual:.3g} to {value:.3g}")

    def _usual_if_spike(self, value: float) -> float | None:
        ordered = sorted(self._values)
        # Given enough values the top two are left out, so that one spike does not hide the next.
        low, median, high = (
            ordered[0],
            ordered[len(ordered) // 2],
            ordered[-1 - 2 * (len(ordered) >= _WINDOW // 2)],
        )
        size = max(high, -low)
        has_jumped = value > _JUMP * size > 0
        has_crept = value > self._record and value > _CREEP * median > 0 and median > low
        has_left = (
            self._is_steady
            and len(ordered) >= 20
            and value > high + 5 * (high - low)
            and value > 2 * size > 0
        )
        return median if has_jumped or has_crept or has_left else None


class Peaks:
    """Each module's largest output so far. A norm further on can hide a huge one from the loss."""

    def __init__(self) -> None:
        self._peaks: dict[str, float] = {}
        self._steps = 0

    def add_step(self, figures: dict[str, float]) -> None:
        self._steps += 1
        peaks = self._peaks
        peaks.update((name, value) for name, value in figures.items() if value > peaks.get(name, 0.0))

    def judge(self, figures: Figures) -> tuple[str, str] | None:
        for name, value in figures if self._steps >= _MIN_HISTORY else ():
            if math.inf > value > _CREEP * (peak := self._peaks.get(name, math.inf)):
                return SPIKE, f"the output of {name} jumps from at most {peak:.3g} to {value:.3g}"
        return None


class Origin(NamedTuple):
    position: int
    name: str
    value: float
    usual: float | None

    def text(self, figure: str) -> str:
        if not math.isfinite(self.value):
            return f"its {figure} holds {'NaN' if math.isnan(self.value) else 'inf'}"
        return f"its {figure} grows from {self.usual:.3g} to {self.value:.3g}"


def first_unusual(figures: Figures, usual: dict[str, float], kind: str, least: float = 2) -> Origin | None:
    """The first that is NaN or inf, or has grown much, unlike in the last calm step."""
    ratios = [value / usual[name] for name, value in figures if 0 < usual.get(name, 0) < math.inf]
    # Earlier modules vary a little in any step, and later ones may damp the spike or magnify it.
    limit = max(least, min(_JUMP, math.sqrt(max(ratios, default=1))))
    for position, (name, value) in enumerate(figures):
        if kind == NAN:
            # A module that makes a mask has an infinite output in every step.
            is_unusual = not math.isfinite(value) and math.isfinite(usual.get(name, 0.0))
        else:
            is_unusual = value > limit * usual.get(name, math.inf) > 0
        if is_unusual:
            return Origin(position, name, value, usual.get(name))
    return None


def trace(
    alarm: Alarm, in_batch: Origin | None, activations: Figures, gradients: Figures, calm: StepFigures
) -> None:
    """Fill in where it begins. So far its stage is that of the figure which has raised it."""
    origin = first_unusual(activations, calm.activations, alarm.kind)
    if in_batch:
        alarm.stage = "batch"
        alarm.detail = f"It begins in the batch, with {in_batch.name}: {in_batch.text('data')}"
        alarm.detail += f". The first module to show it is {origin.name}" if origin else ""
    elif origin:
        alarm.stage, alarm.detail = "forward", f"It begins in {origin.name}, forward: {origin.text('output')}"
    elif alarm.stage == "backward" and (origin := first_unusual(gradients, calm.gradients, alarm.kind)):
        alarm.detail = f"It begins in {origin.name}, backward: {origin.text('gradient')}"
    elif alarm.stage == RECEIVED:
        alarm.detail = "It came from another rank: this one's own gradients were as usual"
    else:
        alarm.detail = "It begins in the loss itself" if alarm.stage == "loss" else "No one module stands out"
    if origin:
        alarm.module, alarm.position = origin.name, origin.position
