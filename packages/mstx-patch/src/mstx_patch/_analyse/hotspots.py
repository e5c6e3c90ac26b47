"""Time by phase, module and line.

The ranges give each phase's time exactly, and each model's within it. The samples only divide those.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .._format import BACKWARD, EVALUATION, FORWARD, GENERATE, PAUSED, Line, Module
from .events import Spot, read_spot
from .intervals import Intervals
from .owners import DERIVED_FORWARD, Owners
from .timeline import Timeline

K = TypeVar("K", bound=Hashable)

# The phases in which a model computes.
COMPUTING = (FORWARD, DERIVED_FORWARD, BACKWARD, EVALUATION, GENERATE)


class Hotspot(NamedTuple):
    phase: str
    # Both are None for a phase in which no sample fell.
    module: Module | None
    line: Line | None
    checksum: int | None
    # In microseconds.
    time: float
    samples: int

    def stored(self) -> dict[str, Any]:
        return {
            "phase": self.phase,
            "module": self.module and self.module._asdict(),
            "line": self.line and self.line._asdict() | {"checksum": self.checksum},
            "ms": round(self.time / 1e3, 6),
            "samples": self.samples,
        }

    @staticmethod
    def load(row: dict[str, Any]) -> "Hotspot":
        unknown = {"file": "", "line": 0, "function": "", "within": None}
        line, module, checksum = read_spot((row["line"] or unknown) | {"module": row["module"]})
        time, samples = float(row["ms"]) * 1e3, int(row["samples"])
        if not (0 <= time < np.inf and samples >= 0):
            raise ValueError(f"{row['ms']!r} ms in {samples} samples is not a time")
        return Hotspot(str(row["phase"]), module, line if row["line"] else None, checksum, time, samples)


def hotspots(timeline: Timeline, owners: Owners, stretches: Intervals) -> list[Hotspot]:
    """Their times add up to that of the stretches, which must be disjoint."""
    moments, weights, numbers = timeline.samples
    wanted = stretches.contain(moments)
    moments, weights, numbers = moments[wanted], weights[wanted], numbers[wanted]
    phases, outside = owners.at(moments), np.ones(len(moments), bool)
    rest = owners.total(stretches)
    parts: list[tuple[Module | None, dict[str, float], Any]] = []
    for model, calls in timeline.calls_by_model.items():
        calls = calls[stretches.contain(calls.starts)]
        times, inside = owners.total(calls), calls.contain(moments)
        parts.append((Module(model, "", (model,), 1, False), times, inside))
        rest = {name: time - times[name] for name, time in rest.items()}
        outside &= ~inside
    found = []
    for model_itself, times, chosen in [*parts, (None, rest, outside)]:
        for index, phase in enumerate(owners.names):
            if phase == PAUSED or times[phase] < 1e-3:
                continue
            default = model_itself if phase in COMPUTING else None
            own = chosen & (phases == index)
            sums, counts = np.bincount(numbers[own], weights[own]), np.bincount(numbers[own])
            if not (whole := sums.sum()):
                found.append(Hotspot(phase, default, None, None, times[phase], 0))
            for number in np.flatnonzero(sums):
                spot: Spot = timeline.spots[number]
                time = float(times[phase] * sums[number] / whole)
                found.append(
                    Hotspot(
                        phase, spot.module or default, spot.line, spot.checksum, time, int(counts[number])
                    )
                )
    return found


def merged(rows: Iterable[Hotspot], scale: float = 1) -> list[Hotspot]:
    """With each place once, as for several ranks. The longest comes first."""
    times: dict[tuple[Any, ...], float] = defaultdict(float)
    samples: Counter[tuple[Any, ...]] = Counter()
    for row in rows:
        times[row[:4]] += row.time * scale
        samples[row[:4]] += row.samples
    found = (Hotspot._make((*place, time, samples[place])) for place, time in times.items())
    return sorted(found, key=lambda row: -row.time)


def grouped(rows: Iterable[Hotspot], key: Callable[[Hotspot], K | None]) -> dict[K, list[Hotspot]]:
    """Without the rows whose key is None. The longest group comes first."""
    groups = defaultdict(list)
    for row in rows:
        if (name := key(row)) is not None:
            groups[name].append(row)
    return dict(sorted(groups.items(), key=lambda group: -time_in(group[1])))


def time_in(rows: Iterable[Hotspot]) -> float:
    return sum(row.time for row in rows)


def samples_in(rows: Iterable[Hotspot]) -> int:
    return sum(row.samples for row in rows)


def by_line(rows: Iterable[Hotspot]) -> dict[Line, list[Hotspot]]:
    """A line may have been seen within several functions: the one with the most time stands for all."""
    lines = grouped(rows, lambda row: row.line and row.line[:2])
    return {next(iter(grouped(group, lambda row: row.line))): group for group in lines.values()}


def hottest_line(rows: list[Hotspot], part: float = 0.3) -> Line | None:
    """If one has at least that part of the rows' time."""
    line, own = next(iter(by_line(rows).items()), (None, []))
    return line if time_in(own) >= part * time_in(rows) else None


def at(line: Line | None) -> str:
    return f", at {line}" * (line is not None)
