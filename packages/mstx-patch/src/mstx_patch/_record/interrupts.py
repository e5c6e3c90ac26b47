"""Living with the exceptions of signal handlers, such as Ctrl-C's, or a SIGTERM handler's `sys.exit`.

Python runs a handler as a function starts, after a call, or at the end of a loop's turn. A signal that came
during a long operator, as in `with annotate("mm"): c = a @ b`, therefore waits for the next function to
start, and that is often one of ours.
"""

import ctypes
import dis
import functools
from collections.abc import Callable
from typing import Any, TypeVar

from .._faults import is_from_signal_handler, report
from .dynamo import never_compiled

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


class _Waiting:
    """The exception that is to be raised later. Asking for this object's truth raises it."""

    error: BaseException | None = None

    @never_compiled
    def __bool__(self) -> bool:
        try:
            if self.error is not None:
                raise self.error
        finally:
            self.error = None
        return False


_waiting = _Waiting()
_add_pending_call = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.py_object)(
    ("Py_AddPendingCall", ctypes.pythonapi)
)


class RaiseWhenDropped(tuple[()]):
    """It is an empty tuple so that it is false, and `__exit__` can return it."""

    # Python makes a pending call wherever it would run a signal handler, and raises the call's exception
    # there. The finalizer is all C: a function of ours would be the very place where it is raised and lost.
    __del__ = staticmethod(functools.partial(_add_pending_call, ctypes.pythonapi.PyObject_IsTrue, _waiting))


def raise_later(error: BaseException) -> RaiseWhenDropped:
    """Return the result from a callback whose exceptions Python ignores, to raise `error` after its end.

    Do not put the result in a local variable: the error's traceback keeps the frame, and would keep it too.
    """
    _waiting.error = error
    return RaiseWhenDropped()


def settle(action: str, error: BaseException) -> RaiseWhenDropped | None:
    """As `raise_later` if the exception is a signal handler's. Any other is a fault of ours."""
    if isinstance(error, Exception) and not is_from_signal_handler(error):
        report(action, error)
        return None
    return raise_later(error)


def unraisable(action: str, callback: Callable[..., object]) -> Callable[..., RaiseWhenDropped | None]:
    """Wrap a callback whose exceptions Python ignores, so that a signal handler's still reach the job."""

    @never_compiled
    @reaches_its_try
    def call(*args: object) -> RaiseWhenDropped | None:
        try:
            callback(*args)
        except BaseException as error:
            return settle(action, error)
        return None

    return call
