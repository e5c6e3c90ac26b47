"""Reading saved runs, ours and msprobe's, one call at a time."""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from .._errors import InputError
from .._records import SEVERITY, Call, Frame, Output, Skip, Stack, Stats, set_reach
from . import msprobe_tables
from .writer import FORMAT, PROCESSES, RANK_FOLDER, RECORDS, TABLE, VERSION, WATCH_FORMAT, WATCHED

_MAX_LINE_BYTES = 1 << 26
_FIELDS: dict[type, set[str]] = {
    kind: {item.name for item in fields(kind)} for kind in (Call, Output, Stats, Skip)
}


@dataclass
class SavedRank:
    """One rank's part of a run. Its skips and notes are whole once `calls()` has been read to the end."""

    rank: int
    path: Path
    _read: Callable[["SavedRank"], Iterator[Call]]
    has_sites: bool = True
    process: str = ""
    """Its name, for a process that the rank started."""
    skips: dict[tuple[str, str], Skip] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def calls(self) -> Iterator[Call]:
        return self._read(self)

    def findings(self) -> Iterator[Call]:
        """The calls that did not pass at first. Finding them is much quicker than reading all."""
        return _read_records(self, skips_passes=True)

    def modules(self) -> Iterator[Call]:
        """Each module's results and their gradients, in the form of calls."""
        return _read_records(self, "module") if self.has_sites else iter(())


def processes_of(folder: Path, rank: int, file: str = RECORDS) -> list[SavedRank]:
    paths = sorted((folder / PROCESSES).glob(f"*/{file}"))
    return [SavedRank(rank, path, _read_records, process=path.parent.name) for path in paths]


def open_run(path: Path) -> list[SavedRank]:
    """The ranks of the run at `path`, and their processes. Of several runs there, this is the latest."""
    ranks = _open_ranks(path)
    return [*ranks, *(other for saved in ranks for other in processes_of(saved.path.parent, saved.rank))]


def open_watch(path: Path) -> list[SavedRank]:
    """The same for a run that was watched. It is empty if the latest run there was checked instead."""
    if path.name == WATCHED or (path / WATCHED).is_file():
        file = path / WATCHED if path.is_dir() else path
        ranks = [SavedRank(_header(file)["rank"], file, _read_records)]
    else:
        ranks = _latest_ranks(path, WATCHED)
        checked = _latest_ranks(path) if ranks else []
        if checked and _header(checked[0].path)["started"] > _header(ranks[0].path)["started"]:
            return []
    return [
        *ranks,
        *(other for saved in ranks for other in processes_of(saved.path.parent, saved.rank, WATCHED)),
    ]


def _open_ranks(path: Path) -> list[SavedRank]:
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if path.name == TABLE or (path / RECORDS).is_file():
        path = (path if path.is_dir() else path.parent) / RECORDS
    if path.is_file() and path.suffix.lower() not in (".csv", ".tsv", ".txt"):
        return [SavedRank(_header(path)["rank"], path, _read_records)]
    ranks = _latest_ranks(path) if path.is_dir() else []
    ranks = ranks or [
        SavedRank(
            rank, source, lambda saved: msprobe_tables.read_calls(saved.path, saved.rank), has_sites=False
        )
        for rank, source in msprobe_tables.find_runs(path).items()
    ]
    if not ranks:
        raise InputError(
            f"{path} holds no run of checked calls: found neither rank*/{RECORDS} nor msprobe's CSV files"
        )
    return ranks


def _latest_ranks(folder: Path, file: str = RECORDS) -> list[SavedRank]:
    matches = (RANK_FOLDER.fullmatch(path.parent.name) for path in folder.glob(f"rank*/{file}"))
    attempts = sorted((int(match[1]), int(match[2] or 1), match[0]) for match in matches if match)
    latest = {rank: folder / name / file for rank, _, name in attempts}
    headers = {rank: _header(path) for rank, path in latest.items() if path.stat().st_size}
    if not headers:
        return [SavedRank(_header(path)["rank"], path, _read_records) for path in latest.values()]
    # An earlier job may have had more ranks than the latest.
    world_size = max(headers.values(), key=lambda header: header["started"])["world_size"]
    ranks = [
        SavedRank(rank, latest[rank], _read_records)
        for rank, header in headers.items()
        if header["world_size"] == world_size
    ]
    if missing := sorted(set(range(world_size)) - {saved.rank for saved in ranks}):
        ranks[0].notes.append(f"of {world_size} ranks, there are no results from {missing}.")
    return ranks


