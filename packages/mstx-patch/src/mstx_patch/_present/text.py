"""Summaries and comparisons as text for a terminal."""

import textwrap

from .._analyse.compare import Comparison
from .._analyse.summary import Summary

MAX_ROWS = 40
MAX_NAME_WIDTH = 48
_WIDTH = 100


def printable(text: str) -> str:
    """Names come from the job, and must not steer the terminal."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def _paragraph(text: str) -> str:
    return textwrap.fill(printable(text), _WIDTH, subsequent_indent="  ", break_on_hyphens=False)


def _table(heading: list[str], rows: list[list[str]]) -> list[str]:
    shown = [heading]
    for name, *cells in rows[:MAX_ROWS]:
        name = printable(name)
        shown.append([name if len(name) <= MAX_NAME_WIDTH else name[: MAX_NAME_WIDTH - 3] + "...", *cells])
    widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
    lines = [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
        for name, *cells in shown
    ]
    return lines + [f"... and {len(rows) - MAX_ROWS} more: see --json"] * (len(rows) > MAX_ROWS)


def _ms(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _clock(summary: Summary) -> str:
    if summary["clock"] == "device":
        return "Times are the device's: the host waited for it at both ends of each range."
    if summary["devices"] == ["cpu"]:
        return "Times are the host's. The model is on the CPU, so they cover all of its work."
    return (
        "Times are the host's. A device works through a queue, so its time shows in whichever phase "
        "next waits for it. Record with --sync for the device's times."
    )


def summary_text(summary: Summary) -> str:
    ranks, phases = summary["ranks"], summary["phases"]
    steps, seconds = max(rank["steps"] for rank in ranks), max(rank["recorded_ms"] for rank in ranks) / 1e3
    lines = [f"{_count(len(ranks), 'rank')}, {_count(steps, 'step')}, {seconds:.2f} s recorded", ""]
    lines += _table(
        ["phase", "count", "share", "p50 ms", "p99 ms", "max ms"],
        [
            [
                name + " (derived)" * phase["derived"],
                str(phase["count"]),
                f"{phase['share']:.1%}",
                *(_ms(phase[field]) for field in ("p50_ms", "p99_ms", "max_ms")),
            ]
            for name, phase in phases.items()
        ],
    )
    if len(ranks) > 1:
        rows = [
            [str(rank["rank"]), str(rank["steps"]), _ms(rank["step_p50_ms"]), _ms(rank["own_work_p50_ms"])]
            for rank in ranks
        ]
        lines += ["", *_table(["rank", "steps", "step p50 ms", "own work p50 ms"], rows)]
    if summary["marks"]:
        lines += ["", *_table(["mark", "count"], [[name, str(n)] for name, n in summary["marks"].items()])]
    notes = [_clock(summary)]
    if any(phase["derived"] for phase in phases.values()):
        notes.append(
            "forward is derived: it is the gap before each backward. Record with --forward to measure it."
        )
    verdicts = [verdict["message"] for verdict in summary["verdicts"]]
    if not verdicts and summary["steady_steps"]:
        verdicts = ["No bottleneck found in input, checkpoints or ranks."]
    elif not verdicts:
        verdicts = ["No verdict: the trace has no step after the first."]
    return "\n".join([*lines, "", *map(_paragraph, notes + summary["notes"]), "", *map(_paragraph, verdicts)])


def comparison_text(comparison: Comparison) -> str:
    measures = comparison["measures"]
    rows = [
        [
            row["measure"],
            _ms(row["baseline_ms"]),
            _ms(row["candidate_ms"]),
            "-" if row["change"] is None else f"{row['change']:+.1%}",
            "SLOWER" if row["slower"] else "ok" * row["decides"],
        ]
        for row in measures
    ]
    limit = f"{comparison['threshold_percent']:g}%"
    slower = ", ".join(row["measure"] for row in measures if row["slower"])
    result = f"Slower by more than {limit}: {slower}." if slower else f"No slowdown of more than {limit}."
    table = _table(["measure", "baseline ms", "candidate ms", "change", ""], rows)
    return "\n".join([*table, "", *map(_paragraph, [*comparison["notes"], result])])
