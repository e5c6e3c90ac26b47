"""Timing data loaders, each under its dataset's name."""

import functools
import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, Subset

from .._format import DATALOADER, DEFAULT_DOMAIN, PHASE
from .._record.dynamo import transparent
from .._record.recorder import Label, local
from .._record.span import Span, span_of
from .evaluation import Evaluation
from .groups import CHECKPOINTS, EVALUATIONS, FORWARDS, LOADING
from .intercept import Args, Block, Keywords, Observed, Patches, Probe
from .steps import Steps


def _probe(before: Callable[[Args, Keywords], Block], **more: Any) -> Probe:
    # A dataset that calls torch.load is not loading checkpoints, and its transforms are not the model.
    return Probe(_span(None), LOADING, hides=CHECKPOINTS | FORWARDS, before=before, **more)


@functools.lru_cache(maxsize=64)
def _span(dataset: str | None, new_workers: int | None = None) -> Span:
    """Only the range that starts an epoch has `new_workers`."""
    args = {
        name: value
        for name, value in (("dataset", dataset), ("new_workers", new_workers))
        if value is not None
    }
    return span_of(Label(DATALOADER, DEFAULT_DOMAIN, PHASE, args))


class Loading:
    def __init__(
        self, steps: Steps, evaluation: Evaluation, patches: Patches, starting: Callable[[], object]
    ) -> None:
        self._on_start = starting
        self._steps = steps
        self._evaluation = evaluation
        self._patches = patches
        self.fetch = _probe(self._fetching)
        self.start = _probe(self._starting, after=self._time_iterator)

    def _starting(self, args: Args, _: Keywords) -> Block:
        self.fetch.routine = False  # The new iterator may get the id of the last.
        self._on_start()
        loader = args[0]
        # A loader keeps its iterator if its workers are persistent.
        workers = getattr(loader, "num_workers", 0) if getattr(loader, "_iterator", None) is None else 0
        return self._reading(getattr(loader, "dataset", None), new_workers=workers)

    def _fetching(self, args: Args, _: Keywords) -> Block:
        block = self._reading(getattr(args[0], "_dataset", None))
        if isinstance(block, Span):  # This iterator feeds training, so its later batches need no checks.
            self.fetch.span, self.fetch.routine = block, id(args[0])
        return block

    def _reading(self, dataset: Any, new_workers: int | None = None) -> Block:
        if not self._steps.begun:
            self._steps.begin()
        whole = dataset
        while type(whole) is Subset:
            whole = whole.dataset
        span = _span(None if whole is None else type(whole).__name__, new_workers)
        if self._steps.by_calls or local.thread.inside & EVALUATIONS:
            return span
        return self._evaluation.reading(dataset, span, starting=new_workers is not None)

    def _time_iterator(self, args: Args, iterator: Any) -> Iterator[Any] | None:
        """See to it that whatever a loader's `__iter__` gives is timed too."""
        kind = type(iterator)
        if isinstance(getattr(kind, "__next__", None), types.FunctionType):
            # torch's own are observed already. torch_npu wraps them anew for every epoch.
            if kind.__module__ != DataLoader.__module__:
                self._patches.observe(kind, "__next__", self.fetch)
        elif kind.__module__ in ("builtins", "itertools") and isinstance(iterator, Iterator):
            dataset = getattr(args[0], "dataset", None)
            probe = _probe(lambda *_: self._reading(dataset))
            return _batches(iterator, Observed(next, probe).call)
        return None


@transparent
def _batches(iterator: Iterator[Any], timed_next: Callable[..., Any]) -> Iterator[Any]:
    # With no `try`, no code runs as it is freed, where Python would ignore a signal handler's exception.
    yield from map(timed_next, itertools.repeat(iterator))
