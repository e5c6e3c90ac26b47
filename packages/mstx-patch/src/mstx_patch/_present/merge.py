"""`mstx-patch merge`: all of a run's processes on one timeline."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from .._analyse.reader import Event, InputError, blaming, read_events, read_header
from .._analyse.runs import Run
from .._format import HEADER, MERGED_FORMAT, TRACE_VERSION, encode, metadata
from .output import replacing


def merge(run: Run, output: Path) -> None:
    if output.exists() and not _is_merged(output):
        raise InputError(f"{output} exists and is not an earlier merge: choose another name with -o")
    with replacing(output) as file:
        for index, event in enumerate(_merged_events(run)):
            file.write((",\n" if index else "[\n") + encode(event))
        file.write("\n]\n")


def _is_merged(path: Path) -> bool:
    header = read_header(path) if path.is_file() else None
    return header is not None and header["args"].get("format") == MERGED_FORMAT


def _merged_events(run: Run) -> Iterator[Event]:
    """Times count from the first process's start, by each host's wall clock.

    Process and thread ids are given anew, because those of different hosts may be the same.
    """
    origin = min(process.started_unix_ns for process in run.processes)
    yield metadata(HEADER, 1, {"format": MERGED_FORMAT, "version": TRACE_VERSION, "origin_unix_ns": origin})
    ids = itertools.count(1)
    for process in run.processes:
        pid = next(ids)
        tids: dict[int, int] = defaultdict(ids.__next__, {process.main_tid: pid})
        shift = (process.unix_offset_ns - origin) / 1e3
        title = f"rank {process.rank} ({process.host}, pid {process.pid})"
        yield metadata("process_name", pid, {"name": title})
        yield metadata("process_sort_index", pid, {"sort_index": pid})
        for _, path in sorted(process.files.items()):
            events = read_events(path)
            with blaming(path):
                for event in events:
                    if event["ph"] != "M":
                        event["ts"] = round(event["ts"] + shift, 3)
                    elif event["name"].startswith(HEADER) or event["name"] == "process_name":
                        continue
                    yield event | {"pid": pid, "tid": tids[event["tid"]]}
