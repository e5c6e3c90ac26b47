"""Giving results eager's strides where torch's shape functions predict others.

Strides decide whether a later `reshape` copies, and so which tensors an update reaches. These rewrites change
Dynamo's graph, before AOTAutograd works that out.
"""

import contextlib
import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from ..._ir.sizes import contiguous_strides
from ..._lowering.registry import functional_overloads
from ..._torch import (
    SYMBOLIC,
    hint,
    in_eager,
    is_plain_traced_tensor,
    is_strided,
    outside_tracing,
    statically_known_true,
    storage_identity,
    suggest_memory_format,
    tree_leaves,
    tree_map,
)

# The updates whose out-of-place result need not be laid out as their first operand is.
_UPDATES_CHANGING_STRIDES = frozenset(
    """addbmm_ addmm_ baddbmm_ copysign_ cumprod_ cumsum_ floor_divide_ index_add_ index_copy_ index_fill_
    index_reduce_ masked_fill_ masked_scatter_ mvlgamma_ renorm_ scatter_ scatter_add_ scatter_reduce_ tril_
    triu_ xlogy_""".split()
)
# The functions whose strides are predicted wrongly for some operands that are not contiguous. A test goes
# through torch's operator samples, and fails for one that is missing here.
MISPREDICTED = frozenset(
    """_batch_norm_with_update _native_batch_norm_legit _upsample_nearest_exact1d as_strided_scatter
    batch_norm binary_cross_entropy channel_shuffle copysign diagonal_scatter div floor_divide floordiv
    heaviside index_fill interpolate ldexp log_sigmoid_forward logaddexp logical_and logical_or
    logical_xor max_pool1d max_pool1d_with_indices max_pool3d max_pool3d_with_indices max_unpool2d
    native_batch_norm native_dropout_backward normal pad reflection_pad3d replication_pad3d
    select_scatter slice_scatter special_xlog1py upsample_nearest upsample_nearest1d xlogy""".split()
)
_TORCH_FUNCTIONS = frozenset(
    "torch torch._C._nn torch._C._special torch._ops.aten torch.nn.functional _operator".split()
)


