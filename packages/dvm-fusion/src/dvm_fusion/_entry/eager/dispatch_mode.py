"""Recording at the level of ATen, below autograd and autocast."""

import functools
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import MethodType
from typing import Any, NamedTuple

import torch

from ... import _vm
from ..._ir.graph import TensorType
from ..._ir.sizes import is_contiguous
from ..._ir.tensor import Unsupported
from ..._lowering.registry import is_view
from ..._torch import OpOverload, TorchDispatchMode
from .calls import Call, Effect, Signature, Spec
from .internals import DISPATCH_MODES, DisableTorchFunction, TensorBase, count_dispatch_modes, storage_of
from .macros import Tools, macro_of_call
from .operators import READ_NO_VALUES, decomposition_of, deferred_as, name_of, written_arguments
from .recorder import Recorder, Unrecordable
from .watched import PLAIN_CLASSES, RECORDERS

_LIBRARIES = str(Path(torch.__file__).parent), str(Path(__file__).parents[2])


def users_line() -> str:
    frame: Any = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def tensors_among(args: Iterable[Any], kwargs: Mapping[str, Any] | None = None) -> list[torch.Tensor]:
    found = []
    for value in (*args, *kwargs.values()) if kwargs else args:
        if isinstance(value, TensorBase):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_among(value)
    return found


def _with_types(value: Any, types: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)([_with_types(item, types) for item in value])
    if isinstance(value, dict):
        return {name: _with_types(item, types) for name, item in value.items()}
    return next(types) if isinstance(value, torch.Tensor) else value


class _Refusal(NamedTuple):
    reason: str
    operands: tuple[Spec, ...]  # kept, because its key holds their addresses


class DispatchMode(TorchDispatchMode):
    def __init__(self, recorder: Recorder) -> None:
        self.recorder, settings = recorder, (torch.get_default_dtype, count_dispatch_modes)
        self.tools = Tools.of(recorder, recorder.caches.repeatable_operators, settings, is_dispatch=True)

    __torch_dispatch__ = property(functools.partial(MethodType, _vm.intercept_operator))

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would wrap the method above in a function that imports Dynamo

    def take_long_way(self, op: OpOverload, types: Any, args: Any, kwargs: Any) -> Any:
        recorder, has_subclasses = self.recorder, types and not PLAIN_CLASSES.keys() >= set(types)
        with DisableTorchFunction():
            if len(RECORDERS) > 1:
                recorder.settle_others(tensors_among(args, kwargs), writes=bool(written_arguments(op)))
            try:
                if has_subclasses or count_dispatch_modes():
                    raise Unrecordable("it takes a subclass, or runs under another mode")
                if (result := self._decomposed(op, args, kwargs)) is not NotImplemented:
                    return result
                with recorder.lock:
                    return self._record(op, args, kwargs)
            except Unrecordable as refusal:
                self._make_ready(op, args, kwargs, str(refusal))
            if op.namespace == "aten" and not has_subclasses:
                return op(*args, **kwargs)
        return op(*args, **kwargs)

    def _decomposed(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        known = self.recorder.caches.decompositions
        if not (function := known[op] if op in known else known.keep(op, decomposition_of(op))):
            return NotImplemented
        DISPATCH_MODES.push(self)
        try:
            return function(*args, **kwargs)
        finally:
            DISPATCH_MODES.remove(self)

    def _make_ready(self, op: OpOverload, args: Any, kwargs: Any, reason: str) -> None:
        """Runs the trace if a call that is not deferred needs that."""
        recorder, name = self.recorder, name_of(op)
        if name in READ_NO_VALUES and op.namespace == "aten":
            recorder.trace.side_effects += name != "empty"  # batch norm makes one that nothing uses
            return
        if reason and not is_view(op):
            recorder.report.ran_at_once(str(op), reason)
        reason = f"{op} runs at once" + f": {reason}" * bool(reason)
        if op.namespace != "aten":  # it may use tensors that are not its arguments
            recorder.flush(reason)
        for position, keyword in written_arguments(op):
            for tensor in tensors_among([args[position] if position < len(args) else kwargs.get(keyword)]):
                recorder.settle(tensor, reason)
        for tensor in tensors_among(args, kwargs):
            recorder.settle(tensor, reason, writes=False)
        recorder.ran_eagerly()

    def _record(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        recorder, caches, trace = self.recorder, self.recorder.caches, self.recorder.trace
        if name_of(op) in READ_NO_VALUES:
            raise Unrecordable
        key, slots, specs = _vm.describe_call(self.tools, op, args, kwargs)
        call = caches.calls.get(key) or caches.calls.keep(
            key, (self._view if is_view(op) else self._call)(op, args, kwargs, specs)
        )
        if type(call) is _Refusal:
            raise Unrecordable(call.reason)
        if call.is_trifle and not any(
            recorder.will_write(storage_of(x)) for x in tensors_among(args, kwargs)
        ):
            raise Unrecordable
        if call.effect is Effect.WRITE:
            self._mark_written(args, kwargs, slots, specs[0])
        if recorder.notes_lines:
            trace.sources.append(users_line())
        if call.effect is Effect.WRITE:
            trace.calls.append(call)
            trace.operands += slots
            if len(trace.calls) >= trace.most_calls:
                recorder.flush_as_due()
            return args[0]
        macro = macro_of_call(call)
        if not call.is_trifle and not recorder.notes_lines:
            self.tools.keep(key, op, macro)
        return _vm.record_call(self.tools, op, args, kwargs, macro)

    def _view(self, op: OpOverload, args: Any, kwargs: Any, specs: tuple[Spec, ...]) -> Call:
        base, result = specs[0].type, op(*args, **kwargs)

        def type_of(view: torch.Tensor) -> TensorType:
            offset = base.offset + view.storage_offset() - args[0].storage_offset()
            return TensorType(view.dtype, tuple(view.shape), view.stride(), base.device, offset)

        kind = type_of(result) if isinstance(result, torch.Tensor) else tuple(map(type_of, result))
        return self.recorder.caches.call(Signature(op, (base, *args[1:]), kwargs, kind), Effect.VIEW, specs)

    def _call(self, op: OpOverload, args: Any, kwargs: Any, specs: tuple[Spec, ...]) -> Call | _Refusal:
        types = (spec.type for spec in specs)
        try:
            return self.recorder.caches.call(
                *deferred_as(op, *_with_types((tuple(args), kwargs), types)), specs
            )
        except Unsupported as refusal:
            return _Refusal(str(refusal), specs)

    def _mark_written(self, args: Any, kwargs: Any, slots: tuple[int, ...], written: Spec) -> None:
        """Marks the first operand as written, if all of its root gets the new values and no other does."""
        trace, storage = self.recorder.trace, storage_of(args[0])
        memory = trace.memory_of(storage)
        assert memory
        if len(memory.roots) > 1:
            raise Unrecordable("it writes memory that several tensors from outside the trace share")
        if slots[0] != memory.roots[0]:
            own, root = written.type, memory.spec.type
            if own.numel != root.numel or not all(is_contiguous(x.shape, x.strides) for x in (own, root)):
                raise Unrecordable("it writes a part of a tensor")
        for other, slot in zip(tensors_among(args, kwargs), slots, strict=True) if len(slots) > 1 else ():
            if slot != slots[0] and storage_of(other) is storage:
                raise Unrecordable("it reads a view of what it writes")
        trace.write(storage, memory)
