"""Summaries and comparisons as text for a terminal."""

import textwrap

from .._analyse.compare import Comparison
from .._analyse.summary import Summary
from . import content
from .content import Table, figure, printable

MAX_ROWS = 40
MAX_NAME_WIDTH = 60
WIDTH = 100


def _paragraphs(texts: list[str], width: int = WIDTH) -> list[str]:
    """A path is left whole, for the terminal to link."""
    wrapper = textwrap.TextWrapper(
        width, subsequent_indent="  ", break_on_hyphens=False, break_long_words=False
    )
    return [line for text in texts for line in wrapper.wrap(printable(text))]


def table(source: Table) -> list[str]:
    heading, rows = source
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


def breakdown(summary: Summary) -> list[str]:
    heading, rows = content.breakdown_table(summary)
    return table(Table(heading, [[f"  {name}", *cells] for name, *cells in rows])) if rows else []


def _listing(found: tuple[str, list[str]] | None, width: int = WIDTH) -> list[str]:
    return _paragraphs([found[0]], width) + [f"  {printable(line)}" for line in found[1]] if found else []


def modules(summary: Summary) -> list[str]:
    heading, rows = content.module_table(summary)
    return table(Table(heading, [[f"  {name}", *cells] for name, *cells in rows])) if rows else []


def headline(summary: Summary, width: int = WIDTH) -> list[str]:
    return _paragraphs([summary["headline"]["message"]], width)


def findings(summary: Summary, width: int = WIDTH) -> list[str]:
    sentences = [*content.findings(summary), *filter(None, [content.conclusion(summary)])]
    return _paragraphs(sentences, width) + _listing(content.unowned(summary), width)


def summary_text(summary: Summary) -> str:
    parts = [
        [content.title(summary), *headline(summary)],
        breakdown(summary),
        modules(summary),
        _listing(content.hottest_lines(summary)),
        *map(table, content.tables(summary)),
        _paragraphs(content.recompiles(summary)),
        _paragraphs(content.remarks(summary)),
        findings(summary),
    ]
    return "\n\n".join("\n".join(part) for part in parts if part)


def comparison_text(comparison: Comparison) -> str:
    measures = comparison["measures"]
    rows = [
        [
            row["measure"],
            figure(row["baseline_ms"]),
            figure(row["candidate_ms"]),
            "-" if row["change"] is None else f"{row['change']:+.1%}",
            "SLOWER" if row["slower"] else "ok" * row["decides"],
        ]
        for row in measures
    ]
    limit = f"{comparison['threshold_percent']:g}%"
    slower = ", ".join(row["measure"] for row in measures if row["slower"])
    result = f"Slower by more than {limit}: {slower}." if slower else f"No slowdown of more than {limit}."
    changes = [each["message"] for each in comparison["changes"]]
    lines = table(Table(["measure", "baseline ms", "candidate ms", "change", ""], rows))
    return "\n".join([*lines, "", *_paragraphs([*comparison["notes"], result, *changes])])
