"""`mstx-patch compare`: whether one run is slower than another."""

import json
import math
from pathlib import Path
from typing import Any

from .._format import BACKWARD, DATALOADER, FORWARD, LOAD, OPTIMIZER, SAVE, STEP
from .changes import what_grew
from .hotspots import Hotspot
from .phases import milliseconds
from .reader import InputError, blaming, check_version, read_header, read_text
from .recording import Recording
from .summary import SUMMARY_FORMAT, SUMMARY_VERSION, Summary, summarize

COMPARISON_FORMAT = "mstx-patch-comparison"
COMPARISON_VERSION = 1

Comparison = dict[str, Any]

# The mean notices what the median cannot: a checkpoint or a stall in every hundredth step.
_STEP_MEASURES = {"step p50": "p50_ms", "step mean": "mean_ms"}
_REDEFINED = {DATALOADER, FORWARD, OPTIMIZER, SAVE, LOAD}
FLOPS_RATIO = 1.05


class _Figures:
    """What a comparison needs of a trace, or of a summary that was stored with `--json`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        stored = path.is_file() and not read_header(path)
        summary = _stored_summary(path) if stored else summarize(Recording(path))
        with blaming(path):
            self.setting = {"clock": str(summary["clock"]), "number of ranks": int(summary["world_size"])}
            steps = summary["steady_steps"]
            self.by_calls = summary.get("steps_end_with") == "call"
            self.steps = {name: _time(steps[field]) for name, field in _STEP_MEASURES.items() if steps}
            self.phases = {name: _time(phase["p50_ms"]) for name, phase in summary["phases"].items()}
            # Summaries of the first release have no breakdown.
            self.is_from_first_release = "breakdown" not in summary
            self.has_code = "code" in summary
            self.step = [Hotspot.load(row) for row in summary["code"]["step"]] if self.has_code else []
            self.ranges = _step(summary)
            flops = (summary.get("throughput") or {}).get("flops_per_step")
            self.flops = flops and _time(flops)


def _step(summary: Summary) -> list[Hotspot]:
    """The phases of a usual step, from a summary that has no samples."""
    phases = summary["phases"]
    steps = phases.get(STEP, {}).get("count")
    return [
        Hotspot(name, None, None, None, _time(each["p50_ms"]) * 1e3 * _time(each["count"]) / _time(steps), 0)
        for name, each in phases.items()
        if steps and name in (DATALOADER, FORWARD, BACKWARD, OPTIMIZER)
    ]


def _time(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise ValueError(f"{value!r} is not a time")
    return float(value)


def _stored_summary(path: Path) -> Summary:
    try:
        summary = json.loads(read_text(path))
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path} is neither a trace nor the output of `summary --json`: {error}") from None
    if not isinstance(summary, dict) or summary.get("format") != SUMMARY_FORMAT:
        raise InputError(f"{path} is neither a trace nor the output of `summary --json`")
    check_version(path, summary.get("version"), SUMMARY_VERSION)
    return summary


def compare(baseline: Path, candidate: Path, threshold_percent: float, gated: list[str]) -> Comparison:
    """Step times decide, and the medians of the phases named in `gated`. Other phases only explain."""
    before, after = _Figures(baseline), _Figures(candidate)
    # Earlier releases gave a job without an optimizer no steps.
    if not (before.steps and after.steps) and (before.by_calls or after.by_calls) and gated:
        before.steps = after.steps = {}
    for side in (before, after):
        if not side.steps and (not gated or before.steps or after.steps):
            raise InputError(
                f"{side.path} has no step after its first: for such jobs, name a range with --phase"
            )
        for name in gated:
            if name not in side.phases:
                known = ", ".join(list(side.phases)[:20])
                raise InputError(f"{side.path} has no range named {name!r}: it has {known}")

    def row(measure: str, old: float, new: float, decides: bool) -> dict[str, Any]:
        return {
            "measure": measure,
            "baseline_ms": old,
            "candidate_ms": new,
            "change": new / old - 1 if old else None,
            "decides": decides,
            "slower": decides and new > old * (1 + threshold_percent / 100),
        }

    rows = [row(name, old, after.steps[name], True) for name, old in before.steps.items()]
    rows += [
        row(f"{name} p50", old, after.phases[name], name in gated)
        for name, old in before.phases.items()
        if name in after.phases and f"{name} p50" not in before.steps
    ]
    notes = [
        f"The runs differ in their {name}: {value} against {after.setting[name]}."
        for name, value in before.setting.items()
        if value != after.setting[name]
    ]
    for side, other in ((before, after), (after, before)):
        if only := [name for name in side.phases if name not in other.phases]:
            notes.append(f"Only in {side.path}: {', '.join(only[:10])}{', ...' * (len(only) > 10)}.")
    if any(side.is_from_first_release for side in (before, after)) and (
        changed := _REDEFINED.intersection(gated)
    ):
        notes.append(
            f"The first release timed other work as {', '.join(sorted(changed))}: record the baseline again."
        )
    slower = any(each["slower"] for each in rows)
    if slower and before.flops and after.flops and after.flops > FLOPS_RATIO * before.flops:
        notes.append(
            f"A step has {after.flops / before.flops:.2f} times the FLOPs: the model or batch has grown."
        )
    old, new = before.step, after.step
    if not (before.has_code and after.has_code):
        # Only the ranges are known on both sides.
        old, new = before.ranges, after.ranges
    return {
        "format": COMPARISON_FORMAT,
        "version": COMPARISON_VERSION,
        "slower": slower,
        "threshold_percent": threshold_percent,
        "measures": rows,
        "changes": [
            each.evidence()
            | {
                "baseline_ms": milliseconds(each.before),
                "candidate_ms": milliseconds(each.after),
                "message": f"{each}.",
            }
            for each in (what_grew(old, new) if slower else [])
        ],
        "notes": notes,
    }
