"""`mstx-patch summary --html`: one page that needs no network, and runs no script."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from .._analyse.owners import DERIVED_FORWARD, NO_PHASE
from .._analyse.reader import InputError
from .._analyse.recording import Recording
from .._analyse.series import along_the_run
from .._analyse.summary import Summary
from .._format import BACKWARD, COMPILE, DATALOADER, EVALUATION, FORWARD, GRADIENT_SYNC, OPTIMIZER, SAVE
from . import charts, content
from .charts import Colours, escape
from .flame import flame_graph
from .output import replacing

MAX_GROUPS = 200
MAX_RANKS_ALONG_THE_RUN = 8
MAX_ROWS = 200

# Okabe and Ito's colours, which colour-blind readers can tell apart, and some more.
_COLOURS = {
    FORWARD: "#0072b2",
    DERIVED_FORWARD: "#0072b2",
    BACKWARD: "#56b4e9",
    OPTIMIZER: "#009e73",
    DATALOADER: "#e69f00",
    EVALUATION: "#cc79a7",
    COMPILE: "#d55e00",
    SAVE: "#f0e442",
    GRADIENT_SYNC: "#7b5cc4",
    NO_PHASE: "#9a9a9a",
}
_MORE_COLOURS = ("#882255", "#44aa99", "#999933", "#a6611a", "#6699cc", "#cc6677", "#117733", "#aa4499")
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }
body { max-width: 62rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.4rem } h2 { font-size: 1.1rem; margin: 2rem 0 .5rem }
h3 { font-size: 1rem; margin: .8rem 0 0 }
.finding, .headline { padding: .3rem .8rem; margin: .6rem 0; background: #8881 }
.finding { border-left: 4px solid #d55e00 }
.headline { border-left: 4px solid #888; font-weight: 600 } .headline.clear { border-color: #009e73 }
pre { margin: .3rem 0; white-space: pre-wrap }
.scroll { overflow-x: auto } table { border-collapse: collapse; margin: .8rem 0 }
th, td { padding: .15rem .7rem; text-align: right; font-variant-numeric: tabular-nums; white-space: nowrap }
th { border-bottom: 1px solid #888 } tr:nth-child(even) { background: #8881 }
th:first-child, td:first-child { text-align: left; white-space: pre-wrap; min-width: 9rem }
div > svg { width: 100%; min-width: 36rem }
svg .frame text { fill: #111; pointer-events: none }
svg text { font-size: 12px; fill: currentColor }
rect:hover { opacity: .7 }
.grid { stroke: #8884 } polyline { fill: none; stroke-width: 1.5 }
.legend span { margin-right: 1rem; display: inline-block }
.legend i { display: inline-block; width: .8em; height: .8em; margin-right: .3em }
"""


def check_destination(output: Path) -> None:
    if output.exists() and output.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{output} exists and is not a page: choose a name that ends in .html")


def write_page(recording: Recording, summary: Summary, output: Path) -> None:
    with replacing(output) as file:
        file.write(
            '<!doctype html>\n<html lang="en"><meta charset="utf-8">\n'
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
            '<meta name="viewport" content="width=device-width">\n'
            f"<title>mstx-patch: {content.title(summary)}</title>\n<style>{_STYLE}</style>\n"
        )
        file.writelines(f"{part}\n" for part in _body(recording, summary))


def _body(recording: Recording, summary: Summary) -> Iterator[str]:
    yield f"<h1>{content.title(summary)}</h1>"
    headline = summary["headline"]
    sentences = " ".join(filter(None, [headline["message"], content.conclusion(summary)]))
    yield f'<p class="headline{" clear" * headline["all_clear"]}">{escape(sentences)}</p>'
    yield from (f'<p class="finding">{escape(message)}</p>' for message in content.findings(summary))
    if unowned := content.unowned(summary):
        yield f'<div class="finding">{_listing(*unowned)}</div>'
    yield _table(content.breakdown_table(summary))
    spare = itertools.cycle(_MORE_COLOURS)
    colours = {name: _COLOURS.get(name) or next(spare) for name in summary["breakdown"]["owners"]}
    yield from _code(recording, summary, colours)
    yield from _charts(recording, summary, colours)
    yield "<h2>Ranges</h2>"
    yield from map(_table, content.tables(summary))
    yield from (f"<p>{escape(line)}</p>" for line in content.recompiles(summary) + content.remarks(summary))


