"""A run's part in checking compiled graphs: which calls are checked, and what is recorded of them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from ._checker import Checker
from ._console import counted, first_line
from ._graphs.graph import Graph, calls_of, module_of, stack_of
from ._graphs.verdict import GraphCall, Verdict
from ._intercept.attachment import Aside
from ._intercept.compiled import own_work
from ._intercept.sites import Site
from ._ops.evidence import Uncheckable, describe_tensors
from ._present.graph_repro import write_graph_script
from ._records import FILTERED, TRACED, Call
from ._store.dumps import ScriptWriter


class GraphChecker(Checker):
    _calls_by_twin = 0

    def _record_graph(self, call: Call, is_final: bool, script: ScriptWriter | None) -> None:
        raise NotImplementedError

    def _run_graph(self, graph: Graph, compiled: Callable[..., Any], inputs: Sequence[Any]) -> Any:
        if not self._is_checking:
            return compiled(*inputs)
        trial = None
        with self._looking_at(graph) as other_modes:
            site = self._locator.locate()
            if reason := self._why_left_out(graph, site, other_modes):
                raise Uncheckable(reason)
            trial = GraphCall(graph, compiled, inputs, self._max_op_bytes)
        results = compiled(*inputs)
        if trial:
            with self._looking_at(graph):
                self._calls_by_twin += trial.used_twin
                for verdict in trial.finish(results, inputs):
                    self._record_verdict(graph, verdict, site, inputs, results)
            if self._on_own_thread():
                self._raise_pending_error()
        return results

    @contextlib.contextmanager
    def _looking_at(self, graph: Graph) -> Iterator[list[Any]]:
        with Aside(self, graph.op) as other_modes, own_work():
            try:
                with self._fallback.looking_after() if self._fallback else contextlib.nullcontext():
                    yield other_modes
            except Uncheckable as error:
                self._skip_graph(graph, error.reason, error.detail)
            except (RuntimeError, IndexError, ValueError) as error:
                # If the inputs are at fault, the job's own call raises this next.
                self._skip_graph(graph, "could not be run on copies of its inputs", first_line(error))

    def _why_left_out(self, graph: Graph, site: Site, other_modes: list[Any]) -> str | None:
        if any(mode.is_infra_mode() for mode in other_modes):
            return TRACED
        selection = self._selection
        paths = (module_of(node, self._locator.names.of) for node in calls_of(graph.module))
        is_in_modules = selection.has_module(site.module) or any(map(selection.has_module, paths))
        if not (selection.has_op(graph.op) and is_in_modules and selection.is_sampled()):
            return FILTERED
        return "is a compiled graph that ran inside backward" if site.phase == "backward" else None

    def _record_verdict(
        self, graph: Graph, verdict: Verdict, site: Site, inputs: Sequence[Any], results: Sequence[Any]
    ) -> None:
        tensors = [item for item in inputs if isinstance(item, torch.Tensor)]
        device = next((str(item.device) for item in tensors if not item.is_cpu), "cpu")
        phase = site.phase if verdict.phase == "forward" else verdict.phase
        call = Call(0, graph.op, [], describe_tensors(tensors)[0], device, self._rank, self._step, phase)
        call.module, call.stack = site.module, site.stack
        if node := verdict.finding.node:
            call.module = module_of(node, self._locator.names.of) or site.module
            if lines := stack_of(node):
                call.stack = (*(frame for frame in site.stack if frame.function != lines[0].function), *lines)
        self._settle(call, verdict.outputs)
        outputs = [item for item in results if isinstance(item, torch.Tensor)]
        is_final = verdict.phase == "backward" or not self._flow.follow_graph(call, tensors, outputs)
        if is_final:
            self._summary.add(call)
        self._list(call)
        part = verdict.finding.reproducer
        script = partial(write_graph_script, part, graph.backend, str(call), self._imports) if part else None
        self._record_graph(call, is_final, script)

    def _settle_all(self) -> list[str]:
        notes = super()._settle_all()
        if self._calls_by_twin:
            notes.append(
                f"in {counted(self._calls_by_twin, 'call')} of compiled graphs, the backend drew other "
                "random numbers than eager. There a second compilation was checked, which tells its dropout "
                "masks and has no dropout in attention."
            )
        return notes
