"""Timing the backward pass, and the wait for other ranks at its end."""

import sys
from time import perf_counter_ns as now
from typing import Any

import torch

from .._faults import contained
from .._format import BACKWARD, COLLECTIVE, GRADIENT_SYNC, event_head
from .._record.dynamo import never_compiled
from .._record.recorder import ThreadState, local, recorder
from .._record.sinks import DeviceWait
from .evaluation import Evaluation
from .groups import BACKWARDS, FORWARDS
from .intercept import Args, Keywords, timed
from .steps import Steps

_GRADIENT_SYNC_HEAD = event_head("X", GRADIENT_SYNC, COLLECTIVE)


class Backward:
    def __init__(self, steps: Steps, evaluation: Evaluation) -> None:
        # Activation checkpointing calls modules again.
        self.probe = timed(BACKWARD, BACKWARDS, hides=FORWARDS, before=self._before, cleanup=self._cleanup)
        self.set_distributed(False)
        self._steps = steps
        self._evaluation = evaluation
        self._running: dict[ThreadState, _GradientSync] = {}

    def set_distributed(self, distributed: bool) -> None:
        self._distributed, self.probe.routine = distributed, not distributed

    def _before(self, args: Args, _: Keywords) -> bool:
        # Reentrant checkpointing goes backward within backward, on a device's thread rather than ours.
        if torch._C._current_graph_task_id() != -1:
            return False
        if not self._steps.begun:
            self._steps.begin()
        if self._evaluation.pending:
            self._evaluation.training(backward=True)
        roots = _hookable_roots(args[0]) if args else []
        self._steps.inspector.nodes.backward_begins(roots)
        if self._distributed and recorder.on and roots:
            self._running[local.thread] = _GradientSync(roots[0])
        return True

    def _cleanup(self) -> None:
        if sync := self._running.pop(local.thread, None):
            sync.finish()
        if torch._C._current_graph_task_id() == -1:
            self._steps.inspector.nodes.backward_ended()


def _hookable_roots(outputs: Any) -> list[Any]:
    # Compiled autograd would trace a hook into its graph.
    if getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False):
        return []
    outputs = outputs if isinstance(outputs, list | tuple) else [outputs]
    return [root for each in outputs if isinstance(each, torch.Tensor) and (root := each.grad_fn) is not None]


class _GradientSync:
    """The end of a backward pass, when the gradients are computed and DDP or FSDP waits for other ranks.

    DDP reduces in C++, out of sight. But it waits in a callback that the engine runs after the last node,
    and callbacks run in the order queued: one that is queued at the first node marks the start of the wait.
    """

    def __init__(self, root: Any) -> None:
        self._thread = local.thread
        self._hook = root.register_prehook(self._queue)

    @never_compiled
    def _queue(self, _gradients: object) -> None:
        with contained("time the gradient sync"):
            torch.autograd.Variable._execution_engine.queue_callback(self._computed)

    @never_compiled
    def _computed(self) -> None:
        _wait_for_device()
        self._thread.syncing_since = now()

    def finish(self) -> None:
        since, self._thread.syncing_since = self._thread.syncing_since, None
        self._hook.remove()
        if since is not None:
            _wait_for_device()
            recorder.emit(_GRADIENT_SYNC_HEAD, self._thread.track, since, now() - since)


def _wait_for_device() -> None:
    for sink in recorder.sinks.attached:
        if isinstance(sink, DeviceWait):
            with contained("wait for the device"):
                sink.wait()
