"""A call's arguments, and the tensors among them."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

Arguments = dict[str, Any]
"""An op's arguments by their schema names, in the order given."""
Tensors = dict[str, torch.Tensor]
"""The tensors among them, by path: `other`, `tensors[2]`."""


def leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The tensors and numbers in a value, each with its path."""
    if isinstance(value, torch.Tensor | bool | int | float | complex):
        yield name, value
    elif isinstance(value, list | tuple):
        for position, item in enumerate(value):
            yield from leaves(f"{name}[{position}]", item)


def argument_of(path: str) -> str:
    return path.partition("[")[0]


def with_tensors(arguments: Arguments, tensors: Tensors) -> Arguments:
    """The same arguments, with other tensors at these paths."""
    replaced = arguments.copy()
    for path, tensor in tensors.items():
        if path in replaced:
            replaced[path] = tensor
        else:
            name, position = path[:-1].split("[")
            if replaced[name] is arguments[name]:
                replaced[name] = list(arguments[name])
            replaced[name][int(position)] = tensor
    return replaced


def map_tensors(tensors: Tensors, convert: Callable[[str, torch.Tensor], torch.Tensor]) -> Tensors:
    """Convert each tensor once, so that `x.add_(x)` still gets one tensor twice."""
    done: dict[int, torch.Tensor] = {}
    converted = {}
    for path, tensor in tensors.items():
        if id(tensor) not in done:
            done[id(tensor)] = convert(path, tensor)
        converted[path] = done[id(tensor)]
    return converted
