"""The last graph pass: each node gets one of our lowerings, stays with Inductor's, or is left to ATen.

A scheduled group has no ATen equivalent, so this is the last moment at which an op can be refused.
"""

import functools
import logging
import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch._inductor import config, ir, lowering
from torch._inductor.custom_graph_pass import CustomGraphPass, get_custom_graph_passes
from torch._inductor.virtualized import V
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.utils._pytree import tree_leaves

from dvm_fusion._extension import (
    DVM_OP_REGISTRY,
    Role,
    Support,
    device_of,
    draw_dropout_mask,
    fuse_groups,
    insert_checks,
    instruction_set,
    is_checking,
    label,
    op_name,
    own_products_are_wanted,
    product_kernel,
    registry_fingerprint,
    source_digest,
    split_dropout,
)

from .._options import Options
from .._summary import Summary, add_to_total
from .ascend import touches_npu
from .lowering import lower
from .products import lower_product

log = logging.getLogger("inductor_npu")
aten = torch.ops.aten

_PRODUCTS = (aten.mm, aten.addmm, aten.bmm)
# Inductor lowers these to library calls, plain copies or bookkeeping, and chooses good layouts for them.
_INDUCTORS_OWN = {
    *_PRODUCTS,
    *(aten.convolution, aten.copy_, aten.set_, aten.resize_),
    *(
        aten.empty,
        aten.empty_like,
        aten.empty_strided,
        aten.new_empty,
        aten.view_as_complex,
        aten.view_as_real,
    ),
}

_library = torch.library.Library("inductor_npu", "FRAGMENT")
_library.define(
    "dropout_mask(SymInt[] shape, SymInt[] strides, float keep) -> Tensor",
    tags=torch.Tag.nondeterministic_seeded,
)
_library.impl("dropout_mask", draw_dropout_mask, "CompositeExplicitAutograd")
torch.library.register_fake(
    "inductor_npu::dropout_mask",
    lambda shape, strides, keep: torch.empty_strided(shape, strides, dtype=torch.bool, device="cpu"),
    lib=_library,
)
_MASK = torch.ops.inductor_npu.dropout_mask.default


def _lower_with(node: fx.Node, function: Callable[..., Any]) -> None:
    """Inductor calls a target that is marked like this in place of a registered lowering."""
    original: Any = node.target

    def target(*args: Any, **kwargs: Any) -> Any:
        # The branches of a `cond` are also run on fake tensors, to find their shapes.
        current = getattr(V.graph, "current_node", None)
        is_lowering = current is not None and hasattr(current.target, "_inductor_lowering_function")
        return (function if is_lowering else original)(*args, **kwargs)

    target.__name__ = target.__qualname__ = label(node) or original.__name__.partition(".")[0]
    vars(target).update(
        _inductor_lowering_function=True,
        # Torch 2.14 asks a node whose target has changed for its result.
        _inductor_lowering_output_metadata_fn=lambda *args, **kwargs: node.meta.get("val"),
    )
    node.target = target


def _in_aten(op: Any, *args: Any, **kwargs: Any) -> Any:
    """With eager's strides, on which a random or `as_strided` op's result depends."""
    node = V.graph.current_node
    traced = fx.map_arg((node.args, node.kwargs), lambda arg: arg.meta.get("val"))
    args, kwargs = lowering.constrain_to_fake_tensors(args, kwargs, *traced)
    return lowering.fallback_handler(op, add_to_fallback_set=False)(*args, **kwargs)


def _dropout_mask(shape: Any, strides: Any, keep: Any) -> Any:
    shape, strides = (
        [n.node.expr if isinstance(n, torch.SymInt) else n for n in ns] for ns in (shape, strides)
    )
    return lowering.fallback_handler(_MASK, False)(shape, strides, keep)


