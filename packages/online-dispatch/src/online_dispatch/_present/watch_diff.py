"""`online-dispatch diff` for two watched runs: the first step in which their figures part."""

import math

from .._console import counted, figure
from .._store.reader import SavedRank
from .._store.watched import FIGURES, steps_of

_DRIFT = 1e-2


def diff_watched(a: SavedRank, b: SavedRank, rtol: float | None, limit: int) -> tuple[list[str], bool]:
    aligned, lines = 0, []
    for ours, theirs in zip(steps_of(a), steps_of(b), strict=False):
        aligned += 1
        tables = [(name[:-1], getattr(ours, name), getattr(theirs, name)) for name in FIGURES]
        tables.insert(1, ("loss", {"the model": ours.loss}, {"the model": theirs.loss}))
        for what, left, right in tables:
            largest = max((abs(x) for x in left.values() if x and math.isfinite(x)), default=0.0)
            for module, x in left.items():
                y, bound = right.get(module), _DRIFT if rtol is None else rtol
                if x is None or y is None or (math.isnan(x) and math.isnan(y)):
                    continue
                # A gradient that is zero by construction is noise, and so is the update that follows from it.
                if not math.isclose(x, y, rel_tol=bound, abs_tol=bound * largest * (what != "activation")):
                    lines.append(f"  the {what} of {module} is {figure(x)} in A and {figure(y)} in B")
        if lines:
            more = [f"  and {len(lines) - limit:,} more"] * (len(lines) > limit)
            return [f"the figures part in step {ours.step}:", *lines[:limit], *more], True
    return [f"the figures of {counted(aligned, 'step')} agree"], False
