"""Assembling a loop kernel into bytecode.

Bytecode lives only in memory. It is a sequence of int64 words, in which a list starts with its
length, a size is a position among the launch's sizes, and "+1" marks a number that is 0 for none:

    MAGIC, the number of sizes
    list of scalars:   type
    list of axes:      size, reduced
    list of tensors:   dtype, list of sizes
    list of accesses:  tensor+1, scope, clipped, list of (dimension, axis+1, size)
    list of registers: type, scope
    the number of sweeps
    for each section, a list of instructions: opcode, [result], sources..., [operand]
"""

import itertools
import struct
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch

from ... import _vm
from ..._ir import loop
from ..._ir.loop import Scope
from ..._ir.primitives import REGISTER_LETTERS, dtype_name
from ..._ir.sizes import Size
from .rewrites import prepared
from .sweeps import Action, Section, Step, into_sections

MAGIC = 0x44564D01
_OPCODES = {signature: number for number, signature in enumerate(_vm.OPCODES)}

_Key = TypeVar("_Key")


class Instruction(NamedTuple):
    opcode: int
    result: int | None
    sources: tuple[int, ...]
    operand: int | None = None
    note: Any = None  # the operand, for people

    def words(self) -> list[int]:
        parts = (self.opcode, self.result, *self.sources, self.operand)
        return [word for word in parts if word is not None]

    def __str__(self) -> str:
        name, result_type, source_types, dtype = _vm.OPCODES[self.opcode]
        result = "" if self.result is None else f"r{self.result} = "
        operands = [f"r{source}" for source in self.sources] + [str(self.note)] * (self.note is not None)
        return f"{result}{name}.{dtype or source_types[-1:] or result_type} {', '.join(operands)}"


@dataclass(frozen=True)
class Bytecode:
    words: bytes
    sizes: tuple[Size, ...]  # a launch passes the values of these
    scalars: tuple[Any, ...]
    sections: tuple[tuple[Scope, list[Instruction]], ...]

    def __str__(self) -> str:
        return "\n".join(
            line
            for scope, instructions in self.sections
            if instructions
            for line in (f"{scope.name.lower()}:", *(f"  {instruction}" for instruction in instructions))
        )


def _numbered(table: dict[_Key, int], key: _Key) -> int:
    return table.setdefault(key, len(table))


def _listed(items: Iterable[Sequence[int]]) -> list[int]:
    items = list(items)
    return [len(items), *itertools.chain.from_iterable(items)]


class _Assembler:
    def __init__(self, kernel: loop.Kernel) -> None:
        self.kernel = kernel
        self.sizes: dict[Size, int] = {}
        self.scalars: dict[tuple[Any, str], int] = {}
        self.accesses: dict[tuple[loop.Access, Scope], int] = {}
        self.kept: dict[int, int] = {}
        self.registers: list[tuple[str, Scope]] = []
        self.lasting: dict[int, int] = {}  # the registers of uniform and row values
        self.types = [REGISTER_LETTERS[value.dtype] for value in kernel.values]

    def allocate(self, value: int, scope: Scope) -> int:
        self.registers.append((self.types[value], scope))
        return len(self.registers) - 1

    def describe(self, step: Step, scope: Scope) -> tuple[str, str, int | None, Any]:
        """A step's opcode name and tensor dtype, and its operand with a note."""
        value = self.kernel.values[step.value]
        if step.action is Action.COMPUTE and isinstance(value, loop.Apply):
            return step.op, "", None, None
        if step.action in (Action.KEEP, Action.RECALL):
            slot = _numbered(self.kept, step.value)
            return (
                step.action.name.lower(),
                "",
                slot if step.action is Action.RECALL else None,
                f"slot {slot}",
            )
        if step.action is Action.SPREAD:
            return "spread", "", None, None
        if access := step.access or (value.access if isinstance(value, loop.Index | loop.Load) else None):
            op = step.op if step.access else value.op
            in_memory = step.access or isinstance(value, loop.Load)
            stored = dtype_name(self.kernel.tensors[access.tensor or 0].dtype) if in_memory else ""
            return op, stored, _numbered(self.accesses, (access, scope)), access
        if isinstance(value, loop.Scalar):
            key = value.expression, REGISTER_LETTERS[value.dtype]
            return value.op, "", _numbered(self.scalars, key), value.expression
        if isinstance(value, loop.Constant):
            if value.dtype.is_floating_point:
                return value.op, "", struct.unpack("q", struct.pack("d", value.number))[0], value.number
            return (
                value.op,
                "",
                int(-value.number if value.dtype == torch.bool else value.number),
                value.number,
            )
        return step.op, "", None, None

    def assemble(self, section: Section) -> list[Instruction]:
        local = {} if section.scope == Scope.SWEEP else self.lasting
        instructions = []
        for step in section.steps:
            reads = step.reads
            sources = tuple([local[value] if value in local else self.lasting[value] for value in reads])
            result = None
            if step.action is Action.REDUCE:
                result = self.lasting[step.value] = self.allocate(step.value, Scope.ROW)
            elif step.action not in (Action.STORE, Action.KEEP):
                result = local[step.value] = self.allocate(step.value, section.scope)
            name, dtype, operand, note = self.describe(step, section.scope)
            result_type = "-" if result is None else self.types[step.value]
            opcode = _OPCODES[name, result_type, "".join([self.types[value] for value in reads]), dtype]
            instructions.append(Instruction(opcode, result, sources, operand, note))
        return instructions

    def access_words(self, access: loop.Access, scope: Scope) -> list[int]:
        terms = [
            (dim, axis + 1, _numbered(self.sizes, size))
            for dim, affine in enumerate(access.position)
            for axis, size in (*affine.terms, (-1, affine.offset))
            if size != 0
        ]
        return [0 if access.tensor is None else access.tensor + 1, scope, access.clipped, *_listed(terms)]

    def tensor_words(self, tensor: loop.Argument) -> list[int]:
        shape = _listed([_numbered(self.sizes, size)] for size in tensor.shape)
        return [_vm.DTYPES.index(dtype_name(tensor.dtype)), *shape]

    def run(self, ordered: Sequence[Section]) -> Bytecode:
        sections = tuple((section.scope, self.assemble(section)) for section in ordered)
        words = [
            *_listed([ord(kind)] for _, kind in self.scalars),
            *_listed((_numbered(self.sizes, size), reduced) for size, reduced in self.kernel.axes),
            *_listed(map(self.tensor_words, self.kernel.tensors)),
            *_listed(self.access_words(*key) for key in self.accesses),
            *_listed((ord(kind), scope) for kind, scope in self.registers),
            sum(scope == Scope.SWEEP for scope, _ in sections),
        ]
        for _, instructions in sections:
            words += _listed(instruction.words() for instruction in instructions)
        encoded = array("q", [MAGIC, len(self.sizes), *words]).tobytes()
        return Bytecode(encoded, tuple(self.sizes), tuple(scalar for scalar, _ in self.scalars), sections)


def assemble_sections(kernel: loop.Kernel, sections: Sequence[Section]) -> Bytecode:
    """One instruction for each step, and one register for each result."""
    return _Assembler(kernel).run(sections)


def assemble(kernel: loop.Kernel) -> Bytecode:
    kernel = prepared(kernel)
    return assemble_sections(kernel, into_sections(kernel))
