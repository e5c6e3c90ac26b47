"""Telling the processes that a job starts to check themselves.

The environment names a file with the parent's step and its settings. A forked child reads it at once, and
a new interpreter when it imports torch: see `startup/sitecustomize.py`.
"""

import contextlib
import json
import os
import struct
import tempfile
import time
from typing import Any

import torch

from .._version import __version__

VARIABLE = "ONLINE_DISPATCH_PARENT"
ENDED = -1
_STARTUP = os.path.join(os.path.dirname(__file__), "startup")
_STEP = struct.Struct("q")


def rank_and_world_size() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return int(rank) if rank.isdecimal() else 0, int(size) if size.isdecimal() else 1


def header() -> dict[str, Any]:
    """What the first record of a run's file says of this process."""
    rank, size = rank_and_world_size()
    versions = {"online_dispatch": __version__, "torch": torch.__version__}
    return {"rank": rank, "world_size": size, "started": time.time(), **versions}


class Invitation:
    """The parent's side. It raises OSError where no temporary file can be written."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._descriptor, self._path = tempfile.mkstemp(prefix="online-dispatch-")
        with open(self._descriptor, "wb", closefd=False) as file:
            file.write(_STEP.pack(0) + json.dumps(settings).encode())
        self._before = os.environ.get(VARIABLE), os.environ.get("PYTHONPATH")
        os.environ[VARIABLE] = self._path
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (_STARTUP, self._before[1])))

    def announce(self, step: int) -> None:
        with contextlib.suppress(OSError):
            os.pwrite(self._descriptor, _STEP.pack(step), 0)

    def withdraw(self) -> None:
        self.announce(ENDED)
        with contextlib.suppress(OSError):
            os.close(self._descriptor)
            os.unlink(self._path)
        entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        if _STARTUP in entries:
            entries.remove(_STARTUP)
        search_path = os.pathsep.join(entries) or (None if self._before[1] is None else "")
        for name, value in ((VARIABLE, self._before[0]), ("PYTHONPATH", search_path)):
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


class Parent:
    """The child's side. It raises OSError or KeyError unless a parent's run is under way."""

    def __init__(self) -> None:
        self._descriptor = os.open(os.environ[VARIABLE], os.O_RDONLY)
        with open(self._descriptor, "rb", closefd=False) as file:
            self.settings: dict[str, Any] = json.loads(file.read()[_STEP.size :])

    def step(self) -> int:
        """Or ENDED."""
        return int(_STEP.unpack(os.pread(self._descriptor, _STEP.size, 0))[0])
