"""Rewriting a loop kernel for the way it is run. No result changes, but only the VM knows the new ops."""

from ..._ir import loop


def _protect_stored_loads(kernel: loop.Kernel) -> loop.Kernel:
    """A load may point into its tensor, so one that is stored elsewhere is copied before that is written."""
    written = {store.access.tensor for store in kernel.stores}
    values, stores = list(kernel.values), []
    for access, number, offset in kernel.stores:
        value = values[number]
        if isinstance(value, loop.Load) and not value.args and value.access.tensor in written:
            values.append(loop.Apply("copy", value.dtype, (number,)))
            number = len(values) - 1
        stores.append(loop.Store(access, number, offset))
    return kernel._replace(values=tuple(values), stores=tuple(stores))


def _is_below_maximum(values: list[loop.Value], number: int) -> bool:
    op, args = values[number].op, values[number].args
    return op == "sub" and values[args[1]].op == "max" and values[args[1]].args == args[:1]


def prepared(kernel: loop.Kernel) -> loop.Kernel:
    values, (scopes, _) = list(kernel.values), kernel.scopes_and_phases()
    for number, value in enumerate(values):
        op, dtype, args = value.op, value.dtype, value.args
        if op == "exp" and _is_below_maximum(values, args[0]):
            values[number] = loop.Apply("exp_nonpositive", dtype, args)
        elif op in ("add", "mul", "fma") and scopes[args[0]] < scopes[args[1]]:
            # The VM has faster loops for a second operand that is the same along a row.
            values[number] = loop.Apply(op, dtype, (args[1], args[0], *args[2:]))
    return _protect_stored_loads(kernel._replace(values=tuple(values)))
