"""One thread's recording: which tensors its trace knows, and when that trace must run."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from ..._ir.sizes import span
from ..._torch import swap_memory
from .caches import Caches
from .calls import Effect, Spec
from .exposure import POINTED_AT, is_exposed
from .internals import DisableTorchFunction, below_everything, is_ordinary, storage_of
from .plans import replay
from .trace import MOST_CALLS, Entry, Memory, Trace
from .watched import PLAIN_CLASSES, RECORDERS, WatchedParameter, stop_watching

_MOST_HELD_BYTES = 256_000_000


class Unrecordable(Exception):
    """A call has an argument that a trace cannot hold. The message says which."""


class Report:
    """Hears what a recording does. This one keeps nothing."""

    wants_lines = False

    def flushed(self, reason: str) -> None:
        """The trace ran before the function had returned."""

    def ran_at_once(self, op: str, reason: str) -> None:
        """A call was not deferred."""


def _npu_stream() -> Any:
    npu = getattr(torch, "npu", None)
    return torch.accelerator.current_stream() if npu and npu.is_initialized() else None


def _over(storage: torch.UntypedStorage, spec: Spec) -> torch.Tensor:
    kind = spec.type
    return torch.empty(0, dtype=kind.dtype, device=kind.device).set_(storage, 0, kind.shape, kind.strides)


def _install(result: torch.Tensor, spec: Spec, storage: torch.UntypedStorage) -> None:
    """Gives a result's memory to the tensors that have stood for it."""
    kind, memory = spec.type, storage_of(result)
    if not kind.is_cpu:  # an NPU's storage also describes its format, which would not move with the memory
        _over(storage, spec).copy_(result)
        return
    is_as_inferred = (result.stride(), result.dtype, memory.nbytes()) == (
        kind.strides,
        kind.dtype,
        spec.nbytes,
    )
    if not is_as_inferred or not memory.resizable():
        memory = storage_of(torch.empty_strided(kind.shape, kind.strides, dtype=kind.dtype).copy_(result))
    swap_memory(storage, memory)


