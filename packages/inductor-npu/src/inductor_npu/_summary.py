"""A tally of what was lowered to kernels and what was left to ATen."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Summary:
    lowered: Counter[str] = field(default_factory=Counter)  # by op; views are not counted
    fallbacks: Counter[tuple[str, str]] = field(default_factory=Counter)  # by op and reason

    def __str__(self) -> str:
        lines = [f"{self.lowered.total()} ops lowered, {self.fallbacks.total()} left to ATen"]
        lines += [f"Lowered {count}x {op}" for op, count in self.lowered.most_common()]
        lines += [f"Fallback {n}x {op}  # reason: {why}" for (op, why), n in self.fallbacks.most_common()]
        return "\n".join(lines)


_total = Summary()


def add_to_total(graph: Summary) -> None:
    _total.lowered.update(graph.lowered)
    _total.fallbacks.update(graph.fallbacks)


def summary(*, reset: bool = False) -> Summary:
    """Of all graphs that this process has lowered. One that came from Inductor's cache was not lowered."""
    result = Summary(_total.lowered.copy(), _total.fallbacks.copy())
    if reset:
        _total.lowered.clear()
        _total.fallbacks.clear()
    return result
