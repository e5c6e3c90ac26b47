"""Running a trace: on a plan that fits it, on a new one, or call by call while planning would not pay."""

import operator
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..._ir.graph import Graph
from ..._ir.plan import Plan
from ..._loader import LoadedPlan
from ..._options import Options
from ..._passes.outlining import outline_repeats
from ..._passes.quantized.weights import inputs_worth_repacking
from ..._targets.host.watching import can_be_watched
from ..collector import collector_paused
from ..pipeline import plan_graph
from .calls import Call, Effect
from .symbolic import Pattern, taking
from .to_graph import fill_in, to_graph
from .trace import Trace

_MOST_STRUCTURES = 256
_MOST_CALLS = 200_000  # in all the structures together
_MOST_VARIANTS = 4
_MOST_EXAMPLES = 6
# Planning may take this long, and then this share of what eager would have taken for the traces so far.
_FIRST_SECONDS, _SHARE = 0.5, 0.2
_SECONDS_A_PLAN, _SECONDS_A_CALL = 3e-3, 0.05e-3

_form, _seconds = operator.attrgetter("form"), operator.attrgetter("seconds")


_lock = threading.RLock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)  # another thread may have been planning


class _Variant(NamedTuple):
    pattern: Pattern
    inputs: Callable[[Sequence[Any]], tuple[Any, ...]]
    plan: LoadedPlan


class _Structure(NamedTuple):
    """The traces with the same operators, constants, wiring and outputs."""

    variants: list[_Variant]
    examples: list[tuple[Call, ...]]  # those that no variant fitted


def replay(trace: Trace, outputs: Sequence[int]) -> list[torch.Tensor]:
    """Runs the calls one by one, as eager would have."""
    values: dict[int, Any] = {~position: tensor for position, tensor in enumerate(trace.inputs)}
    last_use = {slot: at for at, slot in enumerate(trace.operands) if slot >= 0}
    for slot in outputs:
        last_use[slot] = -1
    first = slot = 0
    for call in trace.calls:
        (op, args, kwargs, _), slots = call.signature, trace.operands[first : first + len(call.operands)]
        args, kwargs = fill_in((args, kwargs), map(values.__getitem__, slots))
        made = op(*args, **kwargs)
        if call.effect is Effect.WRITE:
            args[0].copy_(made)
        for result, _ in zip(made if isinstance(made, tuple | list) else [made], call.results, strict=False):
            if slot in last_use:
                values[slot] = result
            slot += 1
        for at, used in enumerate(slots, first):
            if last_use.get(used) == at:
                del values[used]
        first += len(slots)
    return [values[slot] for slot in outputs]


def _weights(graph: Graph, inputs: Sequence[Any]) -> list[int]:
    """The positions of the parameters, and of batch norm's statistics, among the graph's inputs."""
    norms = graph.find(torch.ops.aten._native_batch_norm_legit_no_training.default)
    statistics = {operand for norm in norms for operand in norm.operands[1:]}
    return [
        position
        for position, (node, value) in enumerate(zip(graph.inputs, inputs, strict=True))
        if (isinstance(value, torch.nn.Parameter) or node in statistics) and can_be_watched(value)
    ]


class Plans:
    """The plans of one fused function or module. `observe` hears of each one that is about to run."""

    def __init__(self, options: Options, observe: Callable[[Plan], None] | None = None) -> None:
        self.options, self._observe = options, observe
        self._structures: OrderedDict[Any, _Structure] = OrderedDict()
        self._calls = 0
        self._credit = _FIRST_SECONDS

    def _structure(self, key: Any) -> _Structure:
        if structure := self._structures.get(key):
            self._structures.move_to_end(key)
            return structure
        self._calls += len(key[0])
        while self._structures and (len(self._structures) >= _MOST_STRUCTURES or self._calls > _MOST_CALLS):
            self._calls -= len(self._structures.popitem(last=False)[0][0])
        return self._structures.setdefault(key, _Structure([], []))

    @property
    def must_plan(self) -> bool:
        """A call that runs in eager rounds as eager does, so its last bits may differ from a plan's."""
        return bool(self._observe or self.options.check or torch.are_deterministic_algorithms_enabled())

    def _can_afford(self, calls: int) -> bool:
        if self.must_plan:
            return True
        cost = _SECONDS_A_PLAN + _SECONDS_A_CALL * calls
        self._credit -= cost * (is_affordable := cost <= self._credit)
        return is_affordable

    def _make_variant(self, trace: Trace, outputs: Sequence[int], pattern: Pattern) -> _Variant:
        graph, positions = to_graph(trace, pattern.signatures(), outputs, pattern.examples)
        inputs = taking(positions)
        weights = _weights(graph, (*pattern.examples, *inputs(trace.inputs))) if self.options.freezing else ()
        weights = sorted({*weights, *inputs_worth_repacking(graph)})
        # Each set of frozen weights has constants of its own, and a report counts each layer.
        graph = graph if weights or trace.sources else outline_repeats(graph)
        plan = plan_graph(graph, self.options, is_training=trace.is_training, weights=weights)
        return _Variant(pattern, inputs, LoadedPlan(plan, self.options))

    def prepare(self, trace: Trace, outputs: tuple[int, ...]) -> tuple[LoadedPlan, list[Any]] | None:
        """The plan and its arguments, or None if the trace is better replayed."""
        calls = tuple(trace.calls)
        key: Any = tuple(map(_form, calls)), tuple(trace.operands), outputs, trace.is_training
        if self.options.freezing or trace.sources:
            key += (tuple([isinstance(x, torch.nn.Parameter) for x in trace.inputs]), tuple(trace.sources))
        with _lock:
            variants, examples = self._structure(key)
            for variant in variants:
                if (symbols := variant.pattern.match(calls)) is not None:
                    break
            else:
                if not self._can_afford(len(calls)):
                    return None
                examples[:] = *examples[1 - _MOST_EXAMPLES :], calls
                with collector_paused():
                    variant = self._make_variant(trace, outputs, Pattern(examples))
                variants[:] = *variants[1 - _MOST_VARIANTS :], variant
                symbols = tuple(variant.pattern.examples.values())
        if self._observe:
            self._observe(variant.plan.plan)
        return variant.plan, [*symbols, *variant.inputs(trace.inputs)]

    def earn(self, trace: Trace) -> float:
        """Returns how long eager would have computed."""
        seconds: float = sum(map(_seconds, trace.calls))
        self._credit += _SHARE * seconds
        return seconds