class Recorder:
    def __init__(self, caches: Caches, report: Report) -> None:
        self.caches, self.report = caches, report
        self.trace = Trace()
        # Held while the trace changes, because another thread may have to run it.
        self.lock = threading.RLock()
        self.notes_lines = report.wants_lines or bool(caches.plans.options.check)
        self._running: Trace | None = None
        # An NPU's calls are deferred only on the stream that was current when the function began.
        self._stream = _npu_stream()
        self.settings = (self._check_stream,) if self._stream else ()
        self._due = ""  # why each new trace must run after its first call, if it must
        self._hidden: dict[int, torch.UntypedStorage] = {}  # mapped weights, by `id`
        # What deferring has cost and could gain.
        self.calls = self.flushes = 0
        self.eager_seconds = 0.0

    def _check_stream(self) -> None:
        if torch.accelerator.current_stream() != self._stream:
            raise Unrecordable("it runs on another stream")

    @contextlib.contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        """The program may have had another stream wait for ours, before our calls were on it."""
        current = torch.accelerator.current_stream()
        with self._stream:
            yield
        if current != self._stream:
            current.wait_stream(self._stream)

    def meet(self, tensor: torch.Tensor) -> Entry:
        """Makes an input of a tensor, unless it is one of the trace's under another name, as `.data` is."""
        is_weight = PLAIN_CLASSES.get(type(tensor)) is torch.nn.Parameter
        weight: tuple[Entry, Memory, int, Any] | None = (
            self.caches.weights.get(id(tensor)) if is_weight else None
        )
        if not (weight and weight[0][0]() is tensor):
            weight = None
            if not is_ordinary(tensor):
                raise Unrecordable("it takes a tensor that is not dense, or not on the CPU or an NPU")
        trace, storage = self.trace, storage_of(tensor)
        if len(RECORDERS) > 1 and any(
            other is not self and other.will_write(storage) for other in RECORDERS.copy()
        ):
            raise Unrecordable("another thread computes one of its tensors")
        memory = trace.memory_of(storage)
        if not memory and (POINTED_AT or not storage.resizable()) and self._is_exposed(tensor, storage):
            trace.run_soon("an operand's memory is shared, as with NumPy, and may change unseen")
        layout = tensor.dtype, tensor.shape, tensor.stride(), "cpu" if tensor.is_cpu else str(tensor.device)
        # A model's weights come in the same order in each call, and then need no new objects. Those would
        # live long enough to set off full collections.
        if weight and not memory and weight[2:] == (len(trace.inputs), layout):
            tensor.__class__ = WatchedParameter
            trace.inputs.append(tensor)
            trace.entries[id(tensor)], trace.given[id(storage)] = weight[:2]
            return weight[0]
        spec = self.caches.spec(*layout)
        is_alias = memory and memory.spec is spec and spec.nbytes == storage.nbytes()
        if memory and memory.is_pending and not is_alias:
            raise Unrecordable("it takes a view that was not recorded")
        if is_weight:  # another thread may write it; the native core marks the plain tensors
            tensor.__class__ = WatchedParameter
        if memory and is_alias:
            return trace.add_alias(tensor, storage, memory)
        entry = trace.add_input(tensor, storage, spec, memory)
        if not is_weight:
            trace.held_bytes += spec.nbytes
            if trace.held_bytes > _MOST_HELD_BYTES:
                trace.run_soon(f"the trace keeps more than {_MOST_HELD_BYTES // 10**6} MB alive")
        elif not memory:
            self.caches.weights.keep(id(tensor), (entry, trace.given[id(storage)], ~entry[1], layout))
        return entry

    def _is_exposed(self, tensor: torch.Tensor, storage: torch.UntypedStorage) -> bool:
        if storage in POINTED_AT:
            return True
        # A weight is judged once in a call. After that, autograd's views of it would look like NumPy's.
        if storage.resizable() or self._hidden.get(id(storage)) is storage:
            return False
        if is_exposed(tensor, storage):
            return True
        self._hidden[id(storage)] = storage
        return False

    def stop_deferring(self, reason: str) -> None:
        """Runs the trace, and from then on each call by itself."""
        with self.lock:
            self._due = reason
            self.flush(reason)
            self.trace.run_soon(reason)

    def will_write(self, storage: torch.UntypedStorage) -> bool:
        """Other threads ask this without the lock, and so also while a trace runs."""
        memories = (trace.memory_of(storage) for trace in (self.trace, self._running) if trace)
        return any(memory and memory.is_pending for memory in memories)

    def settle(self, tensor: torch.Tensor, reason: str, *, writes: bool = True) -> None:
        """Runs the trace if the tensor's values wait for it, or are about to change under it."""
        with DisableTorchFunction(), self.lock:
            if type(tensor) not in PLAIN_CLASSES or not is_ordinary(tensor):  # it may wrap any tensor
                self.flush(reason)
            elif memory := self.trace.memory_of(storage_of(tensor)):
                if memory.is_pending or (writes and self.trace.reads(memory)):
                    self.flush(reason)
                elif writes:  # its sizes may change too
                    self.trace.forget(storage_of(tensor))

    def settle_others(self, tensors: Iterable[torch.Tensor], *, writes: bool) -> None:
        """Has the other threads' traces run where these tensors need it. Call it without the lock."""
        for other in RECORDERS.copy():
            for tensor in tensors if other is not self else ():
                other.settle(tensor, "another thread uses a tensor", writes=writes)

    def ran_eagerly(self) -> None:
        """Notes a call that is not deferred. Its tensors may have become inputs all the same."""
        trace = self.trace
        self.calls, trace.side_effects = self.calls + 2, trace.side_effects + 1
        if trace.held_bytes > _MOST_HELD_BYTES or len(trace.inputs) > MOST_CALLS:
            self.flush_as_due()

    def flush_as_due(self) -> None:
        self.flush(self.trace.due)

    def flush(self, reason: str = "") -> None:
        """Runs the trace, and starts a new one. There is no reason at the function's end."""
        with self.lock:
            if not (trace := self.trace).inputs and not trace.calls:
                return
            self._running, self.trace = trace, Trace()
            if self._due:
                self.trace.run_soon(self._due)
            try:
                if any(call.effect is not Effect.VIEW for call in trace.calls):
                    if reason:
                        self.report.flushed(reason)
                    with (
                        below_everything(),
                        self._on_own_stream() if self._stream else contextlib.nullcontext(),
                    ):
                        self._run(trace)
            finally:
                self._running = None
                for reference, _, _ in trace.entries.values():
                    if (tensor := reference()) is not None:
                        stop_watching(tensor)

    def _run(self, trace: Trace) -> None:
        self.calls, self.flushes = self.calls + len(trace.calls), self.flushes + 1
        self.eager_seconds += self.caches.plans.earn(trace)
        live = trace.live_results()
        outputs = tuple([slot for slot, _, _ in live])

        def finish(compute: Callable[[], Any]) -> None:
            try:
                results = compute()
            except BaseException:
                # The program may catch this, and must not then read whatever the memory held before.
                for _, spec, storage in live:
                    kind = spec.type
                    filler = math.nan if kind.dtype.is_floating_point else 0
                    memory = torch.full([span(kind.shape, kind.strides)], filler, dtype=kind.dtype)
                    _install(memory.as_strided(kind.shape, kind.strides), spec, storage)
                raise
            for result, (_, spec, storage) in zip(results, live, strict=True):
                _install(result, spec, storage)

        prepared = None
        try:
            prepared = self.caches.plans.prepare(trace, outputs)
        finally:  # the values are computed even if the user interrupts the planning
            if prepared is None:
                finish(lambda: replay(trace, outputs))
        if prepared:
            plan, arguments = prepared
            # Each input is freed after its last use. Other threads must still find the written ones.
            trace.inputs.clear()
            trace.given = {key: given for key, given in trace.given.items() if given.is_pending}
            finish(lambda: plan.runner(arguments))
