"""Turning a scatter back into an update in place, which saves copying its tensor."""

import math
from typing import Any, NamedTuple

import torch
from torch import fx

from .._lowering.registry import DVM_OP_REGISTRY
from .._torch import (
    HigherOrderOperator,
    hint,
    is_strided,
    statically_known_true,
    storage_identity,
    tree_leaves,
)
from .contractions import arguments_of
from .editing import erase_unused, insert
from .origins import tensors_at
from .support import COPY_INTO, may_overlap, traced

aten = torch.ops.aten
_INDEXED: dict[Any, Any] = {
    aten.index_put.default: aten.index_put_.default,
    aten.index_copy.default: aten.index_copy_.default,
}
_SLICED = {aten.slice_scatter.default: aten.slice.Tensor, aten.select_scatter.default: aten.select.int}
_SMALL_PART = 4  # a slice of more than this share is better written by the kernel that computes it
# In the notes of a node that writes a part of an input, from operands that lie elsewhere.
UPDATES_PART = "dvm_updates_part"


def _storages(*nodes: fx.Node) -> set[int]:
    return {storage_identity(tensor) for tensor in tensors_at(*nodes) if is_strided(tensor)}


def _sharing(graph: fx.Graph) -> dict[int, list[fx.Node]]:
    """The tensors in each storage."""
    sharing: dict[int, list[fx.Node]] = {}
    for node in graph.nodes:
        for storage in _storages(node):
            sharing.setdefault(storage, []).append(node)
    return sharing


def _keeps_layout(scatter: fx.Node) -> bool:
    old, new = (node.meta.get("val") for node in (scatter.all_input_nodes[0], scatter))
    if not is_strided(old) or not is_strided(new):
        return False
    pairs = zip((*old.stride(), old.storage_offset()), (*new.stride(), new.storage_offset()), strict=True)
    return all(statically_known_true(ours == theirs) for ours, theirs in pairs)


def _is_last_use(scatter: fx.Node, aliases: list[fx.Node], but_for: fx.Node | None = None) -> bool:
    """A body's result may be one of its inputs, which tracing does not show."""
    users = {user for alias in aliases for user in alias.users} - {but_for}
    return not any(user > scatter or isinstance(user.target, HigherOrderOperator) for user in users if user)


def _nodes_in(nest: Any) -> list[fx.Node]:
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, fx.Node)]


class _Update(NamedTuple):
    scatter: fx.Node
    views: list[tuple[Any, ...]]  # from the tensor to the part, each as an op and its other arguments
    op: Any
    operands: tuple[Any, ...]


def _is_view(node: fx.Node, base: fx.Node, views: list[tuple[Any, ...]]) -> bool:
    for view in reversed(views):
        if node.target is not view[0] or tuple(arguments_of(node).values())[1:] != view[1:]:
            return False
        node = node.all_input_nodes[0]
    return node is base


def _elements(node: fx.Node) -> float:
    return math.inf if (count := hint(traced(node).numel())) is None else count


def _as_update(scatter: fx.Node, own: set[int], changing: set[int]) -> _Update | None:
    """`own` is the memory that it writes, and `changing` all that may be written before it reads."""
    base, inner, views = scatter.all_input_nodes[0], scatter, []
    while inner.target in _SLICED:
        _, part, *place = arguments_of(inner).values()
        views.append((_SLICED[inner.target], *place))
        is_nested = part.target in (*_SLICED, *_INDEXED) and _is_view(part.args[0], base, views)
        if is_nested and len(part.users) == 1:
            inner = part
            continue
        if _SMALL_PART * _elements(part) > _elements(base) or _storages(part) & changing:
            return None
        if part.target is aten.copy.default and isinstance(source := part.args[1], fx.Node):
            is_alike = (traced(source).dtype, traced(source).device) == (
                traced(part).dtype,
                traced(part).device,
            )
            part = source if is_alike and not _storages(source) & changing else part
        return _Update(scatter, views, COPY_INTO, (part,))
    operands = tuple(arguments_of(inner).values())[1:]
    is_disturbed = _storages(*_nodes_in(operands)) & (changing if views else own)
    return None if is_disturbed else _Update(scatter, views, _INDEXED[inner.target], operands)


def _versions(copy: fx.Node) -> list[fx.Node]:
    """An input, and the scatters that lead from it to its new value. Empty if more than those do."""
    x, versions = copy.args[0], _nodes_in(copy.args[1])
    while versions and versions[0].target in (*_SLICED, *_INDEXED) and _keeps_layout(versions[0]):
        versions.insert(0, versions[0].all_input_nodes[0])
    is_whole = len(versions) > 1 and versions[0] is x and versions[0].op == "placeholder"
    return versions if is_whole and not copy.users and not may_overlap(traced(versions[0])) else []


def _update_inputs(graph: fx.Graph) -> None:
    """Tracing scatters into a copy of the input, and copies that back at the end."""
    copies = graph.find_nodes(op="call_function", target=COPY_INTO)
    chains = {copy: versions for copy in copies if (versions := _versions(copy))}
    sharing = _sharing(graph) if chains else {}
    changing = _storages(*(version for versions in chains.values() for version in versions))
    for copy, (x, *scatters) in chains.items():
        *earlier, last = (sharing[storage_identity(traced(version))] for version in (x, *scatters))
        own = _storages(x, *scatters)
        updates = [_as_update(scatter, own, changing) for scatter in scatters]
        if (
            not all(updates)
            or any(alias.op != "call_function" for alias in earlier[0] if alias is not x)
            or any(user.op == "output" for alias in last for user in alias.users)
            or not all(_is_last_use(*pair, but_for=copy) for pair in zip(scatters, earlier, strict=True))
        ):
            continue
        graph.erase_node(copy)
        for scatter, views, op, operands in filter(None, updates):
            part = x
            for view, *place in views:
                part = insert(scatter, view, part, *place)
            insert(scatter, op, part, *operands, example=traced(part)).meta[UPDATES_PART] = True
            scatter.replace_all_uses_with(x)
        for scatter in scatters:
            erase_unused(scatter)


def _is_new(node: fx.Node) -> bool:
    info = DVM_OP_REGISTRY.get(node.target)  # type: ignore[call-overload]
    return info is not None and not info._is_view


def _stays_in_aten(scatter: fx.Node) -> bool:
    x, *indices, values = map(traced, _nodes_in(scatter.args))
    is_one = statically_known_true(values.numel() == 1) and len(indices) == 1
    return not x.is_cpu or (any(index.element_size() == 1 for index in indices) and not is_one)


def _update_intermediates(graph: fx.Graph) -> None:
    """Those that are not fused."""
    scatters = [node for node in graph.nodes if node.target in _INDEXED and _stays_in_aten(node)]
    sharing = _sharing(graph) if scatters else {}
    for node in filter(_keeps_layout, scatters):
        x, *others = _nodes_in(node.args)
        aliases, new = sharing[storage_identity(traced(x))], storage_identity(traced(node))
        is_ours = _is_new(aliases[0]) or aliases[0] in scatters
        # ATen refuses operands that overlap the destination.
        if is_ours and _is_last_use(node, aliases) and not set(others) & set(aliases):
            node.target = _INDEXED[node.target]
            aliases += sharing[new]
            sharing[new] = aliases


def update_in_place(graph: fx.Graph) -> None:
    _update_inputs(graph)
    _update_intermediates(graph)
