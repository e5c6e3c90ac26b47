"""Each range's count, share and percentiles, over all ranks."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .._format import (
    BACKWARD,
    CLOSURE,
    COLLECTIVE,
    COMPILE,
    CONTROL,
    DATALOADER,
    EVALUATION,
    FORWARD,
    GC,
    GENERATE,
    LOAD,
    OPTIMIZER,
    PHASE,
    SAVE,
    STEP,
)
from .events import OPEN
from .intervals import Times, percentile
from .owners import user_name
from .recording import Recording
from .timeline import Timeline

_IN_EVALUATION = {name: f"{name} ({EVALUATION})" for name in (DATALOADER, FORWARD)}
ROLLOUT = "rollout"
_IN_ROLLOUT = f"{FORWARD} ({ROLLOUT})"
_ORDER = (
    STEP,
    DATALOADER,
    FORWARD,
    BACKWARD,
    OPTIMIZER,
    GENERATE,
    EVALUATION,
    *_IN_EVALUATION.values(),
    ROLLOUT,
    _IN_ROLLOUT,
    COMPILE,
    SAVE,
    LOAD,
    GC,
)
_KINDS = {PHASE: "phase", COLLECTIVE: "collective"}


class _Row(NamedTuple):
    category: str
    name: str
    background: bool = False


def milliseconds(microseconds: float) -> float:
    return round(float(microseconds) / 1e3, 6)


def _durations(timeline: Timeline, trains: bool) -> Iterator[tuple[_Row, Times]]:
    first, last = timeline.extent
    for key, ranges in timeline.ranges.items():
        category, name = key[:2]
        if category == CONTROL or (category, name) == (PHASE, CLOSURE) or key.detail == OPEN:
            continue
        if (category, name) == (PHASE, GC):
            if trains:
                yield _Row(PHASE, GC), ranges.durations[(first <= ranges.starts) & (ranges.starts < last)]
        elif not (trains and timeline.holds_up_training(key)):
            yield _Row(category, name, background=True), ranges.durations
        elif category == PHASE and name in _IN_EVALUATION:
            training, others = timeline.split(ranges)
            rolling = timeline.rollouts.contain(others.starts)
            yield _Row(PHASE, name), training.durations
            yield _Row(PHASE, _IN_EVALUATION[name]), others.durations[~rolling]
            yield _Row(PHASE, _IN_ROLLOUT), others.durations[rolling]
        elif (category, name) == (PHASE, EVALUATION):
            rolling = timeline.rollouts.contain(ranges.starts)
            yield _Row(PHASE, EVALUATION), ranges.durations[~rolling]
            yield _Row(PHASE, ROLLOUT), ranges.durations[rolling]
        elif (category, name) == (PHASE, OPTIMIZER):
            yield _Row(PHASE, OPTIMIZER), timeline.own_time(ranges)
        else:
            yield _Row(category, name), ranges.durations
    if trains:
        yield _Row(PHASE, FORWARD), timeline.derived_forwards.durations


def _figures(parts: list[Times], recorded: float) -> dict[str, Any]:
    times = np.concatenate(parts)
    times.sort()
    p50, p99, longest = percentile(times, 50), percentile(times, 99), times[-1]
    total = float(np.cumsum(times, out=times)[-1])
    return {
        "count": len(times),
        "share": total / recorded if recorded > 0 else 0.0,
        "total_ms": milliseconds(total),
        "p50_ms": milliseconds(p50),
        "p99_ms": milliseconds(p99),
        "max_ms": milliseconds(longest),
    }


def phase_table(recording: Recording) -> dict[str, dict[str, Any]]:
    ranks = recording.ranks
    rows: dict[_Row, list[Times]] = defaultdict(list)
    for timeline in recording.timelines:
        trainer = ranks[timeline.process.rank]
        if timeline is not trainer and len(timeline.steps) and timeline.by_calls == trainer.by_calls:
            continue  # Replaced by a restart.
        for row, durations in _durations(timeline, timeline is trainer):
            if len(durations):
                rows[row].append(durations)
    recorded = sum(timeline.recorded(*timeline.extent) for timeline in ranks.values())
    figures = {row: _figures(parts, recorded) for row, parts in rows.items()}
    derived = any(len(each.derived_forwards) for each in ranks.values())

    def place(row: _Row) -> tuple[Any, ...]:
        known = _ORDER.index(row.name) if row.category == PHASE and row.name in _ORDER else len(_ORDER)
        return row.background, known, row.category not in _KINDS, -figures[row]["total_ms"]

    phases: dict[str, dict[str, Any]] = {}
    for row in sorted(rows, key=place):
        category, name, background = row
        title = (name if category in _KINDS else user_name(category, name)) + " (background)" * background
        while title in phases:  # A user's range with the name of one of ours.
            title = f"{category}/{title}"
        phases[title] = {
            "kind": _KINDS.get(category, "user"),
            **figures[row],
            "derived": derived and row == _Row(PHASE, FORWARD),
            "background": background,
        }
    return phases
