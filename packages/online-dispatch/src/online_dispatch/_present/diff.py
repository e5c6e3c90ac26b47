"""`online-dispatch diff`: align two runs call by call, and say where they part."""

import dataclasses
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from pathlib import Path

from .._console import counted, figure
from .._errors import InputError
from .._records import COMPILED, FAIL, Call, Output, place_of
from .._store.reader import SavedRank, open_run, open_watch
from .causes import describe_causes, find_causes
from .watch_diff import diff_watched

Pair = tuple[Call | None, Call | None]
Key = Callable[[Call], object]

# After a mismatch, the runs are realigned within these many calls; the wider windows only if need be.
_WINDOWS = (128, 1024, 4096)
# The figures of two right runs drift apart by this much, relative to the largest value.
_DRIFT = {"bfloat16": 5e-2, "float16": 1e-2, "float32": 1e-3, "complex64": 1e-3}
_DRIFT |= {"float64": 1e-8, "complex128": 1e-8}
_CASTS = (
    "_to_copy",
    "npu_dtype_cast",
    "_npu_dtype_cast",
    "npu_dtype_cast_backward",
    "_npu_dtype_cast_backward",
)
_CHOICES = ("topk", "sort", "argmax", "argmin", "max", "min")
_LARGEST = {"float16": 65504.0, "bfloat16": 3.38e38, "float32": 3.4e38, "float64": 1.79e308}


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


def _drift(output: Output) -> float:
    return _DRIFT.get(output.dtype, 0.25 * output.dtype.startswith("float"))


def _is_mask(output: Output) -> bool:
    """Whether it holds about the lowest number of its dtype, which stands for -inf."""
    return (output.device.min or 0.0) <= -0.99 * _LARGEST.get(output.dtype, math.inf)


def _difference(ours: Output, theirs: Output, rtol: float | None, floor: float = 0.0) -> str | None:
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
    if ours.dtype != theirs.dtype and _is_mask(ours) and _is_mask(theirs):
        return None
    if rtol is None:
        rtol = max(_drift(ours), _drift(theirs))
        rtol = rtol and max(rtol, floor)
    largest = max(abs(value or 0.0) for value in (a.max, a.min, b.max, b.min))
    for name in ("norm", "max", "min", "mean"):
        x, y = getattr(a, name), getattr(b, name)
        if x is not None and y is not None and not math.isclose(x, y, rel_tol=rtol, abs_tol=rtol * largest):
            return f"its {name} is {figure(x)} in A and {figure(y)} in B"
    return None


def _is_a_draw(call: Call) -> bool:
    """Random integers, or the seed that a data loader reads from one. Their norm says nothing."""
    is_seed = (
        "_local_scalar_dense" in call.op
        and call.worst.dtype == "int64"
        and (call.worst.device.norm or 0) > 2**40
    )
    return is_seed or call.op.startswith(("aten.random", "aten.randint", "aten.randperm"))


def _call_difference(
    ours: Call, theirs: Call, rtol: float | None, floor: float, has_figures: bool
) -> str | None:
    if (ours.status == FAIL) != (theirs.status == FAIL):
        return _difference(ours.worst, theirs.worst, rtol)
    # What is left when all terms cancel is rounding noise, which no two devices share.
    named = {output.name: output for output in theirs.outputs if has_figures}
    pairs = ((output, named[output.name]) for output in ours.outputs if output.name in named)
    found = ((a, _difference(a, b, rtol, floor)) for a, b in pairs if "cancellation" not in (a.kind, b.kind))
    output, text = next(((output, text) for output, text in found if text), (ours.worst, None))
    if text and ours.status == theirs.status and _is_a_draw(ours):
        return "it has other random numbers"
    if text and output.dtype.startswith("int") and not {*ours.op.split(".")}.isdisjoint(_CHOICES):
        text += "; rounding may have broken a near tie the other way, and then all that follows differs"
    return text and f"{output.name}: {text}"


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


def _survey(saved: SavedRank) -> tuple[float, bool]:
    """The drift of its coarsest dtype, and whether it has compiled graphs.

    A value that was once in bfloat16 keeps that error when it is cast up, and so does all that follows.
    """
    drift, is_compiled = 0.0, False
    for call in dataclasses.replace(saved, skips={}, notes=[]).calls():
        drift, is_compiled = (
            max(drift, *map(_drift, call.outputs)),
            is_compiled or call.op.startswith(COMPILED),
        )
    return drift, is_compiled


