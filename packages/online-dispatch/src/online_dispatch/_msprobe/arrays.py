"""The parse shell's commands on npy files and on our dumps: `pt`, `cn`, and `vc` on trees of them."""

import csv
import itertools
import math
import re
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from .._console import counted, first_line
from .._errors import InputError
from .._store.dump_arrays import Array, dumped_arrays
from .._store.reader import open_run
from .._store.streams import as_text

_SHOWN_VALUES = 128
_VALUES_PER_ROW = 8
_TREE_COLUMNS = (
    *("NPU File Name", "Bench File Name", "Mean", "Bench Mean", "Md5 Consistency"),
    *("Max Abs Error", "Max Relative Error"),
)
_LARGEST_ERROR = _TREE_COLUMNS.index("Max Abs Error")


def _is_dump(path: Path) -> bool:
    return path.suffix.lower() == ".npz"


def _arrays_in(path: Path) -> dict[Path, Array]:
    """Each under a name for messages and text files. A dump's are named `<dump>.<argument>`."""
    if not _is_dump(path):
        return {path: _load(path)}
    arrays = dumped_arrays(path)
    if not arrays:
        raise InputError(f"{path} is the dump of a call that takes no tensor")
    return {
        path.with_name(f"{path.name}.{re.sub(r'[^0-9A-Za-z_]+', '.', name).strip('.')}"): array
        for name, array in arrays.items()
    }


Named = tuple[Path, Array]


def _paired_arrays(mine: Path, golden: Path) -> list[tuple[Named, Named]]:
    ours, theirs = _arrays_in(mine), _arrays_in(golden)
    if len(ours) != len(theirs):
        raise InputError(f"{mine} holds {counted(len(ours), 'tensor')}, but {golden} holds {len(theirs)}")
    return list(zip(ours.items(), theirs.items(), strict=True))


def _load(path: Path) -> Array:
    try:
        # Mapped, so that a header which claims more than the file holds is refused rather than allocated.
        array: Array = np.lib.format.open_memmap(path, mode="r")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, EOFError) as error:
        raise InputError(f"{path} is not an npy file of numbers: {first_line(error)}") from None
    if array.dtype.kind not in "biufc":
        raise InputError(f"{path} holds {array.dtype}, not numbers")
    return np.asarray(array)


def _precise(array: Array) -> Array:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64).ravel()


def _describe(array: Array) -> str:
    figures = (array.max(), array.min(), _precise(array).mean()) if array.size else ("-", "-", "-")
    return "[Shape: {}] [Dtype: {}] [Max: {!s}] [Min: {!s}] [Mean: {!s}]".format(
        array.shape, array.dtype, *figures
    )


