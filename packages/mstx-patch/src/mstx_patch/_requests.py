"""The file by which `mstx-patch profile` asks a running job for a profile. The job answers in its trace."""

import json
import os
import re
from dataclasses import asdict, dataclass

from ._record.job import Job

REQUEST_FORMAT = "mstx-patch-request"
REQUEST_VERSION = 1
REQUEST_FILE = "profile-request"
MAX_STEPS = 1000
_MAX_BYTES = 1_000_000


@dataclass(frozen=True)
class Request:
    # It names the profile's folder.
    id: str
    steps: int
    # A request that was left behind must not start a profile in the folder's next job.
    runs: list[str]
    ranks: list[int]

    def is_for(self, job: Job) -> bool:
        return job.run in self.runs and job.rank in self.ranks

    def text(self) -> str:
        return json.dumps({"format": REQUEST_FORMAT, "version": REQUEST_VERSION, **asdict(self)})


def read_request(directory: str) -> Request | None:
    """Anything but a whole request in a version that we know counts as none."""
    if not os.access(path := os.path.join(directory, REQUEST_FILE), os.R_OK):
        return None
    try:
        with open(path, "rb") as file:
            found = json.loads(file.read(_MAX_BYTES))
    except (OSError, RecursionError, ValueError):
        return None
    match found:
        case {"id": str(name), "steps": int(steps), "runs": list(runs), "ranks": list(ranks)} if (
            (found.get("format"), found.get("version")) == (REQUEST_FORMAT, REQUEST_VERSION)
            and re.fullmatch(r"\w+", name)
            and 0 < steps <= MAX_STEPS
        ):
            return Request(name, steps, runs, ranks)
    return None
