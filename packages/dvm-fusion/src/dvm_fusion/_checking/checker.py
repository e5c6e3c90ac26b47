"""Adding to a plan, around each region, the calls that compare it with its reference."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from .._ir.plan import Call, External, Plan, Ref, Step
from .._loader import LoadedPlan
from .._options import Options
from .judge import copies, first_difference
from .reproducer import write_test


class AccuracyError(RuntimeError):
    """A kernel's result differs from its reference's."""


def check(got: Sequence[torch.Tensor], reference: LoadedPlan, saved: Any, made: Any, *place: Any) -> None:
    """Each argument of the reference was either `saved` before the steps, or `made` by them."""
    args = [late if early is None else early for early, late in zip(saved, made, strict=True)]
    with torch.no_grad(), torch.autocast(got[0].device.type, enabled=False):
        problem = first_difference(got, reference, args)
    if problem is None:
        return
    name, sources, folder, backend, options = place
    try:
        sequel = f"To repeat it, run {write_test(Path(folder), name, reference.plan, args, backend, options)}"
    except OSError as error:
        sequel = f"No test could be written to DVM_FUSION_CHECK's folder: {error}"
    raise AccuracyError(f"{name} (from {', '.join(sources) or 'no line of yours'}): {problem}. {sequel}")


def with_checks(plan: Plan, options: Options) -> Plan:
    """The calls only borrow, so that memory is shared just as it is without them."""
    chosen = {"isa": options.isa, "cpu_matmul": bool(options.matmul_dtypes), "npu_matmul": options.npu_matmul}
    values = list(plan.values)
    before: dict[int, list[Step]] = defaultdict(list)
    for start, end, inputs, outputs, reference, origin in plan.regions:
        if outputs:
            values += [External(), External()]
            saved, place = len(values) - 2, (origin.name, origin.sources, options.check, options.backend)
            # An epilogue's operand is made in the same step.
            is_late = [
                isinstance(x, Ref) and plan.lifetimes.get(plan.root(x.value), (-1,))[0] >= start
                for x in inputs
            ]
            early, late = (
                tuple(x if now is wanted else None for x, now in zip(inputs, is_late, strict=True))
                for wanted in (False, True)
            )
            arguments = outputs, reference, Ref(saved), late, *place, chosen
            before[start].append(Call(copies, (early,), {}, saved, borrows=True))
            before[end].append(Call(check, arguments, {}, saved + 1, borrows=True))
    steps = [each for position, step in enumerate(plan.steps) for each in (*before[position], step)]
    steps += before[len(plan.steps)]
    return dataclasses.replace(plan, values=tuple(values), steps=tuple(steps), regions=())
