"""Seeing modules begin and end. The hooks are global, so they are in place only while they are needed."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch._dynamo.eval_frame import skip_code
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

_FIRES_TWICE = r"Using `torch\.compile\(module\)` when there are global hooks"


class ModuleHook:
    def __init__(self, callback: Callable[..., None], *, is_before: bool) -> None:
        uncompiled = torch.compiler.disable(callback)

        def hook(module: torch.nn.Module, inputs: object, *result: object) -> None:
            if not is_dynamo_compiling():
                uncompiled(module, *result)

        skip_code(hook.__code__)
        self._hook = hook
        self._register: Any = register_module_forward_pre_hook if is_before else register_module_forward_hook
        self._handle: RemovableHandle | None = None

    def switch(self, on: bool) -> None:
        if on and self._handle is None:
            self._handle = self._register(self._hook)
        elif not on and self._handle is not None:
            self._handle.remove()
            self._handle = None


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


def results_of(value: Any, name: str = "output") -> Iterator[tuple[str, torch.Tensor]]:
    """The floating-point tensors that a module returned."""
    if isinstance(value, torch.Tensor):
        if value.is_floating_point():
            yield name, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from results_of(item, f"{name}[{key}]")
