"""What separates the failing calls of an op from its passing ones: a dtype, a layout or a size."""

import re
from collections.abc import Iterator

from .._records import Call

_MAX_KINDS = 512
_SHOWN = 2
_ALIGNMENTS = (2, 4, 8, 16, 32, 64, 128, 256)
_Kind = tuple[str, str]
"""A call's `inputs` and `layouts`."""
_Features = dict[tuple[int, int, int], str | int]
_DTYPE, _LAYOUT, _RANK, _SIZE = range(4)


class Contrast:
    """For one op, in bounded memory."""

    def __init__(self) -> None:
        self._passed: set[_Kind] = set()
        self._failed: set[_Kind] = set()
        self._is_whole = True

    def add(self, call: Call, has_failed: bool) -> None:
        kinds, kind = self._failed if has_failed else self._passed, (call.inputs, call.layouts)
        if len(kinds) < _MAX_KINDS:
            kinds.add(kind)
        else:
            self._is_whole &= kind in kinds

    def text(self) -> str:
        passed, failed = ([_features(*kind) for kind in kinds] for kinds in (self._passed, self._failed))
        if not (passed and failed and all(failed)):
            return ""
        if self._passed & self._failed:
            return "calls with the same dtypes, sizes and layouts pass, so it depends on something else"
        shared = sorted(set.intersection(*map(set, failed)))
        rules = sorted(rule for feature in shared for rule in _rules(feature, passed, failed))
        if not rules:
            return ""
        # Several may fit by chance. The reader can tell which is the cause.
        fitting = ", and where ".join(text for *_, text in rules[:_SHOWN])
        return f"{'it' if self._is_whole else 'among its first calls, it'} fails only where {fitting}"


def _features(inputs: str, layouts: str) -> _Features:
    features: _Features = {}
    for position, (dtype, shape) in enumerate(re.findall(r"(\w+)\[([\d, ]*)\]", inputs)):
        sizes = list(map(int, re.findall(r"\d+", shape)))
        features |= {(_DTYPE, position, 0): dtype, (_RANK, position, 0): len(sizes)}
        features |= {(_SIZE, position, axis - len(sizes)): size for axis, size in enumerate(sizes)}
    named = enumerate(layouts.split(", ")) if layouts else ()
    return features | {(_LAYOUT, position, 0): layout for position, layout in named}


def _rules(
    feature: tuple[int, int, int], passed: list[_Features], failed: list[_Features]
) -> Iterator[tuple[int, tuple[int, int, int], str]]:
    """The simplest that holds for every failing call and no passing one, with how telling it is."""
    what, position, axis = feature
    bad, good = {call[feature] for call in failed}, {call[feature] for call in passed if feature in call}
    if bad & good or not good:
        return
    name, listed = f"input {position}", " or ".join(map(str, sorted(bad)))
    if what != _SIZE:
        yield what, feature, f"{name} has {listed} axes" if what == _RANK else f"{name} is {listed}"
        return
    name = f"the last axis of {name}" if axis == -1 else f"axis {axis} of {name}"
    failing, passing = [int(size) for size in bad], [int(size) for size in good]
    sizes = f"{listed}; " if len(bad) <= 3 else ""
    others = f"{min(passing)} to {max(passing)} pass" if len(good) > 1 else f"{passing[0]} passes"
    aligned = [
        n for n in _ALIGNMENTS if all(size % n for size in failing) and not any(size % n for size in passing)
    ]
    if min(failing) > max(passing) or max(failing) < min(passing):
        bound = f"{min(failing)} or more" if min(failing) > max(passing) else f"{max(failing)} or less"
        also = f", and no multiple of {aligned[-1]}" if aligned else ""
        yield _SIZE, feature, f"{name} is {bound}{also} ({others})"
    elif aligned:
        yield _SIZE, feature, f"{name} is no multiple of {aligned[-1]} ({sizes}every passing size is one)"
    elif len(bad) <= 3:
        yield _SIZE + 1, feature, f"{name} is {listed}"
