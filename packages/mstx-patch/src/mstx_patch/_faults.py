"""A fault of ours is logged, and never reaches the job."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger("mstx_patch")
_reported: set[str] = set()


def report(action: str, error: Exception) -> None:
    """Log that `action` failed, unless that has been said before."""
    if action not in _reported:
        _reported.add(action)
        log.warning(
            "mstx-patch could not %s (%s: %s). The job goes on.",
            action,
            type(error).__name__,
            error,
            exc_info=log.isEnabledFor(logging.DEBUG),
        )


@contextmanager
def contained(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        report(action, error)
