"""What is changed in torch and Python while any thread records. Each change acts only on those threads."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.machinery import ExtensionFileLoader
from types import ModuleType
from typing import Any

import torch
from torch.overrides import has_torch_function

from .foreign import takes_tensors
from .internals import FUNCTION_MODES, count_function_modes
from .watched import RECORDERS, this_thread

_exec_extension = ExtensionFileLoader.exec_module
# Queues, semaphores, barriers and futures signal through a condition.
_SIGNALS = (
    (threading.Thread, "start"),
    (threading.Condition, "notify"),
    (threading.Event, "set"),
    (ThreadPoolExecutor, "submit"),
)


class _EagerStance:
    """Has `torch.compile` leave its functions to Python, which is then recorded too.

    `torch.compiler.set_stance` would do that for all threads, and import Dynamo. So this stands in for the
    stance's field instead. It also waits on `sys.meta_path`, in case the function imports Dynamo.
    """

    def __get__(self, stance: Any, owner: Any = None) -> Any:
        own = getattr(stance, "__dict__", {}).get("stance", "default")
        return "force_eager" if this_thread.is_watching else own

    def __set__(self, stance: Any, value: str) -> None:
        stance.__dict__["stance"] = value

    def find_spec(self, *_: Any) -> None:
        _set_stance_field(self)


def _set_stance_field(field: Any) -> bool:
    if owner := getattr(sys.modules.get("torch._dynamo.eval_frame"), "DynamoStance", None):
        owner.stance = field
    return owner is not None


def _has_torch_function_in_eager(arguments: Any) -> bool:
    with FUNCTION_MODES.without(this_thread.modes.function):
        return bool(has_torch_function(arguments))


class _Overrides(ModuleType):
    """The class of `torch.overrides`, which hides our mode from torch's transformer modules.

    They would otherwise take a path with other results. Anyone else may keep the function, and gets torch's.
    """

    @property
    def has_torch_function(self) -> Any:
        is_module = sys._getframe(1).f_globals.get("__name__", "").startswith("torch.nn.modules.")
        return _has_torch_function_in_eager if is_module and this_thread.is_watching else has_torch_function


def _load_extension(loader: Any, module: Any) -> None:
    """No thread that is recording watches the calls of this extension, so they all stop deferring."""
    _exec_extension(loader, module)
    if takes_tensors(module):
        for recorder in RECORDERS.copy():
            recorder.stop_deferring(f"the extension {module.__name__} was loaded during the call")


def _after_a_flush(signal: Callable[..., Any]) -> Callable[..., Any]:
    """The thread that is signalled may use our memory through a view or an address that we do not watch."""

    @functools.wraps(signal)
    def flushing(*args: Any, **kwargs: Any) -> Any:
        # Our function mode is off the stack while it records a call, which a flush would cut in two.
        if this_thread.is_watching and count_function_modes():
            this_thread.modes.recorder.flush(f"{signal.__qualname__} lets another thread go on")
        return signal(*args, **kwargs)

    return flushing


def _replace(undo: contextlib.ExitStack, owner: Any, name: str, value: Any) -> None:
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


class _Patches:
    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._stance: Any = _EagerStance()
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                _replace(self._undo, torch.overrides, "__class__", _Overrides)
                _replace(self._undo, ExtensionFileLoader, "exec_module", _load_extension)
                for owner, name in _SIGNALS:
                    _replace(self._undo, owner, name, _after_a_flush(getattr(owner, name)))
                if not _set_stance_field(self._stance):
                    sys.meta_path.insert(0, self._stance)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()
                _set_stance_field("default")
                if self._stance in sys.meta_path:  # a new list, since another thread may be importing
                    sys.meta_path = [finder for finder in sys.meta_path if finder is not self._stance]


patches = _Patches()
