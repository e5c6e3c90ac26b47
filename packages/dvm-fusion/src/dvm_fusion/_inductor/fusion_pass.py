"""The post-grad pass that replaces each group with a call of dvm::fused."""

import operator
from collections.abc import Container
from typing import Any

import torch
from torch import fx
from torch._functorch import config as autograd_config
from torch._inductor import config as inductor_config
from torch._inductor.custom_graph_pass import CustomGraphPass

from .._aten.registry import registry_fingerprint
from .._fx.partition import Group, lower_group, partition
from .._fx.support import Role, Support, device_of, traced
from .._fx.symbols import any_dynamic
from .._ir.serialize import to_json
from .operator import FUSED

__all__ = ["FUSION_PASS", "autograd_config", "fuse_groups", "inductor_config"]


class _Rewriter:
    """Moves the nodes, in running order, to just before the graph's output."""

    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.end = graph.output_node()
        self.support = Support(graph, owns_wrapper=False)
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

    def run(self, device_types: Container[str]) -> None:
        items: list[fx.Node | Group] = []
        for item in partition(self.graph, self.support):
            is_ours = not isinstance(item, Group) or device_of(item.nodes[0]).type in device_types
            items += item.nodes if isinstance(item, Group) and not is_ours else [item]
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
                    FUSED, (tensors, symbols, to_json(graph), any_dynamic(item.nodes + inputs)), values
                )
                for number, node in enumerate(item.outputs):
                    replacements[node] = self.call(operator.getitem, (call, number), values[number])
                    node.replace_all_uses_with(replacements[node])
        for node in reversed(list(self.support.roles)):
            if node not in self.placed:
                node.replace_all_uses_with(None)  # type: ignore[arg-type]
                self.graph.erase_node(node)
        self.graph.lint()


def fuse_groups(graph: fx.Graph, device_types: Container[str]) -> Support:
    """Replace the groups on these devices. Returns what was decided for the graph as it was."""
    rewriter = _Rewriter(graph)
    rewriter.run(device_types)
    return rewriter.support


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
            fuse_groups(graph, ("cpu", "npu"))

    def uuid(self) -> str | None:
        """Inductor caches nothing for None."""
        fingerprint = registry_fingerprint()
        return fingerprint and f"dvm {fingerprint} {_in_backward()}"


FUSION_PASS = _FusionPass()
