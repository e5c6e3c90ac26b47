"""The general answer: where most of the time went, and what stands out though no verdict names it."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .._format import BACKWARD, COLLECTIVE, COMPILE, DATALOADER, EVALUATION, FORWARD, GENERATE, LOAD, SAVE
from .hotspots import COMPUTING, Hotspot, at, by_line, grouped, hottest_line, samples_in, time_in
from .intervals import between
from .owners import DERIVED_FORWARD, NO_PHASE
from .recording import Recording
from .tree import module_tree
from .verdicts.cores import core_use
from .verdicts.slowing import largest_growth, pace
from .verdicts.stalls import allowance
from .verdicts.verdict import where

Summary = dict[str, Any]

PHASE_SHARE = 0.25
COMPILE_SHARE = 0.20
PLACE_SHARE = 0.30
TIMES_ITS_WEIGHTS = 3
BACKWARD_TIMES_FORWARD = 5
UNEVEN_SHARE = 0.25
WAITED_SHARE = 0.20
PADDING_SHARE = 0.40
# Less than these is a small job's own bookkeeping, or too little to tell.
LEAST_US = 100_000
LEAST_US_IN_A_STEP = 1_000
FEWEST_SAMPLES = 5
BEFORE_US = 30_000_000
AFTER_US = 2_000_000

_MODELS_OWN = (FORWARD, DERIVED_FORWARD, BACKWARD, GENERATE)
# The phases that each kind of verdict has spoken of.
_COVERED = {
    "waiting_on_input": (DATALOADER,),
    "stalled_on_checkpoints": (SAVE, LOAD),
    "slow_evaluation": (EVALUATION,),
    "recompiling": (COMPILE,),
}


def headline(recording: Recording, summary: Summary) -> dict[str, Any]:
    """`summary` has all other fields."""
    remarks = list(_stands_out(recording, summary))
    ranks = recording.ranks.values()
    is_whole = len(ranks) >= recording.run.world_size and all(
        (each.status.closed and not each.status.raised) or each.process.forked for each in ranks
    )
    is_quiet = not (remarks or summary["verdicts"] or much_in_no_phase(summary))
    return {
        "message": _where_it_went(recording, summary),
        "stands_out": remarks,
        "all_clear": is_quiet and is_whole and bool(summary["steady_steps"]),
    }


def much_in_no_phase(summary: Summary) -> bool:
    """A host that waits for its device does so in no phase, at an `.item()`, and that is as it should be."""
    return summary["breakdown"]["much_in_no_phase"] and (summary["device"] or {}).get("bound") != "device"


def _where_it_went(recording: Recording, summary: Summary) -> str:
    device = summary["device"]
    if device and device["bound"] == "device":
        times = {name: each["device_ms"] for name, each in device["phases"].items()}
        phase = next(iter(times))
        share = times[phase] / (sum(times.values()) or 1)
        return f"The device sets the pace. Most of its time goes to {phase} ({share:.0%})."
    phases = list(grouped(recording.all_hotspots, lambda row: row.phase).items())
    if not (whole := time_in(recording.all_hotspots)):
        return "No time was recorded."
    # As many phases as it takes to make up most of the time.
    count = 1 + int(np.searchsorted(np.cumsum([time_in(rows) for _, rows in phases]), 0.6 * whole))
    named = [
        f"{'code in no phase' if name == NO_PHASE else name} ({time_in(rows) / whole:.0%})"
        for name, rows in phases[: min(count, 3)]
    ]
    text = f"Most of the time went to {', '.join(named[:-1])}{' and ' * (len(named) > 1)}{named[-1]}."
    details = []
    if branches := module_tree(recording.all_hotspots):
        # The largest module of those whose time is not mostly that of one part.
        branch = max(
            (
                each
                for model in branches
                for _, each in model.walk()
                if not each.children or time_in(each.children[0].rows) <= time_in(each.rows) / 2
            ),
            key=lambda each: time_in(each.rows),
        )
        if (share := time_in(branch.rows) / whole) >= 0.2:
            details.append(f"module {branch.name} takes {share:.0%}")
    line, rows = next(iter(by_line(recording.all_hotspots).items()), (None, []))
    if (share := time_in(rows) / whole) >= 0.1:
        details.append(f"hottest line takes {share:.0%}: {line}")
    return text + "".join(f" The {each}." for each in details)


def _stands_out(recording: Recording, summary: Summary) -> Iterator[str]:
    kinds = {verdict["kind"] for verdict in summary["verdicts"]}
    share = summary["breakdown"]["owners"].get(COMPILE, {"share": 0})["share"]
    if share >= COMPILE_SHARE and "recompiling" not in kinds:
        yield f"Compiling took {share:.0%} of the time, but no function keeps being recompiled."
    if "oversubscribed" not in kinds:
        yield from _busy_machine(recording)
    if not any(map(recording.is_device_bound, recording.ranks)):
        yield from _large_phases(recording, summary, kinds)
        if not kinds:
            yield from _large_places(recording.mean_step)
    if not kinds:
        yield from _uneven_steps(recording)
    if (padding := summary["throughput"]["padding_share"] or 0) >= PADDING_SHARE:
        yield f"{padding:.0%} of the tokens are padding. Try batching samples of like length."
    if any(each.status.detects_anomalies for each in recording.ranks.values()):
        yield "Autograd's anomaly detection is on, which slows every operator. It is meant for debugging."
    if "hung" not in kinds:
        yield from _outside_the_steps(recording)


def _large_phases(recording: Recording, summary: Summary, kinds: set[str]) -> Iterator[str]:
    step = recording.mean_step
    whole, phases = time_in(step), grouped(step, lambda row: row.phase)
    steps = max(len(each.steady_steps) for each in recording.ranks.values())
    least = max(PHASE_SHARE * whole, LEAST_US_IN_A_STEP, LEAST_US / max(steps, 1))
    told = {*_MODELS_OWN, NO_PHASE, COMPILE, *(name for kind in kinds for name in _COVERED.get(kind, ()))}
    told |= {verdict["phase"] for verdict in summary["verdicts"] if "phase" in verdict}
    if kinds and len(recording.ranks) > 1:  # The other ranks wait for whatever the verdict has named.
        told |= {key.name for each in recording.ranks.values() for key, _ in each.each(COLLECTIVE)}
    for name, rows in phases.items():
        if name not in told and time_in(rows) >= least:
            yield f"{name} takes {time_in(rows) / whole:.0%} of a step{at(hottest_line(rows))}."
    if (
        not summary["breakdown"]["much_in_no_phase"]
        and not kinds
        and time_in(phases.get(NO_PHASE, [])) >= least
    ):
        rows = phases[NO_PHASE]
        yield f"Code in no phase takes {time_in(rows) / whole:.0%} of a step{at(hottest_line(rows))}."
    forward = time_in(phases.get(FORWARD, []) + phases.get(DERIVED_FORWARD, []))
    backward = time_in(phases.get(BACKWARD, []))
    if not kinds and forward and backward >= max(BACKWARD_TIMES_FORWARD * forward, 2 * least):
        line = hottest_line(phases[BACKWARD])
        yield f"backward takes {backward / forward:.0f} times as long as forward, where 2 is usual{at(line)}."


def _large_places(step: list[Hotspot]) -> Iterator[str]:
    """In the models' own phases, where much of the time is expected to go."""
    least = max(PLACE_SHARE * time_in(step), LEAST_US_IN_A_STEP)
    computing = [row for row in step if row.phase in COMPUTING]

    def is_large(rows: list[Hotspot]) -> bool:
        return time_in(rows) >= least and samples_in(rows) >= FEWEST_SAMPLES

    told: list[Hotspot] = []
    for module, rows in grouped(computing, lambda row: row.module).items():
        share = time_in(rows) / time_in(step)
        if module.path and is_large(rows) and share >= TIMES_ITS_WEIGHTS * module.weights:
            told += rows
            yield (
                f"{module} has {module.weights:.0%} of its model's weights, "
                f"and takes {share:.0%} of a step{at(hottest_line(rows))}."
            )
    # A line that only calls torch's layers is as hot as those are. So is one that only made a backward node.
    own = [row for row in computing if row.line and row not in told and not _is_torchs(row.line.within)]
    for line, rows in by_line(own).items():
        if is_large(rows):
            told += rows
            yield f"One line takes {time_in(rows) / time_in(step):.0%} of a step: {line}."
    # As when anomaly detection formats a traceback for each operator, or every layer logs.
    rows = [row for row in own if row.line and row.line.within and row not in told]
    if is_large(rows):
        within = next(iter(grouped(rows, lambda row: row.line and row.line.within)))
        share = time_in(rows) / time_in(step)
        yield f"The model spends {share:.0%} of a step in Python code that is not torch's, such as {within}."


