"""Naming modules by their model and their path in it."""

import functools
import itertools
import sys
import weakref
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn

from .._format import Module

# The attributes under which DDP, FSDP, torch.compile and activation checkpointing keep what they wrap.
_WRAPPED = ("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


class Names:
    """The job's threads and the sampler both use it, and rely on single dict operations being atomic."""

    def __init__(self) -> None:
        # By id, since a module need not be hashable. The reference tells whether the id was used again.
        self._known: dict[int, tuple[weakref.ref[nn.Module], Module]] = {}

    def get(self, module: object) -> Module | None:
        known = self._known.get(id(module))
        return known[1] if known and known[0]() is module else None

    def of(self, module: nn.Module) -> Module:
        """A module that is part of no known model becomes one."""
        if (name := self.get(module)) is None:
            model = unwrapped(module)
            if (name := self.get(model)) is None:
                name = self._add_model(model)
            self._known[id(module)] = weakref.ref(module), name
        return name

    def of_called(self, module: nn.Module) -> Module:
        """For the job's own thread, as it calls a module from outside any other's call.

        The caller may be a method of the whole model, such as a VAE's `decode` or a `training_step`.
        """
        if self.get(module) is None:
            for owner in _modules_whose_methods_run(sys._getframe(1)):
                if self.get(owner) is None and any(each is module for each in owner.modules()):
                    self._add_model(unwrapped(owner))
        return self.of(module)

    def _add_model(self, model: nn.Module) -> Module:
        parts = {id(part): (part, path, classes) for part, path, classes in [*_parts(model)][::-1]}
        for key, (reference, _) in self._known.copy().items():
            if reference() is None or key in parts:
                self._known.pop(key, None)
        title = _title(model, {name.model for _, name in self._known.copy().values()})
        weights: dict[int, int] = {}
        whole = max(_count_weights(model, weights), 1)
        names = {}
        for key, (part, path, classes) in parts.items():
            stock = type(part).__module__.startswith("torch.")
            # A share that is rounded to 0 would say that the module has no weights.
            share = float(f"{weights.get(key, 0) / whole:.2g}")
            names[key] = weakref.ref(part), Module(title, ".".join(path), classes, share, stock)
        self._known.update(names)
        return names[id(model)][1]


def unwrapped(module: nn.Module) -> nn.Module:
    while len(children := _children(module)) == 1 and children[0][0] in _WRAPPED and not module._parameters:
        module = children[0][1]
    return module


def _children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    # The list is made at once, because the job may be changing the module on another thread.
    return [(name, child) for name, child in list(module._modules.items()) if child is not None]


def _parts(
    module: nn.Module, path: tuple[str, ...] = (), above: tuple[nn.Module, ...] = ()
) -> Iterator[tuple[nn.Module, tuple[str, ...], tuple[str, ...]]]:
    """Each module with its path, and the classes along that path. A wrapper has the path of its content."""
    content = unwrapped(module)
    line = (*above, content)
    classes = tuple(type(each).__name__ for each in line)
    yield content, path, classes
    if content is not module:
        yield module, path, classes
    for name, child in _children(content):
        if not any(child is each for each in line):
            yield from _parts(child, (*path, name), line)


def _count_weights(module: nn.Module, counts: dict[int, int]) -> int:
    if id(module) not in counts:
        counts[id(module)] = 0
        # FSDP and weight normalization keep `weight` as a plain attribute.
        own: list[Any] = [*module._parameters.values(), vars(module).get("weight")]
        with torch._C.DisableTorchFunction():
            count = sum(max(each.numel(), 1) for each in own if isinstance(each, torch.Tensor))
        count += "_packed_params" in vars(module)  # Quantized weights are no tensors.
        counts[id(module)] = count + sum(_count_weights(child, counts) for _, child in _children(module))
    return counts[id(module)]


def _title(model: nn.Module, taken: set[str]) -> str:
    """The name of its class. If the script has several of that class, it is the script's name for it."""
    variables = getattr(sys.modules.get("__main__"), "__dict__", {}).copy()
    alike = {id(value): name for name, value in reversed(variables.items()) if type(value) is type(model)}
    title = alike[id(model)] if len(alike) > 1 and id(model) in alike else type(model).__name__
    numbered = (f"{title}#{number}" for number in itertools.count(2))
    return next(each for each in itertools.chain([title], numbered) if each not in taken)


def _modules_whose_methods_run(frame: FrameType | None) -> Iterator[nn.Module]:
    """From the innermost outwards."""
    while frame is not None:
        code = frame.f_code
        # Before Python 3.13, reading a frame's variables keeps their values alive until the frame ends.
        # So no other frames are read.
        is_method = code.co_varnames[:1] == ("self",) and _is_method(code, frame.f_globals.get("__name__"))
        if is_method and isinstance(owner := frame.f_locals.get("self"), nn.Module):
            yield owner
        frame = frame.f_back


@functools.lru_cache(maxsize=1024)
def _is_method(code: CodeType, source: object) -> bool:
    return any(kind.__module__ == source and code.co_name in vars(kind) for kind in family(nn.Module))


def family(base: type[object]) -> Iterator[Any]:
    yield base
    for subclass in base.__subclasses__():
        yield from family(subclass)
