"""`mode="reduce-overhead"`: cutting a plan into the stretches that can be captured, and the steps between."""

import dataclasses
import operator
import os
from collections.abc import Sequence
from typing import Any

import torch

from ..._ir.evaluate import symbols_in
from ..._ir.graph import Node, tensors_in
from ..._ir.plan import Binding, Call, DeviceLaunch, External, Plan, Ref, Step, refs_in, results_of, values_of
from ..._torch import OpOverload

_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_FEWEST_LAUNCHES = 3  # a replay copies its tensors in and out, which a shorter stretch would not repay


CAPTURED = "captured"  # the target of a call whose first argument is a stretch, as a plan


def why_not_captured(node: Node) -> str:
    """For a call of ATen or Python."""
    op, tensors = node.function, tensors_in([each.type for each in (node, *node.operands)])
    if op is operator.getitem or not tensors:
        return ""
    if any(x.is_cpu for x in tensors):
        return "it has tensors on the CPU"
    waits = not isinstance(op, OpOverload) or not _NEEDS_VALUES.isdisjoint(op.tags)
    if node.label in (
        "index",
        "index_put",
        "_index_put_impl_",
        "index_put_",
    ):  # only a mask has to be counted
        waits = any(x.type.dtype in (torch.bool, torch.uint8) for x in node.args[1] if x)
    if waits:
        return f"it calls {getattr(op, '__name__', op)}, which may wait for the device"
    if op.namespace == "npu" and "fusion_attention" in op.__name__:
        if "_v3" not in op.__name__:
            return "torch_npu cannot capture this chip's attention"
        # Its seed would be on the device, where a backward that is not captured cannot read it.
        if node.named_arguments()["keep_prob"] < 1:
            return "it has attention with dropout"
    return ""


def _renumbered(nest: Any, numbers: dict[int, int]) -> Any:
    if isinstance(nest, Ref):
        return Ref(numbers[nest.value])
    if isinstance(nest, tuple | list):
        return (list if isinstance(nest, list) else tuple)(_renumbered(item, numbers) for item in nest)
    return {key: _renumbered(item, numbers) for key, item in nest.items()} if isinstance(nest, dict) else nest


def _launches(steps: Sequence[Any]) -> int:
    return sum(len(step.kernels) if isinstance(step, DeviceLaunch) else bool(step.reason) for step in steps)


def _outline(steps: Sequence[Any], needed: set[int], values: list[Any]) -> list[Step]:
    """One call of the steps, and then a step that takes each result that others need."""
    made = [step.result for step in steps]
    inside = set(made)
    given = list(dict.fromkeys(value for step in steps for value in step.operands if value not in inside))
    symbols = symbols_in(
        [step.graph.symbols if isinstance(step, DeviceLaunch) else (step.args, step.kwargs) for step in steps]
    )
    inputs = len(given) + len(symbols)
    numbers = {value: at for at, value in enumerate(given)} | {
        value: at for at, value in enumerate(made, inputs)
    }
    inner = tuple(
        dataclasses.replace(
            step, operands=tuple(map(numbers.__getitem__, step.operands)), result=numbers[step.result]
        )
        if isinstance(step, DeviceLaunch)
        else dataclasses.replace(
            step,
            args=_renumbered(step.args, numbers),
            kwargs=_renumbered(step.kwargs, numbers),
            result=numbers[step.result],
        )
        for step in steps
    )
    outputs = [value for value in made if value in needed]
    bindings = tuple(Binding(symbol, at) for at, symbol in enumerate(symbols, len(given)))
    body = Plan(
        inputs,
        (External(),) * (inputs + len(made)),
        bindings,
        inner,
        tuple(Ref(numbers[value]) for value in outputs),
    )
    values.append(External())
    call = Call(CAPTURED, (body, *map(Ref, given), *symbols), {}, len(values) - 1)
    return [
        call,
        *(Call(operator.getitem, (Ref(call.result), at), {}, value) for at, value in enumerate(outputs)),
    ]


def cut_for_capture(plan: Plan) -> tuple[Plan, str]:
    """The plan with a call of `CAPTURED` for each stretch, and why there is none if that is so."""
    if os.environ.get("TASK_QUEUE_ENABLE") == "2":
        return plan, "torch_npu captures nothing under TASK_QUEUE_ENABLE=2"
    # The values that no capture can take: those on the CPU, and the tuples that are made outside it.
    outside = {number for number, value in enumerate(plan.values) if value.layout}
    sizes = {binding.value for binding in plan.bindings}
    picks = (step for step in plan.steps if isinstance(step, Call) and step.target is operator.getitem)
    tuples = {value for step in picks for value in step.operands}
    parts: list[tuple[list[Step], list[Step]]] = [([], [])]  # the steps before a stretch, and the stretch
    reasons = []
    for step in plan.steps:
        is_pick = isinstance(step, Call) and step.target is operator.getitem
        reason = (
            step.uncaptured
            if isinstance(step, Call)
            else ""
            if isinstance(step, DeviceLaunch)
            else "it has tensors on the CPU"
        )
        if is_pick and not step.operands:  # a constant
            parts[-1][0].append(step)
        elif reason or not sizes.isdisjoint(results_of(step)) or not outside.isdisjoint(values_of(step)):
            parts += [([], [])] * bool(parts[-1][1])
            parts[-1][0].append(step)
            reasons += [reason] * bool(reason)
            # A view of a CPU tensor has no layout of its own to show it.
            is_view = isinstance(step, Call) and not reason and not is_pick
            outside.update(value for value in results_of(step) if is_view or value in tuples)
        else:
            parts[-1][1].append(step)
    steps: list[Step] = []
    values = list(plan.values)
    for before, stretch in parts:
        own = set(map(id, stretch))
        others = (value for step in plan.steps if id(step) not in own for value in values_of(step))
        is_worth_it = _launches(stretch) >= (_FEWEST_LAUNCHES if reasons else 1)
        steps += [
            *before,
            *(_outline(stretch, {*others, *refs_in(plan.outputs)}, values) if is_worth_it else stretch),
        ]
    if len(values) == len(plan.values):
        return plan, next(iter(reasons), "it has tensors on the CPU")
    return dataclasses.replace(plan, values=tuple(values), steps=tuple(steps)), ""
