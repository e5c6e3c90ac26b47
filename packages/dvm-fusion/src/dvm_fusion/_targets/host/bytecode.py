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
    for each section, a list of instructions: opcode, [result], sources..., forwarded, [operand]
"""

import itertools
import struct
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch

from ... import _vm
from ..._ir import loop
from ..._ir.loop import Scope
from ..._ir.primitives import COMPUTE_DTYPE, REGISTER_LETTERS, dtype_name
from ..._ir.sizes import Size
from .rewrites import prepared
from .superinstructions import merge_chains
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
    forwarded: bool = False  # its result may go straight to where the next instruction would copy it

    def words(self) -> list[int]:
        parts = (self.opcode, self.result, *self.sources, self.forwarded, self.operand)
        return [word for word in parts if word is not None]

    def __str__(self) -> str:
        name, result_type, source_types, dtype = _vm.OPCODES[self.opcode]
        result = "" if self.result is None else f"r{self.result}{'!' * self.forwarded} = "
        operands = [f"r{source}" for source in self.sources] + [str(self.note)] * (self.note is not None)
        return f"{result}{name}.{dtype or source_types[-1:] or result_type} {', '.join(operands)}"


@dataclass(frozen=True)
class Bytecode:
    words: bytes
    sizes: tuple[Size, ...]  # a launch passes the values of these
    scalars: tuple[Any, ...]
    sections: tuple[tuple[Scope, list[Instruction]], ...]

    def __str__(self) -> str:
        """In the listing, "!" marks a result that is written straight to where the next line puts it."""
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
    def __init__(self, kernel: loop.Kernel, *, reuses_registers: bool) -> None:
        self.kernel = kernel
        self.reuses_registers = reuses_registers
        self.sizes: dict[Size, int] = {}
        self.scalars: dict[tuple[Any, str], int] = {}
        self.accesses: dict[tuple[loop.Access, Scope], int] = {}
        self.kept: dict[int, int] = {}
        self.registers: list[tuple[str, Scope]] = []
        self.free: dict[str, list[int]] = defaultdict(list)
        self.lasting: dict[int, int] = {}  # the registers of uniform and row values
        self.types = [REGISTER_LETTERS[value.dtype] for value in kernel.values]
        # Such a load gets a register of its own, in which the VM finds it again for the next row.
        self.recurring = {
            number
            for number, value in enumerate(kernel.values)
            if isinstance(value, loop.Load) and not value.args and len(value.access.axes()) < len(kernel.axes)
        }

    def allocate(self, value: int, scope: Scope) -> int:
        kind = self.types[value]
        if scope == Scope.SWEEP and self.free[kind] and value not in self.recurring:
            return self.free[kind].pop()
        self.registers.append((kind, scope))
        return len(self.registers) - 1

    def describe(self, step: Step, scope: Scope) -> tuple[str, str, int | None, Any]:
        """A step's opcode name and tensor dtype, and its operand with a note."""
        value = self.kernel.values[step.value]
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

    def can_forward(self, step: Step, following: Step) -> bool:
        value = self.kernel.values[step.value]
        is_read = isinstance(value, loop.Constant | loop.Scalar | loop.Index | loop.Load)
        if step.action is not Action.COMPUTE or is_read or following.value != step.value:
            return False
        if following.access is None:
            return following.action is Action.KEEP
        dtype = self.kernel.tensors[following.access.tensor or 0].dtype
        return following.op == "store" and dtype != torch.bool and COMPUTE_DTYPE[dtype] == dtype

    def assemble(self, section: Section) -> list[Instruction]:
        in_sweep = section.scope == Scope.SWEEP
        local = {} if in_sweep else self.lasting
        last_read = {value: at for at, step in enumerate(section.steps) for value in step.reads}
        instructions = []
        for at, step in enumerate(section.steps):
            reads = step.reads
            sources = tuple(local[value] if value in local else self.lasting[value] for value in reads)
            result = None
            if step.action is Action.REDUCE:
                result = self.lasting[step.value] = self.allocate(step.value, Scope.ROW)
            elif step.action not in (Action.STORE, Action.KEEP):
                result = local[step.value] = self.allocate(step.value, section.scope)
            name, dtype, operand, note = self.describe(step, section.scope)
            result_type = "-" if result is None else self.types[step.value]
            opcode = _OPCODES[name, result_type, "".join([self.types[value] for value in reads]), dtype]
            forwarded = (
                in_sweep and at + 1 < len(section.steps) and self.can_forward(step, section.steps[at + 1])
            )
            instructions.append(Instruction(opcode, result, sources, operand, note, forwarded))
            if in_sweep and self.reuses_registers:
                for value in (*reads, step.value):
                    if value in local and last_read.get(value, at) <= at and value not in self.recurring:
                        self.free[self.types[value]].append(local.pop(value))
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


def assemble(kernel: loop.Kernel) -> Bytecode:
    kernel = prepared(kernel)
    sections = [merge_chains(kernel, s) if s.scope == Scope.SWEEP else s for s in into_sections(kernel)]
    return _Assembler(kernel, reuses_registers=True).run(sections)


def assemble_plainly(kernel: loop.Kernel, sections: Sequence[Section]) -> Bytecode:
    """One instruction for each step and one register for each value, for compiled code to take over from."""
    return _Assembler(kernel, reuses_registers=False).run(sections)
