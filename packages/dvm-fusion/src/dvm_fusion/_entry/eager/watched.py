"""Catching the uses of a traced tensor that no mode of the recording thread sees.

Such a tensor is a real one, whose class is swapped until its trace has run. Torch looks `__torch_function__`
up whenever any thread passes it to a function. That lookup runs the traces if the thread is not recording,
and then answers that the class overrides nothing.
"""

import operator
import os
import threading
from collections.abc import Callable
from typing import Any

import torch

from .functions import POINTER_METHODS, READING_METHODS
from .internals import NO_TORCH_FUNCTION

# The recorders of all threads. Each has `settle(tensor, reason)`.
RECORDERS: list[Any] = []


class _RunsAllTraces:
    def __get__(self, *_: Any) -> Any:
        for recorder in RECORDERS.copy():
            recorder.flush("a tensor is used where recording is off, as in another thread")
        return NO_TORCH_FUNCTION


class _ThisThread(threading.local):
    modes: Any = None  # while a fused function runs
    # A thread that is watching has an attribute of this name, so that its lookups run no Python.
    torch_function: Any = _RunsAllTraces()

    @property
    def is_watching(self) -> bool:
        """Whether its modes are on, and see each use of a tensor."""
        return "torch_function" in self.__dict__

    @is_watching.setter
    def is_watching(self, is_on: bool) -> None:
        if is_on:
            self.torch_function = NO_TORCH_FUNCTION
        else:
            self.__dict__.pop("torch_function", None)


this_thread = _ThisThread()


def _forget_other_threads() -> None:
    """A forked child lacks them, and would wait for ever for a lock that one of them held."""
    RECORDERS[:] = [this_thread.modes.recorder] if this_thread.modes else []


os.register_at_fork(after_in_child=_forget_other_threads)


def settle(tensor: torch.Tensor, reason: str) -> None:
    """Runs every trace that computes, reads or writes the tensor."""
    for recorder in RECORDERS.copy():
        recorder.settle(tensor, reason)


def _settling(name: str) -> Callable[..., Any]:
    def method(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        settle(self, f"{name} reads a tensor")
        return getattr(PLAIN_CLASSES[type(self)], name)(self, *args, **kwargs)

    return method


def _subclass(base: type) -> type:
    methods = {name: _settling(name) for name in (*POINTER_METHODS, *READING_METHODS)}
    lookup = property(operator.attrgetter("_this_thread.torch_function"))
    members = {
        "__torch_function__": lookup,
        "_this_thread": this_thread,
        "__module__": base.__module__,
        **methods,
    }
    return type(base)(base.__name__, (base,), members)


Watched: Any = _subclass(torch.Tensor)
WatchedParameter: Any = _subclass(torch.nn.Parameter)
# The classes whose tensors can be recorded, each with the class that it has outside traces.
PLAIN_CLASSES = {
    torch.Tensor: torch.Tensor,
    Watched: torch.Tensor,
    torch.nn.Parameter: torch.nn.Parameter,
    WatchedParameter: torch.nn.Parameter,
}


def stop_watching(tensor: torch.Tensor) -> None:
    if (kind := type(tensor)) is Watched:
        # `Parameter(tensor)` keeps the class of a subclass's tensor, and only marks it.
        tensor.__class__ = torch.nn.Parameter if tensor.__dict__.pop("_is_param", False) else torch.Tensor
    elif kind is WatchedParameter:
        tensor.__class__ = torch.nn.Parameter
