"""A loop kernel, loaded into the VM."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import sympy

from ... import _vm
from ..._ir import loop
from ..._ir.evaluate import evaluator, symbols_in
from .bytecode import assemble


class Launcher:
    """A plan launches `native` by itself. It calls this object only for a kernel that is diverted."""

    def __init__(
        self, name: str, kernel: loop.Kernel, isa: str, symbols: Sequence[sympy.Symbol] = ()
    ) -> None:
        self.name, self.kernel = name, kernel
        self.bytecode = assemble(kernel)
        self.symbols = symbols_in((self.bytecode.sizes, self.bytecode.scalars, symbols))
        self.native = _vm.Kernel(name, self.bytecode.words, isa)

    @functools.cached_property
    def _numbers(self) -> Callable[[Sequence[Any]], Any]:
        return evaluator((self.bytecode.sizes, self.bytecode.scalars), self.symbols)

    def __call__(self, *args: Any) -> None:
        """Launch on the VM. The values of the symbols follow the tensors."""
        count = len(self.kernel.tensors)
        sizes, scalars = self._numbers(args[count:])
        self.native.launch(sizes, scalars, *args[:count])
