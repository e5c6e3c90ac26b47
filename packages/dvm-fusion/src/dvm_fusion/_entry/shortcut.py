"""Calling an inference graph directly, where AOTAutograd's wrappers around it have nothing to do.

They cost as much as a small kernel. Their work follows from AOTAutograd's record of the graph, so they are
left out only if each field of that record is blank or known to ask for nothing. A field that a later
torch adds and fills keeps them in.
"""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import fx

from .._loader import LoadedPlan
from .._torch import SYMBOLIC, OpOverload

_HARMLESS = frozenset(
    """compile_id_str deterministic dynamic_outputs input_info keep_input_mutations num_forward
    num_forward_returns num_outputs num_outputs_non_aliased output_info output_types static_input_indices
    subclass_fw_graph_out_meta subclass_inp_meta subclass_tangent_meta""".split()
)
_HARMLESS_OF_INPUTS = frozenset(
    "is_leaf keep_input_mutations mutation_type mutations_hidden_from_autograd requires_grad".split()
)
_HARMLESS_OF_OUTPUTS = ("dynamic_dims", "output_type", "raw_type")


def _is_blank(record: Any, harmless: Collection[str]) -> bool:
    """A field whose default is None means something even when it is False."""
    optional = {field.name for field in dataclasses.fields(record) if field.default is None}
    return all(
        name in harmless or value is None or (not value and not (name in optional and value is False))
        for name, value in vars(record).items()
    )


def _ignores_grad_mode(node: fx.Node) -> bool:
    """The wrappers switch it off, and any operator but torch's own might look at it."""
    if isinstance(node.target, OpOverload):
        return node.target.namespace in ("aten", "prims")
    is_arithmetic = getattr(node.target, "__module__", "") in ("_operator", "math", "torch")
    return is_arithmetic or node.op in ("placeholder", "output")


def _needs_no_wrapper(module: fx.GraphModule, context: Any) -> bool:
    facts = context.fw_metadata
    kinds = *facts.subclass_inp_meta, *facts.subclass_fw_graph_out_meta
    return (
        all(map(_ignores_grad_mode, module.graph.nodes))
        and not (context.fakify_first_call or context.params_flat or torch._C._is_any_autocast_enabled())
        and _is_blank(facts, _HARMLESS)
        and all(_is_blank(info, _HARMLESS_OF_INPUTS) for info in facts.input_info)
        and all(_is_blank(info, _HARMLESS_OF_OUTPUTS) for info in facts.output_info)
        and all(info.mutation_type.name == "NOT_MUTATED" for info in facts.input_info)
        and all(info.output_type.name == "non_alias" for info in facts.output_info)
        and all(type(meta).__name__ == "PlainTensorMeta" for meta in kinds)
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

    def offer(self, module: fx.GraphModule) -> Callable[[LoadedPlan], None]:
        """Call it before the graph is changed, and give what it returns the graph's plan."""
        context = torch._guards.TracingContext.try_get()
        fits = (
            self._is_possible
            and getattr(context, "fw_metadata", None) is not None
            and len(module.graph.find_nodes(op="placeholder")) == self._count
            and _needs_no_wrapper(module, context)
        )
        self._is_possible = False  # a later graph is a backward
        return lambda loaded: self._take(loaded.runner.run, context) if fits else None

    def _take(self, run: Callable[..., Any], context: Any) -> None:
        from torch._functorch._aot_autograd.runtime_wrappers import mark_dynamo_propagated_dynamic_indices

        outputs = enumerate(context.fw_metadata.output_info)
        dynamic = [(number, info.dynamic_dims) for number, info in outputs if info.dynamic_dims]

        def marking(*inputs: Any) -> Any:
            results = run(*inputs)
            for number, dims in dynamic:  # so that the next graph treats them as dynamic at once
                mark_dynamo_propagated_dynamic_indices(results[number], dims)
            return results

        self._direct = marking if dynamic else run

    def instead_of(self, wrapped: Callable[..., Any]) -> Callable[..., Any]:
        return self._direct or wrapped
