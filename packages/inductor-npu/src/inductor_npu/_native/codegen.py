"""Generating a kernel's C++: each sweep as one loop, and the launch around them."""

import hashlib
import re
from collections.abc import Sequence
from typing import NamedTuple

import torch

from dvm_fusion._extension import bytecode, loop, primitives, sweeps

from .._spec import KernelSpec
from .expressions import to_cpp

# These need more than vectors in order, so the VM runs them, with all that leads up to them.
_INTERPRETED = ("gather", "index", "is_negative", "check_index", "check_divisor", "philox", *primitives.SCANS)
_TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.int32: "int32_t",
    torch.int64: "int64_t",
    torch.bool: "int32_t",
}
_DIGITS = 21  # of an int64, with a comma


class Generated(NamedTuple):
    source: str
    kernel_key: str
    bytecode: bytes  # the instructions that the source refers to by position


def _interpreted_first(kernel: loop.Kernel, section: sweeps.Section) -> tuple[sweeps.Section, int]:
    if any(step.op.startswith("scatter") for step in section.steps):
        return section, len(section.steps)
    computed = {step.value for step in section.steps if step.action is sweeps.Action.COMPUTE}
    early: set[int] = set()
    for value in sorted(computed, reverse=True):
        if value in early or kernel.values[value].op in _INTERPRETED:
            early.update((value, *kernel.values[value].args))

    def is_early(step: sweeps.Step) -> bool:
        return step.action in (sweeps.Action.SPREAD, sweeps.Action.RECALL) or (
            step.action is sweeps.Action.COMPUTE and step.value in early
        )

    steps = sorted(section.steps, key=is_early, reverse=True)
    return sweeps.Section(section.scope, steps), sum(map(is_early, steps))


def _format(dtype: torch.dtype) -> str:
    return "format::boolean" if dtype == torch.bool else f"format::{primitives.dtype_name(dtype)}"


class _SweepWriter:
    def __init__(
        self, kernel: loop.Kernel, constants: dict[int, bytecode.Instruction], uniforms: set[int]
    ) -> None:
        self.kernel, self.constants, self.uniforms = kernel, constants, uniforms
        self.setup: list[str] = []
        self.row_start: list[str] = []
        self.tail_start: list[str] = []
        self.body: list[str] = []
        self.block_end: list[str] = []
        self.row_end: list[str] = []
        self.defined: set[int] = set()
        self.reduces = False

    def type_of(self, value: int) -> str:
        return _TYPES[self.kernel.values[value].dtype]

    def as_in_registers(self, value: int) -> str:
        return f"format::Plain<{self.type_of(value)}, {self.type_of(value)}>"

    def read(self, value: int, memory_format: str, source: str) -> None:
        self.setup += [
            f"Reader<{memory_format}> in{value}(frame, {source});",
            f"if (!in{value}.works()) return false;",
        ]
        self.row_start += [
            f"{memory_format}::Stored spare{value}[kBlock];",
            f"in{value}.start_row(spare{value});",
        ]
        self.body.append(f"const auto v{value} = in{value}.read<N>(lane);")
        self.block_end.append(f"in{value}.next_block();")
        self.tail_start.append(f"in{value}.start_tail(tail);")

    def operand(self, value: int, register: int) -> str:
        if value not in self.defined:
            self.defined.add(value)
            declaration, template = f"const auto v{value} =", f"<{self.type_of(value)}, N>"
            if register in self.constants:
                bits = to_cpp(self.constants[register].operand, {})
                self.setup.append(
                    f"{declaration} from_bits{template}({bits});  // {self.constants[register].note}"
                )
            elif register in self.uniforms:
                self.setup.append(f"{declaration} uniform{template}(frame, {register});")
            else:
                self.read(value, self.as_in_registers(value), str(register))
        return f"v{value}"

    def add(self, position: int, step: sweeps.Step, instruction: bytecode.Instruction) -> None:
        value, code = self.kernel.values[step.value], f"code[{position}]"
        operands = ", ".join(map(self.operand, step.reads, instruction.sources))
        if step.action is sweeps.Action.COMPUTE:
            self.defined.add(step.value)
            if isinstance(value, loop.Load):
                self.read(step.value, _format(self.kernel.tensors[value.access.tensor or 0].dtype), code)
            else:
                function = f"apply<op::{value.op}, {self.type_of(step.value)}>"
                self.body.append(f"const auto v{step.value} = {function}({operands});")
            return
        name = f"out{position}"
        if step.action is sweeps.Action.REDUCE:
            reducer = f"reducer::{value.op}<{self.type_of(step.value)}>"
            self.setup += [
                f"typename Folder<{reducer}, Across>::Memory spare_{name};",
                f"Folder<{reducer}, Across> {name}(frame, {code}, spare_{name});",
            ]
            self.reduces = True
        else:
            stored = step.access and _format(self.kernel.tensors[step.access.tensor or 0].dtype)
            memory_format = stored or self.as_in_registers(step.value)
            self.setup += [
                f"{memory_format}::Stored spare_{name}[kBlock];",
                f"Writer<{memory_format}> {name}(frame, {code}, spare_{name});",
                f"if (!{name}.works()) return false;",
            ]
            self.tail_start.append(f"{name}.start_tail(tail);")
        self.row_start.append(f"{name}.start_row(row);")
        self.body.append(f"{name}.write(column, lane, {operands});")
        self.row_end.append(f"{name}.end_row(tile, row);")

    def function(self, number: int) -> str:
        across = f"frame.across ? loops{number}<N, true>(frame, code) : " * self.reduces
        return f"""
template <int N, bool Across>
bool loops{number}(Frame& frame, const Instruction* code) {{
  const Tile tile = frame.tile;
  if (tile.columns < kBlock) return false;
  const reducer::Tail tail(tile.columns);
{_indented(self.setup, 1)}
  for (int64_t row = 0; row < tile.rows; ++row) {{
{_indented(self.row_start, 2)}
    // The whole blocks, and then a partial one.
    for (int64_t column = 0, end = tail.whole;; end = tile.columns) {{
      for (; column < end; column += kBlock) {{
#pragma GCC unroll 2
        for (int lane = 0; lane < kBlock; lane += N) {{
{_indented(self.body, 5)}
        }}
{_indented(self.block_end, 4)}
      }}
      if (column >= tile.columns) break;
{_indented(self.tail_start, 3)}
    }}
{_indented(self.row_end, 2)}
  }}
  return true;
}}

template <int N>
bool sweep{number}(Frame& frame, const Instruction* code) {{
  return {across}loops{number}<N, false>(frame, code);
}}
"""


