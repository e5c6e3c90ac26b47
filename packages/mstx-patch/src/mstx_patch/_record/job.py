"""The job that this process is part of."""

import os


class Job:
    """What the process has learnt about it so far, for the trace's header and status."""

    def __init__(self, run: str) -> None:
        self.run = run
        self.rank = _number_in_environment("RANK", 0)
        self.world_size = max(_number_in_environment("WORLD_SIZE", 1), self.rank + 1)
        self.device: str | None = None


def _number_in_environment(name: str, default: int) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else default
