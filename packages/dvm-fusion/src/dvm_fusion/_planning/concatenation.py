"""Concatenating in place: a part is made where it belongs in the whole, and its copy is dropped.

A part that only the concatenation needs is computed there anyway. This is for the others, such as a U-Net's
skip connection, and for the results of contractions.
"""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from .._ir import contractions, loop
from .._ir.plan import (
    Buffer,
    Contraction,
    Launch,
    Layout,
    Plan,
    Step,
    View,
    parts_of,
    refs_in,
    results_of,
)
from .._ir.sizes import Affine, Size, canonical, product

_TAKE_STRIDED_RESULTS = (
    contractions.AdaptiveAverage,
    contractions.Convolution,
    contractions.Fold,
    contractions.Interpolation,
    contractions.Pooling,
)


def _offset(plan: Plan, launch: Launch, access: loop.Access) -> Affine:
    value: Any = plan.values[launch.operands[access.tensor or 0]]
    return access.offset(value.layout.strides, getattr(value, "offset", 0))


def _place_of(plan: Plan, launch: Launch, store: loop.Store) -> tuple[int, View] | None:
    """If the store copies a whole buffer of images into another: that buffer, and where it goes."""
    kernel, load = launch.kernel, launch.kernel.values[store.value]
    if not isinstance(load, loop.Load) or load.access.clipped or store.offset is not None:
        return None
    part, whole = (plan.root(launch.operands[x.tensor or 0]) for x in (load.access, store.access))
    old, target = plan.values[part], plan.values[whole]
    if (
        not (isinstance(old, Buffer) and isinstance(target, Buffer))
        or part == whole
        or len(old.layout.shape) != 4
    ):
        return None
    (dtype, shape, strides), (read, start) = old.layout, _offset(plan, launch, load.access)
    written = _offset(plan, launch, store.access)
    # Each of the part's dimensions must be one axis of the loop.
    axes = {(kernel.axes[axis].size, stride): axis for axis, stride in read}
    moved: list[Any] = [
        stride if size == 1 else dict(written.terms).get(axes.get((size, stride), -1))
        for size, stride in zip(shape, strides, strict=True)
    ]
    if (
        start != 0
        or None in moved
        or dtype != target.layout.dtype
        or product(axis.size for axis in kernel.axes) != product(shape)
    ):
        return None
    # Contractions write a matrix of pixels and channels, and are fast if it keeps its order.
    is_in_order = [stride == 1 for stride in moved] == [stride == 1 for stride in strides]
    is_matrix = 1 in shape[2:] or canonical(shape[3] * moved[3]) == moved[2]
    return (
        (part, View(Layout(dtype, shape, tuple(moved)), whole, written.offset))
        if is_in_order and is_matrix
        else None
    )


def _without(launch: Launch, dropped: set[int]) -> Launch | None:
    """The launch without the stores at these positions, and without the operands that only they needed."""
    stores = tuple(store for at, store in enumerate(launch.kernel.stores) if at not in dropped)
    kernel = loop.without_dead_values(launch.kernel._replace(stores=stores))
    if not kernel.values:
        return None
    used = sorted({access.tensor for access in kernel.accesses() if access.tensor is not None})
    kernel = kernel.with_accesses(lambda x: x._replace(tensor=x.tensor and used.index(x.tensor)))
    kernel = kernel._replace(tensors=tuple(kernel.tensors[at] for at in used))
    return Launch(kernel, tuple(launch.operands[at] for at in used), launch.origin)


class _Placer:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.places = plan, dict[int, View]()
        self.parts = [part for step in plan.steps for part in parts_of(step)]
        self.writers, self.layouts = defaultdict(list), defaultdict(set)
        for part in self.parts:
            # A contraction's kernels are parts of their own.
            for root in (
                map(plan.root, results_of(part)) if isinstance(part, Contraction) else plan.written(part)
            ):
                self.writers[root].append(part)
        for number, value in enumerate(plan.values):
            self.layouts[plan.root(number)].add((value.layout, getattr(value, "offset", 0)))
        calls = [step for step in plan.steps if not isinstance(step, Launch | Contraction)]
        self.handed = {root for step in calls for root in plan.touched(step)}
        self.returned = set(map(plan.root, refs_in(plan.outputs)))

    def is_written_once(self, whole: int) -> bool:
        """Every element of a buffer is written, so none is written twice if the counts agree."""
        points: Size = 0
        for writer in self.writers[whole]:
            if not isinstance(writer, Launch):
                return False
            for store in writer.kernel.stores:
                if self.plan.root(writer.operands[store.access.tensor or 0]) == whole:
                    points += (
                        product(writer.kernel.axes[axis].size for axis in store.access.axes())
                        if store.offset is None
                        else 1 << 62
                    )
        layout: Any = self.plan.values[whole].layout
        return bool(canonical(points - product(layout.shape)) == 0)

    def can_move(self, part: int, place: View, copy: Launch) -> bool:
        earlier = self.parts[: next(at for at, each in enumerate(self.parts) if each is copy)]
        return (
            len(self.layouts[part]) == 1
            and self.handed.isdisjoint((part, place.base))
            and part not in self.returned
            and part not in self.places
            and not any(part == other.base for other in self.places.values())
            and place.base not in self.places
            and all(any(writer is each for each in earlier) for writer in self.writers[part])
            and all(
                isinstance(x, Launch) or isinstance(getattr(x, "operation", None), _TAKE_STRIDED_RESULTS)
                for x in self.writers[part]
            )
            and self.is_written_once(place.base)
        )

    def without_copies(self, launch: Launch) -> Launch | None:
        dropped = set()
        for at, store in enumerate(launch.kernel.stores):
            if (found := _place_of(self.plan, launch, store)) and self.can_move(*found, launch):
                self.places[found[0]] = found[1]
                dropped.add(at)
        return _without(launch, dropped) if dropped else launch

    def rewritten(self, step: Step) -> Step | None:
        if isinstance(step, Contraction) and step.epilogue:
            return replace(step, epilogue=self.without_copies(step.epilogue))
        return self.without_copies(step) if isinstance(step, Launch) else step


def concatenate_in_place(plan: Plan) -> Plan:
    """The whole is then needed earlier, so all sizes must be known when the call begins."""
    if (
        plan.regions
        or "aten.cat.default" not in plan.fused_ops
        or any(x.value >= plan.inputs for x in plan.bindings)
    ):
        return plan
    placer = _Placer(plan)
    steps = tuple(filter(None, map(placer.rewritten, plan.steps)))
    values = tuple(placer.places.get(plan.root(number), value) for number, value in enumerate(plan.values))
    return replace(plan, values=values, steps=steps)
