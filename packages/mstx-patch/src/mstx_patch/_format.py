"""The vocabulary of a trace file, shared by its writer and its readers."""

import json
import os
from typing import Any, NamedTuple

TRACE_FORMAT = "mstx-patch-trace"
MERGED_FORMAT = "mstx-patch-merged"
TRACE_VERSION = 1

# Metadata events. All of their names begin with the header's.
HEADER = "mstx_patch"
STATUS = "mstx_patch_status"
SAMPLE = "mstx_patch_sample"
MODEL_CALL = "mstx_patch_model"
BATCH = "mstx_patch_batch"
PADDING = "mstx_patch_padding"
CORES = "mstx_patch_cores"
DEVICE_STEP = "mstx_patch_device"
EXAMINED = "mstx_patch_examined"

# Counter events.
MEMORY = "memory"
PEAK_MEMORY = "peak memory"

# Categories of our own events. A user's range has its domain as its category.
PHASE = "mstx_patch.phase"
COLLECTIVE = "mstx_patch.collective"
CONTROL = "mstx_patch.control"
READING = "mstx_patch.reading"

DEFAULT_DOMAIN = "default"

STEP = "step"
DATALOADER = "dataloader"
FORWARD = "forward"
BACKWARD = "backward"
OPTIMIZER = "optimizer"
SAVE = "save_checkpoint"
LOAD = "load_checkpoint"
GC = "gc"
CLOSURE = "closure"
EVALUATION = "evaluation"
COMPILE = "compile"
GENERATE = "generate"
GRADIENT_SYNC = "gradient_sync"
PAUSED = "paused"


class Line(NamedTuple):
    file: str
    line: int
    function: str
    # The library function that the line had led to, or the node of the backward pass that it had made.
    within: str | None

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}" + f", within {self.within}" * bool(self.within)


class Module(NamedTuple):
    model: str
    # As in `named_modules`, so it is empty for the model itself.
    path: str
    # Of the model, and of each module along the path.
    classes: tuple[str, ...]
    # Its part of the model's weights.
    weights: float
    # Whether its class is one of torch's own.
    stock: bool

    def __str__(self) -> str:
        return f"{self.model}.{self.path} ({self.classes[-1]})" if self.path else self.model


def encode(event: dict[str, Any]) -> str:
    return json.dumps(event, separators=(",", ":"))


# An event's text is its head, its track and its times. The first two are made once and used many times.
# Whole nanoseconds with an exponent are exact, and far quicker to print than a float.
SEPARATOR = b",\n"
EVENT = b'%b%b%de-3,"dur":%de-3}'


def event_head(kind: str, name: str, category: str, **fields: Any) -> bytes:
    return SEPARATOR + encode({"ph": kind, "name": name, "cat": category, **fields})[:-1].encode()


def event_track(tid: int) -> bytes:
    return b',"pid":%d,"tid":%d,"ts":' % (os.getpid(), tid)


GC_HEAD = event_head("X", GC, PHASE)


def metadata(name: str, pid: int, args: dict[str, Any], tid: int | None = None) -> dict[str, Any]:
    return {"ph": "M", "name": name, "pid": pid, "tid": pid if tid is None else tid, "ts": 0, "args": args}


def step_tid(pid: int) -> int:
    """A thread id for steps. They cut across other ranges, and Perfetto drops such ranges from a track."""
    return 2**30 + pid
