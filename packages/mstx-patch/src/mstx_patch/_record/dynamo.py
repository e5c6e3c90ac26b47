"""Keeping our frames out of torch.compile.

Two things are needed. Code that Dynamo traces into returns early on `is_dynamo_compiling()`, before it
reads any state of ours, so that it adds no node, break or guard. And when the same code runs as ordinary
Python beneath a compiled function, Dynamo must not compile it as a frame of its own: these decorators.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from .._faults import contained

F = TypeVar("F", bound=Callable[..., Any])


def never_compiled(function: F) -> F:
    """Dynamo leaves alone this function and all that it calls."""
    return _skip_frame(function, callees="SKIP")


def transparent(function: F) -> F:
    """Dynamo leaves alone this function, but compiles what it calls as if it were not there."""
    return _skip_frame(function, callees="DEFAULT")


def _skip_frame(function: F, callees: str) -> F:
    # torch.compiler.disable would raise under fullgraph=True, and import all of Dynamo.
    with contained("hide from torch.compile in this version of torch"):
        from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

        strategy = _FrameExecStrategy(_FrameAction.SKIP, getattr(_FrameAction, callees))
        set_code_exec_strategy(function.__code__, strategy)
    return function
