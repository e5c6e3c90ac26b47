"""Horizontal fusion: many alike and independent kernels, such as an optimizer's, as one launch."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from .._ir.plan import Launch, Plan, Step

FEWEST = 4


def _independent_runs(plan: Plan, launches: Sequence[Launch]) -> Iterator[list[Launch]]:
    run: list[Launch] = []
    touched: set[int] = set()
    written: set[int] = set()
    for launch in launches:
        roots = [plan.root(value) for value in launch.operands]
        stored = plan.written(launch)
        if stored & touched or written.intersection(roots):
            yield run
            run, touched, written = [], set(), set()
        run.append(launch)
        touched.update(roots)
        written |= stored
    yield run


def fuse_horizontally(plan: Plan) -> Plan:
    """Joins only kernels that update inputs, because new results would all have to be alive at once."""

    def kind(step: Step) -> str | None:
        if not isinstance(step, Launch):
            return None
        roots = [plan.root(value) for value in step.operands]
        updates = all(root < plan.inputs for root in plan.written(step))
        # What a call has returned may be a view of an input.
        is_known = all(root < plan.inputs or getattr(plan.values[root], "is_owned", True) for root in roots)
        return step.origin.name if updates and is_known else None

    steps: list[Step] = []
    for name, alike in itertools.groupby(plan.steps, kind):
        if name is None:
            steps += alike
            continue
        for run in _independent_runs(plan, [step for step in alike if isinstance(step, Launch)]):
            steps += [run[0], *(replace(step, joins_previous=len(run) >= FEWEST) for step in run[1:])]
    return replace(plan, steps=tuple(steps))
