"""Recording at the level of torch's Python functions.

This mode sees the uses of a tensor that never reach the dispatcher, such as `.numpy()`. It also remembers
which calls of ATen a function made, so that the next such call is recorded without the dispatcher.
"""

import functools
from types import MethodType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, redispatch_function

from ... import _vm
from .dispatch_mode import DispatchMode, tensors_among
from .exposure import POINTED_AT
from .foreign import has_foreign_backward
from .functions import READING_METHODS, Access, access_of
from .internals import (
    DISPATCH_MODES,
    FUNCTION_MODES,
    TRANSFORMS,
    DisableTorchFunction,
    count_dispatch_modes,
    count_function_modes,
    is_autocast_on,
    is_flash_attention_on,
    is_ordinary,
    is_transforming,
    refuse_pointers,
    skips_dispatch_modes,
    storage_of,
)
from .macros import Tools, macro_since
from .recorder import Recorder, Unrecordable
from .watched import PLAIN_CLASSES, Watched, this_thread

# A function's operators depend on the first two. Macros are made only while the others are as usual.
_SETTINGS = (
    torch.get_default_dtype,
    is_flash_attention_on,
    count_dispatch_modes,
    count_function_modes,
    is_autocast_on,
    *TRANSFORMS,
)
_METADATA: set[Any] = set()  # the functions that the native core passes straight on

_vm.connect_recording(
    torch.Tensor,
    Watched,
    PLAIN_CLASSES,
    frozenset((type(None), type(...), torch.dtype, torch.layout, torch.memory_format)),
    torch.device,
    torch.Size,
    Unrecordable,
    storage_of,
    refuse_pointers,
    torch.is_grad_enabled,
    _METADATA,
)


class FunctionMode(TorchFunctionMode):
    def __init__(self, recorder: Recorder, dispatch_mode: DispatchMode) -> None:
        self.recorder, self.dispatch_mode = recorder, dispatch_mode
        self.tools = Tools.of(recorder, recorder.caches.repeatable_functions, _SETTINGS)

    # Torch looks it up twice for each call, so this must run no Python.
    __torch_function__ = property(functools.partial(MethodType, _vm.intercept_function))

    def take_long_way(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        recorder, accesses = self.recorder, self.recorder.caches.accesses
        access = accesses.get(function) or accesses.keep(function, access_of(function))
        if access is Access.METADATA:
            _METADATA.add(function)
            return function(*args, **kwargs)
        if access is not Access.OPERATORS or count_dispatch_modes() != 1 or is_transforming():
            return self._call_other(function, access, types, args, kwargs)
        with recorder.lock:
            try:
                key, slots, specs = _vm.describe_call(self.tools, function, args, kwargs)
            except Unrecordable:
                key = b""
            mark = recorder.trace.mark()
        tensors = tensors_among(args, kwargs)
        is_training = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        shortcut = FunctionMode._call_in_training if is_training else FunctionMode._call_operators
        result = shortcut(self, function, args, kwargs)
        with recorder.lock:
            # A tensor that is given twice hides which argument each call took.
            if (
                key
                and mark.trace is recorder.trace
                and len(set(slots)) == len(slots)
                and not recorder.notes_lines
            ):
                # An update need not reach the dispatcher, as `detach_` does not.
                updates = function.__name__.endswith("_") and not function.__name__.endswith("__")
                is_plain = not (is_training or updates or is_autocast_on() or count_function_modes())
                macro = is_plain and macro_since(mark, tensors, slots, result, (function, specs))
                self.tools.keep(key, function, macro or shortcut)
        return result

    def _call_in_training(self, function: Any, args: Any, kwargs: Any) -> Any:
        self.recorder.trace.is_training = True
        return self._call_operators(function, args, kwargs)

    def _call_operators(self, function: Any, args: Any, kwargs: Any) -> Any:
        if not skips_dispatch_modes():
            return function(*args, **kwargs)
        return self._call_unrecorded(function, Access.UNKNOWN, args, kwargs)

    def _call_other(self, function: Any, access: Access, types: Any, args: Any, kwargs: Any) -> Any:
        is_plain = PLAIN_CLASSES.keys() >= set(types)
        if access is not Access.INNER or not is_plain or count_dispatch_modes() != 1 or is_transforming():
            return self._call_unrecorded(function, access, args, kwargs)
        is_backward = function.__module__ == "torch.autograd"
        if is_backward and has_foreign_backward(tensors_among(args[:1])):
            return self._call_unrecorded(function, access, args, kwargs)
        self.recorder.trace.is_training |= is_backward
        FUNCTION_MODES.push(self)
        try:
            # An NPU's backward would otherwise run on a thread of its own.
            with torch.autograd.set_multithreading_enabled(False):
                return redispatch_function(function, types, args, kwargs)
        finally:
            FUNCTION_MODES.remove(self)

    def _call_unrecorded(self, function: Any, access: Access, args: Any, kwargs: Any) -> Any:
        """Runs the trace if the function needs that, and then the function, just as eager does."""
        recorder, tensors = self.recorder, tensors_among(args, kwargs)
        name = getattr(function, "__name__", "")
        name = "setting .data" if name == "__set__" else name
        reason, writes = f"{name} reads a tensor", name not in READING_METHODS
        if access is Access.UNKNOWN and writes and tensors:
            reason = f"{name} runs at once: it is not among the functions that can be deferred"
            recorder.report.ran_at_once(name, "it is not among the functions that can be deferred")
        if access is Access.INNER:  # a backward reads the tensors that were saved
            recorder.flush(reason)
        recorder.settle_others(tensors, writes=writes)
        for tensor in tensors:
            recorder.settle(tensor, reason, writes=writes)
        if access is Access.POINTER and name != "setting .data":
            with DisableTorchFunction():
                for tensor in filter(is_ordinary, tensors):
                    POINTED_AT.add(storage_of(tensor))
        recorder.ran_eagerly()
        was_watching, this_thread.is_watching = this_thread.is_watching, False
        try:
            with DISPATCH_MODES.without(self.dispatch_mode):
                return function(*args, **kwargs)
        finally:
            this_thread.is_watching = was_watching
