"""The calls that wait to run, and the tensors that they take and make.

A *slot* names a tensor of the trace. Results count up from 0, and inputs down from -1. A result is a real
tensor from the start, whose memory is untouched until the trace has run.
"""

from typing import Any, NamedTuple

import torch

from ... import _vm
from .calls import Call, Spec
from .watched import stop_watching

MOST_CALLS = 8192

Entry = tuple[Any, int, Spec]  # a weak reference, a slot and a type


class Memory(NamedTuple):
    """A storage that the trace uses. Its *root* is the tensor of which the others in it are views."""

    roots: tuple[int, ...]  # several if inputs overlap, which rules a deferred write out
    spec: Spec  # the first root's
    is_pending: bool = False  # a deferred call writes it
    aliases: tuple[torch.Tensor, ...] = ()  # other objects for that root, if it is an input


class Mark(NamedTuple):
    """Where a trace ended at some time."""

    trace: "Trace"
    calls: int
    operands: int
    slots: int
    inputs: int
    side_effects: int


class Trace:
    """The native core appends to it too: see python/recording.cpp."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.operands: list[int] = []  # the slots that the calls take, one call after the other
        self.sources: list[str] = []  # each call's line, only where reports need them
        self.inputs: list[torch.Tensor] = []
        self.slots = 0
        # These go by `id`. Python gives a dead object's id to a new one, so they stay small.
        self.entries: dict[int, Entry] = {}  # of the tensors
        self.made: dict[int, Entry] = {}  # of the results' storages, with their roots
        self.given: dict[int, Memory] = {}  # the inputs' storages
        self.tables = self.entries, self.made, self.calls, self.operands
        self.held_bytes = 0  # of the inputs that the program may have dropped
        self.side_effects = 0  # counts the writes, and the calls that ran at once
        self.is_training = False
        # It runs once it has so many calls, for this reason.
        self.most_calls, self.due = MOST_CALLS, f"the trace has {MOST_CALLS} calls"

    def run_soon(self, reason: str) -> None:
        """After the next call that computes something."""
        self.most_calls, self.due = 0, reason

    def mark(self) -> Mark:
        return Mark(
            self, len(self.calls), len(self.operands), self.slots, len(self.inputs), self.side_effects
        )

    def entry_of(self, tensor: torch.Tensor) -> Entry | None:
        entry = self.entries.get(id(tensor))
        return entry if entry is not None and entry[0]() is tensor else None

    def memory_of(self, storage: torch.UntypedStorage) -> Memory | None:
        if given := self.given.get(key := id(storage)):
            return given
        made = self.made.get(key)
        return Memory((made[1],), made[2], True) if made and made[0]() is storage else None

    def reads(self, memory: Memory) -> bool:
        return any(map(self.operands.__contains__, memory.roots))

    def add_input(
        self, tensor: torch.Tensor, storage: torch.UntypedStorage, spec: Spec, memory: Memory | None
    ) -> Entry:
        """`memory` is the storage's, if the trace uses it already."""
        self.inputs.append(tensor)
        slot = -len(self.inputs)
        self.given[id(storage)] = (
            memory._replace(roots=(*memory.roots, slot)) if memory else Memory((slot,), spec)
        )
        return _vm.name_tensor(self.entries, tensor, slot, spec)

    def add_alias(self, tensor: torch.Tensor, storage: torch.UntypedStorage, memory: Memory) -> Entry:
        if memory.roots[0] < 0:
            self.given[id(storage)] = memory._replace(aliases=(*memory.aliases, tensor))
        return _vm.name_tensor(self.entries, tensor, memory.roots[0], memory.spec)

    def write(self, storage: torch.UntypedStorage, memory: Memory) -> None:
        self.side_effects += 1
        if not memory.is_pending:
            self.given[id(storage)] = Memory(memory.roots, memory.spec, True, memory.aliases)

    def forget(self, storage: torch.UntypedStorage) -> None:
        """Drops the inputs in a storage that no call reads."""
        memory = self.given.pop(id(storage))
        for tensor in (*(self.inputs[~root] for root in memory.roots), *memory.aliases):
            self.entries.pop(id(tensor), None)
            stop_watching(tensor)

    def live_results(self) -> list[tuple[int, Spec, torch.UntypedStorage]]:
        """The slot, type and storage of each root that the trace makes and the program can still reach."""
        found = ((slot, spec, storage()) for storage, slot, spec in self.made.values())
        return sorted(live for live in found if live[2] is not None)
