"""Living with Ctrl-C, which Python raises as a function starts, after a call, or at the end of a loop's turn.

One that came during a long operator, as in `with annotate("mm"): c = a @ b`, therefore waits for the next
function to start, and that is often one of ours.
"""

import _thread
import dis
from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

# The argument of the instruction RESUME with which Python does not look for signals.
_AFTER_YIELD_FROM = 2


def reaches_its_try(function: F) -> F:
    """For a function that opens with `try`: a waiting signal is raised inside that, not before it.

    Python 3.10 sees to this itself, and has no RESUME. Put it beneath `never_compiled`, which marks code.
    """
    code = function.__code__
    if resume := next((each for each in dis.get_instructions(code) if each.opname == "RESUME"), None):
        instructions = bytearray(code.co_code)
        instructions[resume.offset + 1] = _AFTER_YIELD_FROM
        function.__code__ = code.replace(co_code=bytes(instructions))
    return function


class InterruptWhenDropped:
    """Return one from a callback whose exceptions Python ignores, to raise Ctrl-C once that has ended."""

    # Not a function of ours, in which it would be raised and ignored again.
    __del__ = staticmethod(_thread.interrupt_main)
