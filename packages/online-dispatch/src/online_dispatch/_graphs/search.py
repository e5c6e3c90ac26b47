"""Looking inside a graph that is wrong: for its first wrong node, and for a small part that is wrong alone.

Each look compiles an edited graph, which the backend may treat differently. So a fault can vanish.
"""

import contextlib
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from .._records import FAIL, Output
from .graph import IS_TENSOR, Editor, calls_of, inputs_of, name_of
from .noise import Experiment
from .trials import GRADIENT, compiled_with, copies_of

_DEPTHS = (0, 2, 6)


@dataclass
class Finding:
    node: fx.Node | None = None
    """The first that differs from eager, unless the fault vanishes when that is looked for."""
    is_exact: bool = True
    """Otherwise the fault shows only while the nodes inside each module stay hidden."""
    reproducer: Experiment | None = None


def values_of(experiment: Experiment) -> dict[fx.Node, Any]:
    """Each node's eager result."""
    interpreter = fx.Interpreter(experiment.module, garbage_collect_values=False)
    with experiment.conditions.again():
        interpreter.run(*copies_of(experiment.inputs))
    return interpreter.env


def _modules(node: fx.Node) -> list[str]:
    return list(node.meta.get("nn_module_stack", ()))


def _ends_a_module(node: fx.Node) -> bool:
    own = _modules(node)
    return any(user.op == "output" or _modules(user)[: len(own)] != own for user in node.users)


def _is_defined(node: fx.Node) -> bool:
    """Memory from `empty` holds anything until it is written."""
    is_view = name_of(node) in ("getitem", "view", "reshape", "narrow", "transpose", "permute")
    return "empty" not in name_of(node) and (not is_view or all(map(_is_defined, node.all_input_nodes[:1])))


class Search:
    def __init__(self, experiment: Experiment, backend: Any, *, is_backward: bool) -> None:
        self._whole, self._backend, self._is_backward = experiment, backend, is_backward
        self._nodes: list[fx.Node] = list(experiment.module.graph.nodes)
        self._values = values_of(experiment)

    def run(self) -> Finding:
        tensors = [node for node in calls_of(self._whole.module) if node.meta.get(IS_TENSOR)]
        tensors = list(filter(_is_defined, tensors))
        ends = list(filter(_ends_a_module, tensors))
        look = self._by_gradients if self._is_backward else self._by_results
        suspects = look(tensors)
        is_exact = bool(suspects)
        if not suspects and 0 < len(ends) < len(tensors):
            suspects = look(ends)
        for node, part in self._parts(suspects):
            if self._wrong(part):
                return Finding(node, is_exact, part)
        whole = self._whole if self._wrong(self._whole) else None
        return Finding(suspects[0] if suspects else None, is_exact, whole)

    def _wrong(self, experiment: Experiment | None) -> list[Output]:
        # An edited graph may be one that the backend refuses.
        with contextlib.suppress(Exception):
            assert experiment is not None
            compiled = compiled_with(self._backend, experiment.module)
            outputs = experiment.judge(experiment.conditions.run(compiled, experiment.inputs))
            wrong = [output for output in outputs if output.status == FAIL]
            return [output for output in wrong if output.name.startswith(GRADIENT) == self._is_backward]
        return []

    def _experiment(self, module: fx.GraphModule, inputs: list[Any]) -> Experiment | None:
        try:
            return Experiment(module, inputs, self._whole.conditions)
        except Exception:
            return None

    def _by_results(self, shown: list[fx.Node]) -> list[fx.Node]:
        """The first of these nodes whose result is wrong."""
        editor, results, wanted = Editor(), [], set(shown)

        def copy(node: fx.Node) -> Any:
            new = editor.copy(node)
            if node in wanted:
                results.append(editor.call("clone", editor.call("detach", new)))
            return new

        own = editor.copy_all(self._nodes, copy)
        probe = self._experiment(editor.finish([*results, *own]), list(self._whole.inputs))
        wrong = {output.name for output in self._wrong(probe)}
        return [node for position, node in enumerate(shown) if f"output[{position}]" in wrong][:1]

    def _by_gradients(self, shown: list[fx.Node]) -> list[fx.Node]:
        """Those that may have made the first wrong gradient. A zero added to a node shows its gradient."""
        editor, inputs, tapped = Editor(), list(self._whole.inputs), inputs_of(self._whole.module)
        wanted = {node for node in shown if self._values[node].requires_grad}

        def copy(node: fx.Node) -> Any:
            new = editor.copy(node)
            if node not in wanted:
                return new
            tapped.append(node)
            inputs.append(torch.zeros_like(self._values[node]).requires_grad_())
            return editor.call("add", new, editor.add_input(f"tap_{node.name}"))

        probe = self._experiment(editor.finish(editor.copy_all(self._nodes, copy)), inputs)
        names = {output.name for output in self._wrong(probe)}
        wrong = {node for position, node in enumerate(tapped) if f"{GRADIENT}input[{position}]" in names}
        # Backward reaches a node once it has been through all of its users, of which the first comes last.
        order = {node: position for position, node in enumerate(self._nodes)}
        users = ([user for user in node.users if user.op != "output"] for node in wrong)
        ordered = [sorted(each, key=order.__getitem__) for each in users if each]
        return max(ordered, key=lambda each: order[each[0]], default=[])[:4]

    def _parts(self, suspects: list[fx.Node]) -> Iterator[tuple[fx.Node, Experiment | None]]:
        """Each suspect with ever more of the nodes before it."""
        for depth in _DEPTHS:
            for node in suspects:
                yield node, self._part(node, depth)

    def _part(self, last: fx.Node, depth: int) -> Experiment | None:
        kept, edge = {last}, {last}
        while edge := {source for node in edge for source in node.all_input_nodes} - kept:
            can_be_input = {node for node in edge if isinstance(self._values[node], Tensor | int | float)}
            edge -= {node for node in can_be_input if depth <= 0 or node.op == "placeholder"}
            kept, depth = kept | edge, depth - 1
        editor, inputs = Editor(), []
        for node in self._nodes:
            if node in kept:
                editor.copy(node)
            elif not kept.isdisjoint(node.users):
                editor.values[node] = editor.add_input(node.name)
                inputs.append(self._values[node])
        result = editor.values[last]
        if isinstance(value := self._values[last], tuple):
            return self._experiment(
                editor.finish([editor.call(operator.getitem, result, i) for i in range(len(value))]), inputs
            )
        return self._experiment(editor.finish([result]), inputs)
