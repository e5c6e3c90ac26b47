"""Telling evaluation from training in a loop that does not say which is which.

Evaluation is a stretch of batches and model calls that no backward pass follows. A single call without
gradients may just as well be a teacher's or a GAN's, so it can take a few to be sure, and the range is
written once the stretch has ended.
"""

import weakref
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter_ns as now

import torch

from .._format import DEFAULT_DOMAIN, EVALUATION, FORWARD, PHASE
from .._record.dynamo import never_compiled
from .._record.memory import memory
from .._record.recorder import Label, local, recorder
from .._record.span import Span

# Calls of one model, with no backward pass between, that training would not make.
CALLS_TO_BE_SURE = 3
# Of a new loader: starting it, a batch, and asking for another.
READS_TO_BE_SURE = 3
TRAINING_DATASETS_KEPT = 64
MAX_CALLS_IN_DOUBT = 256

_EVALUATION = Label(EVALUATION, DEFAULT_DOMAIN, PHASE)
_FORWARD = Label(FORWARD, DEFAULT_DOMAIN, PHASE)


class _Part:
    """A batch or a call that may belong to an evaluation. It wraps the span that it has anyway."""

    def __init__(self, span: Span, ended: Callable[[int, int], object]) -> None:
        self._span, self._ended, self._start = span, ended, now()

    @never_compiled
    def __enter__(self) -> None:
        self._span.__enter__()

    @never_compiled
    def __exit__(self, *_: object) -> None:
        self._span.__exit__(None, None, None)
        self._ended(self._start, now())


def _identity(dataset: object) -> object:
    """Equal only for the same dataset, which it neither keeps alive nor compares. A new one may get the id
    of one that is gone, but not its weak reference."""
    try:
        return _Identity(id(reference := weakref.ref(dataset)), reference)
    except TypeError:  # A list, say.
        return id(dataset)


@dataclass(frozen=True)
class _Identity:
    key: int
    reference: object = field(compare=False)


class Evaluation:
    def __init__(self, confirmed: Callable[[], object]) -> None:
        self._confirmed = confirmed
        # Whether an evaluation may be under way. Only then must training's passes call `training`.
        self.pending = True
        self.has_trained = False
        self._thread = local.thread
        self._training_datasets: deque[object] = deque(maxlen=TRAINING_DATASETS_KEPT)
        # Models are known by their ids.
        self._train_in_eval_mode: set[int] = set()
        self._new_datasets: deque[object] = deque(maxlen=TRAINING_DATASETS_KEPT)
        self._hinted = False
        self._reset()

    def _reset(self) -> None:
        self._start: int | None = None
        self._end = 0
        self._sure = False
        self._dataset: object = None
        self._reads = 0
        self._calls: Counter[int] = Counter()
        self._calls_in_doubt: list[tuple[int, int]] = []
        self._last_call_with_gradients: int | None = None

    def eval_called(self) -> None:
        self.pending = self._hinted = True
        recorder.routine = None

    def reading(self, source: object, span: Span, *, starting: bool) -> Span | _Part:
        if local.thread is not self._thread:
            return span
        dataset = _identity(source)
        if dataset in self._training_datasets:
            if starting or self._dataset is not None:
                self.finish()
            return span
        if starting or dataset != self._dataset:
            if not self._sure or starting:
                self.finish()
            self._dataset = dataset
            self._new_datasets.append(dataset)
        self._open()
        self._reads += 1
        hinted = self._hinted or not torch.is_grad_enabled()
        if self.has_trained and hinted and self._reads >= READS_TO_BE_SURE:
            self._confirm()
        return _Part(span, self._part_ended)

    def calling(self, model: torch.nn.Module, usual: Span, forward: Span, *, trained: bool) -> Span | _Part:
        """A call that lacks gradients or is in eval mode. In evaluation it gets `forward` for a span."""
        key, gradients = id(model), torch.is_grad_enabled()
        eval_mode = not model.training and key not in self._train_in_eval_mode
        if local.thread is not self._thread or (gradients and not eval_mode and self._dataset is None):
            return usual
        if trained or not self.has_trained:
            self._open()
            self._calls[key] += not gradients or eval_mode
            self._last_call_with_gradients = key if gradients else None
            if self._calls[key] >= CALLS_TO_BE_SURE or (trained and eval_mode and not gradients):
                self._confirm()
        self._hinted |= self._dataset is not None and not gradients
        if self._start is None:
            return usual
        if self._sure or usual is forward:
            return _Part(forward, self._part_ended)
        return _Part(usual, self._call_ended)

    def training(self, *, backward: bool) -> None:
        """A call in training mode with gradients, a backward pass, or an update."""
        if backward:
            self._thread = local.thread
            if self._last_call_with_gradients is not None:
                self._train_in_eval_mode.add(self._last_call_with_gradients)
        elif local.thread is not self._thread:
            return
        self.finish()
        if backward:
            self._training_datasets.extend(self._new_datasets)
            self._new_datasets.clear()
            self.pending = self._hinted = False

    def under_way(self) -> bool:
        return self._sure

    def finish(self) -> None:
        if self._sure and self._start is not None and self._end > self._start and recorder.on:
            # Not nested: it may cut across the user's own ranges.
            recorder.emit_pair(_EVALUATION, self._thread.track, self._start, self._end)
        if self._sure:
            self._new_datasets.clear()
            self._hinted = False
        self._reset()

    def forget_parent(self) -> None:
        self._thread = local.thread
        self._reset()

    def _open(self) -> None:
        self.pending, recorder.routine = True, None
        if self._start is None and recorder.on:
            self._start = now()

    def _confirm(self) -> None:
        if not self._sure:
            self._sure = True
            self._confirmed()
            memory.look_closely()
            for start, end in self._calls_in_doubt if recorder.on else ():
                recorder.emit(_FORWARD.head, self._thread.track, start, end - start)

    def _part_ended(self, _start: int, end: int) -> None:
        self._end = end

    def _call_ended(self, start: int, end: int) -> None:
        self._end = end
        if len(self._calls_in_doubt) < MAX_CALLS_IN_DOUBT:
            self._calls_in_doubt.append((start, end))
