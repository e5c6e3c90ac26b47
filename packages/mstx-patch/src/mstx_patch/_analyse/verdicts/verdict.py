"""What every verdict has."""

from collections.abc import Collection
from typing import Any

from ..recording import Recording, name_ranks

Verdict = dict[str, Any]


def verdict(kind: str, shares: dict[int, float], message: str, **evidence: Any) -> Verdict:
    return {
        "kind": kind,
        "ranks": list(shares),
        "share": max(shares.values()),
        "message": message,
        **evidence,
    }


def where(ranks: Collection[int], recording: Recording) -> str:
    return f" on {name_ranks(ranks)}" * (len(recording.ranks) > 1)


def amount(shares: dict[int, float], recording: Recording) -> str:
    return f"{'up to ' * (len(shares) > 1)}{max(shares.values()):.0%} of the time{where(shares, recording)}"


def worst(shares: dict[int, float]) -> int:
    return max(shares, key=shares.__getitem__)
