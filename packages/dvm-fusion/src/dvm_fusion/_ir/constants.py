"""The call through which a frozen plan gets what follows from its weights."""

from collections.abc import Callable
from typing import Any


def constants_of(body: Callable[..., Any], *weights: Any) -> Any:
    """The loader replaces it by a call that remembers the results."""
    return body(*weights)
