"""Timing optimizers, and the closures that they call."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._format import CLOSURE, OPTIMIZER
from .._record.job import Job
from .evaluation import Evaluation
from .groups import CLOSURES, UPDATES
from .intercept import Args, Keywords, Observed, timed
from .leader import Leader
from .steps import Steps

_CLOSURE = timed(CLOSURE, CLOSURES)


class _Closure(Observed):
    """Lightning and LBFGS go forward and backward in one. That is not the optimizer's time."""

    __call__ = Observed.call

    def __getattr__(self, name: str) -> Any:
        return getattr(self.function, name)


def parameters_of(optimizer: torch.optim.Optimizer) -> Iterator[torch.Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


class Updates:
    def __init__(
        self, steps: Steps, evaluation: Evaluation, job: Job, stepped: Callable[[Any, bool], object]
    ) -> None:
        """`stepped` gets each optimizer that has stepped, and whether that was its first time."""
        self.probe = timed(OPTIMIZER, UPDATES, before=self._before, after=self._after)
        self._steps = steps
        self._evaluation = evaluation
        self._job = job
        self._stepped = stepped
        self._leader = Leader()
        self._known: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def _before(self, args: Args, keywords: Keywords) -> None:
        steps = self._steps
        if steps.by_calls or not steps.begun:
            steps.count_updates()
            if not steps.begun:
                steps.begin()
        if keywords and callable(keywords.get("closure")):
            keywords["closure"] = _Closure(keywords["closure"], _CLOSURE)
        elif len(args) > 1 and callable(args[1]) and _takes_a_closure(args[0]):
            args[1] = _Closure(args[1], _CLOSURE)

    def _after(self, args: Args, _result: object) -> None:
        optimizer, leader = args[0], self._leader
        if self._evaluation.pending:  # As when the gradients come from torch.autograd.grad.
            self._evaluation.training(backward=True)
        if optimizer is leader.current() and not leader.others:
            self._steps.end()
            self._stepped(optimizer, False)
            return
        if leader.leads(optimizer):
            self._steps.end()
        first = id(optimizer) not in self._known
        self._known[id(optimizer)] = optimizer
        if first:
            self._evaluation.has_trained = True
            self._job.device = next((each.device.type for each in parameters_of(optimizer)), None)
        self._stepped(optimizer, first)


def _takes_a_closure(optimizer: Any) -> bool:
    step = type(optimizer).step
    while hasattr(step, "__wrapped__"):
        step = step.__wrapped__
    code = getattr(step, "__code__", None)
    return code is not None and code.co_varnames[1:2] in (("closure",), ("args",))
