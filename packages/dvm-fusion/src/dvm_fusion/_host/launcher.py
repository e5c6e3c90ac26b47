"""A loop kernel, loaded into the VM."""

import os

from .. import _vm
from .._ir import loop
from .bytecode import assemble


def instruction_set() -> str:
    wanted = os.environ.get("DVM_FUSION_ISA") or _vm.INSTRUCTION_SETS[0]
    if wanted not in _vm.INSTRUCTION_SETS:
        raise ValueError(
            f"DVM_FUSION_ISA is {wanted!r}, but this processor runs {', '.join(_vm.INSTRUCTION_SETS)}"
        )
    return wanted


class Launcher:
    def __init__(self, name: str, kernel: loop.Kernel) -> None:
        self.name = name
        self.kernel = kernel
        self.bytecode = assemble(kernel)
        self.native = _vm.Kernel(name, self.bytecode.words, instruction_set())
