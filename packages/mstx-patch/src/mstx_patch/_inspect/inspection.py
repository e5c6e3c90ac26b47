"""What the measurements that only some steps get have in common."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from .._format import EXAMINED, READING, event_head
from .._record.recorder import local, recorder

NEVER = 2**63
_EXAMINED_HEAD = event_head("M", EXAMINED, READING)


class Turn(NamedTuple):
    """The moment at which a step begins, and the last one, if there is one, has ended."""

    moment: int
    # Of the step that begins: its number, whether it is recorded, and whether an update will end it.
    step: int
    recorded: bool
    trains: bool


class Inspection:
    """It begins and ends between steps, on the job's own thread."""

    # For the message if it fails.
    action: str
    # `between_steps` is called from this moment on. Until then the inspection costs a step nothing.
    due = 0

    def between_steps(self, turn: Turn) -> None:
        raise NotImplementedError

    def stop(self) -> None:
        """Undo at once whatever is switched on for the current step."""
        raise NotImplementedError


def note_examined(start: int, end: int) -> None:
    """We slowed the job between these moments, so those steps say nothing of its speed."""
    if recorder.on and start < end:  # A server's threads may overtake one another.
        recorder.emit(_EXAMINED_HEAD, local.thread.track, start, end - start)


def golden_sequence() -> Iterator[float]:
    """Numbers that fill the range from 0 to 1 evenly and never repeat. They draw on no random generator."""
    return (index * (1 + 5**0.5) / 2 % 1 for index in itertools.count(1))