def _print_table(rows: Iterable[Sequence[object]]) -> None:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in itertools.zip_longest(*cells, fillvalue="")]
    for row in cells:
        print("  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=False)))


def _save_text(path: Path, array: Array) -> None:
    target = path.with_name(f"{path.name}.txt")
    rows = array.reshape(-1, array.shape[-1] if array.ndim else 1)
    try:
        with target.open("x") as file:
            np.savetxt(file, rows, fmt="%g" if array.dtype.kind in "fc" else "%d")
        print(f"Text file: {target}")
    except FileExistsError:
        print(f"Text file: {target} exists, and is left as it is")
    except OSError as error:
        print(f"Text file: cannot write {target}: {error.strerror}")


def show(path: Path) -> None:
    for name, array in _arrays_in(path).items():
        if name != path:
            print(f"{name}:")
        _show(name, array)


def _show(path: Path, array: Array) -> None:
    values = array.flat[:_SHOWN_VALUES]
    _print_table(
        [f"{start}:", *values[start : start + _VALUES_PER_ROW]]
        for start in range(0, values.size, _VALUES_PER_ROW)
    )
    if array.size > _SHOWN_VALUES:
        print(f"... and {array.size - _SHOWN_VALUES:,} more")
    print(_describe(array))
    if array.size:
        _save_text(path, array)


def _cosine(left: Array, right: Array) -> float:
    largest = [np.abs(side).max(initial=0) for side in (left, right)]
    if 0 in largest:
        return float(largest[0] == largest[1])
    left, right = left / largest[0], right / largest[1]
    return float(np.vdot(left, right).real / (np.linalg.norm(left) * np.linalg.norm(right)))


def compare(mine: Path, golden: Path, shown: int, atol: float, rtol: float, save: bool) -> bool:
    """Returns whether they are close. Values that only one of them has are errors."""
    verdicts = [_compare(*pair, shown, atol, rtol, save) for pair in _paired_arrays(mine, golden)]
    return all(verdicts)


def _compare(ours: Named, theirs: Named, shown: int, atol: float, rtol: float, save: bool) -> bool:
    mine, golden, arrays = ours[0], theirs[0], dict((ours, theirs))
    left, right = _precise(arrays[mine]), _precise(arrays[golden])
    if arrays[mine].shape != arrays[golden].shape:
        print(f"Warning: the shapes differ, {arrays[mine].shape} and {arrays[golden].shape}; comparing flat")
    common, size = sorted((left.size, right.size))
    left, right = np.pad(left, (0, size - left.size)), np.pad(right, (0, size - right.size))
    bad = ~np.isclose(left, right, rtol=rtol, atol=atol, equal_nan=True)
    bad[common:] = True
    for title, indices in (("Error Item Table", np.flatnonzero(bad)), ("Top Item Table", np.arange(size))):
        print(title)
        rows = (
            [i, *(f"{x:.8g}" for x in (left[i], right[i], abs(left[i] - right[i])))] for i in indices[:shown]
        )
        _print_table([("Index", "Left", "Right", "Diff"), *rows])
    for path, array in arrays.items():
        print(f"{path}: {_describe(array)}")
        if save and array.size:
            _save_text(path, array)
    print(f"NumCnt: {size}\nAllClose: {not bad.any()}")
    print(f"CosSim: {_cosine(left, right):.8g}\nErrorPer: {np.count_nonzero(bad) / max(size, 1):.8g}")
    return not bad.any()


def _by_op(root: Path) -> dict[str, list[Path]]:
    """`<op>/<timestamp>/*.npy` are grouped by op, as timestamps differ. Files in `root` go by name."""
    groups: dict[str, list[Path]] = {}
    for path in sorted(root.rglob("*.npy")):
        groups.setdefault(path.relative_to(root).parts[0], []).append(path)
    return groups or _dumps_by_call(root)


def is_run(root: Path) -> bool:
    return any(any(root.glob(pattern)) for pattern in ("*.npz", "calls.jsonl", "rank*/calls.jsonl"))


def _dumps_by_call(root: Path) -> dict[str, list[Path]]:
    """The same call in two runs has the same place in the job. Its index may differ."""
    if dumps := sorted(root.glob("*.npz")):
        return {path.name: [path] for path in dumps}
    ranks, turns = open_run(root), Counter[str]()
    groups = {}
    for saved in ranks:
        rank = saved.rank if len({other.rank for other in ranks}) > 1 else 0
        for call in saved.calls():
            place = (
                f"{rank} {call.process} {call.step} {call.phase} {call.module.partition('.')[2]} {call.op}"
            )
            turns[place] += 1
            if call.dump and Path(call.dump).is_file():
                groups[f"{place} {turns[place]}"] = [Path(call.dump)]
    if not groups:
        raise InputError(
            f"{root} holds no dumps, as no call failed or warned; compare runs with online-dispatch diff"
        )
    return groups


def _pair_up(mine: list[Path], golden: list[Path]) -> Iterable[tuple[Path, Path]]:
    """Runs of an op pair by position, and so do their files, unless one side has more of them."""
    runs = (
        [list(run) for _, run in itertools.groupby(side, lambda path: path.parent)] for side in (mine, golden)
    )
    for ours, theirs in zip(*runs, strict=False):
        if len(ours) == len(theirs):
            yield from zip(ours, theirs, strict=True)
        else:
            by_role = {tuple(path.suffixes[-3:]): path for path in theirs}
            yield from (
                (path, by_role[role]) for path in ours if (role := tuple(path.suffixes[-3:])) in by_role
            )


def _tree_row(left_side: Named, right_side: Named) -> list[object]:
    (mine, ours), (golden, theirs) = left_side, right_side
    if ours.shape != theirs.shape:
        raise InputError(f"{mine} has shape {ours.shape}, but {golden} has {theirs.shape}")
    left, right = _precise(ours), _precise(theirs)
    error = np.where((left == right) | (np.isnan(left) & np.isnan(right)), 0, np.abs(left - right))
    relative = np.where(error == 0, 0, error / np.where(right == 0, np.finfo(np.float64).eps, np.abs(right)))
    means = [side.mean() if side.size else math.nan for side in (left, right)]
    identical = ours.dtype == theirs.dtype and ours.tobytes() == theirs.tobytes()
    return [
        as_text(mine.name),
        as_text(golden.name),
        *means,
        identical,
        error.max(initial=0),
        relative.max(initial=0),
    ]


def compare_trees(mine: Path, golden: Path, out_dir: Path) -> bool:
    """Returns whether every pair could be compared."""
    ours, theirs = _by_op(mine), _by_op(golden)
    pairs = [pair for op in ours if op in theirs for pair in _pair_up(ours[op], theirs[op])]
    if not pairs:
        raise InputError(
            f"{mine} and {golden} have no npy file or op folder of the same name, nor a dump of the same call"
        )
    out_dir.mkdir(parents=True, exist_ok=True)
    names = (out_dir / f"batch_compare_{second}.csv" for second in itertools.count(int(time.time())))
    target = next(name for name in names if not name.exists())
    problems = compared = different = 0
    with target.open("x", newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.writer(file)
        writer.writerow(_TREE_COLUMNS)
        for pair in pairs:
            try:
                rows = [_tree_row(*arrays) for arrays in _paired_arrays(*pair)]
                compared += len(rows)
                different += sum(bool(row[_LARGEST_ERROR]) for row in rows)
            except InputError as error:
                print(f"Warning: {error}")
                rows, problems = (
                    [[*(as_text(path.name) for path in pair), "", "", False, "", ""]],
                    problems + 1,
                )
            writer.writerows(rows)
    alone = sum(map(len, (*ours.values(), *theirs.values()))) - 2 * len(pairs)
    print(f"Wrote {target}")
    line = f"Compared {counted(compared, 'pair')}, of which {different:,} differ{'s' * (different == 1)}"
    line += f"; {problems:,} more could not be compared" if problems else ""
    print(f"{line}; {counted(alone, 'file')} had no partner")
    return not problems
