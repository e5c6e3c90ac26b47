"""`mstx-patch summary`: the figures, as the document that `--json` prints."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np

from .._format import BACKWARD, EVALUATION, FORWARD, GENERATE, MEMORY, PEAK_MEMORY, Line
from .device import device_summary, pooled
from .headline import headline
from .hotspots import by_line, grouped, merged, samples_in, time_in
from .intervals import Times, percentile
from .owners import DERIVED_FORWARD, NO_PHASE, user_name
from .phases import milliseconds, phase_table
from .recording import Recording, name_ranks
from .throughput import throughput
from .timeline import Timeline
from .tree import module_tree
from .verdicts import judge

SUMMARY_FORMAT = "mstx-patch-summary"
SUMMARY_VERSION = 1

# Time in no phase is large from this share, if it is also more than a small job's own bookkeeping.
LARGE_SHARE = 0.20
LARGE_US_PER_STEP = 1_000
LARGE_US = 100_000
MAX_LINES = 5
MAX_RECOMPILES = 1000
MAX_HOT_LINES = 20
MAX_HOTSPOTS = 500
SMALLEST_MODULE_SHARE = 0.002
_MODULE_PHASES = {
    "forward_ms": (FORWARD, DERIVED_FORWARD, GENERATE),
    "backward_ms": (BACKWARD,),
    "evaluation_ms": (EVALUATION,),
}

Summary = dict[str, Any]


def summarize(recording: Recording, peak_flops: float | None = None) -> Summary:
    ranks = recording.ranks.values()
    devices = sorted({timeline.status.device for timeline in ranks if timeline.status.device})
    synced = all(timeline.process.sync for timeline in ranks)
    marks = sum((timeline.marks for timeline in recording.timelines), Counter())
    summary = {
        "format": SUMMARY_FORMAT,
        "version": SUMMARY_VERSION,
        "clock": "device" if synced and set(devices) - {"cpu"} else "host",
        "devices": devices,
        "world_size": recording.run.world_size,
        "steps_end_with": "call" if any(timeline.by_calls for timeline in ranks) else "update",
        "forward_requested": any(timeline.status.wants_forward for timeline in ranks),
        "steady_steps": _step_times(np.concatenate([timeline.steady_steps.durations for timeline in ranks])),
        "breakdown": _breakdown(recording),
        "phases": phase_table(recording),
        "code": _code(recording),
        "throughput": throughput(recording, peak_flops),
        "device": device_summary(pooled([*recording.devices.values()])) if recording.devices else None,
        "generation": _generation(recording),
        "memory": {place: _memory(recording, place) for place in ("host", "device")},
        "recompiles": _recompiles(recording),
        "marks": {user_name(*key): count for key, count in marks.items()},
        "ranks": [_rank(timeline) for timeline in ranks],
        "verdicts": judge(recording),
        "notes": recording.run.notes + _notes(recording),
    }
    return summary | {"headline": headline(recording, summary)}


def _step_times(times: Times) -> dict[str, float] | None:
    if not len(times):
        return None
    return {"count": len(times), "p50_ms": _median(times), "mean_ms": milliseconds(times.mean())}


def _median(times: Times) -> Any:
    return milliseconds(percentile(times, 50)) if len(times) else None


def _breakdown(recording: Recording) -> dict[str, Any]:
    totals: dict[str, float] = defaultdict(float)
    lines: dict[Line, float] = defaultdict(float)
    for owners in recording.owners.values():
        for name, time in owners.totals.items():
            totals[name] += time
        for line, part in owners.lines(owners.whole).items():
            lines[line] += part * owners.totals[NO_PHASE]
    whole, unowned = sum(totals.values()), totals.pop(NO_PHASE)
    rows = [
        *sorted((row for row in totals.items() if row[1] > 0), key=lambda row: -row[1]),
        (NO_PHASE, unowned),
    ]
    ranks = recording.ranks.values()
    steps = sum(len(timeline.steps) for timeline in ranks)
    before = [each.extent[0] - each.process.started_at for each in ranks if each.ranges and not each.cut]
    after = [
        each.status.closed_at - each.extent[1] for each in ranks if each.ranges and each.status.closed_at
    ]
    return {
        "total_ms": milliseconds(whole),
        "owners": {
            name: {"share": time / whole, "total_ms": milliseconds(time)} for name, time in rows if whole
        },
        "much_in_no_phase": unowned >= max(LARGE_SHARE * whole, LARGE_US_PER_STEP * steps, LARGE_US),
        "lines": [
            line._asdict() | {"share": time / whole}
            for line, time in sorted(lines.items(), key=lambda each: -each[1])[:MAX_LINES]
            if time
        ],
        "before_ms": milliseconds(max(0, *before)) if before else None,
        "after_ms": milliseconds(max(0, *after)) if after else None,
    }


def _code(recording: Recording) -> dict[str, Any]:
    rows = recording.all_hotspots
    whole = time_in(rows)
    modules = [
        {
            "name": branch.name,
            "label": branch.label,
            "class": branch.kind,
            "depth": depth,
            "share": time_in(branch.rows) / whole,
            "total_ms": milliseconds(time_in(branch.rows)),
            **{
                field: milliseconds(time_in(row for row in branch.rows if row.phase in phases))
                for field, phases in _MODULE_PHASES.items()
            },
        }
        for model in module_tree(rows)
        for depth, branch in model.walk()
        if time_in(branch.rows) >= SMALLEST_MODULE_SHARE * whole
    ]
    lines = [
        line._asdict() | {"phases": list(grouped(own, lambda row: row.phase)), "share": time_in(own) / whole}
        for line, own in list(by_line(rows).items())[:MAX_HOT_LINES]
    ]
    # What is left out of the list still belongs to its phase's time.
    step, rest = recording.mean_step[:MAX_HOTSPOTS], recording.mean_step[MAX_HOTSPOTS:]
    step += merged(row._replace(module=None, line=None, checksum=None) for row in rest)
    return {
        "samples": samples_in(rows),
        "modules": modules,
        "lines": lines,
        "step": [row.stored() for row in step],
    }


def _generation(recording: Recording) -> dict[str, Any] | None:
    ranks = [timeline.generations for timeline in recording.ranks.values() if len(timeline.generations[0])]
    if not ranks:
        return None
    _, duration, first, sequences, length = map(np.concatenate, zip(*ranks, strict=True))
    later = (first >= 0) & (length > 1)

    def spread(times: Times) -> dict[str, float] | None:
        return (
            {"p50_ms": _median(times), "p99_ms": milliseconds(percentile(times, 99))} if len(times) else None
        )

    return {
        "count": len(duration),
        "tokens": int((sequences * length).sum()),
        "first_token": spread(first[first >= 0]),
        "later_token": spread((duration - first)[later] / (length[later] - 1)),
        "tokens_per_second": sum(
            float((each[3] * each[4]).sum() / max(each[1].sum(), 1)) * 1e6 for each in ranks
        ),
    }


def _megabytes(size: float) -> float:
    return round(float(size) / 1e6, 1)


def _memory(recording: Recording, place: str) -> dict[str, Any] | None:
    """Each figure is that of the rank with the most."""
    firsts, lasts, highest = [], [], []
    phases: dict[str, float] = defaultdict(float)
    for rank, timeline in recording.ranks.items():
        if len(sizes := timeline.readings[MEMORY, place][1]):
            firsts.append(sizes[0])
            lasts.append(sizes[-1])
            highest.append(sizes.max())
        moments, sizes = timeline.readings[PEAK_MEMORY, place]
        owners = recording.owners[rank]
        found = owners.at(moments)
        for owner in np.unique(found):
            name = owners.names[owner]
            phases[name] = max(phases[name], sizes[found == owner].max())
    if not highest and not phases:
        return None
    return {
        "first_step_mb": _megabytes(max(firsts)) if firsts else None,
        "last_step_mb": _megabytes(max(lasts)) if lasts else None,
        "peak_mb": _megabytes(max([*highest, *phases.values()])),
        "phase_peak_mb": {name: _megabytes(size) for name, size in phases.items()},
    }


def _recompiles(recording: Recording) -> list[dict[str, Any]]:
    found = [
        {
            "rank": rank,
            "step": timeline.step_at(each.start),
            "function": each.function,
            "file": each.file,
            "line": each.line,
            "total_ms": milliseconds(each.duration),
            "reason": each.reason,
        }
        for rank, timeline in recording.ranks.items()
        for each in timeline.compiles
        if each.reason is not None
    ]
    return found[:MAX_RECOMPILES]


def _rank(timeline: Timeline) -> dict[str, Any]:
    return {
        "rank": timeline.process.rank,
        "host": timeline.process.host,
        "steps": len(timeline.steps),
        "recorded_ms": milliseconds(timeline.recorded(*timeline.extent)),
        "step_p50_ms": _median(timeline.steady_steps.durations),
        "own_work_p50_ms": _median(timeline.step_times(waits=False)),
    }


def _notes(recording: Recording) -> list[str]:
    run, timelines, ranks = recording.run, recording.timelines, recording.ranks
    notes = []
    if len(ranks) < run.world_size:
        notes.append(f"Only {len(ranks)} of the job's {run.world_size} ranks have a trace here.")
    if unfinished := [
        rank for rank, each in ranks.items() if not (each.status.closed or each.process.forked)
    ]:
        notes.append(
            f"The trace of {name_ranks(unfinished)} is unfinished: the job is running, or was killed."
        )
    stuck = defaultdict(list)
    for rank in unfinished:
        if ranks[rank].status.open:
            stuck[" > ".join(ranks[rank].status.open)].append(rank)
    notes += [f"Still open at the end on {name_ranks(where)}: {names}." for names, where in stuck.items()]
    if rotated := [rank for rank, each in ranks.items() if each.process.rotated]:
        notes.append(f"The oldest files of {name_ranks(rotated)} are gone: this is the end of the run only.")
    if dropped := sum(timeline.status.dropped for timeline in timelines):
        notes.append(f"{dropped} events were dropped, because the disk was full or too slow.")
    if any(
        len(each.steps) and each is not trainer and each.by_calls == trainer.by_calls
        for each in timelines
        for trainer in [ranks[each.process.rank]]
    ):
        notes.append(
            "Several processes trained as the same rank, as after a restart: only the last is shown."
        )
    reasons = dict.fromkeys(each.status.never_on for each in ranks.values() if each.status.never_on)
    return notes + [f"Nothing was recorded: {reason}." for reason in reasons]
