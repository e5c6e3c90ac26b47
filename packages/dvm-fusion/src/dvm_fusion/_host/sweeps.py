"""Ordering a loop kernel's values into the sections that the VM runs.

A reduction's result exists only after a sweep over the reduced axes, so a kernel that uses one
sweeps again. Values that the next sweep needs are kept, except loads, which are repeated.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from .._ir import loop
from .._ir.loop import Scope
from .._ir.primitives import REDUCTIONS


class Step(NamedTuple):
    action: str  # compute, reduce, store, keep, recall or spread
    value: int
    access: loop.Access | None = None  # of a store


@dataclass
class Section:
    scope: Scope
    steps: list[Step] = field(default_factory=list)


def protect_stored_loads(kernel: loop.Kernel) -> loop.Kernel:
    """A load may point into its tensor, so one that is stored elsewhere is copied before that is written."""
    written = {store.access.tensor for store in kernel.stores}
    values, stores = list(kernel.values), []
    for access, number in kernel.stores:
        value = values[number]
        if value.op == "load" and value.attribute.tensor in written:
            values.append(loop.Value("copy", value.dtype, (number,)))
            number = len(values) - 1
        stores.append(loop.Store(access, number))
    return kernel._replace(values=tuple(values), stores=tuple(stores))


def _last_reads(kernel: loop.Kernel) -> dict[int | None, int]:
    """For each tensor that is loaded, the last value that looks at its memory."""
    last = {}
    for number, value in enumerate(kernel.values):
        for seen in (value, *(kernel.values[arg] for arg in value.args if value.op not in REDUCTIONS)):
            if seen.op in ("load", "gather"):
                last[seen.attribute.tensor] = number
    return last


def into_sections(kernel: loop.Kernel) -> list[Section]:
    """The prologue, row and sweep sections in turn, the last row section, and the epilogue."""
    values = kernel.values
    scopes, phases = kernel.scopes_and_phases()

    # What each sweep is for: the steps that follow a value, by that value's number.
    goals: dict[int, dict[int, list[Step]]] = defaultdict(lambda: defaultdict(list))
    for number, value in enumerate(values):
        if value.op in REDUCTIONS:
            goals[phases[number] - 1][value.args[0]].append(Step("reduce", number))
        elif value.op in loop.CHECKS and scopes[number] == Scope.SWEEP:
            goals[phases[number]][number].append(Step("compute", number))
    stores: dict[Scope, list[Step]] = defaultdict(list)
    for store in kernel.stores:
        scope = kernel.store_scope(store)
        if scopes[store.value] > scope:
            raise ValueError(f"{store.access} is stored with a value that varies along other axes")
        stores[scope].append(Step("store", store.value, store.access))
    last_sweep = max([0, *goals, *(phases[step.value] for step in stores[Scope.SWEEP])])
    last_reads = _last_reads(kernel)
    for step in stores[Scope.SWEEP]:
        assert step.access is not None
        if step.access.tensor in last_reads:
            goals[last_sweep][max(step.value, last_reads[step.access.tensor])].append(step)
        else:
            goals[phases[step.value]][step.value].append(step)

    def operands(step: Step) -> tuple[int, ...]:
        return values[step.value].args if step.action == "reduce" else (step.value,)

    computed: list[set[int]] = []
    kept: set[int] = set()
    earlier: set[int] = set()
    for sweep in range(last_sweep + 1):
        here: set[int] = set()
        pending = [v for steps in goals[sweep].values() for step in steps for v in operands(step)]
        while pending:
            number = pending.pop()
            if number in earlier and values[number].args:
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
                    section.steps.append(Step("spread" if scopes[number] == Scope.ROW else "recall", number))
                    present.add(number)

        for number in sorted(computed[sweep] | goals[sweep].keys()):
            if number in computed[sweep]:
                bring(values[number].args)
                section.steps.append(Step("compute", number))
                present.add(number)
                if number in kept:
                    section.steps.append(Step("keep", number))
            for step in goals[sweep].get(number, ()):
                if step.action != "compute":
                    bring(operands(step))
                    section.steps.append(step)
        return section

    prologue = Section(Scope.UNIFORM)
    rows = [Section(Scope.ROW) for _ in range(last_sweep + 2)]
    for number, value in enumerate(values):
        if scopes[number] != Scope.SWEEP and value.op not in REDUCTIONS:
            section = prologue if scopes[number] == Scope.UNIFORM else rows[phases[number]]
            section.steps.append(Step("compute", number))
    rows[-1].steps += stores[Scope.ROW]
    alternating = [section for s in range(last_sweep + 1) for section in (rows[s], sweep_section(s))]
    return [prologue, *alternating, rows[-1], Section(Scope.UNIFORM, stores[Scope.UNIFORM])]
