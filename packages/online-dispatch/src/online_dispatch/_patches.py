"""Wrapping a method of another library's, for as long as a run lasts."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def wrapped(owner: object, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """`wrapper` gets the original method, and then its arguments."""
    original, is_wanted = getattr(owner, name), True

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs) if is_wanted else original(*args, **kwargs)

    setattr(owner, name, method)
    try:
        yield
    finally:
        # Where another patch has been laid over ours, ours stays and does nothing.
        is_wanted = False
        if vars(owner).get(name) is method:
            setattr(owner, name, original)
