"""What to record and where, checked once for both the function and the command."""

import math
import os
import signal as signals
import time
from dataclasses import dataclass

DEFAULT_DIRECTORY = "mstx_trace"
DEFAULT_MAX_MB = 256
SMALLEST_MAX_MB = 1
# Signals that cannot be caught, that stop or crash a job, or that its children and terminal send.
_RESERVED_SIGNALS = ("KILL", "STOP", "INT", "TERM", "CHLD", "PIPE", "ABRT", "SEGV", "BUS", "FPE", "ILL")


@dataclass(frozen=True)
class Options:
    directory: str | None
    first_step: int
    stop_step: int | None
    signal: int | None
    paused: bool
    sync: bool
    max_bytes: int


def check_options(
    output_dir: str | os.PathLike[str] | None = DEFAULT_DIRECTORY,
    steps: tuple[int, int | None] | None = None,
    signal: int | str | None = None,
    paused: bool = False,
    sync: bool = False,
    max_mb: float = DEFAULT_MAX_MB,
) -> Options:
    if output_dir is not None and not isinstance(output_dir, str | os.PathLike):
        raise TypeError(f"output_dir must be a path or None, not {type(output_dir).__name__}")
    if not isinstance(max_mb, int | float) or not SMALLEST_MAX_MB <= max_mb < math.inf:
        raise ValueError(f"the size limit must be a number of at least {SMALLEST_MAX_MB} MB, not {max_mb!r}")
    if paused and signal is None:
        raise ValueError("a recording that starts paused needs a signal to switch it on")
    first_step, stop_step = _check_window(steps)
    return Options(
        # Absolute, because the job may change directory.
        directory=None if output_dir is None else os.path.abspath(os.path.expanduser(output_dir)),
        first_step=first_step,
        stop_step=stop_step,
        signal=None if signal is None else _check_signal(signal),
        paused=bool(paused),
        sync=bool(sync),
        max_bytes=int(max_mb * 1e6),
    )


def _check_window(steps: object) -> tuple[int, int | None]:
    match steps:
        case None:
            return 0, None
        case tuple() | list() if len(steps) == 2:
            first, stop = steps
            if (
                isinstance(first, int)
                and first >= 0
                and (stop is None or (type(stop) is int and stop > first))
            ):
                return first, stop
    raise ValueError(f"steps must be (first, stop) with 0 <= first < stop, or (first, None), not {steps!r}")


def _check_signal(signal: int | str) -> int:
    try:
        if isinstance(signal, str) and not signal.isdigit():
            found = signals.Signals["SIG" + signal.upper().removeprefix("SIG")]
        else:
            found = signals.Signals(int(signal))
    except (KeyError, TypeError, ValueError):
        raise ValueError(f"{signal!r} is not a signal: try USR1 or USR2") from None
    if found.name.removeprefix("SIG") in _RESERVED_SIGNALS:
        raise ValueError(f"{found.name} cannot switch the recording: try USR1 or USR2")
    return found.value


def prepare_directory(directory: str) -> None:
    """Refuse a folder that cannot take traces now, rather than lose them hours into the job."""
    try:
        os.makedirs(directory, exist_ok=True)
    except OSError as error:
        cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise type(error)(f"cannot write traces to {directory}: {cause}") from None
    if not os.access(directory, os.W_OK | os.X_OK):
        raise PermissionError(f"cannot write traces to {directory}: it is not writable")


def new_run_id() -> str:
    # Not from `random`: jobs seed it, and drawing from it would change their results.
    return f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}_{os.urandom(3).hex()}"
