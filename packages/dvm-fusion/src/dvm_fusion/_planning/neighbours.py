"""Joining a contraction with its neighbours: matmuls of the same operand, an epilogue and a prologue."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from .._ir import contractions
from .._ir.plan import Buffer, Call, Contraction, Launch, Origin, Plan, Step, View, refs_in, values_of
from .._ir.sizes import product

_REACH = 6  # how many kernels may stand between a contraction and its neighbour
_TAKE_EPILOGUES = contractions.Matmul, contractions.Convolution, contractions.Pooling


class _Joined(NamedTuple):
    step: Step
    positions: tuple[int, ...]  # in the plan before


def _together(a: Origin, b: Origin) -> Origin:
    sources = tuple(dict.fromkeys(a.sources + b.sources))
    return Origin(
        a.name, a.ops + b.ops, sources, a.bytes_moved + b.bytes_moved, a.bytes_unfused + b.bytes_unfused
    )


class _Joiner:
    def __init__(self, plan: Plan, *, takes_prologues: bool) -> None:
        self.plan, self.takes_prologues = plan, takes_prologues
        self.steps: list[_Joined] = []
        self.uses = Counter(
            map(plan.root, (*(v for s in plan.steps for v in values_of(s)), *refs_in(plan.outputs)))
        )
        self.stored = {root for step in plan.steps if isinstance(step, Launch) for root in self.written(step)}
        # For the result of a call, the updated inputs that it may alias.
        self.viewed: dict[int, set[int]] = {}
        for step in plan.steps:
            if isinstance(step, Call) and not step.borrows:
                self.viewed[step.result] = {
                    r for r in self.touched(step) if r < plan.inputs and r in self.stored
                }

    def touched(self, step: Step) -> set[int]:
        roots = set(map(self.plan.root, values_of(step)))
        return roots.union(*(self.viewed.get(root, ()) for root in roots))

    def written(self, step: Step) -> set[int]:
        if isinstance(step, Launch):
            return {self.plan.root(step.operands[store.access.tensor or 0]) for store in step.kernel.stores}
        assert isinstance(step, Contraction)
        return {result for result in step.results if result is not None}

    def can_sink(self, at: int) -> bool:
        """Past all later steps, which are kernels."""
        step, later = self.steps[at].step, [each.step for each in self.steps[at + 1 :]]
        return not any(
            self.written(step) & self.touched(s) or self.written(s) & self.touched(step) for s in later
        )

    def recent(self) -> range:
        """The last kernels and the step before them, latest first."""
        first = len(self.steps) - 1
        while first > max(len(self.steps) - _REACH, 0) and isinstance(self.steps[first].step, Launch):
            first -= 1
        return range(len(self.steps) - 1, max(first, 0) - 1, -1)

    def open_contraction(self) -> tuple[int, Contraction] | None:
        for at in self.recent()[-1:]:
            step = self.steps[at].step
            if isinstance(step, Contraction) and not (step.reason or step.epilogue) and self.can_sink(at):
                return at, step
        return None

    def with_epilogue(self, step: Contraction, launch: Launch) -> Contraction | None:
        results = self.written(step)
        layouts = [self.plan.values[result].layout for result in results & self.touched(launch)]
        points = product(axis.size for axis in launch.kernel.axes)
        fits = layouts and all(layout and product(layout.shape) == points for layout in layouts)
        if (
            not fits
            or self.written(launch) & self.touched(step)
            or not isinstance(step.operation, _TAKE_EPILOGUES)
        ):
            return None
        return replace(step, epilogue=launch)

    def with_products(self, step: Contraction, other: Contraction) -> Contraction | None:
        first, second = (self.plan.values[each.arguments[0] or 0] for each in (step, other))
        is_shared = step.arguments[0] == other.arguments[0] or (isinstance(first, View) and first == second)
        is_alike = isinstance(step.operation, contractions.Matmul) and step.operation == other.operation
        if not is_shared or not is_alike or other.reason or self.written(step) & self.touched(other):
            return None
        # Weights that a kernel makes are better off with a prologue, which only a single matmul can have.
        weights = {self.plan.root(each.arguments[1] or 0) for each in (step, other)}
        if self.takes_prologues and any(root >= self.plan.inputs for root in weights & self.stored):
            return None
        arguments, results = step.arguments + other.arguments[1:], step.results + other.results
        dtypes = step.dtypes[: len(step.arguments)] + other.dtypes[1:] + step.dtypes[len(step.arguments) :]
        return Contraction(step.operation, arguments, results, dtypes, _together(step.origin, other.origin))

    def add(self, position: int, step: Step) -> None:
        if isinstance(step, Launch | Contraction) and (found := self.open_contraction()):
            at, last = found
            joined = (
                self.with_epilogue(last, step) if isinstance(step, Launch) else self.with_products(last, step)
            )
            if joined:
                self.steps.append(_Joined(joined, (*self.steps.pop(at).positions, position)))
                return
        self.steps.append(_Joined(step, (position,)))

    def makes_operand(self, launch: Launch, step: Contraction) -> bool:
        """Whether it only makes an operand that nothing else needs, which then need never be whole."""
        (root, *others), operands = self.written(launch) or {-1}, step.arguments[:2]
        is_operand = root in (self.plan.root(each) for each in operands if each is not None)
        is_plain = not any(axis.reduced for axis in launch.kernel.axes)
        is_private = is_operand and isinstance(self.plan.values[root], Buffer) and self.uses[root] == 2
        is_undisturbed = not step.epilogue or not self.written(step.epilogue) & self.touched(launch)
        return is_private and is_plain and is_undisturbed and not others

    def add_with_prologue(self, joined: _Joined) -> None:
        step = joined.step
        is_matmul = isinstance(step, Contraction) and isinstance(step.operation, contractions.Matmul)
        if isinstance(step, Contraction) and is_matmul and not step.reason and len(step.results) == 1:
            launches = {at: s for at in self.recent() if isinstance(s := self.steps[at].step, Launch)}
            fitting = [
                at
                for at, launch in launches.items()
                if self.makes_operand(launch, step) and self.can_sink(at)
            ]
            if fitting:
                at = max(fitting, key=lambda at: launches[at].origin.bytes_moved)
                joined = joined._replace(step=replace(step, prologue=launches[at]))
                # A check needs the whole operand, so the kernel then runs by itself too.
                if not self.plan.regions:
                    del self.steps[at]
        self.steps.append(joined)


def join_neighbours(plan: Plan, *, is_training: bool) -> Plan:
    """A prologue keeps what it reads alive for longer, which a training step has no memory for."""
    if not any(isinstance(step, Contraction) for step in plan.steps):
        return plan
    joiner = _Joiner(plan, takes_prologues=not is_training)
    for position, step in enumerate(plan.steps):
        joiner.add(position, step)
    if joiner.takes_prologues:
        steps, joiner.steps = joiner.steps, []
        for joined in steps:
            joiner.add_with_prologue(joined)
    moved = {old: new for new, each in enumerate(joiner.steps) for old in each.positions}
    spans = ((region, [moved[old] for old in range(region.start, region.end)]) for region in plan.regions)
    regions = tuple(region._replace(start=min(span), end=max(span) + 1) for region, span in spans if span)
    return replace(plan, steps=tuple(each.step for each in joiner.steps), regions=regions)
