"""Joining a contraction with its neighbours: matmuls of the same operand, an epilogue and a prologue.

This is where fusion into a contraction is decided. The runtime only chooses the blocks that those kernels run
on.
"""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from .._ir import contractions, loop
from .._ir.plan import (
    Buffer,
    Call,
    Contraction,
    Launch,
    Layout,
    Origin,
    Plan,
    Step,
    Value,
    View,
    refs_in,
    values_of,
)
from .._ir.sizes import Size, canonical, product

_REACH = 6  # how many kernels may stand between a contraction and its neighbour
_TAKE_REDUCTIONS = contractions.Matmul, contractions.Convolution
_TAKE_EPILOGUES = (
    *_TAKE_REDUCTIONS,
    contractions.Fold,
    contractions.AdaptiveAverage,
    contractions.Interpolation,
    contractions.Pooling,
    contractions.AverageBackward,
)


class _Joined(NamedTuple):
    step: Step
    positions: tuple[int, ...]  # in the plan before


def _together(a: Origin, b: Origin) -> Origin:
    sources = tuple(dict.fromkeys(a.sources + b.sources))
    moved, unfused = a.bytes_moved + b.bytes_moved, a.bytes_unfused + b.bytes_unfused
    return Origin(
        a.name,
        a.ops + b.ops,
        sources,
        moved,
        unfused,
        "; ".join(dict.fromkeys(filter(None, (a.note, b.note)))),
    )


def _memory_order(kernel: loop.Kernel, access: loop.Access, value: Value) -> list[int] | None:
    """The kernel's axes, innermost first, if the access meets one element after another from the first on."""
    if not value.layout or access.clipped:
        return None
    terms, offset = access.offset(value.layout.strides, getattr(value, "offset", 0))
    axis_by_stride = {stride: axis for axis, stride in terms if kernel.axes[axis].size != 1}
    order, stride = [], 1
    while (axis := axis_by_stride.pop(stride, None)) is not None:
        order.append(axis)
        stride = canonical(stride * kernel.axes[axis].size)
    return order if offset == 0 and len(order) == sum(axis.size != 1 for axis in kernel.axes) else None


def _row_length(operation: contractions.Operation, result: Layout) -> Size:
    """The elements that a block of the result can have side by side: N, the channels or the pixels."""
    if isinstance(operation, contractions.Matmul):
        return result.shape[-1]
    return result.shape[1] if result.strides[1] == 1 and result.shape[1] != 1 else product(result.shape[2:])


class _Joiner:
    def __init__(self, plan: Plan, *, takes_prologues: bool) -> None:
        self.plan, self.takes_prologues, self.written = plan, takes_prologues, plan.written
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
        roots = self.plan.touched(step)
        return roots.union(*(self.viewed.get(root, ()) for root in roots))

    def can_sink(self, at: int) -> bool:
        """Whether a step can move past all later ones, which are kernels."""
        step, later = self.steps[at].step, [each.step for each in self.steps[at + 1 :]]
        return not any(
            self.written(step) & self.touched(s) or self.written(s) & self.touched(step) for s in later
        )

    def recent(self) -> range:
        """The positions of the last kernels and of the step before them, latest first."""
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

    def runs_on_blocks(self, step: Contraction, launch: Launch) -> bool:
        """Whether each point needs only its own element, row or group of rows of the step's results."""
        kernel, results, values = launch.kernel, self.written(step), self.plan.values
        layouts = [x for result in results & self.touched(launch) if (x := values[result].layout)]
        points = product(axis.size for axis in kernel.axes)
        if not layouts or any(product(layout.shape) != points for layout in layouts):
            return False

        def order_of(access: loop.Access) -> list[int] | None:
            return _memory_order(kernel, access, values[launch.operands[access.tensor or 0]])

        linked = {at for at, value in enumerate(launch.operands) if self.plan.root(value) in results}
        loads = (v.access for v in kernel.values if isinstance(v, loop.Load) and v.access.tensor in linked)
        order, *others = [*map(order_of, loads)] or [None]
        if order is None or any(other != order for other in others):
            return False
        # The kernel's loops follow its stores, so a store that transposes would make it jump between blocks.
        if any(s.offset is not None or order_of(s.access) not in (None, order) for s in kernel.stores):
            return False
        reduced = [at for at in order if kernel.axes[at].reduced]
        if not reduced or not isinstance(step.operation, _TAKE_REDUCTIONS):
            return not reduced
        first, row_length = order.index(reduced[0]), _row_length(step.operation, layouts[0])
        row = order[:first] or reduced
        # A kernel that reduces along the columns must leave the threads some groups of rows to share out.
        has_groups = not first or order[-1] != reduced[-1]
        is_one_run = order[first : first + len(reduced)] == reduced
        return is_one_run and has_groups and product(kernel.axes[at].size for at in row) == row_length

    def with_epilogue(self, step: Contraction, launch: Launch) -> Contraction | None:
        if not isinstance(step.operation, _TAKE_EPILOGUES) or self.written(launch) & self.touched(step):
            return None
        return replace(step, epilogue=launch) if self.runs_on_blocks(step, launch) else None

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
        (root, *others), values = self.written(launch) or {-1}, self.plan.values
        operands = [values[x] for x in step.arguments[:2] if x is not None and self.plan.root(x) == root]
        # It must be a single matrix, and the whole of what the kernel writes.
        is_operand = any(
            x.layout
            and (whole := values[root].layout)
            and getattr(x, "offset", 0) == 0
            and product(x.layout.shape) == product(x.layout.shape[-2:]) == product(whole.shape)
            for x in operands
        )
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
