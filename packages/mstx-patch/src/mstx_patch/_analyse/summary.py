"""`mstx-patch summary`: the figures, as the document that `--json` prints."""

import statistics
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from .._format import (
    BACKWARD,
    COLLECTIVE,
    CONTROL,
    DATALOADER,
    DEFAULT_DOMAIN,
    FORWARD,
    GC,
    LOAD,
    OPTIMIZER,
    PHASE,
    SAVE,
    STEP,
)
from .runs import Run, find_run
from .timeline import Timeline, percentile
from .verdicts import judge, name_ranks, own_work

SUMMARY_FORMAT = "mstx-patch-summary"
SUMMARY_VERSION = 1

Summary = dict[str, Any]

_PHASE_ORDER = (STEP, DATALOADER, FORWARD, BACKWARD, OPTIMIZER, SAVE, LOAD, GC)
_KINDS = {PHASE: "phase", COLLECTIVE: "collective"}


def summarize(path: Path) -> Summary:
    run = find_run(path)
    timelines = [Timeline(process) for process in run.processes]
    ranks = _trainers(timelines)
    devices = sorted({timeline.device for timeline in ranks.values() if timeline.device})
    synced = all(timeline.process.sync for timeline in ranks.values())
    steps = sorted(end - start for timeline in ranks.values() for start, end in timeline.steady_steps)
    marks = sum((timeline.marks for timeline in timelines), Counter())
    return {
        "format": SUMMARY_FORMAT,
        "version": SUMMARY_VERSION,
        "clock": "device" if synced and set(devices) - {"cpu"} else "host",
        "devices": devices,
        "world_size": run.world_size,
        "steady_steps": _step_times(steps),
        "phases": _phases(timelines, ranks),
        "marks": {_user_name(*key): count for key, count in marks.items()},
        "ranks": [_rank(timeline) for timeline in ranks.values()],
        "verdicts": judge(ranks),
        "notes": run.notes + _notes(run, timelines, ranks),
    }


def _trainers(timelines: list[Timeline]) -> dict[int, Timeline]:
    """Each rank's training process: the last that took steps, or else the first to start."""
    ranks: dict[int, Timeline] = {}
    for timeline in timelines:
        if timeline.steps or timeline.process.rank not in ranks:
            ranks[timeline.process.rank] = timeline
    return ranks


def _ms(microseconds: float) -> float:
    return round(microseconds / 1e3, 6)


def _step_times(ordered: list[float]) -> dict[str, float] | None:
    if not ordered:
        return None
    median, mean = percentile(ordered, 50), statistics.fmean(ordered)
    return {"count": len(ordered), "p50_ms": _ms(median), "mean_ms": _ms(mean)}


def _user_name(domain: str, name: str) -> str:
    return name if domain == DEFAULT_DOMAIN else f"{domain}/{name}"


def _phases(timelines: list[Timeline], ranks: dict[int, Timeline]) -> dict[str, dict[str, Any]]:
    rows: dict[tuple[str, str, bool], list[float]] = defaultdict(list)  # By category, name and background.
    derived = False
    for timeline in timelines:
        trains = timeline is ranks[timeline.process.rank]
        if timeline.steps and not trains:
            continue  # Replaced by a restart.
        first, last = timeline.extent
        for (category, name, tid), ranges in timeline.ranges.items():
            if (category, name) == (PHASE, GC):
                if trains and (pauses := [end - start for start, end in ranges if first <= start < last]):
                    rows[category, name, False] += pauses
            elif category != CONTROL:
                background = not (trains and timeline.holds_up_training(category, name, tid))
                rows[category, name, background] += ranges.durations
        if trains and timeline.forward_is_derived and timeline.forwards:
            derived = True
            rows[PHASE, FORWARD, False] += [end - start for start, end in timeline.forwards]

    def place(key: tuple[str, str, bool]) -> tuple[Any, ...]:
        category, name, background = key
        known = _PHASE_ORDER.index(name) if category == PHASE and name in _PHASE_ORDER else len(_PHASE_ORDER)
        return background, known, category not in _KINDS, -sum(rows[key])

    recorded = sum(timeline.recorded(*timeline.extent) for timeline in ranks.values())
    phases: dict[str, dict[str, Any]] = {}
    for key in sorted(rows, key=place):
        category, name, background = key
        title = (name if category in _KINDS else _user_name(category, name)) + " (background)" * background
        while title in phases:  # A user's range with the name of one of ours.
            title = f"{category}/{title}"
        times = sorted(rows[key])
        phases[title] = {
            "kind": _KINDS.get(category, "user"),
            "count": len(times),
            "share": sum(times) / recorded if recorded > 0 else 0.0,
            "total_ms": _ms(sum(times)),
            "p50_ms": _ms(percentile(times, 50)),
            "p99_ms": _ms(percentile(times, 99)),
            "max_ms": _ms(times[-1]),
            "derived": derived and key == (PHASE, FORWARD, False),
            "background": background,
        }
    return phases


def _rank(timeline: Timeline) -> dict[str, Any]:
    steps, work = sorted(end - start for start, end in timeline.steady_steps), own_work(timeline)
    return {
        "rank": timeline.process.rank,
        "host": timeline.process.host,
        "steps": len(timeline.steps),
        "recorded_ms": _ms(timeline.recorded(*timeline.extent)),
        "step_p50_ms": _ms(percentile(steps, 50)) if steps else None,
        "own_work_p50_ms": _ms(percentile(work, 50)) if work else None,
    }


def _notes(run: Run, timelines: list[Timeline], ranks: dict[int, Timeline]) -> list[str]:
    notes = []
    if len(ranks) < run.world_size:
        notes.append(f"Only {len(ranks)} of the job's {run.world_size} ranks have a trace here.")
    if unfinished := [rank for rank, each in ranks.items() if not (each.closed or each.process.forked)]:
        notes.append(
            f"The trace of {name_ranks(unfinished)} is unfinished: the job is running, or was killed."
        )
    stuck = defaultdict(list)
    for rank in unfinished:
        if ranks[rank].left_open:
            stuck[" > ".join(ranks[rank].left_open)].append(rank)
    notes += [f"Still open at the end on {name_ranks(where)}: {names}." for names, where in stuck.items()]
    if rotated := [rank for rank, each in ranks.items() if each.process.rotated]:
        notes.append(f"The oldest files of {name_ranks(rotated)} are gone: this is the end of the run only.")
    if dropped := sum(timeline.dropped for timeline in timelines):
        notes.append(f"{dropped} events were dropped, because the disk was full or too slow.")
    if sum(bool(each.steps) for each in timelines) > sum(bool(each.steps) for each in ranks.values()):
        notes.append(
            "Several processes trained as the same rank, as after a restart: only the last is shown."
        )
    return notes
