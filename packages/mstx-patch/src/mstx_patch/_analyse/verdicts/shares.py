"""Phases that take too large a share of the time."""

import re
import statistics
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from ..._format import COMPILE, DATALOADER, EVALUATION, LOAD, PHASE, SAVE
from ..events import Compile
from ..hotspots import hottest_line, time_in
from ..intervals import Intervals
from ..phases import milliseconds
from ..recording import Recording, name_numbers
from ..timeline import Timeline
from .verdict import Verdict, amount, verdict, worst

INPUT_SHARE = 0.15
INPUT_US_PER_TURN = 1_000
CHECKPOINT_SHARE = 0.10
CHECKPOINT_US = 100_000
RESTARTS_SHARE = 0.5
# The first save may take this much longer than the rest, because a framework imports modules for it.
FIRST_SAVE_US = 500_000
EVALUATION_SHARE = 0.40
EVALUATION_US = 500_000
# A healthy job recompiles too: when a size first changes, for eval mode, for a last batch of one.
RECOMPILES = 4
RECOMPILE_SHARE = 0.10
# With its default settings, Dynamo then gives up on the function for good.
RECOMPILES_AT_LIMIT = 8

PERSISTENT_WORKERS = "Try persistent_workers=True, on a loader that is made once and not for each epoch."


def _steady(timeline: Timeline, parts: list[Intervals], until: float | None = None) -> tuple[float, float]:
    """The time in these ranges between the first step's end and `until`, and its share."""
    stretch = timeline.steady_start, timeline.extent[1] if until is None else until
    spent = sum(part.within(*stretch) for part in parts)
    return spent, spent / max(timeline.recorded(*stretch), spent, 1)


def restarts_share(timeline: Timeline, *, evaluating: bool) -> float:
    """The part of the loaders' time that goes to starting workers anew for an epoch, and to stopping them."""
    loads = timeline.split(timeline.intervals(PHASE, DATALOADER))[evaluating]
    steady = loads.starts >= timeline.steady_start
    starts, workers = timeline.epochs
    places = np.flatnonzero(np.isin(loads.starts, starts[workers > 0]) & steady)
    if not len(places):
        return 0.0
    # The range before an epoch's start stops the last workers, and the one after it waits for the new ones.
    around = np.unique(
        np.clip([places - 1, places, places + 1, np.full_like(places, len(loads))], 0, len(loads) - 1)
    )
    others = np.delete(loads.durations, around)
    # A first batch takes as long as any other to load, and each worker has only just begun one.
    usual = others.mean() * workers.max() * len(places) if len(others) else 0
    return float(
        max(loads.durations[around[steady[around]]].sum() - usual, 0) / max(loads.durations[steady].sum(), 1)
    )


def waiting_on_input(recording: Recording) -> Iterator[Verdict]:
    for evaluating in (False, True):
        shares, datasets = {}, {}
        for rank, timeline in recording.ranks.items():
            loaders = [
                (key.detail, timeline.split(each)[evaluating])
                for key, each in timeline.each(PHASE, DATALOADER)
            ]
            # After the last step, a training loader is only stopping its workers.
            in_steps = len(timeline.steps) > 0 and not evaluating
            until = float(timeline.steps[-1:].ends[0]) if in_steps else None
            spent, share = _steady(timeline, [ranges for _, ranges in loaders], until)
            turns = len(timeline.steady_steps) if in_steps else sum(len(ranges) for _, ranges in loaders)
            # A device that is behind has work to do while the host loads.
            hidden = not evaluating and recording.is_device_bound(rank)
            if share >= INPUT_SHARE and turns and not hidden and spent >= INPUT_US_PER_TURN * turns:
                shares[rank] = share
                datasets[rank] = max(loaders, key=lambda loader: loader[1].durations.sum())[0]
        if shares:
            rank = worst(shares)
            trains = len(recording.ranks[rank].steps) and not recording.ranks[rank].by_calls
            role = EVALUATION if evaluating else "training" if trains else "data"
            restarts = restarts_share(recording.ranks[rank], evaluating=evaluating)
            remedy = "Try more workers, or less work for each sample."
            if restarts >= RESTARTS_SHARE:
                remedy = (
                    f"{restarts:.0%} of that goes to starting and stopping its workers. {PERSISTENT_WORKERS}"
                )
            message = (
                f"Waiting on input: the {role} loader{f' of {datasets[rank]}' * bool(datasets[rank])} takes "
                f"{amount(shares, recording)}. {remedy}"
            )
            yield verdict(
                "waiting_on_input",
                shares,
                message,
                loader=role,
                dataset=datasets[rank],
                restarts_share=restarts,
            )


