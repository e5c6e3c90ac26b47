"""Rewriting a loop kernel for the way it is run. No result changes, but only the VM knows the new ops."""

from .._ir import loop


def _protect_stored_loads(kernel: loop.Kernel) -> loop.Kernel:
    """A load may point into its tensor, so one that is stored elsewhere is copied before that is written."""
    written = {store.access.tensor for store in kernel.stores}
    values, stores = list(kernel.values), []
    for access, number in kernel.stores:
        value = values[number]
        if value.op == "load" and value.attribute.tensor in written:
            values.append(loop.Value("copy", value.dtype, (number,)))
            number = len(values) - 1
        stores.append(loop.Store(access, number))
    return kernel._replace(values=tuple(values), stores=tuple(stores))


def _is_below_maximum(values: list[loop.Value], number: int) -> bool:
    op, _, args, _ = values[number]
    return op == "sub" and values[args[1]].op == "max" and values[args[1]].args == args[:1]


def prepared(kernel: loop.Kernel) -> loop.Kernel:
    values, (scopes, _) = list(kernel.values), kernel.scopes_and_phases()
    for number, (op, dtype, args, _) in enumerate(values):
        if op == "exp" and _is_below_maximum(values, args[0]):
            values[number] = loop.Value("exp_nonpositive", dtype, args)
        elif op in ("add", "mul", "fma") and scopes[args[0]] < scopes[args[1]]:
            # The VM has faster loops for a second operand that is the same along a row.
            values[number] = loop.Value(op, dtype, (args[1], args[0], *args[2:]))
    return _protect_stored_loads(kernel._replace(values=tuple(values)))
