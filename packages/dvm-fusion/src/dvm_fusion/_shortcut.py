"""Calling an inference graph directly, where AOTAutograd's wrappers around it have nothing to do.

They cost as much as a small kernel. This module and `_torch` hold the private parts of torch.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from ._source import Source
from ._torch import SYMBOLIC


def _needs_no_wrapper(module: fx.GraphModule, context: Any) -> bool:
    facts = context.fw_metadata
    # Other operators may look at the grad mode, which the wrapper switches off.
    foreign = (
        getattr(node.target, "namespace", "aten") not in ("aten", "prims") or node.op == "get_attr"
        for node in module.graph.nodes
    )
    return not (
        any(foreign)
        or context.fakify_first_call
        or context.params_flat
        or torch._C._is_any_autocast_enabled()
        or facts.tokens
        or facts.grad_enabled_mutation is not None
        or facts.is_rng_op_functionalized
        or any(info.mutates_data or info.mutates_metadata for info in facts.input_info)
        or any(info.output_type.name != "non_alias" or info.requires_grad for info in facts.output_info)
        or any(type(meta).__name__ != "PlainTensorMeta" for meta in facts.subclass_fw_graph_out_meta)
    )


class Shortcut:
    """Shown each compiled ATen graph, it then chooses what Dynamo calls."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        self._count = len(inputs)
        self._is_possible = all(
            isinstance(x, SYMBOLIC)
            or (
                type(x) in (torch.Tensor, torch.nn.Parameter)
                and not (x.requires_grad and torch.is_grad_enabled())
            )
            for x in inputs
        )
        self._direct: Callable[..., Any] | None = None

    def offer(self, module: fx.GraphModule) -> Callable[[Callable[[list[Any]], Any]], None]:
        """Call it before the graph is changed, and give what it returns the compiled function."""
        context = torch._guards.TracingContext.try_get()
        fits = (
            self._is_possible
            and getattr(context, "fw_metadata", None) is not None
            and len(module.graph.find_nodes(op="placeholder")) == self._count
            and _needs_no_wrapper(module, context)
        )
        self._is_possible = False  # a later graph is a backward
        return lambda run: self._write(run, context) if fits else None

    def _write(self, run: Callable[[list[Any]], Any], context: Any) -> None:
        from torch._functorch._aot_autograd.runtime_wrappers import mark_dynamo_propagated_dynamic_indices

        source = Source("direct", ["*arguments"])
        source.line(f"results = {source.constant(run)}([*arguments])")
        for number, info in enumerate(context.fw_metadata.output_info):
            if info.dynamic_dims:  # so that the next graph treats them as dynamic at once
                mark = source.constant(mark_dynamo_propagated_dynamic_indices)
                source.line(f"{mark}(results[{number}], {source.constant(info.dynamic_dims)})")
        source.line("return results")
        self._direct = source.function()

    def instead_of(self, wrapped: Callable[..., Any]) -> Callable[..., Any]:
        return self._direct or wrapped
