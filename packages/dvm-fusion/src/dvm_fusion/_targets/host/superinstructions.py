"""Covering a sweep's steps with the VM's formulas, each of which takes one pass over the tile."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from ... import _vm
from ..._ir import loop
from ..._ir.primitives import REGISTER_LETTERS
from .sweeps import Action, Section, Step

_COMMUTATIVE = ("add", "mul", "fma")  # in their first two operands


class _Formula(NamedTuple):
    name: str
    tree: Any  # an operand's number, or (op, *parts)
    inner_ops: frozenset[str]


def _tree(node: Any) -> Any:
    return node.value if isinstance(node, ast.Constant) else (node.func.id, *map(_tree, node.args))


def _formulas() -> dict[tuple[str, str], list[_Formula]]:
    """By their last op and their type, the longest first."""
    found = defaultdict(list)
    for name, result, *_ in sorted(_vm.OPCODES, key=lambda opcode: -opcode[0].count("(")):
        if "(" in name:
            tree = _tree(ast.parse(name, mode="eval").body)
            found[tree[0], result].append(
                _Formula(name, tree, frozenset(re.findall(r"(?<=[(,])[a-z]\w*", name)))
            )
    return dict(found)


_FORMULAS = _formulas()
_INNER_OPS = {op for formulas in _FORMULAS.values() for formula in formulas for op in formula.inner_ops}

# The value of each operand, and the values that the formula computes on its way.
_Match = tuple[dict[int, int], tuple[int, ...]]


def _matches(tree: Any, step: Step, makers: dict[int, Step], match: _Match) -> Iterator[_Match]:
    reads = step.reads
    yield from _part_matches(tree[1:], reads, makers, match)
    if step.op in _COMMUTATIVE and reads[0] != reads[1]:
        yield from _part_matches(tree[1:], (reads[1], reads[0], *reads[2:]), makers, match)


def _part_matches(
    parts: Any, values: tuple[int, ...], makers: dict[int, Step], match: _Match
) -> Iterator[_Match]:
    if not parts:
        yield match
        return
    (operands, inner), part, value = match, parts[0], values[0]
    if type(part) is int:
        if operands.get(part, value) == value:
            yield from _part_matches(parts[1:], values[1:], makers, ({**operands, part: value}, inner))
    elif (maker := makers.get(value)) and maker.op == part[0]:
        for deeper in _matches(part, maker, makers, (operands, (*inner, value))):
            yield from _part_matches(parts[1:], values[1:], makers, deeper)


def _merged_run(kernel: loop.Kernel, steps: list[Step], readers: dict[int, set[Step]]) -> list[Step]:
    makers = {step.value: step for step in steps if step.action is Action.COMPUTE and step.reads}
    absorbed: set[int] = set()
    ops_before: dict[int, set[str]] = defaultdict(
        set
    )  # that a formula could reach; most are ruled out by these
    for step in steps:
        for value in step.reads:
            if step.op and value in makers and (makers[value].op in _INNER_OPS):
                ops_before[step.value] |= {makers[value].op, *ops_before[value]}

    def merged(step: Step) -> Step:
        for name, tree, inner_ops in _FORMULAS.get(
            (step.op, REGISTER_LETTERS[kernel.values[step.value].dtype]), ()
        ):
            if not inner_ops <= ops_before[step.value]:
                continue
            for operands, inner in _matches(tree, step, makers, ({}, ())):
                within = {step, *map(makers.__getitem__, inner)}
                if all(readers[value] <= within and value not in operands.values() for value in inner):
                    absorbed.update(inner)
                    return step._replace(op=name, reads=tuple(operands[n] for n in range(len(operands))))
        return step

    return [merged(s) for s in reversed(steps) if s.action is not Action.COMPUTE or s.value not in absorbed][
        ::-1
    ]


def merge_chains(kernel: loop.Kernel, section: Section) -> Section:
    readers = defaultdict(set)
    for step in section.steps:
        for value in step.reads:
            readers[value].add(step)
    # A load may point at what a store overwrites, so no op moves past an update in place.
    loaded = {
        value.access.tensor for value in kernel.values if isinstance(value, loop.Load) and not value.args
    }
    runs: list[list[Step]] = [[]]
    for step in section.steps:
        runs[-1].append(step)
        if step.access and step.access.tensor in loaded:
            runs.append([])
    return Section(section.scope, [step for run in runs for step in _merged_run(kernel, run, readers)])
