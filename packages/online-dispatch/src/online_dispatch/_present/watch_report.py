"""The page of a watched run, of bounded size for any number of steps, modules and ranks."""

import math
import statistics
from pathlib import Path
from typing import Any

from .._records import StepFigures, worse
from .._store.reader import SavedRank, records_in
from .._store.watched import FIGURES, TOTALS, alarms_of, steps_of
from .report import write_page
from .watch_summary import WatchSummary, command_for

MAX_POINTS = 600
_MAX_MODULES = 400
_MAX_TRACKS = 8
_MAX_ALARMS = 100


def _merge(first: StepFigures, second: StepFigures) -> StepFigures:
    for name in TOTALS:
        if (value := getattr(second, name)) is not None:
            setattr(first, name, worse(getattr(first, name), value))
    for name in FIGURES:
        table = getattr(first, name)
        table |= {module: worse(table.get(module), value) for module, value in getattr(second, name).items()}
    return first


def _points(saved: SavedRank) -> tuple[list[StepFigures], int, int]:
    """The largest figures of each stretch of steps, the width of a stretch, and the number of steps."""
    points: list[StepFigures] = []
    width, count = 1, 0
    for step in steps_of(saved):
        if count % width:
            _merge(points[-1], step)
        elif len(points) < MAX_POINTS:
            points.append(step)
        else:
            points, width = [*map(_merge, points[::2], points[1::2]), step], 2 * width
        count += 1
    return points, width, count


def _cell(value: float | None, usual: float | None) -> str:
    if value is None or not math.isfinite(value):
        return " " if value is None else "x"
    if not usual or value <= 3 * usual:
        return "0"
    return str(min(9, math.ceil(3 * math.log10(value / usual))))


def _rows(tables: list[dict[str, float]], calm: int, culprits: set[str]) -> list[dict[str, Any]]:
    """A module's usual size is its median before the first alarm."""
    names, rows = list(dict.fromkeys(name for table in tables for name in table)), []
    outermost = set(sorted(names, key=lambda name: (name not in culprits, name.count(".")))[:_MAX_MODULES])
    for name in filter(outermost.__contains__, names):
        values = [table.get(name) for table in tables]
        finite = [value for value in values if value is not None and math.isfinite(value)]
        usual = statistics.median(finite[: max(calm, 1)]) if finite else None
        cells = "".join(_cell(value, usual) for value in values)
        rows.append({"name": name, "usual": usual, "largest": max(finite, default=None), "cells": cells})
    return rows


def write_watch_report(run: Path, ranks: list[SavedRank], target: Path) -> WatchSummary:
    program = next(records_in(ranks[0].path, ("run",)), {}).get("program", [])
    summary = WatchSummary(
        list(map(str, program)), 0, [alarm for saved in ranks for alarm in alarms_of(saved)]
    )
    origins = summary.origins()
    first_step, culprits = origins[0][0].step if origins else math.inf, {alarm.module for alarm, _ in origins}
    began = [alarm.rank for alarm, _ in origins]
    ordered = sorted(ranks, key=lambda saved: began.index(saved.rank) if saved.rank in began else len(began))
    tracks: list[dict[str, Any]] = []
    for saved in ordered:
        if len(tracks) == _MAX_TRACKS:
            break
        points, width, count = _points(saved)
        summary.steps = max(summary.steps, count)
        if not points:
            continue
        name = f"rank {saved.rank}, {saved.process}" if saved.process else f"rank {saved.rank}"
        track: dict[str, Any] = {"name": name, "width": width, "steps": [point.step for point in points]}
        for total in TOTALS:
            values = (getattr(point, total) for point in points)
            track[total] = [value if value is None or math.isfinite(value) else "nan" for value in values]
        calm = sum(point.step + width <= first_step for point in points)
        tracks.append(
            track | {each: _rows([getattr(p, each) for p in points], calm, culprits) for each in FIGURES}
        )
    alarms = [
        vars(alarm) | {"others": others, "command": command_for(alarm, summary.program)}
        for alarm, others in origins[:_MAX_ALARMS]
    ]
    notes = [note for saved in ranks for note in saved.notes]
    data = {"title": run.resolve().name, "headline": summary.headline(), "notes": notes}
    write_page("watch", data | {"alarms": alarms, "tracks": tracks}, target)
    return summary
