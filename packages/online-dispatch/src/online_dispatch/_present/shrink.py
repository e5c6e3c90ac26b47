"""`replay --shrink`: cutting a failing call's inputs down, for as long as it still fails."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._ops.arguments import argument_of, map_tensors, with_tensors
from .._ops.evidence import Evidence

_MAX_TRIES = 2000
_MAX_SUBSETS = 64
_Axis = tuple[int, int]
"""A tensor's number, and one of its axes."""


def shrink(call: Evidence, still_fails: Callable[[Evidence], bool]) -> Evidence:
    """Axes of one size are cut together, since most ops need some of them to agree."""
    tries = itertools.count()
    while True:
        within_budget = itertools.takewhile(lambda _: next(tries) < _MAX_TRIES, _smaller_calls(call))
        if (smaller := next(filter(still_fails, within_budget), None)) is None:
            return call
        call = smaller


def _distinct(call: Evidence) -> list[torch.Tensor]:
    return list({id(tensor): tensor for tensor in call.tensors.values()}.values())


def _smaller_calls(call: Evidence) -> Iterator[Evidence]:
    """The deepest cuts first."""
    by_size: dict[int, list[_Axis]] = {}
    for number, tensor in enumerate(_distinct(call)):
        for axis, size in enumerate(tensor.shape):
            by_size.setdefault(size, []).append((number, axis))
    tried = set()
    for depth in range(max(by_size, default=0).bit_length() + 1):
        for size in sorted(by_size, reverse=True):
            length = size - (size >> depth) if depth else 1
            if not 0 < length < size or (size, length) in tried:
                continue
            tried.add((size, length))
            for axes, start in itertools.product(_subsets(by_size[size]), (0, size - length)):
                smaller = _cut(call, axes, start, length)
                yield smaller
                if resized := _with_size(smaller, size, length):
                    yield resized


def _subsets(axes: list[_Axis]) -> list[tuple[_Axis, ...]]:
    """Two axes may have the same size by chance."""
    counts = dict.fromkeys([len(axes), 1, 2, *range(len(axes) - 1, 2, -1)])
    subsets = (subset for count in counts for subset in itertools.combinations(axes, count))
    return list(itertools.islice(subsets, _MAX_SUBSETS))


def _cut(call: Evidence, axes: tuple[_Axis, ...], start: int, length: int) -> Evidence:
    numbers = {id(tensor): number for number, tensor in enumerate(_distinct(call))}

    def cut(_: str, tensor: torch.Tensor) -> torch.Tensor:
        part = tensor
        for number, axis in axes:
            part = part.narrow(axis, start, length) if number == numbers[id(tensor)] else part
        # A transposed tensor stays transposed, and a broadcast or sliced one keeps its strides.
        is_dense = torch.empty_like(tensor, device="meta").stride() == tensor.stride()
        return part.clone() if is_dense and part is not tensor else part

    tensors = map_tensors(call.tensors, cut)
    return dataclasses.replace(call, arguments=with_tensors(call.arguments, tensors), tensors=tensors)


def _with_size(call: Evidence, old: int, new: int) -> Evidence | None:
    """Some ops are also told a size, as layer norm is its `normalized_shape`."""

    def resized(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(resized, value))
        return new if type(value) is int and value == old else value

    with_tensor = set(map(argument_of, call.tensors))
    changes = {
        name: resized(value)
        for name, value in call.arguments.items()
        if name not in with_tensor and name != "dim" and resized(value) != value
    }
    return dataclasses.replace(call, arguments=call.arguments | changes) if changes else None
