"""Running several layers of a convolutional net over one band of rows, while that is in cache.

Two convolutions or poolings are joined if one hands large channels-last images to the other and to nothing
else, and either would wait for that memory. All the filters must fit into the cache beside the band, whose
height the runtime chooses.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from .._ir import contractions
from .._ir.plan import Buffer, Contraction, Launch, Layout, Plan, Step, refs_in
from .._ir.sizes import Size, product

SMALLEST_IMAGES = 1 << 20  # bytes; less than that stays in cache anyway
LARGEST_FILTERS = 1 << 19  # bytes, of all the layers together
# With more multiply-adds for each element, both layers hide the wait for memory behind their arithmetic.
MOST_WORK = 49
MOST_LAYERS = 6  # each adds to the rows that neighbouring threads both compute


def _is_channels_last(layout: Layout | None) -> bool:
    return layout is not None and len(layout.shape) == 4 and layout.strides[1] == 1 and layout.shape[1] != 1


class _Chains:
    def __init__(self, plan: Plan, example: Callable[[Size], int | None]) -> None:
        self.plan, self.example = plan, example
        self.users = Counter(root for step in plan.steps for root in self.plan.touched(step))
        self.users.update(map(plan.root, refs_in(plan.outputs)))
        self.steps: list[Step] = []
        self.chain: list[Contraction] = []
        self.waiting: list[Launch] = []  # kernels after the chain, which its next layer would need first

    def bytes_of(self, value: int | None) -> int:
        layout = None if value is None else self.plan.values[value].layout
        return (self.example(product(layout.shape)) or 0) * layout.dtype.itemsize if layout else 0

    def is_layer(self, step: Contraction) -> bool:
        operation = step.operation
        return (
            isinstance(operation, contractions.Convolution | contractions.Pooling)
            and not getattr(operation, "is_gradient", False)
            # A net whose layers sum in int32 was slower in bands.
            and step.dtypes[-1].is_floating_point
            and _is_channels_last(self.plan.values[step.results[0] or 0].layout)
            and self.writes_only_buffers(step)
        )

    def writes_only_buffers(self, step: Launch | Contraction) -> bool:
        """Other values may share memory with each other in ways that the plan does not know."""
        return all(isinstance(self.plan.values[root], Buffer) for root in self.plan.written(step))

    def is_independent(self, step: Launch | Contraction, but: int | None = None) -> bool:
        """Whether it shares no memory with the chain that either of them writes, but for one value."""
        touched, written = self.plan.touched(step) - {but}, self.plan.written(step)
        return not any(
            written & self.plan.touched(each) or touched & self.plan.written(each) for each in self.chain
        )

    def work_of(self, step: Contraction) -> tuple[float, float]:
        """Its multiply-adds for each element of its images, and for each of its result."""
        operation: Any = step.operation
        layouts: Any = (self.plan.values[x or 0].layout for x in (step.arguments[0], step.results[0]))
        inputs, outputs = (self.example(layout.shape[1]) or 1 for layout in layouts)
        area = math.prod(operation.window.kernel_size) / getattr(operation, "groups", inputs)
        return area * outputs / math.prod(operation.window.stride), area * inputs

    def continues_chain(self, step: Contraction) -> bool:
        last, (images, *others) = self.chain[-1], step.arguments
        root, written = self.plan.root(images or 0), self.plan.written(last)
        reads_it_elsewhere = root in self.plan.touched(replace(step, arguments=tuple(others)))
        is_private = root in written and all(self.users[each] == 1 + (each == root) for each in written)
        filters = sum(self.bytes_of(x) for layer in (*self.chain, step) for x in layer.arguments[1:2])
        return (
            is_private
            and not reads_it_elsewhere
            and getattr(self.plan.values[images or 0], "offset", 0) == 0
            and _is_channels_last(self.plan.values[images or 0].layout)
            and self.is_independent(step, but=root)
            and max(map(self.bytes_of, (*written, *step.results))) >= SMALLEST_IMAGES
            and min(self.work_of(last)[1], self.work_of(step)[0]) <= MOST_WORK
            and filters <= LARGEST_FILTERS
            and len(self.chain) < MOST_LAYERS
        )

    def end_chain(self) -> None:
        for at, layer in enumerate(self.chain if len(self.chain) > 1 else ()):
            banded = self.plan.written(layer)
            if at + 1 == len(self.chain):
                banded = {
                    x for x in banded if self.users[x] == 1 and x == self.plan.root(layer.results[0] or 0)
                }
            self.chain[at] = replace(layer, joins_previous=at > 0, banded=tuple(sorted(banded)))
        self.steps += [*self.chain, *self.waiting]
        self.chain, self.waiting = [], []

    def add(self, step: Step) -> None:
        if isinstance(step, Contraction) and self.is_layer(step):
            if self.chain and self.continues_chain(step):
                self.steps += self.waiting
                self.waiting = []
            else:
                self.end_chain()
            self.chain.append(step)
        elif (
            self.chain
            and isinstance(step, Launch)
            and self.writes_only_buffers(step)
            and self.is_independent(step)
        ):
            self.waiting.append(step)
        else:
            self.end_chain()
            self.steps.append(step)


def join_in_bands(plan: Plan, example: Callable[[Size], int | None]) -> Plan:
    """`example` gives the number that tracing saw for a size. The plan's memory must be shared already."""
    if plan.regions or not any(
        isinstance(getattr(step, "operation", None), contractions.Convolution) for step in plan.steps
    ):
        return plan
    chains = _Chains(plan, example)
    for step in plan.steps:
        chains.add(step)
    chains.end_chain()
    return replace(plan, steps=tuple(chains.steps))