def _diff_ranks(
    a: SavedRank, b: SavedRank, rtol: float | None, limit: int, by_module: bool
) -> tuple[list[str], bool]:
    has_sites = a.has_sites and b.has_sites
    drifts, are_compiled = zip(_survey(a), _survey(b), strict=True)

    if are_compiled[0] != are_compiled[1]:
        return _diff_with_compiled(a, b, a if are_compiled[0] else b, rtol, limit, max(drifts))

    def key(call: Call) -> object:
        # The root's class may differ, as under DDP. msprobe knows only an op's bare name.
        path = call.op if by_module else call.module
        if has_sites:
            return by_module or call.op, call.phase, path.rpartition(".")[2] if "." in path else ""
        return call.op.split(".")[1] if "." in call.op else call.op

    def calls(saved: SavedRank) -> Iterator[Call]:
        if by_module:
            return saved.modules()
        return (call for call in saved.calls() if drifts[0] == drifts[1] or not _depends_on_dtypes(call))

    values, structure = _Findings(limit), _Findings(limit)
    aligned, counts = 0, [0, 0]
    for ours, theirs in align(calls(a), calls(b), key):
        counts = [counts[0] + bool(ours), counts[1] + bool(theirs)]
        if ours and theirs:
            aligned += 1
            if difference := _call_difference(ours, theirs, rtol, max(drifts), has_sites):
                values.add(f"A #{ours.index}, B #{theirs.index}:", ours, difference)
        elif call := ours or theirs:
            structure.add(f"only in {'A' if ours else 'B'}, #{call.index}:", call)
    if by_module and not all(counts) and not a.process:
        raise InputError(
            f"{b.path if counts[0] else a.path} has no modules' results: it ran no nn.Module, was "
            "checked with ops or sample, or was written by msprobe or by version 0.1"
        )
    if not any(counts) and not a.process:
        raise InputError(f"nothing was checked in {a.path} or {b.path}")
    lines = [
        f"{counted(aligned, 'module result' if by_module else 'call')} aligned, of which {values.count:,} "
        f"differ; {structure.count:,} in one run only",
        *values.section("The values part at the first of these:"),
        *structure.section(f"The sequences of {'modules' if by_module else 'ops'} differ:"),
        *["To compare what each module returns, whatever its ops, use --by-module."]
        * bool(structure.count and has_sites and not by_module),
        *(f"Note on {side}: {note}" for side, saved in (("A", a), ("B", b)) for note in saved.notes),
    ]
    return lines, bool(values.count or structure.count)


def _diff_with_compiled(
    a: SavedRank, b: SavedRank, compiled: SavedRank, rtol: float | None, limit: int, floor: float
) -> tuple[list[str], bool]:
    """The ops of a compiled run are not eager's. But each of its graphs has been checked against eager."""
    failures, values, aligned = _Findings(limit), _Findings(limit), 0
    for side, saved in (("A", a), ("B", b)):
        for call in saved.calls():
            if call.status == FAIL:
                failures.add(f"in {side}, #{call.index}:", call, call.reason)

    def results(saved: SavedRank) -> Iterator[tuple[tuple[int, str, str], Call]]:
        for _, calls in itertools.groupby(
            dataclasses.replace(saved, notes=[]).modules(), lambda call: call.step
        ):
            # The first call of each module, since a compiled one is seen together with its wrapper.
            firsts: dict[tuple[int, str, str], Call] = {}
            for call in calls:
                firsts.setdefault((call.step, call.phase, call.op), call)
            yield from firsts.items()

    eager = b if compiled is a else a
    shown = dict(results(compiled))
    for place, call in results(eager):
        if place in shown:
            aligned += 1
            ours, theirs = (call, shown[place]) if eager is a else (shown[place], call)
            if difference := _call_difference(ours, theirs, rtol, floor, True):
                values.add(f"A #{ours.index}, B #{theirs.index}:", ours, difference)
    lines = [
        f"{'A' if compiled is a else 'B'} is compiled, so modules are compared and not ops: "
        f"{counted(aligned, 'module result')} aligned, of which {values.count:,} differ",
        *failures.section("These calls fail:"),
        *values.section("The values part at the first of these:"),
        *(f"Note on {side}: {note}" for side, saved in (("A", a), ("B", b)) for note in saved.notes),
    ]
    return lines, bool(failures.count or values.count)


def _depends_on_dtypes(call: Call) -> bool:
    """Runs in different dtypes cast in different places, and so add up their gradients in another order."""
    is_adding_up = call.phase == "backward" and call.op == "aten.add.Tensor"
    return call.status != FAIL and (is_adding_up or not {*call.op.split(".")}.isdisjoint(_CASTS))


def _by_rank(path: Path) -> dict[tuple[int, str], SavedRank]:
    return {(saved.rank, saved.process): saved for saved in open_watch(path) or open_run(path)}


def diff(
    left: Path, right: Path, rtol: float | None = None, limit: int = 5, *, by_module: bool = False
) -> bool:
    """Print the differences, and return whether there are any."""
    ours, theirs = _by_rank(left), _by_rank(right)
    ranks = [{rank for rank, _ in side} for side in (ours, theirs)]
    if len(ranks[0]) == len(ranks[1]) == 1:
        theirs = {(*ranks[0], process): saved for (_, process), saved in theirs.items()}  # type: ignore[misc]
    is_watched = bool(open_watch(left))
    if is_watched != bool(open_watch(right)):
        raise InputError(
            f"{left if is_watched else right} was watched and the other run checked; diff needs two alike"
        )
    print(f"A: {left}\nB: {right}")
    differs = False
    for part in sorted(ours.keys() | theirs.keys()):
        lines, found = [f"only in {'A' if part in ours else 'B'}"], True
        name = f"rank {part[0]}{part[1] and ', '}{part[1]}"
        if part in ours and part in theirs:
            a, b = ours[part], theirs[part]
            causes = find_causes(a, b)
            lines, found = (
                diff_watched(a, b, rtol, limit) if is_watched else _diff_ranks(a, b, rtol, limit, by_module)
            )
            found |= any(cause.is_deciding for cause in causes)
            if causes:
                print("", f"{name}, what differs:", *describe_causes(causes, limit), sep="\n")
        print("", f"{name}: {lines[0]}", *lines[1:], sep="\n")
        differs |= found
    if not differs:
        print("\nThe runs agree.")
    return differs