def _indented(lines: Sequence[str], depth: int) -> str:
    return "\n".join("  " * depth + line for line in lines)


def _describing(spec: KernelSpec, symbols: dict[object, str]) -> tuple[str, int]:
    """The arguments of a printf for the tensors' dtypes and shapes, and the most that it prints."""
    pattern = ", ".join(
        f"{primitives.dtype_name(tensor.dtype)}[{', '.join(['%lld'] * len(tensor.shape))}]"
        for tensor in spec.kernel.tensors
    )
    sizes = [f"(long long){to_cpp(size, symbols)}" for tensor in spec.kernel.tensors for size in tensor.shape]
    return ", ".join([f'"{pattern}"', *sizes]), len(pattern) + _DIGITS * len(sizes) + 1


def generate(spec: KernelSpec) -> Generated:
    kernel = bytecode.prepared(spec.kernel)
    sections, interpreted = sweeps.into_sections(kernel), {}
    for position, section in enumerate(sections):
        if section.scope == loop.Scope.SWEEP:
            sections[position], interpreted[position] = _interpreted_first(kernel, section)
    code = bytecode.assemble_sections(kernel, sections)

    prologue = list(zip(sections[0].steps, code.sections[0][1], strict=True))
    constants = {i.result or 0: i for step, i in prologue if kernel.values[step.value].op == "constant"}
    functions = []
    for number, (position, skipped) in enumerate(interpreted.items()):
        writer = _SweepWriter(kernel, constants, {instruction.result or 0 for _, instruction in prologue})
        for at in range(skipped, len(sections[position].steps)):
            writer.add(at, sections[position].steps[at], code.sections[position][1][at])
        functions.append(writer.function(number))

    symbols = {s: f"symbols[{n}].{'integer' if s.is_integer else 'real'}" for n, s in enumerate(spec.symbols)}
    written = spec.written
    read = [position for position in range(len(kernel.tensors)) if position not in written]
    tensors = [
        f"outputs[{written.index(t)}]" if t in written else f"inputs[{read.index(t)}]"
        for t in range(len(kernel.tensors))
    ]
    scalars = [
        f"scalars[{n}].{'integer' if scalar.is_integer else 'real'} = {to_cpp(scalar, symbols)};"
        for n, scalar in enumerate(code.scalars)
    ]
    table = ", ".join(f"{{{skipped}, sweep{n}<LANES>}}" for n, skipped in enumerate(interpreted.values()))
    layouts = [f"{{{table.replace('LANES', lanes)}}}," for lanes in ("kBlock / 2", "kBlock")]
    description, description_bytes = _describing(spec, symbols)
    name = re.sub(r"\W", "_", spec.name, flags=re.ASCII)
    key = f"{name}_{hashlib.sha256(code.words).hexdigest()[:16]}"
    source = f"""// Generated by inductor-npu.
#include <stdio.h>

#include "vm/library.h"
#include "shapes.h"
#include "streams.h"

namespace dvm {{
namespace {{
{"".join(functions)}
struct Generated {{
  static constexpr const char* kName = "{name}";
  static constexpr const char* kKey = "{key}";
  static constexpr int kDescriptionBytes = {description_bytes};

  static void describe(char* text, const Symbol* symbols) {{
    snprintf(text, kDescriptionBytes, {description});
  }}

  static int launch(void* const* inputs, void* const* outputs, const TilingData& tiling, Stream* stream) {{
    static const CompiledSweep layouts[2][{len(interpreted)}] = {{
{_indented(layouts, 4)}
    }};
    const Symbol* symbols = tiling.symbols;
    const int64_t sizes[] = {{{", ".join([*(to_cpp(size, symbols) for size in code.sizes), "0"])}}};
    void* const tensors[] = {{{", ".join([*tensors, "nullptr"])}}};
    Scalar scalars[{len(scalars) + 1}];
{_indented(scalars, 2)}
    return stream->launch(stream, sizes, scalars, tensors, layouts[tiling.layout != 0]);
  }}
}};

}}  // namespace
}}  // namespace dvm

#include "wrapper.h"
"""
    return Generated(re.sub(r"\n\n+(?= +[}s])", "\n", source), key, code.words)