def _tensors_in(*values: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _examples(nodes: Any) -> list[torch.Tensor]:
    return _tensors_in([node.meta.get("example_value") for node in nodes])


def _is_in_row_major_order(tensor: torch.Tensor) -> bool:
    strides = [
        n
        for n, size in zip(tensor.stride(), tensor.shape, strict=True)
        if not statically_known_true(size == 1)
    ]
    return all(statically_known_true(outer >= inner) for outer, inner in itertools.pairwise(strides))


def _has_gaps(tensor: torch.Tensor) -> bool:
    """Whether it skips elements although it is no view, as the result of `slice_scatter` may."""
    layout = None if tensor._is_view() else _on_meta(tensor)
    return layout is not None and layout.untyped_storage().nbytes() > layout.nbytes


def _may_change_strides(update: fx.Node, in_doubt: set[fx.Node]) -> bool:
    name, target = str(update.target), update.all_input_nodes[0]
    if not is_strided(example := target.meta.get("example_value")):
        return False
    is_listed = name in _UPDATES_CHANGING_STRIDES or (name == "div_" and "rounding_mode" in update.kwargs)
    if is_listed and (target in in_doubt or not _is_in_row_major_order(example)):
        return True
    tags = (tag for op in functional_overloads(getattr(torch.ops.aten, name[:-1])) for tag in op.tags)
    return target.op != "placeholder" and torch.Tag.pointwise in tags and _has_gaps(example)


def _keep_strides_of_updates(graph: fx.Graph, in_doubt: set[fx.Node]) -> bool:
    """AOTAutograd replaces `x.op_()` by `x.op()`, whose strides x then has. A copy keeps its own."""
    changed = False
    for node in graph.find_nodes(op="call_method"):
        is_update = node.target.endswith("_") and hasattr(torch.ops.aten, node.target[:-1])
        if is_update and _may_change_strides(node, in_doubt):
            target = node.all_input_nodes[0]
            with graph.inserting_before(node):
                clone = graph.call_method("clone", (target,))
                update = graph.call_method(str(node.target), (clone, *node.args[1:]), dict(node.kwargs))
            clone.meta, update.meta = dict(node.meta), dict(node.meta)
            node.target, node.args, node.kwargs, changed = "copy_", (target, update), {}, True
    return changed


def _on_meta(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor with the sizes and strides that it had while tracing, unless those depend on data."""
    shape, strides = ([*map(hint, each)] for each in (tensor.shape, tensor.stride()))
    if None in shape or None in strides:
        return None
    with outside_tracing():
        return torch.empty_strided(shape, strides, device="meta")


def _is_ordered_by_unused_strides(layouts: list[torch.Tensor]) -> bool:
    """Whether the stride of a dimension of size 1 may decide how a broadcast's result is laid out.

    Tracing takes the result of contiguous operands for contiguous. Eager sorts the dimensions by the
    operands' strides, and such a stride counts there unless the first operand has all the dimensions.
    """
    *operands, result = layouts
    shapes = [(1,) * (result.dim() - x.dim()) + x.shape for x in operands if x.dim()]
    if len(shapes) < 2 or shapes[0] == result.shape or tuple(map(max, *shapes)) != result.shape:
        return False
    return any(x.is_contiguous() and x.stride() != contiguous_strides(x.shape) for x in operands)


def _may_be_mispredicted(name: str, tensors: list[torch.Tensor]) -> bool:
    """`tensors` are a call's operands and then its results."""
    name = name.partition(".")[0]  # An overload of an ATen operator is named like `div.Tensor_mode`.
    if name not in MISPREDICTED and not any(x.dim() > 1 and 1 in map(hint, x.shape) for x in tensors):
        return False
    if not tensors or not all(is_plain_traced_tensor(x) and x.is_cpu for x in tensors):
        return False
    layouts = [layout for x in tensors if (layout := _on_meta(x)) is not None]
    if len(layouts) < len(tensors):
        return False
    if name in MISPREDICTED and not all(x.is_contiguous() for x in layouts):
        return True
    if _is_ordered_by_unused_strides(layouts):
        return True
    # An image of one pixel or one channel is both contiguous and channels-last. Which of the two it counts
    # as depends on strides that address nothing, and decides the layout of the next convolution's result.
    images = [x for x in layouts if x.dim() in (4, 5)]
    return any(suggest_memory_format(x) != torch.contiguous_format for x in images) and any(
        x.size(1) == 1 or x.shape[2:].numel() == 1 for x in images
    )


def _eager_results(function: Callable[..., Any], arguments: Any) -> list[torch.Tensor | None]:
    """Runs it on real tensors, laid out as the traced ones. A result that is no new tensor is None."""

    def stand_in(value: Any, fill: int) -> Any:
        if not isinstance(value, torch.Tensor):
            return hint(value) if isinstance(value, SYMBOLIC) else value
        shape, strides = ([*map(hint, each)] for each in (value.shape, value.stride()))
        real = torch.empty_strided(shape, strides, dtype=value.dtype, device="cpu")
        real.new_empty(0).set_(real.untyped_storage()).fill_(fill)
        return real.requires_grad_(value.requires_grad)

    for fill in (0, 1):  # 0 is a valid index, and 1 a valid divisor
        with in_eager(), torch.random.fork_rng([]), contextlib.suppress(RuntimeError, TypeError):
            args, kwargs = tree_map(lambda value, fill=fill: stand_in(value, fill), arguments)
            given = set(map(storage_identity, _tensors_in(args, kwargs)))
            results = _tensors_in(function(*args, **kwargs))
            return [None if storage_identity(result) in given else result for result in results]
    return []


def _laid_out_as(traced: torch.Tensor, eager: torch.Tensor | None) -> torch.Tensor:
    if eager is None or not eager.numel() or eager.stride() == tuple(map(hint, traced.stride())):
        return traced
    order = sorted(range(eager.dim()), key=lambda dim: (eager.stride(dim), eager.size(dim)), reverse=True)
    with outside_tracing():
        if torch.empty_permuted(eager.shape, order, device="meta").stride() != eager.stride():
            return traced  # it has gaps, which only a view's strides describe
    return torch.empty_permuted(traced.shape, order, dtype=traced.dtype, device=traced.device).copy_(traced)


def with_eager_strides(name: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls the function, or else the method of that name, and lays the results out as eager does."""
    function = function or (lambda x, *rest, **named: getattr(x, name)(*rest, **named))
    results = function(*args, **kwargs)
    if not _may_be_mispredicted(name, _tensors_in(args, kwargs, results)):
        return results
    eager = iter(_eager_results(function, (args, kwargs)))
    return tree_map(lambda x: _laid_out_as(x, next(eager, None)) if torch.is_tensor(x) else x, results)


def _makes_new_tensors(node: fx.Node) -> bool:
    is_torch = node.op == "call_method" or (
        node.op == "call_function" and getattr(node.target, "__module__", None) in _TORCH_FUNCTIONS
    )
    operands, results = _examples(node.all_input_nodes), _examples([node])
    return (
        is_torch
        and node.target is not operator.getitem
        and bool(operands and results)
        and all(map(is_plain_traced_tensor, (*operands, *results)))
        and set(map(storage_identity, operands)).isdisjoint(map(storage_identity, results))
    )


def _correct_predictions(graph: fx.Graph) -> set[fx.Node]:
    """Returns the corrected nodes and all that follow from them, whose examples may be out of date."""
    in_doubt: set[fx.Node] = set()
    for node in graph.nodes:
        name = str(getattr(node.target, "__name__", node.target))
        follows = not in_doubt.isdisjoint(node.all_input_nodes)
        if follows or _may_be_mispredicted(name, _examples([*node.all_input_nodes, node])):
            if is_wrapped := _makes_new_tensors(node):
                wrapper = _wrapper(name, None if node.op == "call_method" else node.target)
                with graph.inserting_before(node):
                    wrapped = graph.call_function(wrapper, node.args, dict(node.kwargs))
                wrapped.meta = node.meta
                node.replace_all_uses_with(wrapped)
                graph.erase_node(node)
            in_doubt.update([wrapped] if is_wrapped else [node] * follows)
    return in_doubt


def _wrapper(name: str, function: Any) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return with_eager_strides(name, function, *args, **kwargs)

    return call


def correct_strides(module: fx.GraphModule) -> None:
    for each in module.modules():  # with the bodies of checkpoints and control flow
        if isinstance(each, fx.GraphModule):
            in_doubt = _correct_predictions(each.graph)
            if _keep_strides_of_updates(each.graph, in_doubt) or in_doubt:
                each.recompile()
