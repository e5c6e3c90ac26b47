"""What a frozen plan has computed from its weights, kept for as long as those stay as they are."""

import operator
import weakref
from collections.abc import Callable
from itertools import compress
from typing import Any, ClassVar, NamedTuple

import torch

from ..._ir.plan import Plan
from ..._ir.serialize import to_json

_version = operator.attrgetter("_version")


class _Entry(NamedTuple):
    results: Any
    has_version: list[bool]  # a tensor that was made in inference mode has none
    versions: list[int]
    watchers: list[Any]


class Constants:
    """Dynamo runs one graph for all models of a class, so there is an entry for each set of weights."""

    _by_plan: ClassVar["weakref.WeakValueDictionary[str, Constants]"] = weakref.WeakValueDictionary()

    def __init__(self, compute: Callable[..., Any]) -> None:
        self._compute = compute
        self._entries: dict[tuple[int, ...], _Entry] = {}

    @classmethod
    def shared(cls, plan: Plan, compute: Callable[..., Any]) -> "Constants":
        """A model that is compiled again for another shape finds its weights packed."""
        objects: list[Any] = []
        text = to_json(plan, objects)
        return cls(compute) if objects else cls._by_plan.setdefault(text, cls(compute))

    def __call__(self, *weights: torch.Tensor) -> Any:
        key = tuple(map(torch.Tensor.data_ptr, weights))
        entry = self._entries.get(key)
        if entry and entry.versions == [*map(_version, compress(weights, entry.has_version))]:
            return entry.results
        self._entries.pop(key, entry := None)  # its memory is free before more is needed
        has_version, owner = [not weight.is_inference() for weight in weights], weakref.ref(self)
        versions = [*map(_version, compress(weights, has_version))]
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            results = self._compute(*weights)

        def forget(_: Any) -> None:
            if constants := owner():
                constants._entries.pop(key, None)

        watchers = [weakref.ref(weight.untyped_storage(), forget) for weight in weights]
        self._entries[key] = _Entry(results, has_version, versions, watchers)
        return results
