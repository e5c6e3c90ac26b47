"""Following NaN and inf through a program, to tell those that do harm from those that are thrown away.

An op that makes such values is an origin. The storage that holds them is marked with it, and so is the
storage of each result that they spread to. An origin does harm if they reach the loss, a gradient, the
model's output, or any tensor that no later op reads, since the program must have wanted that for itself.
What a collective writes is marked too, so that a NaN in it is put down to another rank.
"""

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from .._ops.arguments import Arguments, argument_of, with_tensors
from .._ops.evidence import Evidence, LiveCall, Uncheckable
from .._ops.facts import Op
from .._ops.kinds import Family, names
from .._ops.tensors import as_tensor, is_inexact
from .._records import (
    FAIL,
    FINITE_VALUES,
    LOSS,
    NOTHING,
    OTHER_RANKS,
    RECEIVED,
    WARN,
    Call,
    flag,
    makes_non_finite,
)
from .non_finite import PROPAGATED
from .reference import dtypes_of, rerun, wider_dtype

GRADIENT, WEIGHTS, OUTPUT = "a gradient", "the weights", "the output"
_MAX_PENDING = 1024
_MAX_RECEIVED = 4096
_NAN, _INF, _MINUS_INF = range(3)
_FINDERS = (torch.isnan, torch.isposinf, torch.isneginf)
_INSPECTING = names("isnan isinf isfinite isposinf isneginf eq ne")
_TAKING_THE_LOSS = names("ones_like _local_scalar_dense")
_CHOOSING = names("argmax argmin multinomial topk sort")
# An overflow that these swallow leaves the result that a wider dtype would have given.
_SATURATING = names("exp sigmoid tanh _log_softmax logsumexp")
_CLAMPING = names("clamp clamp_min clamp_max minimum maximum hardtanh nan_to_num")


class Places(NamedTuple):
    """The storages of a call's tensors, by name."""

    inputs: dict[str, StorageWeakRef]
    outputs: dict[str, StorageWeakRef]
    partial: set[str]
    """The outputs that fill only a part of theirs."""


