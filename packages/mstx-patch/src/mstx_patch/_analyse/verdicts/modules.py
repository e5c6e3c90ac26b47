"""A module that takes much of the time though it has no weights to multiply by."""

from collections import defaultdict
from collections.abc import Iterator

from ..._format import BACKWARD, FORWARD, Module
from ..hotspots import COMPUTING, Hotspot, at, grouped, hottest_line, samples_in, time_in
from ..owners import DERIVED_FORWARD, NO_PHASE
from ..phases import milliseconds
from ..recording import Recording
from .verdict import Verdict, amount, verdict, worst

MODULE_SHARE = 0.20
# For all modules of a class together.
CLASS_SHARE = 0.40
# On a CPU, dropout and pooling take a good part of a healthy step, and in a small net up to two thirds.
STOCK_SHARE = 0.80
MODULE_US = 10_000
FEWEST_SAMPLES = 8

_REMEDIES = {
    FORWARD: "Look there for Python loops, copies, I/O and .item(), or fuse it with torch.compile.",
    BACKWARD: "Look at its custom function's backward and its hooks, or use torch's own operators.",
}


def _is_slow(rows: list[Hotspot], whole: float, share: float) -> bool:
    # A hook on one of torch's modules is the job's own code, and is seen within nothing of torch's.
    stock = [row for row in rows if row.module and row.module.stock and row.line and row.line.within]
    time = time_in(rows)
    is_large = time - time_in(stock) >= share * whole or time >= STOCK_SHARE * whole
    return is_large and time >= MODULE_US and samples_in(rows) >= FEWEST_SAMPLES


def _weightless(row: Hotspot) -> Module | None:
    # A loss is called in no phase.
    computing = row.phase in (*COMPUTING, NO_PHASE)
    return row.module if computing and row.module and not row.module.weights else None


def _slow(step: list[Hotspot]) -> Iterator[tuple[str, list[Hotspot]]]:
    whole, rest = time_in(step), []
    for module, rows in grouped(step, _weightless).items():
        if _is_slow(rows, whole, MODULE_SHARE):
            yield str(module), rows
        else:
            rest += rows
    for kind, rows in grouped(rest, lambda row: row.module and row.module.classes[-1]).items():
        if _is_slow(rows, whole, CLASS_SHARE):
            yield f"every {kind}", rows


def slow_modules(recording: Recording) -> Iterator[Verdict]:
    found: dict[str, dict[int, list[Hotspot]]] = defaultdict(dict)
    for rank, step in recording.steady_hotspots.items():
        for name, rows in () if recording.is_device_bound(rank) else _slow(step):
            found[name][rank] = rows
    for name, ranks in found.items():
        shares = {
            rank: time_in(rows) / time_in(recording.steady_hotspots[rank]) for rank, rows in ranks.items()
        }
        rows = ranks[worst(shares)]
        phase, most = next(iter(grouped(rows, lambda row: row.phase).items()))
        phase, line = FORWARD if phase in (DERIVED_FORWARD, NO_PHASE) else phase, hottest_line(most)
        message = (
            f"Slow module: {name} has no weights, yet takes {time_in(rows) / 1e3:.0f} ms a step, "
            f"{amount(shares, recording)}, mostly in {phase}{at(line)}. "
            f"{_REMEDIES.get(phase, _REMEDIES[FORWARD])}"
        )
        evidence = {"module": name, "phase": phase, "line": line and line._asdict()}
        yield verdict("slow_module", shares, message, **evidence, step_ms=milliseconds(time_in(rows)))
