"""A loaded model, and the state that its callers hold."""

import contextlib
import functools
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ... import _vm
from ..._loader import LoadedPlan
from .arguments import Arguments, nester
from .program import Signature


def _laid_out(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


class Model:
    """Call it as you called the program that was exported. Any number of threads may do so at once."""

    def __init__(
        self,
        plan: LoadedPlan,
        signature: Signature,
        state: Mapping[str, torch.Tensor],
        weights: Sequence[torch.Tensor],
    ) -> None:
        self._plan, self._first_state, self._weights = plan, state, weights
        self._arguments, self._nest, self._written = (
            Arguments(signature),
            nester(signature.results),
            signature.written,
        )
        self.__signature__ = self._arguments.python
        self._own_state = functools.cache(self.new_state)
        self._lock = threading.Lock()
        if plan.plan.inputs != len(signature.symbols) + len(self._arguments.tensors) + len(state) + len(
            weights
        ):
            raise ValueError("its graph does not fit its arguments and tensors")
        if len(plan.plan.outputs) < len(list(signature.results.paths(""))):
            raise ValueError("its graph has fewer results than its signature")

    def new_state(self) -> "State":
        """Makes a copy of the buffers that the program updates, as they were when it was saved."""
        return State(self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """If the program updates buffers, this call uses a state that belongs to the model itself."""
        if not self._first_state:
            return self._run((), args, kwargs)
        with self._lock:
            state = self._own_state()
        return state(*args, **kwargs)

    def _run(self, buffers: Sequence[torch.Tensor], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        given = self._arguments.flatten(args, kwargs)
        numbers, strides = self._arguments.bind(given)
        if self._written:
            tensors = self._arguments.tensors
            if _vm.overlaps(tuple(given[at] for at in tensors), bytes(at in self._written for at in tensors)):
                raise ValueError(
                    "the model updates an argument that shares memory with another: pass a clone"
                )
        is_cast = torch.is_autocast_enabled("cpu")
        with torch.no_grad(), torch.autocast("cpu", enabled=False) if is_cast else contextlib.nullcontext():
            leaves = (
                [_laid_out(x, strides[at]) if at in strides else x for at, x in enumerate(given)]
                if strides
                else given
            )
            results = self._plan.runner.run(
                *numbers, *[leaves[at] for at in self._arguments.tensors], *buffers, *self._weights
            )
            for at in strides.keys() & self._written:
                given[at].copy_(leaves[at])
        return self._nest(iter(results))


class State:
    """One caller's buffers, such as a conversation's KV cache. Call it in place of its model."""

    def __init__(self, model: Model) -> None:
        self._model, self._lock, self.__signature__ = model, threading.Lock(), model.__signature__
        with torch.inference_mode(False):
            self._buffers = {
                name: _laid_out(first, first.stride()) for name, first in model._first_state.items()
            }

    @property
    def buffers(self) -> dict[str, torch.Tensor]:
        """By their names in the model. They may be read, and changed in place."""
        return dict(self._buffers)

    def reset(self) -> None:
        with self._lock:
            for name, first in self._model._first_state.items():
                self._buffers[name].copy_(first)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            return self._model._run(list(self._buffers.values()), args, kwargs)