def _header(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        line = file.readline(_MAX_LINE_BYTES)
    if not line:
        raise InputError(f"{path} is empty: the job ended, or the disk was full, before anything was written")
    try:
        header: dict[str, Any] = json.loads(line)
        is_ours, is_newer = (
            header["format"] == (WATCH_FORMAT if path.name == WATCHED else FORMAT),
            header["version"] > VERSION,
        )
    except (ValueError, KeyError, TypeError):
        is_ours = is_newer = False
    if not is_ours:
        raise InputError(f"{path} is not a run of online-dispatch: its first line does not say so")
    if is_newer:
        raise InputError(f"{path} is in format {header['version']}; upgrade online-dispatch to read it")
    return {"rank": 0, "world_size": 1, "started": 0.0} | header


def _known(kind: type, record: dict[str, Any]) -> dict[str, Any]:
    """A later release may add keys without changing the version."""
    return {key: value for key, value in record.items() if key in _FIELDS[kind]}


def _output(record: dict[str, Any]) -> Output:
    sides: dict[str, Any] = {side: Stats(**_known(Stats, record[side])) for side in ("device", "reference")}
    if record["status"] not in SEVERITY:
        raise ValueError(f"unknown status {record['status']!r}")
    return Output(
        **_known(Output, record | {key: tuple(record.get(key, ())) for key in ("shape", "error_map")}) | sides
    )


def _call(record: dict[str, Any], stacks: dict[int | None, Stack], folder: Path) -> Call:
    call = Call(**_known(Call, record))
    call.outputs = [_output(output) for output in record["outputs"]]
    call.stack, call.forward_stack = stacks[record["stack"]], stacks[record["forward_stack"]]
    call.dump = call.dump and str(folder / call.dump)
    if not call.outputs:
        raise ValueError("a call has no outputs")
    return call


def _module(record: dict[str, Any], index: int, saved: SavedRank) -> Call:
    outputs = [_output(output | {"status": "pass", "reference": {}}) for output in record["outputs"]]
    moment = saved.rank, record["step"], record["phase"]
    return Call(index, record["module"], outputs, "", "", *moment, process=saved.process)


def records_in(path: Path, kinds: tuple[str, ...]) -> Iterator[dict[str, Any]]:
    """Those of these types. The lines of others are not even parsed."""
    starts = tuple(f'{{"type":"{kind}"'.encode() for kind in kinds)
    with path.open("rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE_BYTES), b""), 1):
            # A killed job may have left half a line at the end.
            if line.startswith(starts) and line.endswith(b"\n"):
                try:
                    yield json.loads(line)
                except ValueError as error:
                    raise InputError(f"{path}, line {number}: damaged record ({error!r})") from None


def _reaches(path: Path) -> dict[int, str | None]:
    """By call. These records come later than their calls, and may withdraw a warning."""
    found = {}
    with path.open("rb") as file:
        for line in iter(lambda: file.readline(_MAX_LINE_BYTES), b""):
            if b'"reach"' in line:
                with contextlib.suppress(ValueError, KeyError, TypeError):
                    record = json.loads(line)
                    found[record["index"]] = record["reaches"]
    return found


def _read_records(saved: SavedRank, wanted: str = "call", *, skips_passes: bool = False) -> Iterator[Call]:
    stacks: dict[int | None, Stack] = {None: ()}
    reaches, modules = _reaches(saved.path), itertools.count()
    has_ended = False
    with saved.path.open("rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE_BYTES), b""), 1):
            if skips_passes and b'"status":"pass","phase"' in line:
                continue
            try:
                record: Any = json.loads(line) if line.strip() else {"type": "blank"}
                if record["type"] == wanted == "call":
                    call = _call(record, stacks, saved.path.parent)
                    call.process = saved.process
                    if call.index in reaches:
                        set_reach(call, reaches[call.index])
                    yield call
                elif record["type"] == wanted == "module":
                    yield _module(record, next(modules), saved)
                elif record["type"] == "stack":
                    stacks[record["id"]] = tuple(Frame(*frame) for frame in record["frames"])
                elif record["type"] == "skip":
                    saved.skips[record["op"], record["reason"]] = Skip(**_known(Skip, record))
                elif record["type"] == "end":
                    has_ended = True
                    saved.notes += record["notes"]
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                # A killed job may have left half a line at the end.
                if line.endswith(b"\n") or len(line) == _MAX_LINE_BYTES:
                    raise InputError(f"{saved.path}, line {number}: damaged record ({error!r})") from None
    # Pools and data loaders end their workers by a signal.
    if not (has_ended or saved.process):
        saved.notes.append(f"rank {saved.rank} has no end: it is running, was killed, or ran out of disk.")
