"""Timing optimizers, and the closures that they call."""

import weakref
from typing import Any

from .._format import CLOSURE, OPTIMIZER
from .._record.job import Job
from .._record.recorder import ThreadState, local, recorder
from .evaluation import Evaluation
from .groups import CLOSURES, UPDATES
from .intercept import Args, Keywords, Observed, timed
from .leader import Leader
from .models import Models, parameters_of
from .steps import Steps

_CLOSURE = timed(CLOSURE, CLOSURES)


class _Closure(Observed):
    """Lightning and LBFGS go forward and backward in one. That is not the optimizer's time."""

    __call__ = Observed.call

    def __getattr__(self, name: str) -> Any:
        return getattr(self.function, name)


class Updates:
    def __init__(self, steps: Steps, evaluation: Evaluation, models: Models, job: Job) -> None:
        self.probe = timed(OPTIMIZER, UPDATES, before=self._before, after=self._after)
        self._steps = steps
        self._evaluation = evaluation
        self._models = models
        self._job = job
        self._leader = Leader()
        # Not a WeakValueDictionary, whose callback would swallow the exception of a signal handler.
        self._known: dict[int, weakref.ref[Any]] = {}
        self._thread: ThreadState | None = None

    def _before(self, args: list[Any], keywords: Keywords) -> None:
        steps = self._steps
        if steps.by_calls:
            steps.count_updates()
        if not steps.begun:
            steps.begin()
        if callable(keywords.get("closure")):
            keywords["closure"] = _Closure(keywords["closure"], _CLOSURE)
        elif len(args) > 1 and callable(args[1]) and _takes_a_closure(args[0]):
            args[1] = _Closure(args[1], _CLOSURE)

    def _after(self, args: Args, _result: object) -> None:
        optimizer, leader, thread = args[0], self._leader, local.thread
        if recorder.routine is thread and optimizer is leader.current() and not leader.others:
            self._steps.end(thread)
            return
        if self._evaluation.pending:  # As when the gradients come from torch.autograd.grad.
            self._evaluation.training(backward=True)
        known = self._known.get(id(optimizer))
        first = known is None or known() is not optimizer
        if first:
            self._known = {key: each for key, each in self._known.items() if each() is not None}
            self._known[id(optimizer)] = weakref.ref(optimizer)
        if not self._evaluation.has_trained:
            self._evaluation.has_trained = True
            self._job.device = next((each.device.type for each in parameters_of(optimizer)), None)
        settled = self._models.optimizer_returned(optimizer, first)
        if leader.leads(optimizer):
            self.probe.routine = id(optimizer)
            self._steps.end(thread if settled and thread is self._thread else None)
            self._thread = thread


def _takes_a_closure(optimizer: Any) -> bool:
    step = type(optimizer).step
    while hasattr(step, "__wrapped__"):
        step = step.__wrapped__
    code = getattr(step, "__code__", None)
    return code is not None and code.co_varnames[1:2] in (("closure",), ("args",))
