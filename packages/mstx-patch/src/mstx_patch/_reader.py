"""Finding and reading trace files, whole or cut short."""

import gzip
import json
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ._format import HEADER, MERGED_FORMAT, TRACE_FORMAT, TRACE_VERSION

Event = dict[str, Any]

_HEADER_BYTES = 16384
# Far above any file that we write, even after another tool has indented it.
MAX_FILE_BYTES = 512_000_000


class InputError(Exception):
    """Something that the user gave us cannot be used. The message says what and why."""


@dataclass
class Process:
    """One process's recording, from its files' headers."""

    run: str
    rank: int
    world_size: int
    host: str
    pid: int
    main_tid: int
    started_unix_ns: int
    unix_offset_ns: int
    forked: bool
    sync: bool
    files: dict[int, Path]

    @property
    def rotated(self) -> bool:
        return min(self.files) > 0


@dataclass
class Run:
    processes: list[Process]
    world_size: int
    notes: list[str]


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Turn a missing or mistyped field of a file into a message that names the file."""
    try:
        yield
    except KeyError as error:
        raise InputError(f"{path} is damaged: the field {error} is missing") from None
    except (AttributeError, OverflowError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged: {error}") from None


def read_text(path: Path, limit: int | None = None) -> str:
    """A file's text, or that of its first `limit` bytes. It may be gzipped, and in any encoding of JSON."""
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            data: bytes = file.read(limit or MAX_FILE_BYTES + 1)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path} is damaged: {error}") from None
    if len(data) > MAX_FILE_BYTES:
        raise InputError(
            f"{path} holds more than {MAX_FILE_BYTES // 10**6} MB, so mstx-patch did not write it"
        )
    return data.decode(json.detect_encoding(data), errors="replace")


def read_header(path: Path) -> Event | None:
    """The first event, if this is one of our trace files."""
    text = read_text(path, _HEADER_BYTES).lstrip()
    if not text.startswith("["):
        return None
    try:
        event, _ = json.JSONDecoder().raw_decode(text[1:].lstrip())
    except (RecursionError, ValueError):
        return None
    ours = isinstance(event, dict) and event.get("name") == HEADER and isinstance(event.get("args"), dict)
    return event if ours else None


def read_events(path: Path) -> list[Event]:
    try:
        text = read_text(path).rstrip(" \t\r\n\0")
    except FileNotFoundError:  # Rotated away since we listed it: the job is still running.
        return []
    try:
        events: list[Event] = json.loads(text if text.endswith("]") else text.rstrip(",") + "]")
    except json.JSONDecodeError as error:
        # One event a line, so a job that was killed can have spoilt only the last.
        whole_lines = text[: text.rfind("\n")].rstrip("\r,")
        try:
            events = json.loads(whole_lines + "]")
        except json.JSONDecodeError:
            raise InputError(f"{path} is damaged at line {error.lineno}: {error.msg}") from None
    except RecursionError:
        raise InputError(f"{path} is damaged: it is nested too deeply") from None
    return events


def check_version(path: Path, found: object, known: int) -> None:
    if not isinstance(found, int) or found < 1:
        raise InputError(f"{path} is damaged: its format version is {found!r}")
    if found > known:
        raise InputError(f"{path} has format version {found}, and we read up to {known}: upgrade mstx-patch")


def find_run(path: Path) -> Run:
    """The latest run in a folder of traces, or the part of a run that is in one file."""
    if not path.exists():
        raise InputError(f"{path} does not exist")
    files = sorted([*path.glob("*.json"), *path.glob("*.json.gz")]) if path.is_dir() else [path]
    processes: dict[tuple[str, int, int], Process] = {}
    foreign = []
    for file in filter(Path.is_file, files):
        header = read_header(file)
        kind = header and header["args"].get("format")
        if header and kind == TRACE_FORMAT:
            with blaming(file):
                _add_file(processes, file, header)
        elif kind != MERGED_FORMAT:
            foreign.append(file.name)
        elif file == path:
            raise InputError(
                f"{path} is a merged timeline, for Perfetto: name the folder that it was made from"
            )
    if not processes:
        raise InputError(f"{path} {'holds no' if path.is_dir() else 'is not a'} trace from mstx-patch")
    run = _latest_run(sorted(processes.values(), key=lambda process: process.started_unix_ns))
    if foreign:
        run.notes.append(f"Not traces, so left out: {', '.join(foreign[:3])}{', ...' * (len(foreign) > 3)}.")
    return run


def _add_file(processes: dict[tuple[str, int, int], Process], file: Path, header: Event) -> None:
    args = header["args"]
    check_version(file, args["version"], TRACE_VERSION)
    segment = int(args["segment"])
    found = Process(
        run=str(args["run"]),
        rank=int(args["rank"]),
        world_size=int(args["world_size"]),
        host=str(args["host"]),
        pid=int(header["pid"]),
        main_tid=int(args["main_tid"]),
        started_unix_ns=int(args["started_unix_ns"]),
        unix_offset_ns=int(args["unix_offset_ns"]),
        forked=bool(args["forked"]),
        sync=bool(args["sync"]),
        files={},
    )
    # Only to the second: a tool that holds numbers as doubles may have rounded the time in some files.
    process = processes.setdefault((found.run, found.pid, found.started_unix_ns // 10**9), found)
    process.files[segment] = file
    if segment == max(process.files):  # A process may learn its rank only after its first file.
        process.rank, process.world_size = found.rank, found.world_size


def _latest_run(processes: list[Process]) -> Run:
    """Ranks that a launcher starts one by one share no run id, so runs are joined until a rank repeats."""
    by_run = defaultdict(list)
    for process in processes:
        by_run[process.run].append(process)
    runs = list(by_run.values())
    world_size = max(process.world_size for process in runs[-1])
    newest = runs[-1][0].started_unix_ns
    kept: list[Process] = []
    cutoff = 0
    for run in reversed(runs):
        taken = {process.rank for process in kept}
        if max(process.world_size for process in run) == world_size and taken.isdisjoint(
            process.rank for process in run
        ):
            kept += run
        else:
            # A rank that is missing from the latest run must not be filled in from this one.
            cutoff = (run[0].started_unix_ns + newest) // 2
            break
    kept = [process for process in kept if by_run[process.run][0].started_unix_ns >= cutoff]
    kept.sort(key=lambda process: (process.rank, process.started_unix_ns))
    notes = ["The folder also holds earlier runs, which are left out."] * (len(kept) < len(processes))
    return Run(kept, world_size, notes)
