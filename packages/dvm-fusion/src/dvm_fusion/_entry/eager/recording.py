"""Calling a function while its operators are recorded."""

import sys
from collections.abc import Callable, Collection
from typing import Any

from .dispatch_mode import DispatchMode
from .foreign import extensions
from .function_mode import FunctionMode
from .internals import DISPATCH_MODES, FUNCTION_MODES, count_function_modes
from .patches import patches
from .recorder import Recorder
from .watched import RECORDERS, this_thread


class _Modes:
    """This thread's two modes."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self._dispatch = recorder, DispatchMode(recorder)
        self.function = FunctionMode(recorder, self._dispatch)

    def start(self) -> None:
        this_thread.is_watching = True
        DISPATCH_MODES.push(self._dispatch)
        FUNCTION_MODES.push(self.function)

    def stop(self, reason: str = "") -> None:
        FUNCTION_MODES.remove(self.function)
        DISPATCH_MODES.remove(self._dispatch)
        try:
            self.recorder.flush(reason)
        finally:
            this_thread.is_watching = False

    def pausing_for(self, modules: Collection[str]) -> Callable[..., None]:
        """A function for `sys.setprofile`, since nothing else tells when Python calls into an extension."""
        paused: list[Any] = []

        def profile(_: Any, event: str, function: Any) -> None:
            if event == "c_call" and (getattr(function, "__module__", None) or "").startswith(prefixes):
                # Inside a mode, the trace has run already.
                if not paused and this_thread.is_watching and count_function_modes():
                    self.stop(f"{function.__name__} is an extension's function, and reads tensors")
                    paused.append(function)
            elif paused and paused[0] is function and event in ("c_return", "c_exception"):
                paused.clear()
                self.start()

        prefixes = tuple(modules)
        return profile


def record(recorder: Recorder, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Calls the function with this thread's modes on, and runs what is left of the trace at its end."""
    modes, foreign = _Modes(recorder), extensions.names()
    if foreign and sys.getprofile():  # a profiler is in the way
        return function(*args, **kwargs)
    with patches:
        try:
            RECORDERS.append(recorder)
            this_thread.modes = modes
            modes.start()
            if foreign:
                sys.setprofile(modes.pausing_for(foreign))
            return function(*args, **kwargs)
        finally:
            if foreign:
                sys.setprofile(None)
            try:
                modes.stop()
            finally:
                this_thread.modes = None
                RECORDERS.remove(recorder)
