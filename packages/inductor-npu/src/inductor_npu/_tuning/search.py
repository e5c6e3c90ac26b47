"""Timing rivals against each other, and searching a few choices one after the other."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

_ROUNDS = 5
_SAMPLE_SECONDS = 2e-4  # a short launch is repeated for one timing
_WORTH_A_CHANGE = 0.97  # anything less is noise


def race(launches: Sequence[Callable[..., Any]], args: Sequence[Any]) -> list[float]:
    """Each one's best time. They take turns, so that a slow moment does not decide."""
    best = [math.inf] * len(launches)
    for _ in range(_ROUNDS):
        for number, launch in enumerate(launches):
            calls, start = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < _SAMPLE_SECONDS or not calls:
                launch(*args)
                calls += 1
            best[number] = min(best[number], elapsed / calls)
    return best


def search(
    best: Any,
    choices: Mapping[str, Sequence[Any]],
    launch_with: Callable[[Any], Callable[..., Any]],
    args: Sequence[Any],
) -> Any:
    """Improves a named tuple field by field. The first of a field's choices is the one that it has."""
    for field, values in choices.items():
        candidates = [best._replace(**{field: value}) for value in values]
        launches = [launch_with(candidate) for candidate in candidates]
        times = race(launches, args)
        winner = times.index(min(times))
        # The fastest of several is often only the luckiest, so it has to win a second time.
        if times[winner] < _WORTH_A_CHANGE * times[0]:
            before, after = race([launches[0], launches[winner]], args)
            best = candidates[winner] if after < _WORTH_A_CHANGE * before else best
    return best
