"""Counting the work that torch.compile keeps from the dispatcher."""

import contextlib
import functools
import importlib
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode

from .._console import counted
from .._patches import wrapped

COMPILES_UNDER_MODES = hasattr(TorchDispatchMode, "ignore_compile_internals")
HOW_TO_CHECK = "Set TORCH_COMPILE_DISABLE=1 to check those ops one by one."


class _Seen(threading.local):
    calls = 0


def _with_dynamo(export: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """torch.export needs Dynamo, even while compiled code is made to run eagerly."""
    with torch.compiler.set_stance("default"):
        return export(*args, **kwargs)


class CompiledWork:
    def __init__(self, is_checking: Callable[[], bool]) -> None:
        self.seen = _Seen()
        """The calls that have reached the checker, on this thread."""
        self.unchecked = 0
        self._is_checking = is_checking
        self._runs = self._ops = 0
        self._eager: Any = None
        self._earlier = counters["stats"]["unique_graphs"], counters["stats"]["calls_captured"]

    def watching(self) -> contextlib.AbstractContextManager[None]:
        if COMPILES_UNDER_MODES:
            return wrapped(OutputGraph, "call_user_compiler", self._compile)
        return wrapped(importlib.import_module("torch.export._trace"), "_export_to_torch_ir", _with_dynamo)

    def expect_mode(self, is_on: bool) -> None:
        """An older torch would compile again at each call under a dispatch mode, so there it runs eagerly."""
        if COMPILES_UNDER_MODES or is_on == (self._eager is not None):
            return
        if self._eager is None:
            self._eager = torch.compiler.set_stance("force_eager")
        else:
            self._eager.__exit__(None, None, None)
            self._eager = None

    def _compile(self, compile_graph: Callable[..., Any], output: Any, graph: Any, *more: Any) -> Any:
        ops = sum(node.op.startswith("call") for node in graph.graph.nodes)
        compiled = compile_graph(output, graph, *more)

        @functools.wraps(compiled, updated=())
        def run(*args: Any, **kwargs: Any) -> Any:
            before = self.seen.calls
            result = compiled(*args, **kwargs)
            if self._is_checking():
                self._runs += 1
                self._ops += ops
                self.unchecked += max(ops - (self.seen.calls - before), 0)
            return result

        return run

    def notes(self) -> list[str]:
        notes = []
        if self._runs:
            runs, ops = counted(self._runs, "time"), counted(self._ops, "op")
            notes.append(
                f"torch.compile's graphs ran {runs}. Of their {ops}, about {self.unchecked:,} never reached "
                f"the checker, nor did what is fused in their backward. {HOW_TO_CHECK}"
            )
        if self._earlier[0] and COMPILES_UNDER_MODES:
            graphs, ops = map(counted, self._earlier, ("graph", "op"))
            notes.append(
                f"torch.compile made {graphs} of {ops} before this run. What is fused in them is neither "
                f"checked nor counted. {HOW_TO_CHECK}"
            )
        return notes
