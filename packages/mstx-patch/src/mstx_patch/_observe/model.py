"""Timing the forward pass of one root model, without hooks and without touching `nn.Module.__call__`.

`Module.__call__` defers to an instance's `_compiled_call_impl` when it has one, which is how
`Module.compile` works. Hooks would be pickled with the model, traced by Dynamo, and skipped by Ctrl-C.
"""

import gc
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._faults import log
from .._record.dynamo import transparent
from .intercept import Args, Observed, Probe

_SLOT = "_compiled_call_impl"


class _ObservedCall(Observed):
    previous: Callable[..., Any] | None
    __call__ = Observed.call

    def __reduce__(self) -> tuple[Any, ...]:
        # nn.Module leaves the slot out of its copies, but DDP and compiled wrappers keep it.
        return type(None), ()


class ModelWatch:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._model: Callable[[], nn.Module | None] = lambda: None
        self._searching = False

    def watch(self, model: nn.Module | str) -> None:
        """Watch `model` in place of any other. "auto" means the one that the next optimizer call updates."""
        self.stop()
        if isinstance(model, nn.Module):
            self._model = weakref.ref(model)
            self._attach(model)
        else:
            self._searching = True

    def optimizer_returned(self, optimizer: torch.optim.Optimizer) -> None:
        if self._searching:
            self._searching = False
            if (model := _find_root(optimizer)) is None:
                log.warning("mstx-patch found no model with the optimizer's parameters: forward is derived.")
            else:
                self.watch(model)
        # A later model.compile() takes the slot.
        if (model := self._model()) is not None:
            self._attach(model)

    def stop(self) -> None:
        if (model := self._model()) is not None:
            _detach(model)
        self._model, self._searching = lambda: None, False

    def _attach(self, model: nn.Module) -> None:
        if isinstance(previous := vars(model).get(_SLOT), _ObservedCall):
            return
        call = _ObservedCall(previous or _uncompiled_call(model), self._probe)
        call.previous = previous
        vars(model)[_SLOT] = call


def _uncompiled_call(model: nn.Module) -> Callable[..., Any]:
    # Weakly, or the model and its memory would wait for the garbage collector.
    reference: Callable[[], Any] = weakref.ref(model)

    @transparent
    def call(*args: Any, **kwargs: Any) -> Any:
        return reference()._call_impl(*args, **kwargs)

    return call


def _detach(model: nn.Module) -> None:
    call = vars(model).get(_SLOT)
    if isinstance(call, _ObservedCall):
        del vars(model)[_SLOT]
        if call.previous is not None:
            vars(model)[_SLOT] = call.previous


def detach_replica(_args: Args, replica: nn.Module) -> None:
    """DataParallel's replicas copy the slot, and would run the original model on its device."""
    _detach(replica)


def _find_root(optimizer: torch.optim.Optimizer) -> nn.Module | None:
    """Of the modules that are part of no other, the one with most of the optimizer's parameters."""
    updated = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    # type() rather than isinstance(), which would wake lazy proxies.
    modules = [each for each in gc.get_objects() if issubclass(type(each), nn.Module)]
    modules = [module for module in modules if "_modules" in vars(module)]
    children = {id(child) for module in modules for child in module.children()}

    def owned(module: nn.Module) -> int:
        return sum(id(parameter) in updated for parameter in module.parameters())

    root = max((module for module in modules if id(module) not in children), key=owned, default=None)
    return root if root is not None and owned(root) else None
