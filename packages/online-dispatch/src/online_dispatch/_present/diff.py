"""`online-dispatch diff`: align two runs call by call, and say where they part."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from pathlib import Path

from .._console import counted, figure
from .._errors import InputError
from .._records import FAIL, Call, Output, place_of
from .._store.reader import SavedRank, open_run

Pair = tuple[Call | None, Call | None]
Key = Callable[[Call], object]

# After a mismatch, the runs are realigned within these many calls; the wider windows only if need be.
_WINDOWS = (128, 1024, 4096)
# The figures of two right runs drift apart by this much, relative to the largest value.
_DRIFT = {"bfloat16": 5e-2, "float16": 1e-2, "float32": 1e-3, "complex64": 1e-3}
_DRIFT |= {"float64": 1e-8, "complex128": 1e-8}


def align(left: Iterator[Call], right: Iterator[Call], key: Key) -> Iterator[Pair]:
    """Pair up the calls in bounded memory. A call that only one run makes is paired with None."""
    ours: deque[Call] = deque()
    theirs: deque[Call] = deque()

    def look_ahead(count: int) -> None:
        for waiting, source in ((ours, left), (theirs, right)):
            waiting.extend(itertools.islice(source, max(count - len(waiting), 0)))

    while True:
        look_ahead(1)
        if not ours and not theirs:
            return
        if ours and theirs and key(ours[0]) == key(theirs[0]):
            yield ours.popleft(), theirs.popleft()
            continue
        for window in _WINDOWS:
            look_ahead(window)
            a, b = ([key(call) for call in itertools.islice(side, window)] for side in (ours, theirs))
            extra = _first_agreement(a, b, is_last_try=window == _WINDOWS[-1] or not (ours and theirs))
            if extra:
                break
        assert extra
        yield from ((ours.popleft(), None) for _ in range(extra[0]))
        yield from ((None, theirs.popleft()) for _ in range(extra[1]))


def _first_agreement(ours: list[object], theirs: list[object], is_last_try: bool) -> tuple[int, int] | None:
    """How many calls of each run to pass over before they agree again."""
    # Training repeats itself, so the longest match may be a whole step away. Prefer the nearest.
    run = 4
    starts: dict[tuple[object, ...], int] = {}
    for position in range(len(theirs)):
        starts.setdefault(tuple(theirs[position : position + run]), position)
    anchors = [(i, starts[gram]) for i in range(len(ours)) if (gram := tuple(ours[i : i + run])) in starts]
    if not anchors and not is_last_try:
        return None
    i, j = min(anchors, key=sum, default=(len(ours), len(theirs)))
    shorter = SequenceMatcher(None, ours[:i], theirs[:j], autojunk=i > _WINDOWS[0]).get_matching_blocks()[0]
    return shorter.a, shorter.b


def _difference(ours: Output, theirs: Output, rtol: float | None) -> str | None:
    if (ours.status == FAIL) != (theirs.status == FAIL):
        side, failed = ("A", ours) if ours.status == FAIL else ("B", theirs)
        return f"it fails only in {side}: {failed.reason}"
    if ours.device.norm is None and not ours.device.nan + ours.device.inf:
        return None
    if ours.shape != theirs.shape:
        return f"its shape is {list(ours.shape)} in A and {list(theirs.shape)} in B"
    a, b = ours.device, theirs.device
    if (a.nan, a.inf) != (b.nan, b.inf):
        return f"it has {a.nan:,} NaN and {a.inf:,} inf in A, but {b.nan:,} and {b.inf:,} in B"
    if rtol is None:
        rtol = max(_DRIFT.get(side.dtype, 0.25 * side.dtype.startswith("float")) for side in (ours, theirs))
    largest = max(abs(value or 0.0) for value in (a.max, a.min, b.max, b.min))
    for name in ("norm", "max", "min", "mean"):
        x, y = getattr(a, name), getattr(b, name)
        if x is not None and y is not None and not math.isclose(x, y, rel_tol=rtol, abs_tol=rtol * largest):
            return f"its {name} is {figure(x)} in A and {figure(y)} in B"
    return None


def _call_difference(ours: Call, theirs: Call, rtol: float | None, has_figures: bool) -> str | None:
    if (ours.status == FAIL) != (theirs.status == FAIL):
        return _difference(ours.worst, theirs.worst, rtol)
    # What is left when all terms cancel is rounding noise, which no two devices share.
    pairs = zip(ours.outputs, theirs.outputs, strict=False) if has_figures else ()
    found = ((a, _difference(a, b, rtol)) for a, b in pairs if "cancellation" not in (a.kind, b.kind))
    return next((f"{output.name}: {text}" for output, text in found if text), None)


@dataclass
class _Findings:
    """The count of one kind of difference, and the first few of them."""

    limit: int
    count: int = 0
    lines: list[str] = field(default_factory=list)

    def add(self, heading: str, call: Call, detail: str | None = None) -> None:
        self.count += 1
        if self.count <= self.limit:
            details = (detail, call.source and f"at {call.source}")
            self.lines += [f"  {heading} {place_of(call)}", *(f"      {line}" for line in details if line)]

    def section(self, title: str) -> list[str]:
        more = [f"  and {self.count - self.limit:,} more"] if self.count > self.limit else []
        return [title, *self.lines, *more] if self.count else []


def _diff_ranks(a: SavedRank, b: SavedRank, rtol: float | None, limit: int) -> tuple[list[str], bool]:
    has_sites = a.has_sites and b.has_sites

    def key(call: Call) -> object:
        # The root's class may differ, as under DDP. msprobe knows only an op's bare name.
        if has_sites:
            return call.op, call.phase, call.module.rpartition(".")[2] if "." in call.module else ""
        return call.op.split(".")[1] if "." in call.op else call.op

    values, structure = _Findings(limit), _Findings(limit)
    aligned = 0
    for ours, theirs in align(a.calls(), b.calls(), key):
        if ours and theirs:
            aligned += 1
            if difference := _call_difference(ours, theirs, rtol, has_sites):
                values.add(f"A #{ours.index}, B #{theirs.index}:", ours, difference)
        elif call := ours or theirs:
            structure.add(f"only in {'A' if ours else 'B'}, #{call.index}:", call)
    if not aligned + structure.count:
        raise InputError(f"nothing was checked in {a.path} or {b.path}")
    lines = [
        f"rank {a.rank}: {counted(aligned, 'call')} aligned, of which {values.count:,} differ; "
        f"{structure.count:,} in one run only",
        *values.section("The values part at the first of these:"),
        *structure.section("The sequences of ops differ:"),
        *(f"Note on {side}: {note}" for side, saved in (("A", a), ("B", b)) for note in saved.notes),
    ]
    return lines, bool(values.count or structure.count)


def diff(left: Path, right: Path, rtol: float | None = None, limit: int = 5) -> bool:
    """Print the differences, and return whether there are any."""
    ours, theirs = ({saved.rank: saved for saved in open_run(path)} for path in (left, right))
    if len(ours) == len(theirs) == 1:
        theirs = dict(zip(ours, theirs.values(), strict=True))
    print(f"A: {left}\nB: {right}")
    differs = False
    for rank in sorted(ours.keys() | theirs.keys()):
        lines, found = [f"rank {rank}: only in {'A' if rank in ours else 'B'}"], True
        if rank in ours and rank in theirs:
            lines, found = _diff_ranks(ours[rank], theirs[rank], rtol, limit)
        print("", *lines, sep="\n")
        differs |= found
    if not differs:
        print("\nThe runs agree.")
    return differs
