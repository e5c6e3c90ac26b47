"""Corrections to how tracing treats the numbers that it reads from tensors, and Python's floats."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

from torch import fx

from ..._torch import (
    MEMOS,
    FakeTensor,
    compile_context,
    float_symbol_of,
    is_plain_traced_tensor,
    is_python_float,
    restart_tracing,
    specialized_floats,
    storage_identity,
    tree_leaves,
)

# The compiles that Dynamo traces without memos, each with the function that ends that.
_without_memos: "weakref.WeakKeyDictionary[Any, weakref.finalize[..., Any]]" = weakref.WeakKeyDictionary()


class _Forgetting:
    """Stands in for one of FakeTensor's memos, and hides it from one compile."""

    def __init__(self, memo: Any, context: Any) -> None:
        self._memo, self._context = memo, weakref.ref(context)

    def __get__(self, tensor: Any, kind: Any = None) -> Any:
        known = self._memo.__get__(tensor, kind)
        return None if compile_context() is self._context() and not is_python_float(known) else known

    def __set__(self, tensor: Any, value: Any) -> None:
        self._memo.__set__(tensor, value)


def _set_memos(memos: dict[str, Any]) -> None:
    for name, memo in memos.items():
        setattr(FakeTensor, name, memo)


def _may_have_read_stale_numbers(module: fx.GraphModule) -> bool:
    """Whether the graph may write a tensor of which tracing remembers a number.

    Such a memo holds the tensor's `.item()`, or its count of nonzero or unique values. The memo of a float64
    input survives every update. The others survive a write through `.data`.
    """
    remembered, written = set(), set()
    for node in module.graph.nodes:
        for tensor in filter(is_plain_traced_tensor, tree_leaves(node.meta.get("example_value"))):
            if not tensor.fake_mode.shape_env or not tensor.fake_mode.shape_env.allow_scalar_outputs:
                return False  # then reading a number ends the graph
            is_data = getattr(node.target, "__name__", "") == "_get_data_attr"
            if is_data or (float_symbol_of(tensor) and node.op != "placeholder"):
                written.add(storage_identity(tensor))
            elif float_symbol_of(tensor) and not tensor.is_inference() and tensor._version:
                written.add(storage_identity(tensor))  # through a view
            if any(getattr(tensor, f"_{name}", None) is not None for name in MEMOS):
                remembered.add(storage_identity(tensor))
    return not remembered.isdisjoint(written)


@contextlib.contextmanager
def _reading_numbers_afresh(module: fx.GraphModule, *, is_saving: bool) -> Iterator[None]:
    """Dynamo's graph already lacks the second `.item()`, so only another trace can mend it."""
    context = compile_context()
    if context is not None and context in _without_memos:
        try:
            yield
        finally:
            _without_memos.pop(context)()
        return
    if _may_have_read_stale_numbers(module):
        if is_saving or context is None:
            raise NotImplementedError(
                "this function cannot be compiled ahead of time: it updates a float64 scalar or a tensor's "
                ".data, and torch's tracing would miss that update in .item(). Update a copy instead"
            )
        memos = {name: vars(FakeTensor)[name] for name in MEMOS}
        _set_memos({name: _Forgetting(memo, context) for name, memo in memos.items()})
        # The second trace may fail before it gets here.
        _without_memos[context] = weakref.finalize(context, _set_memos, memos)
        restart_tracing()
    yield


@contextlib.contextmanager
def _without_retracing_for_floats(module: fx.GraphModule, *, is_saving: bool) -> Iterator[None]:
    """Keeps Dynamo from tracing again when AOTAutograd makes a constant of a float.

    It does not if that seems done already. `aot_compile` cannot trace again. And Dynamo takes a 0-dim float64
    input for a float too, and on the second trace deletes its updates. Either way, the constant is guarded
    without a second trace.
    """
    nodes = (node for node in module.graph.nodes if is_saving or node.op != "placeholder")
    specialized = specialized_floats()
    added = {
        name for node in nodes if (name := float_symbol_of(node.meta.get("example_value")))
    } - specialized
    specialized |= added
    try:
        yield
    finally:
        specialized -= added


@contextlib.contextmanager
def scalars_as_in_eager(module: fx.GraphModule, *, is_saving: bool) -> Iterator[None]:
    with (
        _reading_numbers_afresh(module, is_saving=is_saving),
        _without_retracing_for_floats(module, is_saving=is_saving),
    ):
        yield
