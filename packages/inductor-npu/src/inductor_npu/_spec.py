"""All there is to know of one kernel."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import sympy

from dvm_fusion._extension import evaluate, loop, plan, serialize

from ._options import Options


class KernelSpec(NamedTuple):
    """A launch passes the kernel's tensors, then the values of its symbols."""

    name: str
    kernel: loop.Kernel
    layouts: tuple[plan.Layout | None, ...]  # those it was planned for; None where only torch knows
    symbols: tuple[sympy.Symbol, ...]
    sources: tuple[str, ...]  # the user's lines, as "file:line"
    options: Options

    @staticmethod
    def of(step: plan.Launch, layouts: Sequence[plan.Layout | None], options: Options) -> "KernelSpec":
        kernel = step.kernel
        numbers = [
            getattr(value, "access", None) or getattr(value, "expression", None) for value in kernel.values
        ]
        symbols = evaluate.symbols_in((kernel.axes, kernel.tensors, kernel.stores, numbers, layouts))
        return KernelSpec(step.origin.name, kernel, tuple(layouts), symbols, step.origin.sources, options)

    @property
    def written(self) -> list[int]:
        return sorted({store.access.tensor or 0 for store in self.kernel.stores})

    def __str__(self) -> str:
        return f"{self.name} (from {', '.join(self.sources) or 'no line of yours'})"

    def to_json(self) -> str:
        return serialize.to_json((*self[:-1], dataclasses.asdict(self.options)))

    @staticmethod
    def from_json(text: str) -> "KernelSpec":
        name, kernel, layouts, symbols, sources, options = serialize.from_json(text)
        return KernelSpec(name, kernel, layouts, symbols, sources, Options(**options))