def _listing(sentence: str, lines: list[str]) -> str:
    return escape(sentence) + "<pre>" + "\n".join(map(escape, lines)) + "</pre>"


def _code(recording: Recording, summary: Summary, colours: Colours) -> Iterator[str]:
    modules = content.module_table(summary)
    if not (summary["code"]["samples"] or modules.rows):
        return
    yield "<h2>Time by module and line</h2>"
    yield "<p>Each box is as wide as its share of the time, and lies beneath the one that it is part of.</p>"
    yield _scrolling(flame_graph(recording.all_hotspots, colours))
    if modules.rows:
        yield _table(modules)
    if lines := content.hottest_lines(summary):
        yield f"<div>{_listing(*lines)}</div>"


def _table(table: content.Table) -> str:
    def row(tag: str, cells: list[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    rows = "".join(row("td", cells) for cells in table.rows[:MAX_ROWS])
    more = f"<p>... and {len(table.rows) - MAX_ROWS} more: see --json</p>" * (len(table.rows) > MAX_ROWS)
    return f'<div class="scroll"><table>{row("th", table.heading)}{rows}</table></div>{more}'


def _legend(colours: Colours) -> str:
    keys = (
        f'<span><i style="background:{colour}"></i>{escape(name)}</span>' for name, colour in colours.items()
    )
    return f'<p class="legend">{"".join(keys)}</p>'


def _scrolling(chart: str) -> str:
    return f'<div class="scroll">{chart}</div>'


def _charts(recording: Recording, summary: Summary, colours: Colours) -> Iterator[str]:
    stepping = [rank for rank, timeline in recording.ranks.items() if len(timeline.steps)]
    if not stepping:
        return
    # The ranks that a verdict singles out must not be the ones left out.
    blamed = [each["ranks"][0] for each in summary["verdicts"] if each["ranks"][0] in stepping]
    drawn = sorted(list(dict.fromkeys(blamed + stepping))[:MAX_RANKS_ALONG_THE_RUN])
    runs = {rank: along_the_run(recording, rank, MAX_GROUPS) for rank in drawn}

    yield "<h2>Step times along the run</h2>"
    yield "<p>Without the first step. Where a bar is the mean of several steps, a dash marks the longest.</p>"
    yield _legend(colours)
    top = max(group.longest_ms for groups in runs.values() for group in groups)
    for rank, groups in runs.items():
        yield f"<h3>Rank {rank}</h3>" * (len(stepping) > 1)
        yield _scrolling(charts.step_times(f"Step times of rank {rank}", groups, top, colours))
    if len(stepping) > len(drawn):
        yield f"<p>These are {len(drawn)} of the {len(stepping)} ranks.</p>"

    if len(stepping) > 1:
        yield "<h2>Ranks side by side</h2><p>The mean step. A slow rank is the one that does not wait.</p>"
        means = {rank: along_the_run(recording, rank, 1)[0].milliseconds for rank in stepping}
        yield _legend(colours) + _scrolling(charts.side_by_side(means, colours))

    for place in ("host", "device"):
        read = {
            f"rank {rank}": [each for each in groups if place in each.megabytes]
            for rank, groups in runs.items()
        }
        if read := {name: groups for name, groups in read.items() if groups}:
            lines = dict(zip(read, _MORE_COLOURS, strict=False))
            yield f"<h2>{place.capitalize()} memory at the end of each step</h2>" + _legend(lines) * (
                len(read) > 1
            )
            yield _scrolling(charts.memory(place, read, lines))
