"""Merging pairs of cheap ops into one instruction, which saves a pass over the tile."""

from collections import Counter

import torch

from .. import _vm
from .._ir import loop

_AVAILABLE = frozenset(name for name, *_ in _vm.OPCODES if ">" in name)
_WITH_OPERANDS_SWAPPED = {"add": "add", "mul": "mul", "sub": "rsub"}


def merge_chains(kernel: loop.Kernel) -> loop.Kernel:
    """The result has ops such as "mul>add" that only the VM knows. They round as the pair did."""
    values = list(kernel.values)
    scopes, _ = kernel.scopes_and_phases()
    uses = Counter(arg for value in values for arg in value.args)
    uses.update(store.value for store in kernel.stores)

    for number, (op, dtype, args, _) in enumerate(values):
        if dtype != torch.float32 or not args:
            continue
        private = [values[a].op if uses[a] == 1 and scopes[a] == loop.Scope.SWEEP else "" for a in args]
        if (name := f"{','.join(private)}>{op}") in _AVAILABLE:
            operands = tuple(inner for arg in args for inner in values[arg].args)
        elif len(args) != 2:
            continue
        elif (name := f"{private[0]}>{op}") in _AVAILABLE:
            operands = (*values[args[0]].args, args[1])
        elif (name := f"{private[1]}>{_WITH_OPERANDS_SWAPPED.get(op)}") in _AVAILABLE:
            operands = (*values[args[1]].args, args[0])
        else:
            continue
        values[number] = loop.Value(name, dtype, operands)
    return loop.without_dead_values(kernel._replace(values=tuple(values)))
