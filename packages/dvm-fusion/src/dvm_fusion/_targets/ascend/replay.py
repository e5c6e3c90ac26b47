"""`mode="reduce-overhead"`: a plan's launches are captured once, and then replayed as one."""

import operator
import os
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._ir.plan import Call, DeviceLaunch, Plan
from ..._ir.reference import memory_of
from ..._torch import OpOverload, named_arguments, storage_identity, tree_leaves, tree_map
from . import runtime

_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def why_not_captured(plan: Plan) -> str:
    if os.environ.get("TASK_QUEUE_ENABLE") == "2":
        return "torch_npu captures nothing under TASK_QUEUE_ENABLE=2"
    if plan.bindings:
        return "it has dynamic shapes, for which DVM compiles at each launch. Compile with dynamic=False"
    if any(value.layout for value in plan.values):
        return "it has tensors on the CPU"
    for step in plan.steps:
        if isinstance(step, DeviceLaunch) or (isinstance(step, Call) and step.target is operator.getitem):
            continue
        target = getattr(step, "target", None)
        if not isinstance(target, OpOverload) or _NEEDS_VALUES & set(target.tags):
            return f"it calls {getattr(target, '__name__', target)}, which may wait for the device"
        if target.namespace == "npu" and "fusion_attention" in target.__name__:
            assert isinstance(step, Call)
            if "_v3" not in target.__name__:
                return "torch_npu cannot capture this chip's attention"
            # Its seed would be on the device, where a backward that is not captured cannot read it.
            if named_arguments(target, step.args, step.kwargs)["keep_prob"] < 1:
                return "it has attention with dropout"
    return ""


def _over(memory: torch.Tensor, like: torch.Tensor, offset: Any) -> torch.Tensor:
    return like.new_empty(0).set_(memory.untyped_storage(), offset, like.shape, like.stride())


class _Capture:
    def __init__(
        self, run: Callable[..., Any], inputs: Sequence[torch.Tensor], moving: set[int], device: torch.device
    ) -> None:
        """The `moving` inputs are copied into place for each replay. The others are read where they are."""
        with torch.inference_mode(False), torch.no_grad():  # so that an update is counted
            spans = {at: memory_of(inputs[at]).clone() for at in moving}
            self._copies = {
                at: span.as_strided(inputs[at].shape, inputs[at].stride()) for at, span in spans.items()
            }
        given = [self._copies.get(at, x) for at, x in enumerate(inputs)]
        self._inputs = {storage_identity(x): (at, x.storage_offset()) for at, x in enumerate(given)}
        npu = runtime.npu()
        self._graph, stream = npu.NPUGraph(), runtime.capture_stream(device)
        own = npu.current_stream()
        try:
            with npu.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                self._outputs = run(*given)
        finally:
            npu.set_stream(own)  # torch_npu does not go back to it if the capture fails to begin or to end
        if any(torch.is_tensor(x) and x.numel() and x.device != device for x in tree_leaves(self._outputs)):
            raise RuntimeError("a result is not on the device, where no replay would compute it again")
        self._updated = [at for at, copy in self._copies.items() if copy._version]
        self._held = given  # a storage's identity is its own only while it lives

    def __call__(self, inputs: Sequence[torch.Tensor]) -> Any:
        for at, copy in self._copies.items():
            memory_of(copy).copy_(memory_of(inputs[at]))
        self._graph.replay()
        for at in self._updated:
            inputs[at].copy_(self._copies[at])
        clones: dict[int, torch.Tensor] = {}

        def own(output: Any) -> Any:
            """The next replay overwrites the captured results, so the caller gets copies that alias alike."""
            if not isinstance(output, torch.Tensor):
                return output
            if not output.numel():
                return torch.empty_like(output)
            if (storage := storage_identity(output)) in self._inputs:
                at, offset = self._inputs[storage]
                return _over(
                    inputs[at], output, output.storage_offset() - offset + inputs[at].storage_offset()
                )
            if not runtime.is_plain(output):
                return output.clone()
            if storage not in clones:
                clones[storage] = output.new_empty(0).set_(output.untyped_storage()).clone()
            return _over(clones[storage], output, output.storage_offset())

        return tree_map(own, self._outputs)


class Replaying:
    """Stands in for a plan's runner. The first call builds the kernels, and the second captures them."""

    def __init__(self, runner: Any, plan: Plan) -> None:
        self._runner, self._is_refused = runner, False
        self._devices = {
            torch.device(s.graph.device) for s in plan.all_steps() if isinstance(s, DeviceLaunch)
        }
        self._lock = threading.Lock()
        self._capture: _Capture | None = None
        self._addresses: list[int] | None = None
        self._moving: set[int] = set()
        if reason := why_not_captured(plan) or "it uses several devices" * (len(self._devices) > 1):
            self._refuse(reason)

    def _refuse(self, reason: str) -> None:
        self._is_refused = True
        warnings.warn(f"this graph runs without torch.npu.graph, since {reason}", stacklevel=1)

    def run(self, *inputs: Any) -> Any:
        if self._is_refused or runtime.npu().is_current_stream_capturing():
            return self._runner.run(*inputs)
        (device,) = self._devices
        # Attention's backward gets its seed on the CPU from a forward that was not captured.
        if not all(torch.is_tensor(x) and x.device == device for x in inputs):
            return self._runner.run(*inputs)
        with self._lock, torch.no_grad(), runtime.npu().device(device):
            capture = self._capture_for(inputs, device)
            return capture(inputs) if capture else self._runner.run(*inputs)

    def _capture_for(self, inputs: Sequence[torch.Tensor], device: torch.device) -> _Capture | None:
        before, self._addresses = self._addresses, [x.data_ptr() for x in inputs]
        if before is None:
            return None
        moved = {at for at, address in enumerate(self._addresses) if address != before[at]}
        if not all(runtime.is_plain(inputs[at]) for at in moved | self._moving):
            self._capture = None
        elif self._capture is None or not moved <= self._moving:
            self._capture, self._moving = None, self._moving | moved
            try:
                self._capture = _Capture(self._runner.run, inputs, self._moving, device)
            except RuntimeError as error:  # a capture only records, so the call can still be made without one
                self._refuse(f"the capture failed: {error}")
        return self._capture

    def __call__(self, inputs: list[Any]) -> Any:
        given = inputs[:]
        inputs.clear()
        return self.run(*given)
