"""Noticing a call whose updated inputs overlap others in a way that they did not when it was traced.

A traced graph reads all of its inputs as they were at the start. Dynamo does not guard on their memory.
"""

from collections.abc import Callable, Sequence
from typing import Any

from ... import _vm
from ..._torch import inner_tensors, storage_identity


def _placement(inputs: tuple[Any, ...], is_written: bytes) -> tuple[Any, ...]:
    """What a graph assumes of overlapping inputs, which AOTAutograd rebuilds from their common storage."""
    return tuple(
        (first, second, distance, a.storage_offset(), storage_identity(a) == storage_identity(b))
        for first, second, distance in _vm.overlaps(inputs, is_written)
        for a, b in [(inputs[first], inputs[second])]
    )


def unless_overlapping(
    compiled: Callable[..., Any], eager: Callable[..., Any], examples: Sequence[Any], written: bytes
) -> Callable[..., Any]:
    """Calls `eager` for the inputs that `compiled` would get wrong. `written` has a flag for each input."""
    if sum(map(len, parts := [*map(inner_tensors, examples)])) < 2:
        return compiled
    is_flat = all(len(part) == 0 or part[0] is x for x, part in zip(examples, parts, strict=True))
    flags = bytes(written if is_flat else (w for w, part in zip(written, parts, strict=True) for _ in part))

    def placement(inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        tensors = inputs if is_flat else tuple(inner for x in inputs for inner in inner_tensors(x))
        return _vm.overlaps(tensors, flags) and _placement(tensors, flags)

    traced = placement(tuple(examples))
    # Tensors that were made twice from one array overlap without sharing a storage, which tracing cannot see.
    is_seen = all(shares_storage for *_, shares_storage in traced)
    expected = traced if is_seen else ()

    def run(*inputs: Any) -> Any:
        return (compiled if placement(inputs) == expected else eager)(*inputs)

    return run
