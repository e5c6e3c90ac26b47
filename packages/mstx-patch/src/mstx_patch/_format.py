"""The vocabulary of a trace file, shared by its writer and its readers."""

import json
from typing import Any

TRACE_FORMAT = "mstx-patch-trace"
MERGED_FORMAT = "mstx-patch-merged"
TRACE_VERSION = 1

# Metadata events.
HEADER = "mstx_patch"
STATUS = "mstx_patch_status"

# Categories of our own events. A user's range has its domain as its category.
PHASE = "mstx_patch.phase"
COLLECTIVE = "mstx_patch.collective"
CONTROL = "mstx_patch.control"

DEFAULT_DOMAIN = "default"

STEP = "step"
DATALOADER = "dataloader"
FORWARD = "forward"
BACKWARD = "backward"
OPTIMIZER = "optimizer"
SAVE = "save_checkpoint"
LOAD = "load_checkpoint"
GC = "gc"
GRADIENT_SYNC = "gradient_sync"
PAUSED = "paused"


def encode(event: dict[str, Any]) -> str:
    return json.dumps(event, separators=(",", ":"))


def event_head(kind: str, name: str, category: str, **fields: Any) -> str:
    """An event's JSON without its closing brace: the writer adds the thread and the times."""
    return encode({"ph": kind, "name": name, "cat": category, **fields})[:-1]


GC_HEAD = event_head("X", GC, PHASE)


def metadata(name: str, pid: int, args: dict[str, Any], tid: int | None = None) -> dict[str, Any]:
    return {"ph": "M", "name": name, "pid": pid, "tid": pid if tid is None else tid, "ts": 0, "args": args}


def step_track(pid: int) -> int:
    """A thread id for steps. They cut across other ranges, and Perfetto drops such ranges from a track."""
    return 2**30 + pid
