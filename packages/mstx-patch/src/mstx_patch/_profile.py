"""`mstx-patch profile`: ask a running job for a deep profile of a few steps, and wait for it."""

import sys
import time
from pathlib import Path
from typing import Any

from ._analyse.reader import InputError
from ._analyse.recording import Recording, name_ranks
from ._options import new_run_id
from ._present.content import printable
from ._present.output import replacing
from ._requests import REQUEST_FILE, Request

POLL_SECONDS = 0.25
# Enough to hold some steps of each rank, by which the process that trains is told from its helpers.
TAIL_BYTES = 1_000_000


def profile(directory: Path, steps: int, ranks: list[int], timeout: float) -> None:
    if directory.is_file():
        raise InputError(f"{directory} is a file: name the folder that the job writes its traces to")
    recording = Recording(directory, TAIL_BYTES)
    ranks = ranks or list(recording.ranks)
    if unknown := [rank for rank in ranks if rank not in recording.ranks]:
        raise InputError(
            f"{directory} has no trace of {name_ranks(unknown)}: it has {name_ranks(recording.ranks)}"
        )
    if not recording.is_running():
        raise InputError(f"the job in {directory} is not running")
    request = Request(new_run_id(), steps, sorted({each.run for each in recording.run.processes}), ranks)
    path = directory / REQUEST_FILE
    with replacing(path) as file:
        file.write(request.text())
    print(
        f"Waiting for {steps} step{'s' * (steps != 1)} of {name_ranks(ranks)}.", file=sys.stderr, flush=True
    )
    try:
        answers = _wait(directory, request, timeout)
    finally:
        path.unlink(missing_ok=True)
    written = [directory / str(each["path"]) for each in answers.values() if each.get("state") == "done"]
    for each in written:
        advice = "Open it at https://ui.perfetto.dev"
        if each.suffix != ".json":
            advice = "Give it to torch_npu.profiler.profiler.analyse, or to MindStudio Insight."
        print(printable(f"Wrote {each}. {advice}"))
    problems = [
        f"rank {rank} {_problem(each, timeout)}"
        for rank, each in answers.items()
        if each.get("state") != "done"
    ]
    if problems:
        raise InputError("; ".join(problems[:4]))


def _wait(directory: Path, request: Request, timeout: float) -> dict[int, dict[str, Any]]:
    """Gives each rank's last answer."""
    deadline = time.monotonic() + timeout
    while True:
        time.sleep(POLL_SECONDS)
        recording, answers = Recording(directory, TAIL_BYTES), {}
        for rank in request.ranks:
            timeline = recording.ranks.get(rank)
            answer = (
                timeline.status.profile
                if timeline and timeline.status.profile.get("id") == request.id
                else {}
            )
            ended = not timeline or timeline.status.closed or not timeline.process.may_be_alive()
            answers[rank] = (
                {"state": "ended"} if ended and answer.get("state") not in ("done", "failed") else answer
            )
        if time.monotonic() > deadline or all(
            each.get("state") in ("done", "failed", "ended") for each in answers.values()
        ):
            return answers


def _problem(answer: dict[str, Any], timeout: float) -> str:
    match answer.get("state"):
        case "failed":
            return f"could not record a profile: {answer.get('error')}"
        case "ended":
            return "ended before it had recorded a profile"
        case "waiting" | "running":
            return f"did not finish its steps in {timeout:g} s. If it does, see profiles/{answer['id']}"
    return f"did not answer in {timeout:g} s: it needs mstx-patch 0.2 or later, and to see this folder"