def _storage(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def places_of(evidence: Evidence, live: LiveCall) -> Places:
    outputs = evidence.op.outputs(live.arguments, live.result)
    outputs = {name: value for name, value in outputs.items() if isinstance(value, torch.Tensor)}
    return Places(
        {path: _storage(tensor) for path, tensor in live.tensors.items()},
        {name: _storage(tensor) for name, tensor in outputs.items()},
        {name for name, tensor in outputs.items() if tensor.nbytes < tensor.untyped_storage().nbytes()},
    )


@dataclass(eq=False)
class _Origin:
    call: Call
    is_unexplained: bool
    has_changed_finite_values: bool = False
    has_reached: str | None = None
    """Harm that it has done already. It is followed to the end of the step, as it may yet reach the loss."""


@dataclass
class _Mark:
    role: str
    """What the tensor is to the program, if no op reads it."""
    origins: dict[int, set[_Origin]] = field(default_factory=dict)
    """For NaN, inf and -inf."""
    was_read: bool = False


_Source = tuple[frozenset[_Origin], int]
"""Values of one kind that come from the same origins."""


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.abs() if tensor.is_complex() else tensor.float() if tensor.itemsize == 1 else tensor


def _kinds(tensor: torch.Tensor) -> set[int]:
    if not is_inexact(tensor.dtype):
        return set()
    return {kind for kind, find in enumerate(_FINDERS) if find(_real(tensor)).any()}


class Flow:
    def __init__(self, settled: Callable[[Call, str | None], None], sent: Callable[[Call], None]) -> None:
        """`settled` gets each origin with what it reaches, or with None if it was followed for too long.

        `sent` gets it before that, if its values are about to leave for other ranks.
        """
        self._settled, self._sent = settled, sent
        self._received: dict[StorageWeakRef, str] = {}
        """The collective that has written each storage."""
        self._pending: dict[_Origin, None] = {}
        self._marks: dict[StorageWeakRef, _Mark] = {}
        self._has_found_harm = False

    @property
    def pending(self) -> list[Call]:
        return [origin.call for origin in list(self._pending)]

    @property
    def is_following(self) -> bool:
        return bool(self._pending)

    @property
    def is_crowded(self) -> bool:
        return max(len(self._pending), len(self._marks) // 8) > _MAX_PENDING

    def follow(self, call: Call, evidence: Evidence, places: Places) -> bool:
        """Returns whether the call is an origin, whose verdict is then not final."""
        sources = self._read(call, evidence, places)
        is_unexplained = self._flag_received(call, evidence, places) or self._flag_unexplained(call, sources)
        origin = _Origin(call, is_unexplained) if makes_non_finite(call) and not call.replaced else None
        spread = self._spread(call, evidence, sources)
        if origin:
            self._pending[origin] = None
            for output in call.outputs:
                if output.status != "pass" and output.name in evidence.outputs:
                    for kind in _kinds(as_tensor(evidence.outputs[output.name])):
                        spread.setdefault(output.name, {}).setdefault(kind, set()).add(origin)
        self._mark(call, evidence, places, spread)
        return origin is not None

    def follow_graph(self, call: Call, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> bool:
        """The same for a compiled graph, whose NaN and inf are put down to all that it has read."""
        origin = _Origin(call, is_unexplained=False) if makes_non_finite(call) else None
        origins = {origin} if origin else set()
        for mark in filter(None, (self._marks.get(_storage(tensor)) for tensor in inputs)):
            mark.was_read = True
            origins.update(*mark.origins.values())
        self._pending |= dict.fromkeys([origin] if origin else [])
        for tensor in outputs if origins else ():
            if kinds := _kinds(tensor.detach().cpu()):
                self._marks[_storage(tensor)] = _Mark(OUTPUT, {kind: set(origins) for kind in kinds})
        return origin is not None

    def send(self, op: Op, arguments: Arguments) -> Callable[[Any], None]:
        """Before a collective. Afterwards, what this returns is to get its arguments and results."""
        is_sending, sent = False, set[_Origin]()
        for name, value in arguments.items():
            for tensor in (item for item in tree_leaves(value) if isinstance(item, torch.Tensor)):
                mark = self._marks.get(_storage(tensor))
                # A buffer that is only to be filled holds anything, unless it is known to hold a result.
                is_buffer = name.startswith("out") or op.stem.startswith(("recv", "broadcast"))
                kinds = _kinds(tensor.detach()) - {_MINUS_INF} if mark or not is_buffer else set()
                is_sending |= bool(kinds)
                if mark and kinds:
                    mark.was_read = True
                    sent.update(*mark.origins.values())
                    for origin in self._note_harm(
                        (mark.origins.get(kind, set()) for kind in kinds), OTHER_RANKS
                    ):
                        self._sent(origin.call)
        return partial(self._receive, op, sent if is_sending else None)

    def _receive(self, op: Op, sent: set[_Origin] | None, values: Any) -> None:
        """The collective may fill these tensors long after it has returned, so they are not read here."""
        tensors = (item for item in tree_leaves(values) if isinstance(item, torch.Tensor))
        for storage in (_storage(tensor) for tensor in tensors if is_inexact(tensor.dtype)):
            if sent is None:
                self._received[storage] = op.name
            elif sent:
                origins = {kind: set(sent) for kind in (_NAN, _INF)}
                self._marks.setdefault(storage, _Mark(OUTPUT, origins, was_read=True))
        for storage in list(self._received)[:-_MAX_RECEIVED]:
            del self._received[storage]

    def _flag_received(self, call: Call, evidence: Evidence, places: Places) -> bool:
        """NaN or inf in what a collective has written, when this rank had none to send."""
        if self._has_found_harm or any(origin.is_unexplained for origin in self._pending):
            return False
        for path, storage in places.inputs.items():
            if storage in self._received and storage not in self._marks and _kinds(evidence.tensors[path]):
                outputs = [output for output in call.outputs if output.device.nan or output.device.inf]
                reason = f"its inputs hold NaN or inf from another rank, by {self._received[storage]}"
                for output in outputs:
                    if output.status != FAIL:
                        output.status, output.kind, output.reason = WARN, RECEIVED, reason
                return bool(outputs)
        return False

    def _read(self, call: Call, evidence: Evidence, places: Places) -> dict[_Source, list[str]]:
        op, sources = evidence.op, {}  # type: ignore[var-annotated]
        for path, storage in places.inputs.items():
            mark = self._marks.get(storage)
            if mark and op.stem in _TAKING_THE_LOSS and evidence.tensors[path].numel() == 1:
                self._reach(mark.origins.values(), GRADIENT if mark.role == GRADIENT else LOSS)
            if not mark or argument_of(path) in op.unread:
                continue
            mark.was_read |= op.stem not in _INSPECTING
            for kind in _kinds(evidence.tensors[path]) & mark.origins.keys():
                if mark.role == GRADIENT and call.phase != "backward":
                    self._reach([mark.origins[kind]], GRADIENT)
                elif op.stem in _CHOOSING and kind != _MINUS_INF:
                    self._reach([mark.origins[kind]], OUTPUT)
                if origins := frozenset(mark.origins[kind] & self._pending.keys()):
                    sources.setdefault((origins, kind), []).append(path)
        return sources

    def _flag_unexplained(self, call: Call, sources: dict[_Source, list[str]]) -> bool:
        """NaN from the data, or from an op that was not checked. Once is enough."""
        if self._has_found_harm or any(kind == _NAN for _, kind in sources):
            return False
        if any(origin.is_unexplained for origin in self._pending):
            return False
        outputs = [output for output in call.outputs if output.kind == PROPAGATED]
        for output in outputs:
            flag(output, WARN, "nan", "its inputs hold NaN, which no checked op made")
        return bool(outputs)

    def _spread(
        self, call: Call, evidence: Evidence, sources: dict[_Source, list[str]]
    ) -> dict[str, dict[int, set[_Origin]]]:
        """The origins of each kind of value in each output."""
        spread: dict[str, dict[int, set[_Origin]]] = {}
        affected = [output.name for output in call.outputs if output.device.nan or output.device.inf]
        results = {
            name: _real(as_tensor(evidence.outputs[name])) for name in affected if name in evidence.outputs
        }
        explained = {name: torch.zeros_like(result, dtype=torch.bool) for name, result in results.items()}
        # -inf is last, and is not charged with what others explain: it is usually a mask.
        for (origins, kind), paths in sorted(sources.items(), key=lambda item: item[0][1]):
            alone = _non_finite_from(evidence, paths, kind) if results else {}
            has_spread = False
            for name, result in results.items():
                caused = ~result.isfinite() & alone.get(name, True)
                if kind == _MINUS_INF:
                    caused &= ~explained[name] | result.isneginf()
                else:
                    explained[name] |= caused
                for found in _kinds(result[caused]):
                    has_spread = True
                    spread.setdefault(name, {}).setdefault(found, set()).update(origins)
            if not has_spread and _changes_finite_values(call, evidence, kind):
                for origin in origins:
                    origin.has_changed_finite_values = True
        return spread

    def _mark(
        self, call: Call, evidence: Evidence, places: Places, spread: dict[str, dict[int, set[_Origin]]]
    ) -> None:
        for name, storage in places.outputs.items():
            if name not in places.partial and (old := self._marks.pop(storage, None)) and not old.was_read:
                # Overwritten unread. A gradient that is zeroed has been one all the same.
                self._reach(old.origins.values() if old.role == GRADIENT else (), GRADIENT)
        # Results that are only saved for backward may never be read, so the first speaks for them all.
        for position, (name, origins) in enumerate(spread.items()):
            role = {"backward": GRADIENT, "optimizer": WEIGHTS}.get(call.phase, OUTPUT)
            mark = _Mark(role, was_read=position > 0 and role == OUTPUT)
            if name in places.outputs:
                mark = self._marks.setdefault(places.outputs[name], mark)
                mark.was_read = position > 0 and role == OUTPUT
            for kind, more in origins.items():
                mark.origins.setdefault(kind, set()).update(more)

    def returned(self, tensors: Iterable[torch.Tensor]) -> None:
        """These are a model's output."""
        for tensor in tensors:
            if mark := self._marks.get(_storage(tensor)):
                origins = [mark.origins.get(kind, set()) for kind in _kinds(tensor.detach().cpu())]
                if tensor.numel() == 1:
                    self._reach(origins, LOSS)
                else:
                    self._note_harm(origins, OUTPUT)

    def _note_harm(self, groups: Iterable[set[_Origin]], what: str) -> list[_Origin]:
        reached = set().union(*groups)
        origins = [origin for origin in self._pending if origin in reached and origin.has_reached != what]
        for origin in origins:
            origin.has_reached = origin.call.reaches = what
        return origins

    def _reach(self, groups: Iterable[set[_Origin]], what: str) -> None:
        reached = set().union(*groups)
        for origin in [origin for origin in self._pending if origin in reached]:
            self._has_found_harm = True
            self._settle(origin, what)

    def _settle(self, origin: _Origin, what: str | None) -> None:
        del self._pending[origin]
        if not self._pending:
            self._marks.clear()
        self._settled(origin.call, what)

    def sweep(self, *, is_last: bool = False) -> None:
        """Settle the origins whose values are all gone."""
        for storage in [storage for storage in self._marks if is_last or storage.expired()]:
            if (mark := self._marks.pop(storage, None)) and not mark.was_read:
                self._reach(mark.origins.values(), mark.role)
        for origin in [origin for origin in self._pending if origin.has_reached]:
            self._reach([{origin}], origin.has_reached or OUTPUT)
        alive = set().union(*(origins for mark in self._marks.values() for origins in mark.origins.values()))
        for origin in [origin for origin in self._pending if origin not in alive]:
            is_overflow = any(output.kind == "overflow" for output in origin.call.outputs)
            self._settle(
                origin, FINITE_VALUES if is_overflow and origin.has_changed_finite_values else NOTHING
            )
        while self.is_crowded:
            self._settle(next(iter(self._pending)), None)


def _changes_finite_values(call: Call, evidence: Evidence, kind: int) -> bool:
    """As `x / inf` does, unlike a `where` that picks the other side."""
    op = evidence.op
    if op.stem in _CLAMPING:
        return kind != _MINUS_INF  # Masks that have overflowed are clamped back on purpose.
    discards = op.family in (Family.EXACT, Family.SOFTMAX, Family.ATTENTION) or op.stem in _SATURATING
    return not discards and any("float" in output.dtype for output in call.outputs)


def _non_finite_from(evidence: Evidence, paths: list[str], kind: int) -> dict[str, torch.Tensor]:
    """Where the outputs would be non-finite if the inputs had only these values. Empty means everywhere."""
    cleaned = {}
    for path, tensor in evidence.tensors.items():
        if _kinds(tensor) - ({kind} if path in paths else set()):
            is_kept = _real(tensor).isfinite() | (_FINDERS[kind](_real(tensor)) & (path in paths))
            cleaned[path] = torch.where(is_kept, tensor, torch.ones_like(tensor))
    if not cleaned or (evidence.op.is_seeded and evidence.op.family is not Family.ATTENTION):
        return {}
    arguments = with_tensors(evidence.arguments, cleaned)
    other = dataclasses.replace(evidence, arguments=arguments, tensors=evidence.tensors | cleaned)
    try:
        results = rerun(other, wider_dtype(dtypes_of(other)))
    except Uncheckable:
        return {}
    shapes = {name: as_tensor(value).shape for name, value in evidence.outputs.items()}
    found = {name: ~as_tensor(value).isfinite() for name, value in results.items()}
    return {name: mask for name, mask in found.items() if mask.shape == shapes.get(name)}