def stalled_on_checkpoints(recording: Recording) -> Iterator[Verdict]:
    shares = {}
    for rank, timeline in recording.ranks.items():
        checkpoints = timeline.intervals(PHASE, SAVE, LOAD)
        spent, share = _steady(timeline, [checkpoints])
        if len(saves := timeline.intervals(PHASE, SAVE)) and saves.starts[0] >= timeline.steady_start:
            extra = saves.durations[0] - saves.durations[1:].max(initial=0)
            forgiven = min(max(float(extra), 0), FIRST_SAVE_US)
            spent, share = spent - forgiven, share * (1 - forgiven / max(spent, 1))
        if len(timeline.steady_steps) and share >= CHECKPOINT_SHARE and spent >= CHECKPOINT_US:
            shares[rank] = share
    if shares:
        message = (
            f"Stalled on checkpoints: they take {amount(shares, recording)}. "
            "Try saving less often, to a faster disk, or asynchronously."
        )
        yield verdict("stalled_on_checkpoints", shares, message)


def slow_evaluation(recording: Recording) -> Iterator[Verdict]:
    shares = {}
    for rank, timeline in recording.ranks.items():
        spent, share = _steady(timeline, [timeline.evaluations])
        steady = timeline.evaluations[timeline.evaluations.starts >= timeline.steady_start]
        compiling = timeline.intervals(PHASE, COMPILE).cover(steady).sum()
        share *= 1 - compiling / max(spent, 1)
        if len(timeline.steady_steps) and share >= EVALUATION_SHARE and spent - compiling >= EVALUATION_US:
            shares[rank] = float(share)
    if not shares:
        return
    timeline = recording.ranks[worst(shares)]
    evaluations = timeline.evaluations
    count, total = len(evaluations), evaluations.durations.sum()
    loading = float(timeline.intervals(PHASE, DATALOADER).cover(evaluations).sum() / total)
    remedy = "Try evaluating less often, on fewer samples, or with a larger batch."
    if loading > 0.5:
        remedy = "Try evaluating less often, on fewer samples, or with more workers for its loader."
        if restarts_share(timeline, evaluating=True) >= RESTARTS_SHARE:
            remedy = PERSISTENT_WORKERS
    rows = recording.hotspots(worst(shares), evaluations)
    outside = [row for row in rows if row.module is None]
    line = (
        hottest_line(outside) if loading <= 0.5 and time_in(outside) > (0.5 + loading / 2) * total else None
    )
    if line is not None:
        remedy = (
            f"Most of it is outside the model, at {line}. Try speeding that up, or evaluating less often."
        )
    message = (
        f"Slow evaluation: it takes {amount(shares, recording)}, in {count} run{'s' * (count != 1)} of "
        f"{total / count / 1e6:.2f} s, and {loading:.0%} of that is its loader. {remedy}"
    )
    evidence = {"count": count, "mean_ms": milliseconds(total / count), "loader_share": loading}
    yield verdict("slow_evaluation", shares, message, **evidence, line=line and line._asdict())


def _most_recompiled(timeline: Timeline) -> list[Compile]:
    """Those of the function that has the most. A step counts once, as a model's layers share code."""
    functions: dict[tuple[str, str, int], dict[object, Compile]] = defaultdict(dict)
    for each in timeline.compiles:
        if each.reason is not None and each.start >= timeline.steady_start:
            step = timeline.step_at(each.start) if len(timeline.steps) else each.start
            functions[each.function, each.file, each.line].setdefault(step, each)
    return max((list(steps.values()) for steps in functions.values()), key=len, default=[])


def recompiling(recording: Recording) -> Iterator[Verdict]:
    shares, found = {}, {}
    for rank, timeline in recording.ranks.items():
        recompiles = found[rank] = _most_recompiled(timeline)
        _, share = _steady(timeline, [timeline.intervals(PHASE, COMPILE)])
        if len(recompiles) >= RECOMPILES_AT_LIMIT or (
            len(recompiles) >= RECOMPILES and share >= RECOMPILE_SHARE
        ):
            shares[rank] = share
    if not shares:
        return
    rank = worst(shares)
    recompiles = found[rank]
    kinds = [re.sub(r"\d+", "", str(each.reason)) for each in recompiles]
    usual = recompiles[kinds.index(statistics.mode(kinds))]
    steps = [step for each in recompiles if (step := recording.ranks[rank].step_at(each.start)) is not None]
    when = f"in {name_numbers('step', steps)}" if steps else f"{len(recompiles)} times"
    remedy = "Try passing what changes as a tensor, or keeping it out of the compiled function."
    if "size mismatch" in str(usual.reason) or ".size()" in str(usual.reason):
        remedy = "Try padding the inputs to a few shapes, or torch.compile(..., dynamic=True)."
    message = (
        f"Recompiling: compiles take {amount(shares, recording)}. {usual.function} "
        f"({usual.file}:{usual.line}) was compiled again {when}, "
        f"for reasons like: "
        f"{usual.reason}. {remedy}"
    )
    if len(recompiles) >= RECOMPILES_AT_LIMIT:
        message += " Past torch's recompile limit, 8 by default, new cases run uncompiled."
    yield verdict("recompiling", shares, message, function=usual.function, steps=steps, reason=usual.reason)
