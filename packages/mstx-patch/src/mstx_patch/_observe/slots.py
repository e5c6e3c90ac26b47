"""Seeing a module's calls, without hooks and without touching `nn.Module.__call__`.

`Module.__call__` defers to an instance's `_compiled_call_impl` when it has one, which is how
`Module.compile` works. Hooks would be pickled with the model, traced by Dynamo, and skipped by Ctrl-C.
"""

import sys
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from .._faults import report
from .._record.dynamo import never_compiled, transparent
from .._record.recorder import local
from .groups import FORWARDS
from .intercept import Args, Observed, Probe

_SLOT = "_compiled_call_impl"
_CALL = nn.Module._wrapped_call_impl


class _ObservedCall(Observed):
    previous: Callable[..., Any] | None
    __call__ = Observed.call

    def __reduce__(self) -> tuple[Any, ...]:
        # nn.Module leaves the slot out of its copies, but DDP and compiled wrappers keep it.
        return type(None), ()


def attach(module: nn.Module, probe: Probe) -> None:
    if isinstance(previous := vars(module).get(_SLOT), _ObservedCall):
        return
    call = _ObservedCall(previous or _uncompiled_call(module), probe)
    call.previous = previous
    vars(module)[_SLOT] = call


def _uncompiled_call(module: nn.Module) -> Callable[..., Any]:
    # Weakly, or the model and its memory would wait for the garbage collector.
    reference: Callable[[], Any] = weakref.ref(module)

    @transparent
    def call(*args: Any, **kwargs: Any) -> Any:
        # A shallow copy of the module may have this very slot, and must run as itself.
        if not is_dynamo_compiling() and (caller := sys._getframe(2)).f_code is _CALL.__code__:
            return caller.f_locals["self"]._call_impl(*args, **kwargs)
        return reference()._call_impl(*args, **kwargs)

    return call


def detach(module: nn.Module) -> None:
    call = vars(module).get(_SLOT)
    if isinstance(call, _ObservedCall):
        del vars(module)[_SLOT]
        if call.previous is not None:
            vars(module)[_SLOT] = call.previous


def detach_replica(_args: Args, replica: nn.Module) -> None:
    """DataParallel's replicas copy the slot, and would run the original model on its device."""
    detach(replica)


def dynamo_has_compiled() -> bool:
    inputs = getattr(sys.modules.get("torch._dynamo.convert_frame"), "input_codes", None)
    return inputs is not None and bool(inputs.seen)


def hidden_from_dynamo(module: nn.Module) -> bool:
    """Whether Dynamo goes straight to the module's `forward`. If it does not, it guards on
    `_compiled_call_impl`, and our setting that would make it recompile."""
    if hasattr(type(module), "_opt_mod_attributes"):  # What torch.compile returns, and Dynamo unwraps.
        return True
    hooks = (
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
    )
    return type(module).__call__ is _CALL and "forward" not in vars(module) and not any(hooks)


class Search:
    """Tells of each module that the job itself calls, just before the call.

    For a short while it stands in for the class's own value of the slot, which is None. Compiled code may
    have a guard on that value, so the search must end before anything is compiled.
    """

    def __init__(self, found: Callable[[nn.Module], object]) -> None:
        self._found = found

    def start(self) -> None:
        if vars(nn.Module)[_SLOT] is None and not dynamo_has_compiled():
            setattr(nn.Module, _SLOT, self)

    def stop(self) -> None:
        if vars(nn.Module)[_SLOT] is self:
            setattr(nn.Module, _SLOT, None)

    @never_compiled
    def __get__(self, module: nn.Module | None, _owner: object = None) -> Any:
        if module is None:
            return None
        if not is_dynamo_compiling() and not local.thread.inside & FORWARDS:
            try:
                if sys._getframe(1).f_code is _CALL.__code__:
                    self._found(module)
            except Exception as error:
                report("find the model", error)
                self.stop()
        return module.__dict__.get(_SLOT)

    # With these, Python asks us even about a module whose own slot is set.
    def __set__(self, module: nn.Module, value: object) -> None:
        module.__dict__[_SLOT] = value

    def __delete__(self, module: nn.Module) -> None:
        if module.__dict__.pop(_SLOT, self) is self:
            raise AttributeError(_SLOT)
