"""Holding on to a step's batch and random state, in case the step turns out to be one to look into."""

import contextlib
import itertools
import weakref
from pathlib import Path

import torch
from torch.nn import Module

from .._console import say
from .._ops.arguments import Tensors
from .._ops.random_state import RandomState
from .._ops.tensors import is_plain_type
from .._store.kept_steps import KeptStep, write_step
from .alarms import NAN

# An evaluation between two steps calls the model many times, and is not what is trained on.
_MAX_CALLS_WITHOUT_GRADIENTS = 4


def weights_of(model: Module) -> Tensors:
    """Not its state dict, which runs the user's hooks and may call a collective."""
    named = itertools.chain(model.named_parameters(), model.named_buffers())
    return {name.replace("_orig_mod.", ""): tensor for name, tensor in named}


def devices_of(model: Module) -> set[torch.device]:
    return {parameter.device for parameter in itertools.islice(model.parameters(), 1)}


class Keeper:
    def __init__(self, budget: float) -> None:
        self._budget, self._used = budget, 0
        self.begin_step(0)

    def begin_step(self, step: int) -> None:
        self.held = KeptStep(step)
        self._models: dict[str, weakref.ref[Module]] = {}
        self._bytes = self._idle_calls = 0
        self._is_wanted = True

    def model_called(self, key: str, name: str, model: Module, devices: set[torch.device]) -> None:
        self._idle_calls += not torch.is_grad_enabled()
        self._is_wanted = torch.is_grad_enabled() or self._idle_calls <= _MAX_CALLS_WITHOUT_GRADIENTS
        if self._is_wanted and self._bytes <= self._budget:
            self._models[name] = weakref.ref(model)
            states = self.held.random_states[key] = RandomState(devices).states
            self._bytes += sum(state.nbytes for state in states.values())

    def hold(self, key: str, tensor: torch.Tensor) -> torch.Tensor | None:
        """Returns its copy: the job may fill the same tensor with its next batch."""
        self._bytes += tensor.nbytes * self._is_wanted
        if not self._is_wanted or self._bytes > self._budget:
            return None
        self.held.batch[key] = tensor.detach().clone()
        return self.held.batch[key]

    def save(self, folder: Path, kind: str, *, has_weights: bool) -> Path | None:
        """Spikes may use half of the budget, so that a NaN after them still finds room."""
        room, kept = self._budget * (1 if kind == NAN else 0.5) - self._used, self.held
        models = {
            name: model for name, reference in self._models.items() if (model := reference()) is not None
        }
        kept.weights = {name: weights_of(model) for name, model in models.items() if has_weights}
        tensors = (tensor for table in kept.weights.values() for tensor in table.values())
        if not all(map(is_plain_type, tensors)) or kept.nbytes > room:
            kept.weights = {}
        path = folder / "steps" / f"{kept.step:08}.npz"
        try:
            if not kept.random_states or self._bytes > self._budget or kept.nbytes > room:
                return None
            write_step(path, kept)
            self._used += path.stat().st_size
        except OSError as error:
            say(f"online-dispatch: cannot write {path} ({error.strerror})")
            with contextlib.suppress(OSError):
                path.unlink()
            return None
        finally:
            kept.weights = {}
        return path
