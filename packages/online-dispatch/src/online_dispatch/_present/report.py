"""`online-dispatch report`: one HTML page that needs nothing else, of bounded size for any run."""

import heapq
import json
import re
from importlib.resources import files
from pathlib import Path
from typing import Any

from .._records import FAIL, PASS, SEVERITY, WARN, Call, Stack, does_harm
from .._store.reader import open_run
from .summary import Summary

MAX_ROWS = 4000
"""For each status."""
_MAX_POINTS = 1000
_MAX_OUTPUTS = 8


class _Track:
    """One rank's line on the chart: the worst call of each stretch, the stretches growing with the run."""

    def __init__(self) -> None:
        self.width = 1
        self.points: list[Call] = []
        self.length = 0

    def add(self, call: Call) -> None:
        if self.length % self.width:
            self.points[-1] = max(self.points[-1], call, key=_gravity)
        elif len(self.points) < _MAX_POINTS:
            self.points.append(call)
        else:
            pairs = zip(self.points[::2], self.points[1::2], strict=True)
            self.points = [*(max(pair, key=_gravity) for pair in pairs), call]
            self.width *= 2
        self.length += 1


def _gravity(call: Call) -> tuple[int, bool, float]:
    worst = call.worst
    return SEVERITY[worst.status], worst.status != PASS and does_harm(call), worst.ratio or 0.0


def _row(call: Call, stacks: dict[Stack, int]) -> dict[str, Any]:
    worst = call.worst
    others = [output for output in call.outputs if output is not worst][: _MAX_OUTPUTS - 1]
    return vars(call) | {
        "reason": call.reason,
        "harms": does_harm(call),
        "source": str(call.source or ""),
        "outputs": [worst, *others],
        "stack": stacks.setdefault(call.stack, len(stacks)),
        "forward_stack": stacks.setdefault(call.forward_stack, len(stacks)),
    }


def _gather(run: Path) -> tuple[Summary, dict[str, Any]]:
    summary = Summary()
    tracks: dict[int, _Track] = {}
    # The earliest findings of all ranks, and the passes that came closest to failing.
    kept: dict[str, list[tuple[float, int, int, Call]]] = {PASS: [], WARN: [], FAIL: []}
    for number, saved in enumerate(open_run(run)):
        track = tracks[number] = _Track()
        for call in saved.calls():
            summary.add(call)
            track.add(call)
            status = call.status
            entry = ((call.worst.ratio or 0.0) * (status == PASS), -track.length, -number, call)
            (heapq.heappush if len(kept[status]) < MAX_ROWS else heapq.heappushpop)(kept[status], entry)
        summary.add_saved(saved.skips.values(), saved.notes)

    culprits = summary.culprits()
    shown = [entry[-1] for entries in kept.values() for entry in entries]
    shown += [culprit.first for culprit in culprits]
    shown += [call for track in tracks.values() for call in track.points]
    calls = sorted({id(call): call for call in shown}.values(), key=lambda call: (call.index, call.rank))
    positions = {id(call): position for position, call in enumerate(calls)}
    stacks: dict[Stack, int] = {}
    return summary, {
        "title": run.resolve().name,
        "headline": summary.headline(),
        "checked": summary.checked,
        "notes": [*summary.notes, *filter(None, [summary.caveat()])],
        "statuses": summary.statuses,
        "origin": summary.origin_lines()[1:],
        "advice": summary.advice(),
        "firstNonFinite": positions.get(id(summary.first_non_finite)),
        "culprits": [
            {
                "row": positions[id(item.first)],
                "calls": item.calls,
                "of": summary.calls_of(item.first.op),
                "contrast": summary.contrast_of(item),
            }
            for item in culprits
        ],
        "skips": sorted(summary.skips.values(), key=lambda skip: (skip.reason, -skip.calls)),
        "points": [positions[id(call)] for track in tracks.values() for call in track.points],
        "callsPerPoint": max(track.width for track in tracks.values()),
        "rows": [_row(call, stacks) for call in calls],
        "stacks": [[str(frame) for frame in stack] for stack in stacks],
    }


def write_page(name: str, data: dict[str, Any], target: Path) -> None:
    assets = files(__package__) / "page"
    parts = {
        "style": (assets / "page.css").read_text("utf-8"),
        "script": "".join((assets / f"{part}.js").read_text("utf-8") for part in ("common", name)),
        # With no "<" in it, nothing that a user named can end the script element.
        "data": json.dumps(data, separators=(",", ":"), default=vars).replace("<", "\\u003c"),
    }
    page = re.sub(r"\{\{(\w+)\}\}", lambda slot: parts[slot[1]], (assets / f"{name}.html").read_text("utf-8"))
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text(page, "utf-8")


def write_report(run: Path, target: Path) -> Summary:
    summary, data = _gather(run)
    write_page("page", data, target)
    return summary
