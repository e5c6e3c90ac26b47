"""Seeing modules begin and end. The hooks are global, so they are in place only while they are needed."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo.eval_frame import skip_code
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from .compiled import OWN_WORK

_FIRES_TWICE = r"Using `torch\.compile\(module\)` when there are global hooks"
# The hooks are always the same functions under the same key. Otherwise torch.compile would compile the model
# again each time that they come back.
_KEY = -0x0D15
_Listener = Callable[..., None]


class ModuleHook:
    def __init__(self, table: dict[int, Any]) -> None:
        self._table = table
        self._listeners: tuple[_Listener, ...] = ()

        def hook(module: torch.nn.Module, inputs: object, *result: object) -> None:
            if not is_dynamo_compiling():
                # As `torch.compiler.disable` does, at a fraction of its cost.
                dynamo = set_eval_frame(None)
                try:
                    for listener in () if OWN_WORK.is_under_way else self._listeners:
                        listener(module, *result)
                finally:
                    set_eval_frame(dynamo)

        skip_code(hook.__code__)
        self._hook = hook

    def switch(self, listener: _Listener, on: bool, *, is_first: bool = False) -> None:
        others = tuple(other for other in self._listeners if other != listener)
        self._listeners = others if not on else (listener, *others) if is_first else (*others, listener)
        if self._listeners:
            self._table[_KEY] = self._hook
        else:
            self._table.pop(_KEY, None)


BEFORE_MODULES, AFTER_MODULES = ModuleHook(_global_forward_pre_hooks), ModuleHook(_global_forward_hooks)


@contextlib.contextmanager
def without_hook_warning() -> Iterator[None]:
    """torch warns that a global hook sees both a compiled module and its wrapper. Ours expect that."""
    warnings.filterwarnings("ignore", _FIRES_TWICE)
    ours = warnings.filters[0]
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):
            warnings.filters.remove(ours)  # type: ignore[attr-defined]


def tensors_of(value: Any, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors among a module's arguments or results, each with its path."""
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from tensors_of(item, f"{name}[{key}]")
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from tensors_of(getattr(value, field.name, None), f"{name}.{field.name}")


def results_of(value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """The floating-point tensors that a module returned."""
    return ((name, item) for name, item in tensors_of(value, "output") if item.is_floating_point())
