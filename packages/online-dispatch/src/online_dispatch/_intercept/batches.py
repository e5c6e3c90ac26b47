"""Seeing a job call its models, and the tensors that it gives them and its losses, with no dispatch mode."""

import contextlib
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch._dynamo.eval_frame import skip_code
from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode, _push_mode

from .._ops.tensors import is_plain_type
from .._patches import wrapped
from .modules import AFTER_MODULES, BEFORE_MODULES, tensors_of, without_hook_warning
from .sites import HIDDEN, MODULE_CALL, ModuleNames, own_class


class BatchListener:
    """A key names the same call, or tensor, in each step and in each run of one program."""

    def model_called(self, key: str, model: Module) -> None:
        """The job itself has called this module, which has parameters or computes a loss."""

    def batch_seen(self, key: str, tensor: torch.Tensor) -> None:
        pass

    def module_returned(self, module: Module, result: Any, is_model: bool) -> None:
        pass

    def backward_ended(self, roots: list[torch.Tensor]) -> None:
        """These are the tensors that it began from."""


class _LabelCatcher(TorchFunctionMode):
    """Sees the tensors that meet a model's results. It is in place from the model's return to backward."""

    def __init__(self, seen: Callable[[str, list[torch.Tensor]], None]) -> None:
        super().__init__()
        self._seen = torch.compiler.disable(seen)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not is_dynamo_compiling():
            tensors = [item for item in (*args, *kwargs.values()) if isinstance(item, torch.Tensor)]
            if len(tensors) > 1:
                self._seen(getattr(func, "__name__", "a function"), tensors)
        return func(*args, **kwargs)


skip_code(_LabelCatcher.__torch_function__.__code__)


class _Thread(threading.local):
    model: Module | None = None
    is_catching = False


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


class Batches:
    def __init__(
        self,
        listener: BatchListener,
        aside: Callable[[], contextlib.AbstractContextManager[object]],
    ) -> None:
        """The listener is called inside `aside`."""
        self._listener, self._aside = listener, aside
        self._catcher = _LabelCatcher(self._loss_called)
        self._thread, self._counts, self._is_on = _Thread(), Counter[str](), False
        self._models: dict[str, weakref.ref[Module]] = {}
        self.names = ModuleNames()
        self._stop_catching = torch.compiler.disable(self.stop_catching)
        self._tell_backward = torch.compiler.disable(self._backward_ended)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._switch(True)
        try:
            # A function mode cannot leave the stack while it is handling a call, so both are wrapped.
            with (
                without_hook_warning(),
                wrapped(torch.Tensor, "backward", self._call_backward),
                wrapped(torch.autograd, "backward", self._call_engine),
            ):
                yield
        finally:
            self._switch(False)
            self._catch(False)

    def _call_backward(self, backward: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        self._stop_catching()
        backward(*args, **kwargs)

    def _call_engine(self, backward: Callable[..., None], /, tensors: Any, *args: Any, **kwargs: Any) -> None:
        self._stop_catching()
        # A reentrant checkpoint runs a backward pass inside the job's.
        is_the_jobs = torch._C._current_graph_task_id() == -1
        backward(tensors, *args, **kwargs)
        if is_the_jobs:
            self._tell_backward(tensors)

    def _backward_ended(self, tensors: Any) -> None:
        with self._aside():
            self._listener.backward_ended([item for _, item in tensors_of(tensors, "")])

    def _switch(self, on: bool) -> None:
        self._is_on = on
        BEFORE_MODULES.switch(self._before, on)
        AFTER_MODULES.switch(self._after, on)

    def begin_step(self) -> None:
        self._counts.clear()
        self._thread.model = None
        self.stop_catching()

    def _key(self, name: str) -> str:
        self._counts[name] += 1
        return name if self._counts[name] == 1 else f"{name} (call {self._counts[name]})"

    def _before(self, module: Module) -> None:
        running = self._thread.model
        # It is the same module if the last call raised an exception.
        if (running is not None and running is not module) or torch._C._current_graph_task_id() != -1:
            return
        self.stop_catching()
        if torch.compiler.is_compiling() or torch._C._get_tracing_state():
            return
        with self._aside():
            # A global hook is not given the keyword arguments.
            call = next(frame for frame in _frames() if frame.f_code is MODULE_CALL).f_locals
            inputs = dict(tensors_of({**dict(enumerate(call["args"])), **call["kwargs"]}, "input"))
            if next(module.parameters(), None) is None and not any(x.requires_grad for x in inputs.values()):
                return  # A transform of the data.
            self._thread.model = module
            key = self._key(self._name(module) + " without gradients" * (not torch.is_grad_enabled()))
            self._listener.model_called(key, module)
            for name, tensor in inputs.items():
                self._tell(f"{name} of {key}", tensor)

    def _name(self, module: Module) -> str:
        """Its class, with a number if another model has that too; or its path in the module that calls it."""
        if (known := self.names.of(id(module))) is not None:
            return known
        owners = (frame.f_locals.get("self") for frame in _frames() if "self" in frame.f_code.co_varnames[:1])
        owners = (owner for owner in owners if isinstance(owner, Module))
        *_, root = module, *(owner for owner in owners if any(part is module for part in owner.modules()))
        name, number = own_class(root), 1
        if next(root.parameters(), None) is not None:
            while name in self._models and self._models[name]() not in (None, root):
                number += 1
                name = f"{own_class(root)}#{number}"
            self._models[name] = weakref.ref(root)
        self.names.name_tree(root, name)
        return self.names.name(module)

    def _after(self, module: Module, result: Any) -> None:
        model = self._thread.model
        if model is None:
            return
        with self._aside():
            self._listener.module_returned(module, result, module is model)
        if module is model:
            self._thread.model = None
            # A mode that came or went in the midst of compiled code would upset Dynamo's own account of them.
            if torch.is_grad_enabled() and not _is_below_compiled_code():
                self._catch(True)

    def _loss_called(self, function: str, tensors: list[torch.Tensor]) -> None:
        if self._is_on and any(item.grad_fn is not None for item in tensors):
            with self._aside():
                frame = next(frame for frame in _frames() if not frame.f_code.co_filename.startswith(HIDDEN))
                key = self._key(f"{function} at line {frame.f_lineno}")
                for position, tensor in enumerate(tensors):
                    self._tell(f"input[{position}] of {key}", tensor)

    def _tell(self, key: str, tensor: torch.Tensor) -> None:
        if tensor.grad_fn is None and not isinstance(tensor, torch.nn.Parameter) and is_plain_type(tensor):
            self._listener.batch_seen(key, tensor)

    def stop_catching(self) -> None:
        if self._thread.is_catching:
            self._catch(False)

    def _catch(self, on: bool) -> None:
        """Ours goes below the job's modes, which may be left first, but above the default device's."""
        stack = [mode for mode in _get_current_function_mode_stack() if mode is not self._catcher]
        while torch._C._len_torch_function_stack():
            _pop_mode()
        lowest = int(
            bool(stack) and stack[0] is getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
        )
        for mode in (*stack[:lowest], *[self._catcher] * on, *stack[lowest:]):
            _push_mode(mode)
        self._thread.is_catching = on


skip_code(Batches._call_backward.__code__)
skip_code(Batches._call_engine.__code__)


def _is_below_compiled_code() -> bool:
    return any(frame.f_code.co_name == "compile_wrapper" for frame in _frames())
