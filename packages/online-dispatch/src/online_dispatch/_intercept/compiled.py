"""Catching the calls of the graphs that torch.compile has compiled, whatever the backend."""

import contextlib
import functools
import importlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode

from .._graphs.graph import Graph, captured
from .._patches import wrapped

COMPILES_UNDER_MODES = hasattr(TorchDispatchMode, "ignore_compile_internals")
GraphRunner = Callable[[Graph, Callable[..., Any], Sequence[Any]], Any]
"""Gets the graph, its compiled form and the inputs, and makes the call."""

# A graph outlives the run in which it was compiled, and reports to whichever run is under way.
_runners: list[GraphRunner] = []
_graphs_at_last_exit = 0


class _OwnWork(threading.local):
    is_under_way = False


OWN_WORK = _OwnWork()
"""While it is under way, graphs and modules are run by the checker and not by the job."""


@contextlib.contextmanager
def own_work() -> Iterator[None]:
    was, OWN_WORK.is_under_way = OWN_WORK.is_under_way, True
    try:
        yield
    finally:
        OWN_WORK.is_under_way = was


def _with_dynamo(export: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """torch.export needs Dynamo, even while compiled code is made to run eagerly."""
    with torch.compiler.set_stance("default"):
        return export(*args, **kwargs)


def _compile(compile_graph: Callable[..., Any], output: Any, module: Any, *more: Any) -> Any:
    if OWN_WORK.is_under_way or output.export:
        return compile_graph(output, module, *more)
    backend = getattr(output.compiler_fn, "_torchdynamo_orig_backend", output.compiler_fn)
    graph = captured(module, backend)
    compiled = compile_graph(output, module, *more)

    @functools.wraps(compiled, updated=())
    def run(*inputs: Any) -> Any:
        if OWN_WORK.is_under_way or not _runners:
            return compiled(*inputs)
        return _runners[-1](graph, compiled, inputs)

    return run


@contextlib.contextmanager
def catching_graphs(runner: GraphRunner) -> Iterator[None]:
    global _graphs_at_last_exit
    if not COMPILES_UNDER_MODES:
        with wrapped(importlib.import_module("torch.export._trace"), "_export_to_torch_ir", _with_dynamo):
            yield
        return
    is_outermost = not _runners
    if is_outermost and counters["stats"]["unique_graphs"] not in (0, _graphs_at_last_exit):
        # Dynamo keeps no graph once it is compiled, so what was compiled unseen is compiled again.
        torch._dynamo.reset_code_caches()
    _runners.append(runner)
    try:
        with (
            wrapped(OutputGraph, "call_user_compiler", _compile) if is_outermost else contextlib.nullcontext()
        ):
            yield
    finally:
        _runners.remove(runner)
        _graphs_at_last_exit = counters["stats"]["unique_graphs"]


class EagerStance:
    """An older torch would compile again at each call under a dispatch mode, so there it runs eagerly."""

    def __init__(self) -> None:
        self._stance: Any = None

    def expect_mode(self, is_on: bool) -> None:
        if COMPILES_UNDER_MODES or is_on == (self._stance is not None):
            return
        if self._stance is None:
            self._stance = torch.compiler.set_stance("force_eager")
        else:
            self._stance.__exit__(None, None, None)
            self._stance = None
