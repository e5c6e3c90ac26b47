"""What a frozen plan has computed from its weights, kept for as long as those stay as they are."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch

from ..._ir.plan import Layout, Plan
from ..._ir.serialize import to_json
from ..._torch import address_of, is_copy_on_write
from .watching import watch


class _Entry(NamedTuple):
    results: Any
    watchers: list[Any]  # weak references, which remove the entry when a watch ends


class Constants:
    """Dynamo runs one graph for all models of a class, so there is an entry for each set of weights."""

    _by_plan: ClassVar["weakref.WeakValueDictionary[Any, Constants]"] = weakref.WeakValueDictionary()

    def __init__(self, compute: Callable[..., Any]) -> None:
        self._compute = compute
        self._entries: dict[tuple[int, ...], _Entry] = {}

    @classmethod
    def shared(cls, plan: Plan, layouts: Sequence[Layout | None], compute: Callable[..., Any]) -> "Constants":
        """A model that is compiled again for another shape finds its weights packed."""
        objects: list[Any] = []
        key = to_json(plan, objects), tuple(layouts)
        return cls(compute) if objects else cls._by_plan.setdefault(key, cls(compute))

    def __call__(self, *weights: torch.Tensor) -> Any:
        key = tuple(map(address_of, weights))
        if (entry := self._entries.get(key)) and all(map(is_copy_on_write, weights)):
            return entry.results
        self._entries.pop(key, entry := None)  # its memory is free before more is needed
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            results = self._compute(*weights)
        watches = [each for weight in weights if (each := watch(weight))]
        if len(watches) < len(weights):
            return results
        key, owner = tuple(map(address_of, weights)), weakref.ref(self)  # watching may have moved a weight

        def forget(_: Any) -> None:
            if constants := owner():
                constants._entries.pop(key, None)

        self._entries[key] = _Entry(results, [weakref.ref(each, forget) for each in watches])
        return results
