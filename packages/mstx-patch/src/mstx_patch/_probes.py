"""What happens around each kind of intercepted call."""

import sys
import types
from collections.abc import Callable, Iterator
from threading import get_native_id
from time import perf_counter_ns as now
from typing import Any

import torch

from ._dynamo import never_compiled, transparent
from ._faults import contained
from ._format import (
    BACKWARD,
    COLLECTIVE,
    DATALOADER,
    DEFAULT_DOMAIN,
    FORWARD,
    GC,
    GC_HEAD,
    GRADIENT_SYNC,
    OPTIMIZER,
    PHASE,
    event_head,
)
from ._intercept import Args, Observed, Patches, Probe
from ._recorder import Label, Span, local, recorder
from ._sinks import DeviceWait, Started
from ._steps import Steps

# Of the calls in one group, only the outermost is a range.
LOADING, CHECKPOINTS, COLLECTIVES, FORWARDS, BACKWARDS, UPDATES = (1 << bit for bit in range(6))

_GRADIENT_SYNC_HEAD = event_head("X", GRADIENT_SYNC, COLLECTIVE)


class Timed(Probe):
    def __init__(self, name: str, group: int, hides: int = 0, category: str = PHASE) -> None:
        super().__init__(group, hides)
        self._span = Span.of(Label(name, DEFAULT_DOMAIN, category))

    def enter(self, args: Args) -> None:
        self._span.__enter__()

    def exit(self) -> None:
        self._span.__exit__(None, None, None)


class Before(Probe):
    def __init__(self, action: Callable[[], object]) -> None:
        super().__init__()
        self._action = action

    def enter(self, args: Args) -> None:
        self._action()


class After(Probe):
    def __init__(self, action: Callable[[Args, Any], object]) -> None:
        super().__init__()
        self._action = action

    def returned(self, args: Args, result: Any) -> Any:
        self._action(args, result)
        return result


class Fetch(Timed):
    def __init__(self, steps: Steps) -> None:
        # A dataset that reads its samples with torch.load is not loading checkpoints.
        super().__init__(DATALOADER, LOADING, hides=CHECKPOINTS)
        self._steps = steps

    def enter(self, args: Args) -> None:
        self._steps.work_began()
        self._steps.cadence.fetched()
        super().enter(args)


class StartLoader(Fetch):
    """Times `iter(loader)`, and sees to it that whatever iterator it gives is timed too."""

    def __init__(self, steps: Steps, patches: Patches, fetch: Fetch) -> None:
        super().__init__(steps)
        self._patches = patches
        self._fetch = fetch

    def returned(self, args: Args, result: Any) -> Any:
        kind = type(result)
        if isinstance(getattr(kind, "__next__", None), types.FunctionType):
            # torch's own are observed already. torch_npu wraps them anew for every epoch.
            if kind.__module__ != torch.utils.data.DataLoader.__module__:
                self._patches.observe(kind, "__next__", self._fetch)
        elif kind.__module__ in ("builtins", "itertools") and isinstance(result, Iterator):
            return _batches(result, Observed(next, self._fetch))
        return result


@transparent
def _batches(iterator: Iterator[Any], timed_next: Observed) -> Iterator[Any]:
    try:
        while True:
            yield timed_next(iterator)
    except StopIteration:
        return
    finally:
        if isinstance(iterator, types.GeneratorType):
            iterator.close()


class Forward(Timed):
    def __init__(self, steps: Steps) -> None:
        super().__init__(FORWARD, FORWARDS)
        self._steps = steps

    def enter(self, args: Args) -> None:
        self._steps.work_began()
        super().enter(args)


class Backward(Timed):
    def __init__(self, steps: Steps) -> None:
        super().__init__(BACKWARD, BACKWARDS)
        self._steps = steps
        self._syncs: dict[int, _GradientSync] = {}
        self.distributed = False

    def enter(self, args: Args) -> None:
        # Reentrant checkpointing goes backward within backward, on a device's thread rather than ours.
        if torch._C._current_graph_task_id() != -1:
            return
        self._steps.work_began()
        self._steps.cadence.computed_gradients()
        super().enter(args)
        if self.distributed and recorder.on and args and (node := _hookable_root(args[0])):
            self._syncs[local.thread.tid] = _GradientSync(node)

    def exit(self) -> None:
        if self._syncs and (sync := self._syncs.pop(local.thread.tid, None)):
            sync.finish()
        super().exit()


def _hookable_root(outputs: Any) -> Any:
    # Compiled autograd would trace a hook into its graph.
    if getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False):
        return None
    output = outputs[0] if isinstance(outputs, list | tuple) and outputs else outputs
    return output.grad_fn if isinstance(output, torch.Tensor) else None


class _GradientSync:
    """The end of a backward pass, when the gradients are computed and DDP or FSDP waits for other ranks.

    DDP reduces in C++, out of sight. But it waits in a callback that the engine runs after the last node,
    and callbacks run in the order queued: one that is queued at the first node marks the start of the wait.
    """

    def __init__(self, root: Any) -> None:
        self._computed_at: int | None = None
        self._hook = root.register_prehook(self._queue)

    @never_compiled
    def _queue(self, _gradients: object) -> None:
        with contained("time the gradient sync"):
            torch.autograd.Variable._execution_engine.queue_callback(self._computed)

    @never_compiled
    def _computed(self) -> None:
        _wait_for_device()
        self._computed_at = now()

    def finish(self) -> None:
        self._hook.remove()
        if self._computed_at is not None:
            _wait_for_device()
            recorder.emit(_GRADIENT_SYNC_HEAD, local.thread.tid, self._computed_at, now() - self._computed_at)


def _wait_for_device() -> None:
    for sink in recorder.sinks.attached:
        if isinstance(sink, DeviceWait):
            with contained("wait for the device"):
                sink.wait()


class Update(Timed):
    def __init__(self, steps: Steps, then: Callable[[Any], object]) -> None:
        super().__init__(OPTIMIZER, UPDATES)
        self._steps = steps
        self._then = then

    def enter(self, args: Args) -> None:
        self._steps.work_began()
        super().enter(args)

    def returned(self, args: Args, result: Any) -> Any:
        self._steps.optimizer_returned(args[0])
        self._then(args[0])
        return result


class GarbageCollection:
    """For `gc.callbacks`. Collections never overlap, so one start time serves all threads."""

    def __init__(self) -> None:
        self._start: int | None = None
        self._started: Started = []

    @never_compiled
    def __call__(self, event: str, details: dict[str, int]) -> None:
        if event == "start":
            # Young collections are too many and too brief for the other tools' timelines.
            if recorder.on and details["generation"] == 2:
                self._started = recorder.sinks.start(GC, None, DEFAULT_DOMAIN, without=DeviceWait)
            self._start = now() if recorder.on else None
        elif self._start is not None:
            start, started, self._start, self._started = self._start, self._started, None, []
            recorder.sinks.end(started, DEFAULT_DOMAIN)
            # Not from `local`: a collection may interrupt the making of a thread's state.
            recorder.emit(GC_HEAD, get_native_id(), start, now() - start)
