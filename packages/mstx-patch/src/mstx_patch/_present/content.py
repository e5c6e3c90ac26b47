"""A summary's tables and sentences, the same for a terminal and for a page."""

import math
from typing import Any, NamedTuple

from .._analyse.headline import much_in_no_phase
from .._analyse.owners import NO_PHASE
from .._analyse.summary import Summary
from .._format import FORWARD, Line

MAX_RECOMPILES_SHOWN = 10
MAX_LINES_SHOWN = 8
FEWEST_SAMPLES_SHOWN = 4
_BOUNDS = {
    "device": ", so the device is the bound",
    "host": ", so the host is the bound",
    "both": ", so each waits for the other in turn",
}
SMALLEST_SHARE_SHOWN = 0.02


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


def title(summary: Summary) -> str:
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


def module_table(summary: Summary) -> Table:
    """Each row is indented by two spaces for each module above it."""
    whole, modules = summary["breakdown"]["total_ms"], summary["code"]["modules"]
    # A share that rests on fewer samples is mostly chance.
    smallest = max(SMALLEST_SHARE_SHOWN, FEWEST_SAMPLES_SHOWN / max(summary["code"]["samples"], 1))
    phases = [
        name for name in ("forward", "backward", "evaluation") if any(each[f"{name}_ms"] for each in modules)
    ]
    rows = [
        [
            "  " * each["depth"] + each["label"] + f" ({each['class']})" * (each["class"] != each["label"]),
            f"{each['share']:.0%}",
            *(f"{each[f'{name}_ms'] / whole:.0%}" for name in phases),
        ]
        for each in modules
        if each["share"] >= (smallest if each["depth"] else SMALLEST_SHARE_SHOWN)
    ]
    return Table(["time by module", "share", *phases], rows)


def _line(fields: dict[str, Any]) -> Line:
    return Line(*(fields[name] for name in Line._fields))


def hottest_lines(summary: Summary) -> tuple[str, list[str]] | None:
    code = summary["code"]
    lines = [
        f"{line['share']:4.0%}  {_line(line)} ({', '.join(line['phases'][:3])})"
        for line in code["lines"][:MAX_LINES_SHOWN]
        if line["share"] >= SMALLEST_SHARE_SHOWN
    ]
    return (
        (f"The hottest lines, from {_count(code['samples'], 'sample')} of the stack:", lines)
        if lines
        else None
    )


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
    device = [
        [name, figure(each["device_ms"]), figure(each["host_ms"])]
        for name, each in (summary["device"] or {"phases": {}})["phases"].items()
    ]
    found = [
        Table(["a step on the device", "device ms", "host ms"], device),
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


def _flops(count: float) -> str:
    power = min(int(math.log10(max(count, 1))) // 3, 5)
    return f"{float(f'{count / 1000**power:.3g}'):g} {['', *'kMGTP'][power]}FLOP"


def _throughput(summary: Summary) -> list[str]:
    figures, found = summary["throughput"], []
    rates = [
        f"{rate:,.{0 if rate >= 100 else 2}f} {name}"
        for name in ("samples", "tokens")
        if (rate := figures[f"{name}_per_second"])
    ]
    if rates:
        found.append(f"{' and '.join(rates)} a second{', over all ranks' * (len(summary['ranks']) > 1)}.")
    if figures["padding_share"] is not None:
        found.append(f"{figures['padding_share']:.0%} of the tokens are padding.")
    partial = figures["flops_leave_out_compiled_kernels"]
    if figures["flops_per_second"]:
        peak = figures["peak_flops_per_second"]
        found.append(
            f"The step that was counted has {'at least ' * partial}{_flops(figures['flops_per_step'])}"
            f"{' on each rank' * (len(summary['ranks']) > 1)}, "
            f"and the job does {_flops(figures['flops_per_second'])}/s"
            + (f": {figures['share_of_peak']:.1%} of the peak of {_flops(peak)}/s." if peak else ".")
            + " Kernels that a compiler generated are not counted." * partial
        )
    elif figures["peak_flops_per_second"]:
        found.append(
            "The share of the peak is not known: no step with a matmul or a convolution was counted."
        )
    return found


def remarks(summary: Summary) -> list[str]:
    found = _throughput(summary)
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
    if device := summary["device"]:
        bound = _BOUNDS.get(device["bound"], "")
        return (
            f"In {_count(device['steps'], 'step')} that were timed on the device, it was behind the host for "
            f"{device['busy_share']:.0%} of the time{bound}. The other tables have the host's times."
        )
    return (
        "Times are the host's. A device works through a queue, so its time shows in whichever phase "
        "next waits for it. Record with --sync for the device's times."
    )


def unowned(summary: Summary) -> tuple[str, list[str]] | None:
    """If much of the time is in no phase: a sentence, and the lines where it went."""
    breakdown = summary["breakdown"]
    if not much_in_no_phase(summary):
        return None
    share = breakdown["owners"][NO_PHASE]["share"]
    lines = [f"{line['share']:4.0%}  {_line(line)}" for line in breakdown["lines"] if line["share"] >= 0.01]
    sequel = (
        "Samples of the stack put it at:"
        if lines
        else "To name it, put annotate() around the job's other work."
    )
    return f"{share:.0%} of the time is in no phase. {sequel}", lines


def findings(summary: Summary) -> list[str]:
    """The verdicts, and then what else stands out."""
    return [verdict["message"] for verdict in summary["verdicts"]] + list(summary["headline"]["stands_out"])


def conclusion(summary: Summary) -> str | None:
    """For a summary that has no finding."""
    if findings(summary) or unowned(summary):
        return None
    if summary["headline"]["all_clear"]:
        return "Nothing stands out."
    if summary["steady_steps"]:
        return "Nothing stands out so far, but the job is running, has failed, or lacks a rank's trace."
    if any(rank["steps"] for rank in summary["ranks"]):
        return "No verdict: the trace has no step after the first."
    return (
        "No verdict: the trace has no step. A step ends when an optimizer steps or, in a job that has none, "
        "when a model is called outside a compiled function."
    )
