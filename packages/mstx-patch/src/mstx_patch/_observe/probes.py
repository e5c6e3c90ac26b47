"""What happens around each kind of intercepted call."""

import dataclasses
import sys
import types
from collections.abc import Callable, Iterator
from time import perf_counter_ns as now
from typing import Any

import torch

from .._faults import contained
from .._format import BACKWARD, COLLECTIVE, DATALOADER, DEFAULT_DOMAIN, GRADIENT_SYNC, PHASE, event_head
from .._record.dynamo import never_compiled, transparent
from .._record.recorder import Label, ThreadState, local, recorder
from .._record.sinks import DeviceWait
from .._record.span import span_of
from .intercept import Args, Observed, Patches, Probe
from .steps import Steps

# Of the calls in one group, only the outermost is a range.
LOADING, CHECKPOINTS, COLLECTIVES, FORWARDS, BACKWARDS, UPDATES = (1 << bit for bit in range(6))

_GRADIENT_SYNC_HEAD = event_head("X", GRADIENT_SYNC, COLLECTIVE)


def timed(name: str, group: int, category: str = PHASE, **more: Any) -> Probe:
    return Probe(span_of(Label(name, DEFAULT_DOMAIN, category)), group, **more)


class Loading:
    def __init__(self, steps: Steps, patches: Patches) -> None:
        self._patches = patches
        # A dataset that reads its samples with torch.load is not loading checkpoints.
        self.fetch = timed(DATALOADER, LOADING, hides=CHECKPOINTS, before=steps.fetching)
        self.start = dataclasses.replace(self.fetch, after=self._time_iterator)

    def _time_iterator(self, _args: Args, iterator: Any) -> Iterator[Any] | None:
        """See to it that whatever a loader's `__iter__` gives is timed too."""
        kind = type(iterator)
        if isinstance(getattr(kind, "__next__", None), types.FunctionType):
            # torch's own are observed already. torch_npu wraps them anew for every epoch.
            if kind.__module__ != torch.utils.data.DataLoader.__module__:
                self._patches.observe(kind, "__next__", self.fetch)
        elif kind.__module__ in ("builtins", "itertools") and isinstance(iterator, Iterator):
            return _batches(iterator, Observed(next, self.fetch).call)
        return None


@transparent
def _batches(iterator: Iterator[Any], timed_next: Callable[..., Any]) -> Iterator[Any]:
    try:
        while True:
            yield timed_next(iterator)
    except StopIteration:
        return
    finally:
        if isinstance(iterator, types.GeneratorType):
            iterator.close()


class Backward:
    def __init__(self, steps: Steps) -> None:
        self.probe = timed(BACKWARD, BACKWARDS, before=self._before, cleanup=self._cleanup)
        self.distributed = False
        self._steps = steps
        self._running: dict[ThreadState, _GradientSync | None] = {}

    def _before(self, args: Args) -> bool:
        # Reentrant checkpointing goes backward within backward, on a device's thread rather than ours.
        if self._running and torch._C._current_graph_task_id() != -1:
            return False
        self._steps.going_backward()
        root = _hookable_root(args[0]) if self.distributed and recorder.on and args else None
        self._running[local.thread] = None if root is None else _GradientSync(root)
        return True

    def _cleanup(self) -> None:
        if sync := self._running.pop(local.thread, None):
            sync.finish()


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
            recorder.emit(
                _GRADIENT_SYNC_HEAD, local.thread.track, self._computed_at, now() - self._computed_at
            )


def _wait_for_device() -> None:
    for sink in recorder.sinks.attached:
        if isinstance(sink, DeviceWait):
            with contained("wait for the device"):
                sink.wait()
