"""Graphs that draw random numbers, under a backend that draws others than eager does.

Such a graph is compiled a second time, so that it also returns its dropout masks and other draws. Eager is
then given those. Attention keeps its mask to itself, so its dropout is switched off on both sides.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from .._judge.samples import distance_limit
from .._ops.evidence import Uncheckable
from .._ops.random_state import RandomState
from .._records import FAIL, Output, Stats, flag
from .graph import Editor, Graph, calls_of, copied, name_of, subgraphs_of
from .noise import Experiment
from .trials import Conditions, Results, compiled_with, copies_of

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d")
# The argument that switches an op's randomness off: its position, its name and its value.
_SWITCHES: dict[str, tuple[int, str, object]] = {
    **dict.fromkeys((*_DROPOUTS, "alpha_dropout", "feature_alpha_dropout"), (1, "p", 0.0)),
    "scaled_dot_product_attention": (4, "dropout_p", 0.0),
    "multi_head_attention_forward": (10, "dropout_p", 0.0),
    "rrelu": (3, "training", False),
}
# A dropout's zeros show its mask only if its input has none. This is float16's smallest normal number.
_NOT_ZERO = 2.0**-14


class _Finder(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, devices: list[torch.device]) -> None:
        super().__init__(module)
        self._devices = devices
        self.draws: dict[str, bool] = {}
        """By node, whether the result is a tensor that another can stand for."""

    def run_node(self, node: fx.Node) -> Any:
        before = RandomState(self._devices)
        result = super().run_node(node)
        if not before.is_current():
            self.draws[node.name] = isinstance(result, Tensor) and not result.requires_grad
        return result


def random_nodes(module: fx.GraphModule, conditions: Conditions) -> dict[str, bool]:
    finder = _Finder(module, conditions.random_state.devices)
    with conditions.again():
        finder.run(*copies_of(conditions.inputs))
    return finder.draws


def _argument(node: fx.Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def _set_argument(node: fx.Node, position: int, name: str, value: Any) -> None:
    if position < len(node.args):
        node.update_arg(position, value)
    else:
        node.update_kwarg(name, value)


def _with_hidden_draws_off(module: fx.GraphModule) -> fx.GraphModule:
    module = copied(module)
    for part in subgraphs_of(module):
        for node in calls_of(part):
            name = name_of(node)
            if name in _SWITCHES and not (part is module and name in _DROPOUTS):
                _set_argument(node, *_SWITCHES[name])
        part.recompile()
    return module


class Twin:
    """The graph that tells its draws, compiled, and the eager one that is told them."""

    def __init__(self, graph: Graph, conditions: Conditions) -> None:
        module = _with_hidden_draws_off(graph.module)
        draws = random_nodes(module, conditions)
        self._draws = [node for node in calls_of(module) if node.name in draws]
        if not all(draws[node.name] or name_of(node) in _DROPOUTS for node in self._draws):
            raise Uncheckable("mixes random numbers into its arithmetic")
        self._told: list[fx.Node] = []
        editor = Editor()
        results = editor.copy_all(module.graph.nodes, self._editing(editor, self._tell))
        self._count = len(results)
        self._compiled = compiled_with(graph.backend, editor.finish([*results, *self._told]))
        editor = Editor()
        self._eager = editor.finish(editor.copy_all(module.graph.nodes, self._editing(editor, self._obey)))

    def _editing(self, editor: Editor, edit: Callable[[Editor, fx.Node], Any]) -> Callable[[fx.Node], Any]:
        return lambda node: edit(editor, node) if node in self._draws else editor.copy(node)

    def _source(self, editor: Editor, dropout: fx.Node) -> Any:
        x = editor.mapped(_argument(dropout, 0, "input"))
        nudge = editor.call("mul", editor.call("type_as", editor.call("eq", x, 0), x), _NOT_ZERO)
        return editor.call("add_" if _argument(dropout, 3, "inplace") else "add", x, nudge)

    def _tell(self, editor: Editor, node: fx.Node) -> Any:
        if name_of(node) not in _DROPOUTS:
            self._told.append(editor.call("clone", new := editor.copy(node)))
            return new
        source, new = self._source(editor, node), editor.copy(node)
        _set_argument(new, 0, "input", source)
        self._told.append(editor.call("ne", new, 0))
        return new

    def _obey(self, editor: Editor, node: fx.Node) -> Any:
        drawn = editor.add_input(f"drawn_{node.name}")
        if name_of(node) in _DROPOUTS:
            kept = editor.call(operator.sub, 1, editor.mapped(_argument(node, 1, "p", 0.5)))
            suffix = "_" * bool(_argument(node, 3, "inplace"))
            new = editor.call(
                f"div{suffix}", editor.call(f"mul{suffix}", self._source(editor, node), drawn), kept
            )
        elif name_of(node).endswith("_"):
            new = editor.call("copy_", editor.mapped(node.args[0]), drawn)
        else:
            new = editor.call("clone", drawn)
        new.meta = dict(node.meta)
        return new

    def run(self, conditions: Conditions) -> tuple[Experiment, Results, list[Output]]:
        """The eager side, the compiled results, and a failure for each dropout of the wrong rate."""
        drawn: list[Tensor] = []

        def run_compiled(*inputs: Any) -> Any:
            results = self._compiled(*inputs)
            drawn.extend(item.clone() for item in results[self._count :])
            return results[: self._count]

        results = conditions.run(run_compiled, conditions.inputs)
        rates = filter(None, map(_wrong_rate, self._draws, drawn))
        return Experiment(self._eager, [*conditions.inputs, *drawn], conditions), results, list(rates)


def _wrong_rate(node: fx.Node, kept: Tensor) -> Output | None:
    rate = _argument(node, 1, "p", 0.5)
    if name_of(node) != "dropout" or not isinstance(rate, float) or not kept.numel():
        return None
    dropped = 1 - int(kept.sum()) / kept.numel()
    if abs(dropped - rate) <= distance_limit(2 * kept.numel(), torch.bool):
        return None
    output = Output(node.name, "bool", tuple(kept.shape), Stats(), Stats())
    return flag(output, FAIL, "distribution", f"it dropped {dropped:.1%} of the values, not {rate:.1%}")
