"""The post-grad pass that replaces each group with a call of dvm::fused."""

import dataclasses
import operator
from typing import Any

import torch
from torch import fx
from torch._functorch import config as autograd_config
from torch._inductor import config as inductor_config
from torch._inductor.custom_graph_pass import CustomGraphPass

from ..._ir.serialize import to_json
from ..._lowering.registry import registry_fingerprint
from ..._options import Options
from ..._planning.partition import Group, lower_group, partition
from ..._planning.support import Role, Support, traced
from .operator import FUSED

__all__ = ["FUSION_PASS", "autograd_config", "inductor_config"]


class _Rewriter:
    """Moves the nodes, in running order, to just before the graph's output."""

    def __init__(self, graph: fx.Graph, options: Options) -> None:
        self.graph, self.options = graph, options
        self.end = graph.output_node()
        self.support = Support(graph, options, for_plan=False)
        self.placed: set[fx.Node] = set()

    def call(self, target: Any, args: tuple[Any, ...], value: Any) -> fx.Node:
        with self.graph.inserting_before(self.end):
            node = self.graph.call_function(target, args)
        node.meta["val"] = value
        return node

    def place(self, node: fx.Node) -> None:
        for arg in node.all_input_nodes:
            if self.support.roles.get(arg) is Role.VIEW and arg not in self.placed:
                self.place(arg)
        if node.op not in ("placeholder", "output"):
            self.end.prepend(node)
        self.placed.add(node)

    def run(self) -> None:
        items = partition(self.graph, self.support)
        lowered = {item: lower_group(item, self.support) for item in items if isinstance(item, Group)}
        replacements: dict[fx.Node, fx.Node] = {}
        for item in items:
            if not isinstance(item, Group):
                self.place(item)
            elif item.outputs:
                graph, inputs = lowered[item].graph, lowered[item].inputs
                with self.graph.inserting_before(self.end):
                    symbols = [self.support.symbols.read(symbol) for symbol in graph.symbols]
                tensors = [replacements.get(node, node) for node in inputs]
                # Fresh examples: a stale one may claim to alias an input.
                values = [_fresh(traced(node)) for node in item.outputs]
                call = self.call(
                    FUSED, (tensors, symbols, to_json((graph, dataclasses.asdict(self.options)))), values
                )
                for number, node in enumerate(item.outputs):
                    replacements[node] = self.call(operator.getitem, (call, number), values[number])
                    node.replace_all_uses_with(replacements[node])
        for node in reversed(list(self.support.roles)):
            if node not in self.placed:
                node.replace_all_uses_with(None)  # type: ignore[arg-type]
                self.graph.erase_node(node)
        self.graph.lint()


def _fresh(example: Any) -> Any:
    with example.fake_mode:
        return torch.empty_strided(
            example.shape, example.stride(), dtype=example.dtype, device=example.device
        )


def _in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


class _FusionPass(CustomGraphPass):
    """It stands aside for a late backward, which is cached along with a forward that was not patched."""

    def __call__(self, graph: fx.Graph) -> None:
        if not _in_backward():
            _Rewriter(graph, Options.read()).run()

    def uuid(self) -> str | None:
        """Inductor caches nothing for None."""
        fingerprint = registry_fingerprint()
        return fingerprint and f"dvm {fingerprint} {Options.read()} {_in_backward()}"


FUSION_PASS = _FusionPass()
