"""Ordering a loop kernel's values into the sections that the VM runs.

A reduction's result exists only after a sweep over the reduced axes, so a kernel that uses one
sweeps again. Values that the next sweep needs are kept, except loads and what one cheap op makes of
a load or of a kept value: those are repeated.
"""

import enum
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from ..._ir import loop
from ..._ir.loop import Scope


class Action(enum.Enum):
    COMPUTE = enum.auto()
    REDUCE = enum.auto()
    STORE = enum.auto()
    KEEP = enum.auto()  # holds a tile of values for a later sweep
    RECALL = enum.auto()  # brings such a tile back
    SPREAD = enum.auto()  # brings a row's value into a sweep


class Step(NamedTuple):
    action: Action
    value: int
    reads: tuple[int, ...] = ()
    op: str = ""  # what is computed, reduced or stored
    access: loop.Access | None = None  # of a store


@dataclass
class Section:
    scope: Scope
    steps: list[Step] = field(default_factory=list)


def _last_reads(kernel: loop.Kernel) -> dict[int | None, int]:
    """For each tensor that is loaded, the last value that looks at its memory."""
    last = {}
    for number, value in enumerate(kernel.values):
        for seen in (
            value,
            *(kernel.values[arg] for arg in value.args if not isinstance(value, loop.Reduce)),
        ):
            if isinstance(seen, loop.Load):
                last[seen.access.tensor] = number
    return last


def into_sections(kernel: loop.Kernel) -> list[Section]:
    """The prologue, row and sweep sections in turn, the last row section, and the epilogue."""
    values = kernel.values
    scopes, phases = kernel.scopes_and_phases()

    def evaluate(action: Action, number: int) -> Step:
        return Step(action, number, values[number].args, values[number].op)

    # What each sweep is for: the steps that follow a value, by that value's number.
    goals: dict[int, dict[int, list[Step]]] = defaultdict(lambda: defaultdict(list))
    for number, value in enumerate(values):
        if isinstance(value, loop.Reduce):
            goals[phases[number] - 1][value.args[0]].append(evaluate(Action.REDUCE, number))
        elif isinstance(value, loop.Check) and scopes[number] == Scope.SWEEP:
            goals[phases[number]][number].append(evaluate(Action.COMPUTE, number))
    stores: dict[Scope, list[Step]] = defaultdict(list)
    for store in kernel.stores:
        scope = kernel.store_scope(store)
        if scopes[store.value] > scope:
            raise ValueError(f"{store.access} is stored with a value that varies along other axes")
        op = "store" if store.offset is None else f"scatter_{store.op}".removesuffix("_")
        stores[scope].append(Step(Action.STORE, store.value, store.reads, op, store.access))
    last_sweep = max([0, *goals, *(phases[step.value] for step in stores[Scope.SWEEP])])
    last_reads = _last_reads(kernel)
    for step in stores[Scope.SWEEP]:
        assert step.access is not None
        if step.access.tensor in last_reads:
            goals[last_sweep][max(step.value, last_reads[step.access.tensor])].append(step)
        else:
            goals[phases[step.value]][max(step.reads)].append(step)

    def operands(step: Step) -> tuple[int, ...]:
        return (step.value,) if step.action is Action.COMPUTE else step.reads

    def is_repeated(number: int) -> bool:
        op, args = values[number].op, values[number].args
        streams = {arg for arg in args if scopes[arg] == Scope.SWEEP}
        at_hand = all(arg in kept or values[arg].op == "load" for arg in streams)
        return not args or (op in ("add", "sub", "mul") and len(streams) == 1 and at_hand)

    computed: list[set[int]] = []
    kept: set[int] = set()
    earlier: set[int] = set()
    for sweep in range(last_sweep + 1):
        here: set[int] = set()
        pending = [v for steps in goals[sweep].values() for step in steps for v in operands(step)]
        while pending:
            number = pending.pop()
            if number in earlier and (number in kept or not is_repeated(number)):
                kept.add(number)
            elif scopes[number] == Scope.SWEEP and number not in here:
                here.add(number)
                pending.extend(values[number].args)
        computed.append(here)
        earlier |= here

    def sweep_section(sweep: int) -> Section:
        section, present = Section(Scope.SWEEP), set()

        def bring(numbers: tuple[int, ...]) -> None:
            for number in numbers:
                if number not in present and scopes[number] != Scope.UNIFORM:
                    is_row = scopes[number] == Scope.ROW
                    section.steps.append(
                        Step(Action.SPREAD, number, (number,)) if is_row else Step(Action.RECALL, number)
                    )
                    present.add(number)

        for number in sorted(computed[sweep] | goals[sweep].keys()):
            if number in computed[sweep]:
                bring(values[number].args)
                section.steps.append(evaluate(Action.COMPUTE, number))
                present.add(number)
                if number in kept:
                    section.steps.append(Step(Action.KEEP, number, (number,)))
            for step in goals[sweep].get(number, ()):
                if step.action is not Action.COMPUTE:
                    bring(operands(step))
                    section.steps.append(step)
        return section

    prologue = Section(Scope.UNIFORM)
    rows = [Section(Scope.ROW) for _ in range(last_sweep + 2)]
    for number, value in enumerate(values):
        if scopes[number] != Scope.SWEEP and not isinstance(value, loop.Reduce):
            section = prologue if scopes[number] == Scope.UNIFORM else rows[phases[number]]
            section.steps.append(evaluate(Action.COMPUTE, number))
    rows[-1].steps += stores[Scope.ROW]
    alternating = [section for s in range(last_sweep + 1) for section in (rows[s], sweep_section(s))]
    return [prologue, *alternating, rows[-1], Section(Scope.UNIFORM, stores[Scope.UNIFORM])]
