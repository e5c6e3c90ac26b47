"""`mstx-patch watch`: the end of a running job's trace, redrawn as it grows."""

import contextlib
import shutil
import sys
import time
from pathlib import Path

from .._analyse.recording import Recording
from .._analyse.runs import NoTraceError
from .._analyse.series import along_the_run
from .._analyse.summary import summarize
from . import content, text

# Reading no more than this keeps a redraw quick, however long the job has run.
TAIL_BYTES = 4_000_000
_BARS = "▁▂▃▄▅▆▇█"
_HOME_AND_CLEAR = "\x1b[H\x1b[J"


def watch(path: Path, interval: float) -> None:
    """Until the job has ended, or Ctrl-C. In a pipe or a file, each new picture follows the last."""
    shown, running = None, True
    with contextlib.suppress(KeyboardInterrupt):
        while running:
            size = shutil.get_terminal_size((text.WIDTH, 24))
            try:
                lines, running = _picture(path, min(size.columns, text.WIDTH))
            except NoTraceError:
                lines = [content.printable(f"Waiting for a trace in {path}. Ctrl-C stops.")]
            if sys.stdout.isatty():
                fitted = lines[: size.lines - 1] if running else lines
                print(_HOME_AND_CLEAR + "\n".join(line[: size.columns] for line in fitted), flush=True)
            elif lines != shown:
                print(*lines, "", sep="\n", flush=True)
            shown = lines
            if running:
                time.sleep(interval)


def _picture(path: Path, width: int) -> tuple[list[str], bool]:
    """The most pressing comes first, since a short terminal loses the end."""
    recording = Recording(path, TAIL_BYTES)
    summary, ranks = summarize(recording), recording.ranks
    running = recording.is_running()
    last = max((int(each.step_numbers[-1]) for each in ranks.values() if len(each.steps)), default=None)
    state = (
        "Running" if running else "Ended" if all(each.status.closed for each in ranks.values()) else "Stopped"
    )
    state += f" at step {last}" * (last is not None)
    scope = (
        "The latest part" if any(each.cut for each in ranks.values()) else "So far" if running else "In all"
    )
    lines = [f"{state}. {scope}: {content.title(summary)}."]
    if steps := summary["steady_steps"]:
        slowest = max(summary["ranks"], key=lambda rank: rank["own_work_p50_ms"] or 0)["rank"]
        times = [group.longest_ms for group in along_the_run(recording, slowest, max(width - 44, 8))]
        lines.append(f"step p50 {steps['p50_ms']:.1f} ms, max {max(times):.1f} ms  {_sparkline(times)}")
    for rank, timeline in ranks.items():
        if running and timeline.status.open:
            lines.append(content.printable(f"rank {rank} is in {' > '.join(timeline.status.open)}"))
    lines = lines[:6]
    parts = [
        text.findings(summary, width) + text.headline(summary, width),
        text.breakdown(summary),
        text.modules(summary),
        *map(text.table, content.tables(summary)),
    ]
    return [*lines, *(line for part in parts if part for line in ["", *part])], running


def _sparkline(times: list[float]) -> str:
    bars = _BARS if _BARS.encode(sys.stdout.encoding or "ascii", "ignore") else "_.-=*#"
    return "".join(bars[round(each / (max(times) or 1) * (len(bars) - 1))] for each in times)
