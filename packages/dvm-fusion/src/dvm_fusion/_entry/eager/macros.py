"""What a function or an operator was seen to record, in the form in which the native core repeats it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..._ir.sizes import is_dense
from .calls import Call, Effect, Spec
from .internals import DisableTorchDispatch, DisableTorchFunction, empty_on_cpu, storage_of
from .trace import Mark, Trace
from .watched import PLAIN_CLASSES


class Output(NamedTuple):
    """Its slots count from the macro's first."""

    slot: int
    spec: Spec
    root: int  # the slot itself, or that of the result whose whole memory it views
    root_spec: Spec | None
    allocate: Callable[[], torch.Tensor]
    is_cpu: bool

    @staticmethod
    def of(slot: int, spec: Spec, root: int = -1, root_spec: Spec | None = None) -> "Output":
        kind = spec.type
        allocate = (
            functools.partial(empty_on_cpu, kind.shape, kind.strides, kind.dtype)
            if kind.is_cpu
            else functools.partial(
                torch.empty_strided, kind.shape, kind.strides, dtype=kind.dtype, device=kind.device
            )
        )
        return Output(slot, spec, root, root_spec, allocate, kind.is_cpu)


class Macro(NamedTuple):
    calls: tuple[Call, ...]
    # For each slot that the calls take, a position among the tensors that were given, or the complement of
    # one of the macro's own slots.
    wiring: tuple[int, ...]
    slots: int
    outputs: tuple[Output | None, ...]  # none if it returns its first tensor, as `contiguous` often does
    container: type | None  # of several outputs
    are_views: bool  # of the tensors that were given
    kept: Any  # the objects whose addresses its key holds


class Tools(NamedTuple):
    """What the native core needs of a mode. The last three are pairs of `__enter__` and `__exit__`."""

    recorder: Any
    macros: dict[bytes, Macro | Callable[..., Any]]  # or a function of the mode and the call
    repeatable: set[Any]  # the functions that have had a macro
    settings: tuple[Callable[[], Any], ...]  # what they return is part of each key
    lock: Any
    without_dispatch: Any
    without_functions: Any  # None in the function mode, whose keys also say whether gradients are needed

    @staticmethod
    def of(
        recorder: Any,
        repeatable: set[Any],
        settings: tuple[Callable[[], Any], ...],
        *,
        is_dispatch: bool = False,
    ) -> "Tools":
        contexts = recorder.lock, DisableTorchDispatch(), DisableTorchFunction()
        lock, dispatch, functions = ((context.__enter__, context.__exit__) for context in contexts)
        return Tools(
            recorder,
            recorder.caches.macros,
            repeatable,
            (*settings, *recorder.settings),
            lock,
            dispatch,
            functions if is_dispatch else None,
        )

    def keep(self, key: bytes, function: Any, macro: Macro | Callable[..., Any]) -> None:
        self.recorder.caches.macros.keep(key, macro)
        self.repeatable.add(function)


def macro_of_call(call: Call) -> Macro:
    outputs = tuple(Output.of(at, spec, at, spec) if spec else None for at, spec in enumerate(call.results))
    container = tuple if type(call.signature.result) is tuple else None
    return Macro(
        (call,),
        tuple(range(len(call.operands))),
        len(outputs),
        outputs,
        container,
        call.effect is Effect.VIEW,
        call,
    )


def _output(trace: Trace, result: Any, first: int) -> Output | None:
    if type(result) not in PLAIN_CLASSES or not (entry := trace.entry_of(result)) or entry[1] < first:
        return None
    memory, (_, slot, spec) = trace.memory_of(storage_of(result)), entry
    if not memory or memory.roots[0] < first:
        return Output.of(slot - first, spec)
    is_whole = spec.nbytes == memory.spec.nbytes and is_dense(spec.type.shape, spec.type.strides)
    is_plain = is_whole and not result.requires_grad
    return Output.of(slot - first, spec, memory.roots[0] - first, memory.spec) if is_plain else None


def macro_since(
    mark: Mark, tensors: Sequence[torch.Tensor], slots: Sequence[int], result: Any, kept: Any
) -> Macro | None:
    """The macro of a function that took these tensors and gave this result, if it did nothing but record."""
    trace = mark.trace
    if (mark.inputs, mark.side_effects) != (len(trace.inputs), trace.side_effects):
        return None
    calls, taken, first = tuple(trace.calls[mark.calls :]), trace.operands[mark.operands :], mark.slots
    if not calls:
        return Macro((), (), 0, (), None, False, kept) if tensors and result is tensors[0] else None
    places = {slot: at for at, slot in enumerate(slots)} | {
        slot: ~(slot - first) for slot in range(first, trace.slots)
    }
    container = type(result) if type(result) in (tuple, list) else None
    outputs = [_output(trace, each, first) for each in (result if container else [result])]
    are_views = all(call.effect is Effect.VIEW for call in calls)
    roots = [output.root for output in outputs if output]
    if not roots or len(roots) < len(outputs) or not places.keys() >= set(taken):
        return None
    # Whether a trifle is deferred depends on its operands, and each new tensor must have memory of its own.
    if not are_views and (
        any(call.is_trifle for call in calls) or -1 in roots or len(set(roots)) < len(roots)
    ):
        return None
    return Macro(
        calls,
        tuple(map(places.__getitem__, taken)),
        trace.slots - first,
        tuple(outputs),
        container,
        are_views,
        kept,
    )
