"""All there is to know of one kernel. It travels as JSON inside Inductor's generated and cached code."""

import json
from typing import NamedTuple

import sympy

from dvm_fusion._extension import loop, serialize, sizes

from ._options import Options

FORMAT = 1


class Operand(NamedTuple):
    shape: sizes.Shape
    strides: sizes.Shape


class KernelSpec(NamedTuple):
    """A launch passes the kernel's tensors, then the values of its symbols."""

    name: str
    kernel: loop.Kernel
    operands: tuple[Operand, ...]  # the layouts that it was compiled for
    symbols: tuple[sympy.Symbol, ...]
    sources: tuple[str, ...]  # the user's lines, as "file:line"
    options: Options

    @property
    def written(self) -> list[int]:
        return sorted({store.access.tensor or 0 for store in self.kernel.stores})

    def __str__(self) -> str:
        return f"{self.name} (from {', '.join(self.sources) or 'no line of yours'})"

    def to_json(self) -> str:
        return json.dumps(serialize.encode((FORMAT, *self)), separators=(",", ":"))

    @staticmethod
    def from_json(text: str) -> "KernelSpec":
        version, *contents = json.loads(text)
        if version != FORMAT:
            raise ValueError(f"a kernel has format {version}, not {FORMAT}: clear Inductor's cache")
        name, kernel, operands, symbols, sources, options = serialize.decode(contents)
        return KernelSpec(
            name, kernel, tuple(Operand(*o) for o in operands), symbols, sources, Options(*options)
        )
