"""Where a plan's values live: over an operand that is no longer needed, in the arena, or in a tensor."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from .._ir import loop
from .._ir.evaluate import symbols_in
from .._ir.plan import Buffer, Contraction, External, Launch, Layout, Plan, View, refs_in, values_of
from .._ir.sizes import product, span
from .concatenation import concatenate_in_place

_TRAINING_SHARE = 16  # a training graph's arena takes at most so small a part of its inputs' bytes
_LARGE_BYTES = 1 << 20  # torch's allocator keeps smaller blocks by itself


def _escapes(plan: Plan) -> Counter[int]:
    """How often each root is handed to someone who may keep it, alias it or change it."""
    calls = [step for step in plan.steps if not isinstance(step, Launch | Contraction)]
    handed = [value for step in calls if not getattr(step, "borrows", False) for value in step.operands]
    return Counter(map(plan.root, (*handed, *refs_in(plan.outputs))))


def _can_overwrite(kernel: loop.Kernel, store: loop.Store, new: Layout, source: int, old: Layout) -> bool:
    """Whether the kernel reads `source` only at the place that this store then writes."""
    if old.dtype != new.dtype or product(old.shape) != product(new.shape):
        return False
    offset = store.access.offset(new.strides)
    return all(
        value.op == "load" and not value.access.clipped and value.access.offset(old.strides) == offset
        for value in kernel.values
        if isinstance(value, loop.Load | loop.Index) and value.access.tensor == source
    )


def _fills(kernel: loop.Kernel, store: loop.Store) -> bool:
    """Whether this store alone writes every element of its tensor, one for each point of the loop."""
    tensor = store.access.tensor or 0
    is_alone = sum(other.access.tensor == tensor for other in kernel.stores) == 1
    is_everywhere = bool(kernel.axes) and len(store.access.axes()) == len(kernel.axes)
    points = product(axis.size for axis in kernel.axes)
    return is_alone and is_everywhere and points == product(kernel.tensors[tensor].shape)


def _reading_from(step: Launch, source: int, store: loop.Store) -> Launch:
    """The VM guards an update in place only if the load and the store name the same tensor."""

    def moved(access: loop.Access) -> loop.Access:
        tensor, position, clipped = store.access if access.tensor == source else access
        return loop.Access(tensor and tensor - (tensor > source), position, clipped)

    tensors = step.kernel.tensors
    kernel = step.kernel.with_accesses(moved)._replace(tensors=tensors[:source] + tensors[source + 1 :])
    return Launch(kernel, step.operands[:source] + step.operands[source + 1 :], step.origin)


def _overwrite_dead_operands(plan: Plan) -> Plan:
    escapes, ends = _escapes(plan), {root: end for root, (_, end) in plan.lifetimes.items()}
    homes: dict[int, int] = {}  # for each buffer that takes over a root's memory, that root

    def home(value: int) -> int:
        return homes.get(root := plan.root(value), root)

    def is_dead(root: int, position: int) -> bool:
        is_ours = isinstance(owner := plan.values[root], Buffer) or getattr(owner, "is_owned", False)
        return is_ours and ends[root] == position and not escapes[root]

    def overwrite(step: Launch, store: loop.Store, position: int, busy: set[int]) -> Launch:
        kernel, result = step.kernel, step.operands[store.access.tensor or 0]
        new, roots = plan.values[result], [home(value) for value in step.operands]
        # Each escape would make a tensor of its own, and autograd would not know them as one.
        if not isinstance(new, Buffer) or plan.lifetimes[result][0] != position or escapes[result] > 1:
            return step
        sources = set(range(len(roots))) - {each.access.tensor for each in kernel.stores}
        # The youngest operand is the likeliest to be in cache.
        for source in sorted(sources, key=lambda at: -plan.lifetimes[plan.root(step.operands[at])][0]):
            root, old = roots[source], plan.values[step.operands[source]].layout
            is_free = is_dead(root, position) and roots.count(root) == 1 and _fills(kernel, store)
            if (
                is_free
                and root not in busy
                and old
                and _can_overwrite(kernel, store, new.layout, source, old)
            ):
                homes[result], ends[root], escapes[root] = root, ends[result], escapes[result]
                return _reading_from(step, source, store)
        return step

    def overwrite_all(step: Launch, position: int, busy: set[int]) -> Launch:
        for number in range(len(step.kernel.stores)):
            step = overwrite(step, step.kernel.stores[number], position, busy)
        return step

    steps, values = list(plan.steps), list(plan.values)
    for position, step in enumerate(steps):
        if isinstance(step, Launch):
            steps[position] = overwrite_all(step, position, set())
        elif isinstance(step, Contraction) and step.epilogue:
            # The contraction still reads its operands while the epilogue writes.
            busy = set(map(home, values_of(replace(step, results=(), epilogue=None))))
            steps[position] = replace(step, epilogue=overwrite_all(step.epilogue, position, busy))
    for number, value in enumerate(values):
        if not isinstance(value, External) and plan.root(number) in homes:
            values[number] = View(value.layout, home(number), getattr(value, "offset", 0))
    return replace(plan, values=tuple(values), steps=tuple(steps))


def _move_into_arena(plan: Plan, is_wanted: Callable[[Layout], bool] = bool) -> Plan:
    """The arena is laid out when a call begins, so a size that only a later step finds out rules it out."""
    early = {binding.symbol for binding in plan.bindings if binding.value < plan.inputs}
    escapes, values = _escapes(plan), list(plan.values)
    for number, value in enumerate(values):
        is_private = isinstance(value, Buffer) and not escapes[number]
        if (
            is_private
            and value.layout
            and early.issuperset(symbols_in(value.layout))
            and is_wanted(value.layout)
        ):
            values[number] = Buffer(value.layout, in_arena=True)
    return replace(plan, values=tuple(values))


def _bytes(layout: Layout) -> int:
    """Of a tensor of fixed sizes. A broadcast counts by its memory, and a slice by its elements."""
    return min(math.prod(layout.shape), span(layout.shape, layout.strides)) * layout.dtype.itemsize


def _with_training_arena(plan: Plan) -> Plan:
    """Gives a graph of a training step a small arena, for the values that would cost the most page faults.

    The step's peak can equal eager's to the byte, and the arena comes on top. The graph's inputs are all
    alive at once in eager too, so a share of them is at most that share of eager's peak.
    """
    inputs = [value.layout for value in plan.values[: plan.inputs] if value.layout]
    limit = 0 if symbols_in(inputs) else sum(map(_bytes, inputs)) // _TRAINING_SHARE
    if limit < _LARGE_BYTES:
        return plan
    plan = _move_into_arena(plan, lambda layout: not symbols_in(layout) and _bytes(layout) >= _LARGE_BYTES)
    return replace(plan, arena_limit=limit)


def share_memory(plan: Plan, *, is_training: bool = False) -> Plan:
    plan = _overwrite_dead_operands(plan)
    return _with_training_arena(plan) if is_training else _move_into_arena(concatenate_in_place(plan))
