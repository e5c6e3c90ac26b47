"""Running one contraction of a plan by itself, with its prologue and epilogue, on made-up tensors."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from dvm_fusion._extension import LoadedPlan, bytecode, evaluate, options, plan, sizes

_MOST_COPIES = 32
_FILLER = 0.01  # no kernel takes a slow path for it


class Rehearsal(NamedTuple):
    """Equal for the layers that repeat. All its layouts are numbers: the sizes that tracing saw."""

    values: tuple[plan.Value, ...]  # the step's tensors, then its symbols, and then the views
    bindings: tuple[plan.Binding, ...]
    step: plan.Contraction
    weights: tuple[int, ...]  # the tensors that come from outside the plan

    @classmethod
    def of(cls, step: plan.Contraction, whole: plan.Plan) -> "Rehearsal | None":
        """None if the size of one of its tensors is not known beforehand."""
        used = dict.fromkeys(plan.values_of(step))
        roots = list(dict.fromkeys(map(whole.root, used)))
        views = [value for value in used if value not in roots]
        examples = {each.symbol: each.example for each in whole.bindings if each.example is not None}
        kept = [whole.values[value] for value in (*roots, *views)]
        layouts = tuple((*value.layout[1:], getattr(value, "offset", 0)) for value in kept if value.layout)
        codes = [bytecode.assemble(part.kernel) for part in (step.prologue, step.epilogue) if part]
        symbols = evaluate.symbols_in([(code.sizes, code.scalars) for code in codes])
        if len(layouts) < len(kept) or not examples.keys() >= {*symbols, *evaluate.symbols_in(layouts)}:
            return None
        numbers = {value: at for at, value in enumerate(roots)}
        numbers |= {value: at for at, value in enumerate(views, len(roots) + len(symbols))}
        values: list[plan.Value] = []
        traced = evaluate.evaluated(layouts, examples)
        for value, (shape, strides, offset) in zip(kept, traced, strict=True):
            assert value.layout
            layout = plan.Layout(value.layout.dtype, shape, strides)
            if isinstance(value, plan.View):
                values.append(plan.View(layout, numbers[value.base], offset))
            else:
                values.append(plan.External(layout))
        values[len(roots) : len(roots)] = [plan.External()] * len(symbols)

        def renumbered(old: tuple[Any, ...]) -> tuple[Any, ...]:
            return tuple(map(numbers.get, old))

        def alone(part: plan.Launch | None) -> plan.Launch | None:
            return part and plan.Launch(part.kernel, renumbered(part.operands), plan.Origin(part.origin.name))

        return cls(
            tuple(values),
            tuple(plan.Binding(s, at, example=examples[s]) for at, s in enumerate(symbols, len(roots))),
            dataclasses.replace(
                step,
                arguments=renumbered(step.arguments),
                results=renumbered(step.results),
                origin=plan.Origin(step.origin.name),
                prologue=alone(step.prologue),
                epilogue=alone(step.epilogue),
                joins_previous=False,
                banded=(),
            ),
            tuple(numbers[root] for root in roots if isinstance(whole.values[root], plan.External)),
        )

    @property
    def _layouts(self) -> list[plan.Layout]:
        return [value.layout for value in self.values if isinstance(value, plan.External) and value.layout]

    @property
    def elements(self) -> int:
        """Of its first result."""
        first: Any = self.step.results[0]
        layout: Any = self.values[first].layout
        return int(math.prod(layout.shape))

    def bytes(self, *, only_weights: bool = False) -> int:
        counted = (each for at, each in enumerate(self._layouts) if at in self.weights or not only_weights)
        return sum(sizes.span(shape, strides) * dtype.itemsize for dtype, shape, strides in counted)

    def launcher(self, settings: options.Options, tuning: plan.Tuning | None) -> Callable[..., Any]:
        """It takes what `inputs` gives."""
        step = dataclasses.replace(self.step, tuning=tuning)
        alone = plan.Plan(len(self._layouts) + len(self.bindings), self.values, self.bindings, (step,), ())
        run = LoadedPlan(alone, settings).runner.run
        return lambda inputs: run(*next(inputs))

    def inputs(self, cold_bytes: int) -> "itertools.cycle[list[Any]]":
        """In a model, weights come from afar. So the calls go through copies of them, up to so many bytes."""

        def filled(layout: plan.Layout) -> torch.Tensor:
            # Zero is a valid index into anything.
            filler = _FILLER if layout.dtype.is_floating_point else 0
            memory = torch.full([sizes.span(*layout[1:])], filler, dtype=layout.dtype, device="cpu")
            return memory.as_strided(*layout[1:])

        first = [*map(filled, self._layouts), *(binding.example for binding in self.bindings)]
        copies = min(cold_bytes // max(self.bytes(only_weights=True), 1), _MOST_COPIES)
        others = [
            [filled(self._layouts[at]) if at in self.weights else x for at, x in enumerate(first)]
            for _ in range(copies - 1)
        ]
        return itertools.cycle([first, *others])
