"""Which files of a folder make up its latest run."""

import os
import socket
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from .._format import MERGED_FORMAT, TRACE_FORMAT, TRACE_VERSION
from .reader import Event, InputError, blaming, check_version, read_header


class NoTraceError(InputError):
    """There may be one later, if the job is only starting."""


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
    # Why it recorded nothing, if that is all that its file says.
    empty: str | None
    files: dict[int, Path]

    @property
    def rotated(self) -> bool:
        return min(self.files) > 0

    @property
    def started_at(self) -> float:
        """On the clock of its events."""
        return (self.started_unix_ns - self.unix_offset_ns) / 1e3

    @property
    def is_local(self) -> bool:
        return self.host == socket.gethostname()

    def may_be_alive(self) -> bool:
        """One on another host may be, for all that we know. One that was killed cannot close its trace."""
        if not self.is_local:
            return True
        try:
            os.kill(self.pid, 0)
        except (OverflowError, ProcessLookupError):
            return False
        except PermissionError:
            pass
        return True


@dataclass
class Run:
    processes: list[Process]
    world_size: int
    notes: list[str]


def find_run(path: Path) -> Run:
    """The latest run in a folder of traces, or the part of a run that is in one file."""
    if not path.exists():
        raise NoTraceError(f"{path} does not exist")
    files = sorted([*path.glob("*.json"), *path.glob("*.json.gz")]) if path.is_dir() else [path]
    processes: dict[tuple[str, int, int], Process] = {}
    foreign = []
    for file in filter(Path.is_file, files):
        try:
            header = read_header(file)
        except FileNotFoundError:  # Rotated away since we listed it.
            continue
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
        raise NoTraceError(f"{path} {'holds no' if path.is_dir() else 'is not a'} trace from mstx-patch")
    run = _latest_run(sorted(processes.values(), key=lambda process: process.started_unix_ns))
    if all(process.empty for process in run.processes):
        raise InputError(f"the latest run in {path} recorded nothing: {run.processes[0].empty}")
    run.processes = [process for process in run.processes if not process.empty]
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
        empty=args.get("empty") and str(args["empty"]),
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
