"""Messages to the terminal."""

import contextlib
import sys


def say(message: str, end: str = "\n") -> None:
    """Write to stderr. Training goes on even if that is closed, or is a file on a full disk."""
    with contextlib.suppress(OSError, ValueError):
        print(message, end=end, file=sys.stderr, flush=True)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.6g}"


def first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:200]