def _is_torchs(within: str | None) -> bool:
    return within is not None and (within.startswith("torch.") or "." not in within)


def _uneven_steps(recording: Recording) -> Iterator[str]:
    """Of the first rank that has them."""
    for rank, timeline in recording.ranks.items():
        if (found := pace(timeline)) and found.is_slower_at_the_end():
            growth = found.describe(largest_growth(recording, rank, found))
            yield f"The pace changes{where([rank], recording)}: {growth}."
            return
        if len(times := timeline.step_times(waits=False)) and not len(timeline.generations[0]):
            usual = np.median(times)
            lost = np.maximum(
                times - 1.5 * usual * allowance(timeline.step_sizes, float(np.median(timeline.step_sizes))), 0
            )
            if lost.sum() >= max(UNEVEN_SHARE * timeline.steady_steps.durations.sum(), 2 * LEAST_US):
                place = int(lost.argmax())
                line = hottest_line(recording.step_hotspots(rank, place, place + 1))
                yield (
                    f"Steps{where([rank], recording)} are uneven: the usual one takes {usual / 1e3:.1f} ms, "
                    f"and step {timeline.steady_numbers[place]} took {times[place] / 1e3:.1f} ms{at(line)}."
                )
                return


def _busy_machine(recording: Recording) -> Iterator[str]:
    waits = {rank: use.waited for rank, each in recording.ranks.items() if (use := core_use(each))}
    if waiting := [rank for rank, share in waits.items() if share >= WAITED_SHARE]:
        yield (
            f"The training thread{where(waiting, recording)} spent {max(waits.values()):.0%} of the time "
            "waiting for a core: other processes, such as a loader's workers, are using them."
        )


def _outside_the_steps(recording: Recording) -> Iterator[str]:
    """Of the first rank. The breakdown leaves out the time before its first range and after its last."""
    rank, timeline = next(iter(recording.ranks.items()))
    start, end = timeline.extent
    if not timeline.ranges or timeline.cut:
        return
    before = start - timeline.process.started_at
    if before >= max(BEFORE_US, end - start) and 0 in timeline.step_numbers[:1]:
        yield f"The job ran for {before / 1e6:.0f} s before its first range, longer than all of its steps."
    # There are samples only for as long as the recording was on.
    last = timeline.samples[0][-1] if len(timeline.samples[0]) else end
    if last - end >= max(AFTER_US, (end - start) / 2):
        line = hottest_line(recording.hotspots(rank, between(end, last)))
        yield f"The job ran for {(last - end) / 1e6:.0f} s after its last range{at(line)}."
