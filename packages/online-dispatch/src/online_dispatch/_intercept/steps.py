"""Counting a job's steps. mstx-patch follows the same rule, so that the two tools number them alike."""

import contextlib
import gc
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .._patches import wrapped

_TURNS_IF_LEADER_IS_GONE = 2
_TURNS_IF_LEADER_IS_IDLE = 8
_OPTIMIZER_STEP = Optimizer.profile_hook_step(lambda: None).__code__


class _Leader:
    """Of several optimizers, or models, the first leads. Another takes over if it alone takes turns."""

    def __init__(self) -> None:
        self.current: weakref.ref[Any] | None = None
        self._rivals: list[tuple[weakref.ref[Any], int]] = []

    def choose(self, leader: object) -> None:
        self.current, self._rivals = weakref.ref(leader), []

    def leads(self, candidate: object) -> bool:
        """Count the candidate's turn."""
        if self.current is not None and (leader := self.current()) is not candidate:
            turns = 1 + sum(count for rival, count in self._rivals if rival() is candidate)
            if turns < (_TURNS_IF_LEADER_IS_GONE if leader is None else _TURNS_IF_LEADER_IS_IDLE):
                others = [entry for entry in self._rivals if entry[0]() is not None]
                self._rivals = [entry for entry in others if entry[0]() is not candidate]
                self._rivals.append((weakref.ref(candidate), turns))
                return False
        self.choose(candidate)
        return True


@contextlib.contextmanager
def around_optimizers(
    before: Callable[[Optimizer], None], after: Callable[[Optimizer], None] | None = None
) -> Iterator[None]:
    """For each step of an optimizer that the job itself has asked for."""

    def hook(listener: Callable[[Optimizer], None] | None) -> Any:
        def tell(optimizer: Optimizer, *_: object) -> None:
            if listener and not _is_inner_step():
                listener(optimizer)

        return torch.compiler.disable(tell)

    with register_optimizer_step_pre_hook(hook(before)), register_optimizer_step_post_hook(hook(after)):
        yield


def _is_inner_step() -> bool:
    """One optimizer's step may call another, as `super().step()` does. Each runs the hooks."""
    return sum(frame.f_code is _OPTIMIZER_STEP for frame, _ in traceback.walk_stack(sys._getframe())) > 1


class Steps:
    """A step ends when the leading optimizer steps. With none, each call of the model is a step."""

    def __init__(self, go_to: Callable[[int], None]) -> None:
        self.counts_calls = True
        self.has_begun = False
        """Whether the job has shown a model or an optimizer."""
        self._go_to = go_to
        self._number = self._by_hand = 0
        self._optimizers, self._models = _Leader(), _Leader()
        self._is_end_due = False
        self._optimised_earlier: set[int] | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        hook = register_optimizer_step_post_hook(torch.compiler.disable(self._after_optimizer_step))
        with hook, wrapped(Optimizer, "__init__", self._make_optimizer):
            yield

    def end_by_hand(self) -> None:
        self._by_hand += 1
        self.counts_calls = False
        self._advance_to(self._by_hand)

    def _advance_to(self, number: int) -> None:
        self._number, self.has_begun = number, True
        self._go_to(number)

    def _count_updates(self) -> None:
        """Calls that were taken for steps do not shift the numbers of the optimizer's."""
        if self.counts_calls:
            self.counts_calls = False
            self._advance_to(0)

    def _make_optimizer(self, initialise: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        initialise(*args, **kwargs)
        self._count_updates()

    def _after_optimizer_step(self, optimizer: Optimizer, *_: object) -> None:
        if not self._by_hand and not _is_inner_step():
            self._count_updates()
            if self._optimizers.leads(optimizer):
                self._advance_to(self._number + 1)

    def before_outermost_call(self, module: Module) -> None:
        """A call's step lasts until the next begins, so it takes in a backward pass or a token's choice."""
        if not any(True for _ in module.parameters()):
            return  # A loss or a transform.
        leader = self._models.current and self._models.current()
        if module is not leader and self._has_optimizer(module):
            self._count_updates()
            return
        self._advance_to(self._number + self._is_end_due)
        if leader is not None and module is not leader and any(part is leader for part in module.modules()):
            self._models.choose(module)
        self._is_end_due = not _encodes_a_prompt(module) and self._models.leads(module)

    def _has_optimizer(self, module: Module) -> bool:
        """One that was made before the run began."""
        if self._optimised_earlier is None:
            kinds = [Optimizer]
            for kind in kinds:
                kinds += kind.__subclasses__()
            # An object refers to its class. type() rather than isinstance(), which would wake lazy proxies.
            found = [item for item in gc.get_referrers(*kinds) if issubclass(type(item), Optimizer)]
            groups = [group for item in found for group in vars(item).get("param_groups", ())]
            self._optimised_earlier = {id(parameter) for group in groups for parameter in group["params"]}
        return any(id(parameter) in self._optimised_earlier for parameter in module.parameters())


def _encodes_a_prompt(module: Module) -> bool:
    """The `generate` of an encoder-decoder model first calls the encoder, which makes no token."""
    if hasattr(module, "generate"):
        return False
    frames = (
        frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == "generate"
    )
    configs = (getattr(frame.f_locals.get("self"), "config", None) for frame in frames)
    return any(getattr(config, "is_encoder_decoder", False) for config in configs)
