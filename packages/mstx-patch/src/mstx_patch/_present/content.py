"""A summary's tables and sentences, the same for a terminal and for a page."""

import math
from typing import NamedTuple

from .._analyse.events import Line
from .._analyse.owners import NO_PHASE
from .._analyse.summary import LARGE_SHARE, Summary
from .._format import COMPILE, FORWARD

MAX_RECOMPILES_SHOWN = 10


class Table(NamedTuple):
    heading: list[str]
    rows: list[list[str]]


def printable(text: str) -> str:
    """Names come from the job, and must not steer the terminal."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def figure(value: float | None, decimals: int = 3) -> str:
    return "-" if value is None else f"{value:.{decimals}f}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def headline(summary: Summary) -> str:
    ranks = summary["ranks"]
    steps, seconds = max(rank["steps"] for rank in ranks), max(rank["recorded_ms"] for rank in ranks) / 1e3
    return f"{_count(len(ranks), 'rank')}, {_count(steps, 'step')}, {seconds:.2f} s recorded"


def _percentages(shares: list[float]) -> list[str]:
    """Rounded so that they add up to 100.0%: those that lose most by rounding down are rounded up."""
    tenths = [math.floor(share * 1000) for share in shares]
    for index in sorted(range(len(shares)), key=lambda at: tenths[at] - shares[at] * 1000)[
        : 1000 - sum(tenths)
    ]:
        tenths[index] += 1
    return [f"{each / 10:.1f}%" for each in tenths]


def breakdown_table(summary: Summary) -> Table:
    """Seconds are the mean over the ranks."""
    breakdown, ranks = summary["breakdown"], len(summary["ranks"])
    memory = {place: figures for place, figures in summary["memory"].items() if figures}
    shares = _percentages([owner["share"] for owner in breakdown["owners"].values()])
    rows = [
        [
            name,
            share,
            figure(owner["total_ms"] / ranks / 1e3),
            *(figure(each["phase_peak_mb"].get(name), 0) for each in memory.values()),
        ]
        for (name, owner), share in zip(breakdown["owners"].items(), shares, strict=True)
    ]
    if rows:
        peaks = (figure(each["peak_mb"], 0) for each in memory.values())
        rows.append(["total", "100.0%", figure(breakdown["total_ms"] / ranks / 1e3), *peaks])
    return Table(["where the time went", "share", "seconds", *(f"{place} peak MB" for place in memory)], rows)


def tables(summary: Summary) -> list[Table]:
    """Those after the breakdown."""
    phases = [
        [
            name + " (derived)" * phase["derived"],
            str(phase["count"]),
            f"{phase['share']:.1%}",
            *(figure(phase[field]) for field in ("p50_ms", "p99_ms", "max_ms")),
        ]
        for name, phase in summary["phases"].items()
    ]
    ranks = [
        [str(rank["rank"]), str(rank["steps"]), figure(rank["step_p50_ms"]), figure(rank["own_work_p50_ms"])]
        for rank in summary["ranks"]
    ]
    generation = summary["generation"] or {}
    tokens = [
        [title, figure(times["p50_ms"]), figure(times["p99_ms"])]
        for title, key in (
            ("time to the first token", "first_token"),
            ("time for each later token", "later_token"),
        )
        if (times := generation.get(key))
    ]
    found = [
        Table(["phase", "count", "share", "p50 ms", "p99 ms", "max ms"], phases),
        Table(["generate", "p50 ms", "p99 ms"], tokens),
        Table(["rank", "steps", "step p50 ms", "own work p50 ms"], ranks if len(ranks) > 1 else []),
        Table(["mark", "count"], [[name, str(count)] for name, count in summary["marks"].items()]),
    ]
    return [table for table in found if table.rows]


def recompiles(summary: Summary) -> list[str]:
    """Of one rank: the others' are mostly the same."""
    every = summary["recompiles"]
    own = [each for each in every if each["rank"] == every[0]["rank"]]
    lines = [
        f"Recompiled {each['function']}"
        + f" in step {each['step']}" * (each["step"] is not None)
        + f": {each['reason']}"
        for each in own[:MAX_RECOMPILES_SHOWN]
    ]
    more = len(own) - MAX_RECOMPILES_SHOWN
    return lines + [f"... and {_count(more, 'more recompile')}: see --json"] * (more > 0)


def remarks(summary: Summary) -> list[str]:
    found = []
    if generation := summary["generation"]:
        found.append(
            f"{_count(generation['tokens'], 'token')} in {_count(generation['count'], 'call')} of generate: "
            f"{generation['tokens_per_second']:.1f} tokens a second."
        )
    for place, memory in summary["memory"].items():
        if memory and memory["first_step_mb"] is not None:
            found.append(
                f"{place.capitalize()} memory: {memory['first_step_mb']:.0f} MB after the first step, "
                f"{memory['last_step_mb']:.0f} MB after the last."
            )
    before, after = summary["breakdown"]["before_ms"], summary["breakdown"]["after_ms"]
    if before is not None and after is not None:
        found.append(
            f"The job also ran for {before / 1e3:.1f} s before its first range, "
            f"and {after / 1e3:.1f} s after its last."
        )
    found.append(_clock(summary))
    if summary["steps_end_with"] == "call":
        found.append("The job has no optimizer, so each call of its model is a step.")
    if summary["phases"].get(FORWARD, {}).get("derived"):
        advice = "Record with --forward to measure it."
        if summary["forward_requested"]:
            advice = "No call of the model was seen: those inside a compiled function cannot be."
        found.append(f"forward is derived: it is the gap before each backward. {advice}")
    return found + list(summary["notes"])


def _clock(summary: Summary) -> str:
    if summary["clock"] == "device":
        return "Times are the device's: the host waited for it at both ends of each range."
    if summary["devices"] == ["cpu"]:
        return "Times are the host's. The model is on the CPU, so they cover all of its work."
    return (
        "Times are the host's. A device works through a queue, so its time shows in whichever phase "
        "next waits for it. Record with --sync for the device's times."
    )


def unowned(summary: Summary) -> tuple[str, list[str]] | None:
    """If much of the time is in no phase: a sentence, and the lines where it went."""
    breakdown = summary["breakdown"]
    if not breakdown["much_in_no_phase"]:
        return None
    share = breakdown["owners"][NO_PHASE]["share"]
    lines = [
        f"{line['share']:4.0%}  {Line(*(line[field] for field in Line._fields))}"
        for line in breakdown["lines"]
        if line["share"] >= 0.01
    ]
    sequel = (
        "Samples of the stack put it at:"
        if lines
        else "To name it, put annotate() around the job's other work."
    )
    return f"{share:.0%} of the time is in no phase. {sequel}", lines


def verdicts(summary: Summary) -> list[str]:
    if summary["verdicts"] or unowned(summary):
        return [verdict["message"] for verdict in summary["verdicts"]]
    if summary["steady_steps"]:
        clean = ["No bottleneck found in input, checkpoints, evaluation, compiles, stalls, ranks or memory."]
        if (share := summary["breakdown"]["owners"].get(COMPILE, {"share": 0})["share"]) >= LARGE_SHARE:
            clean.append(f"Compiling took {share:.0%} of the time, but no function keeps being recompiled.")
        return clean
    if any(rank["steps"] for rank in summary["ranks"]):
        return ["No verdict: the trace has no step after the first."]
    return [
        "No verdict: the trace has no step. A step ends when an optimizer steps or, in a job that has none, "
        "when a model is called outside a compiled function."
    ]
