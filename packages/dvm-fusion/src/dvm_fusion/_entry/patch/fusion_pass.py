"""The post-grad pass that replaces each group with a call of dvm::fused."""

import dataclasses
import operator
from typing import Any

import torch
from torch import fx
from torch._functorch import config as autograd_config
from torch._inductor import config as inductor_config
from torch._inductor.custom_graph_pass import CustomGraphPass

from ..._ir.graph import INPUT, OUTPUT, Node
from ..._ir.serialize import to_json
from ..._lowering.from_fx import Reader
from ..._lowering.registry import registry_fingerprint
from ..._options import Options
from ..._planning.groups import Contents, Group
from ..._planning.partition import partition
from ..._planning.support import Role, Support
from ..._torch import is_in_backward
from .operator import FUSED

__all__ = ["FUSION_PASS", "autograd_config", "inductor_config"]


class _Rewriter:
    """Moves fx's nodes, in running order, to just before the graph's output."""

    def __init__(self, graph: fx.Graph, options: Options) -> None:
        self.graph, self.options, self.end = graph, options, graph.output_node()
        module: Any = graph.owning_module
        reader = Reader(module, keeps_every_node=True)
        self.support = Support(reader.read(graph), options, can_update_inputs=False)
        self.traced: dict[Node, fx.Node] = {node: traced for traced, node in reader.nodes.items()}
        self.placed: set[Node] = set()

    def call(self, target: Any, args: tuple[Any, ...], value: Any) -> fx.Node:
        with self.graph.inserting_before(self.end):
            node = self.graph.call_function(target, args)
        node.meta["val"] = value
        return node

    def place(self, node: Node) -> None:
        for operand in node.operands:
            if self.support.roles[operand] is Role.VIEW and operand not in self.placed:
                self.place(operand)
        if node.op not in (INPUT, OUTPUT):
            self.end.prepend(self.traced[node])
        self.placed.add(node)

    def read(self, symbol: Any) -> fx.Node:
        """A node with the symbol's value."""
        node, method, dim = self.support.symbols.bindings[symbol]
        traced = self.traced[node]
        if method is None:
            return traced
        return self.call(
            getattr(torch.ops.aten, f"sym_{method}").int,
            (traced, dim),
            getattr(traced.meta["val"], method)(dim),
        )

    def run(self) -> None:
        replacements: dict[Node, fx.Node] = {}
        for item in partition(self.support):
            if not isinstance(item, Group):
                self.place(item)
            elif item.outputs:
                graph = (contents := Contents(item, self.support)).lowered()
                symbols = [*map(self.read, graph.symbols)]
                tensors = [replacements.get(node, self.traced[node]) for node in contents.inputs]
                # Fresh examples: a stale one may claim to alias an input.
                values = [_fresh(self.traced[node].meta["val"]) for node in item.outputs]
                call = self.call(
                    FUSED, (tensors, symbols, to_json((graph, dataclasses.asdict(self.options)))), values
                )
                for number, node in enumerate(item.outputs):
                    replacements[node] = self.call(operator.getitem, (call, number), values[number])
                    self.traced[node].replace_all_uses_with(replacements[node])
        for node, traced in reversed(self.traced.items()):
            if node not in self.placed:
                traced.replace_all_uses_with(None)  # type: ignore[arg-type]
                self.graph.erase_node(traced)
        self.graph.lint()


def _fresh(example: Any) -> Any:
    with example.fake_mode:
        return torch.empty_strided(
            example.shape, example.stride(), dtype=example.dtype, device=example.device
        )


class _FusionPass(CustomGraphPass):
    """It stands aside for a late backward, which is cached along with a forward that was not patched."""

    def __call__(self, graph: fx.Graph) -> None:
        if not is_in_backward():
            _Rewriter(graph, Options.read()).run()

    def uuid(self) -> str | None:
        """Inductor caches nothing for None."""
        fingerprint = registry_fingerprint()
        return fingerprint and f"dvm {fingerprint} {Options.read()} {is_in_backward()}"


FUSION_PASS = _FusionPass()
