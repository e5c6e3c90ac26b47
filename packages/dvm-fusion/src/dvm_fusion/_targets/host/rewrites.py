"""Rewriting a loop kernel for the way it is run. No result changes, but only the VM knows the new ops."""

from ..._ir import loop


def _protect_stored_loads(kernel: loop.Kernel) -> loop.Kernel:
    """A load may point into its tensor, so one that is stored elsewhere is copied before that is written."""
    written = {store.access.tensor for store in kernel.stores}
    values, stores = list(kernel.values), []
    for store in kernel.stores:
        value = values[store.value]
        source = value.access if isinstance(value, loop.Load) and not value.args else store.access
        if source != store.access and source.tensor in written:
            values.append(loop.Apply("copy", value.dtype, (store.value,)))
            store = store._replace(value=len(values) - 1)
        stores.append(store)
    return kernel._replace(values=tuple(values), stores=tuple(stores))


def _is_below_maximum(values: list[loop.Value], number: int) -> bool:
    op, args = values[number].op, values[number].args
    return op == "sub" and values[args[1]].op == "max" and values[args[1]].args == args[:1]


def prepared(kernel: loop.Kernel) -> loop.Kernel:
    values = list(kernel.values)
    for number, value in enumerate(values):
        if value.op == "exp" and _is_below_maximum(values, value.args[0]):
            values[number] = loop.Apply("exp_nonpositive", value.dtype, value.args)
    return _protect_stored_loads(kernel._replace(values=tuple(values)))