def _after_earlier_draws(draws: list[str], draw: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The scheduler may reorder whatever does not depend on each other."""
    known = len(V.graph.operations)
    result = draw(*args, **kwargs)
    call = next(op for op in reversed(V.graph.operations[known:]) if isinstance(op, ir.FallbackKernel))
    V.graph.additional_buffer_deps[call.get_operation_name()].update(draws[-1:])
    draws.append(call.get_name())
    return result


def _may_work_in_place(put: fx.Node, support: Support) -> bool:
    """Inductor would update a copy of some views, and ATen refuses operands that overlap the destination."""
    destination, *others = (each for each in tree_leaves(put.args) if isinstance(each, fx.Node))
    return support.base(destination) is destination and destination not in map(support.base, others)


def _leave_to_aten(node: fx.Node, support: Support, draws: list[str]) -> None:
    op: Any = node.target
    if op is draw_dropout_mask:
        draw = functools.partial(_dropout_mask, *node.args)
        node.target = functools.update_wrapper(functools.partial(_MASK, *node.args), draw_dropout_mask)
        node.args = ()  # they may be SymInts, which FX cannot print as code
        _lower_with(node, functools.partial(_after_earlier_draws, draws, draw))
        return
    if torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()) and not op._schema.is_mutable:
        draw = functools.partial(_in_aten, op)
        _lower_with(node, functools.partial(_after_earlier_draws, draws, draw))
        return
    if product := product_kernel(node):
        _lower_with(node, functools.partial(lower_product, product.name))
        return
    is_atens = getattr(op, "namespace", None) in ("aten", "prims")
    if is_atens and touches_npu(node):
        if op._schema.is_mutable:  # with another target it would look unused
            node.meta["should_fallback"] = True
        else:
            _lower_with(node, lowering.fallback_handler(op, add_to_fallback_set=False))
        return
    tensors = [t for each in (node, *node.all_input_nodes) for t in tree_leaves(each.meta.get("val"))]
    on_cpu = all(tensor.is_cpu for tensor in tensors if isinstance(tensor, torch.Tensor))
    if not on_cpu or not is_atens:
        return
    # It turns a thin product into a sum, which makes int64 of other integers.
    is_integer_product = op.overloadpacket in _PRODUCTS and not node.meta["val"].is_floating_point()
    if op.overloadpacket in _INDUCTORS_OWN and not is_integer_product:
        return
    is_view = op in DVM_OP_REGISTRY and DVM_OP_REGISTRY[op]._is_view
    if is_view or hasattr(lowering.lowerings.get(op), "_is_fallback_handler"):
        return
    # A later pass finds that op by its target, and makes it work in place.
    if not (op is aten.index_put.default and _may_work_in_place(node, support)):
        _lower_with(node, functools.partial(_in_aten, op))


def _index_put_in_place(x: Any, indices: Any, values: Any, accumulate: bool = False) -> Any:
    """As a plain fallback, its result would be a new buffer, and Inductor would reuse `x` under it."""
    return lowering.index_put_fallback(x, indices, values, accumulate)


def register_index_put() -> None:
    """Inductor's own lowerings of it make scatter loops, so ours take over in our graphs."""

    def either(ours: Callable[..., Any], stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return (ours if active_pass() else stock)(*args, **kwargs)

    table, copying, in_place = lowering.lowerings, aten.index_put.default, aten.index_put_.default
    table[copying] = functools.partial(either, functools.partial(_in_aten, copying), table[copying])
    table[in_place] = functools.partial(either, _index_put_in_place, table[in_place])


def _with_traced_strides(compute: Any, *args: Any, **kwargs: Any) -> Any:
    return lowering.constrain_to_fake_tensor(compute(*args, **kwargs), V.graph.current_node.meta["val"])


def _may_be_copied(view: fx.Node) -> bool:
    """Inductor may not see that such a view is only strides, above all if its sizes are symbolic."""
    is_indexed = view.target in (aten.diagonal.default, aten.unfold.default)
    return is_indexed or not is_non_overlapping_and_dense_or_false(view.meta["val"])


def _keep_visible_strides(graph: fx.Graph, support: Support) -> None:
    """Inductor would make a returned view dense. Stored as in eager, the tensor gives eager's views."""
    output = graph.output_node()
    results = tree_leaves(output.args)
    visible = [results[n] for n in output.meta.get("user_visible_output_idxs", range(len(results)))]
    nodes = [result for result in visible if isinstance(result, fx.Node)]
    for view in nodes:
        chain = []
        while support.roles[view] is Role.VIEW:
            chain += [view] * isinstance(view.meta["val"], torch.Tensor)
            view = view.all_input_nodes[0]
        if any(map(_may_be_copied, chain)):
            for step in chain:
                if step.target in DVM_OP_REGISTRY:
                    _lower_with(step, functools.partial(_in_aten, step.target))
    for base in set(map(support.base, nodes)):
        if support.roles[base] is Role.FUSED and isinstance(base.meta["val"], torch.Tensor):
            _lower_with(base, functools.partial(_with_traced_strides, base.target))


class AdmissionPass(CustomGraphPass):
    """Its presence among the passes also marks a compile as ours, a late backward's included."""

    def __init__(self, options: Options) -> None:
        self.options = options

    def __call__(self, graph: fx.Graph) -> None:
        summary = Summary()
        split_dropout(graph)
        if is_checking():
            insert_checks(graph, "inductor_npu")
        if any(map(touches_npu, graph.nodes)):
            for node, role in fuse_groups(graph, ("npu",)).roles.items():
                if role is Role.FUSED and label(node) and device_of(node).type == "npu":
                    summary.lowered[op_name(node)] += 1
        support = Support(graph, owns_wrapper=False)
        draws: list[str] = []  # the buffers of the random ops lowered so far
        for node, role in support.roles.items():
            # A copy into an input becomes a store of a kernel.
            if node in support.reasons and op_name(node) not in ("aten.copy_.default", "dvm.fused.default"):
                summary.fallbacks[op_name(node), support.reasons[node]] += 1
            if role is Role.FUSED and node.target is not operator.getitem:
                summary.lowered[op_name(node)] += 1
                node.meta["inductor_npu_op"] = label(node)
                _lower_with(node, functools.partial(lower, node.target))
            elif node in support.reasons or (role is Role.VIEW and touches_npu(node)):
                _leave_to_aten(node, support, draws)
            elif getattr(node.target, "overloadpacket", None) is aten._assert_async:
                node.meta["should_fallback"] = True
        _keep_visible_strides(graph, support)
        add_to_total(summary)
        log.info("%s", summary)
        if config.trace.enabled:
            with V.debug.fopen("inductor_npu_summary.txt") as file:
                print(summary, file=file)

    def uuid(self) -> str | None:
        """Part of the graph cache's key. Inductor caches nothing for None."""
        fingerprint, own = registry_fingerprint(), source_digest(Path(__file__).parents[1])
        settings = self.options, is_checking(), own_products_are_wanted() and instruction_set()
        return fingerprint and f"inductor_npu {fingerprint} {own} {settings}"


def active_pass() -> AdmissionPass | None:
    passes = get_custom_graph_passes(config.post_grad_custom_post_pass)
    return next((each for each in passes if isinstance(each, AdmissionPass)), None)
