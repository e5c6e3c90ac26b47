"""Turning a scatter back into an update in place, which saves copying its tensor."""

import math
from collections.abc import Iterable
from typing import Any

import torch

from .._ir.graph import COPY_INTO, INPUT, OUTPUT, Graph, Node, Update, is_strided
from .._lowering.registry import DVM_OP_REGISTRY, is_view
from .._lowering.views import selected, sliced
from .._torch import HigherOrderOperator

aten = torch.ops.aten
_INDEXED: dict[Any, Any] = {
    aten.index_put.default: aten.index_put_.default,
    aten.index_copy.default: aten.index_copy_.default,
}
_SLICED = {aten.slice_scatter.default: aten.slice.Tensor, aten.select_scatter.default: aten.select.int}
_SMALL_PART = 4  # a slice of more than this share is better written by the kernel that computes it


def _storages(nodes: Iterable[Node]) -> set[object]:
    return {node.storage for node in nodes}


def _aliases(graph: Graph) -> dict[object, list[Node]]:
    """The nodes in each storage."""
    found: dict[object, list[Node]] = {}
    for node in graph.nodes:
        found.setdefault(node.storage, []).append(node)
    return found


def _keeps_layout(scatter: Node) -> bool:
    old, new = scatter.args[0].type, scatter.type
    return is_strided(old) and is_strided(new) and (old.strides, old.offset) == (new.strides, new.offset)


def _is_last_use(graph: Graph, scatter: Node, aliases: list[Node], but_for: Node | None = None) -> bool:
    """Whether nothing reads these afterwards. Tracing hides that a body's result may be its input."""
    users = (user for alias in aliases for user in graph.users[alias] if user is not but_for)
    here = graph.position[scatter]
    return not any(graph.position[user] > here or isinstance(user.op, HigherOrderOperator) for user in users)


def _is_view_of(node: Node, base: Node, views: list[tuple[Any, ...]]) -> bool:
    """`views` lead from the base to the node, each as an op and its other arguments."""
    for op, *place in reversed(views):
        if node.op is not op or list(node.named_arguments().values())[1:] != place:
            return False
        node = node.args[0]
    return node is base


def _as_update(graph: Graph, scatter: Node, x: Node, own: set[object], changing: set[object]) -> Node | None:
    """The node that writes into the input `x` what the scatter puts into a copy of it.

    `own` is the memory that it writes, and `changing` all that may be written before it reads.
    """

    def elements(node: Node) -> float:
        return math.inf if (count := graph.example(node.type.numel)) is None else count

    def update(function: Any, *operands: Any) -> Node:
        return Node(Update(function), (part, *operands), part.type, source=scatter.source, storage=x.storage)

    base, inner, part, views = scatter.args[0], scatter, x, []
    while inner.op in _SLICED:
        _, value, *place = inner.named_arguments().values()
        if any(isinstance(number, Node) for number in place):
            return None
        views.append((_SLICED[inner.op], *place))
        is_slice = inner.op is aten.slice_scatter.default
        part = sliced(part, *place, shape=value.type.shape) if is_slice else selected(part, *place)
        is_nested = value.op in (*_SLICED, *_INDEXED) and _is_view_of(value.args[0], base, views)
        if is_nested and graph.only_user(value):
            inner = value
            continue
        if _SMALL_PART * elements(value) > elements(base) or value.storage in changing:
            return None
        if value.op is aten.copy.default and isinstance(source := value.args[1], Node):
            is_alike = (source.type.dtype, source.type.device) == (value.type.dtype, value.type.device)
            value = source if is_alike and source.storage not in changing else value
        return update(COPY_INTO, value)
    if _storages(inner.operands[1:]) & (changing if views else own):
        return None
    return update(_INDEXED[inner.op], *list(inner.named_arguments().values())[1:])


def _versions(graph: Graph, copy: Node) -> list[Node]:
    """An input, and the scatters that lead from it to its new value. Empty if more than those do."""
    x, versions = copy.args[0], list(copy.operands[1:])
    while versions and versions[0].op in (*_SLICED, *_INDEXED) and _keeps_layout(versions[0]):
        versions.insert(0, versions[0].args[0])
    is_whole = len(versions) > 1 and versions[0] is x and x.op is INPUT
    return versions if is_whole and not graph.users[copy] and not graph.may_overlap(x.type) else []


def update_inputs_in_place(graph: Graph) -> Graph:
    """Tracing scatters into a copy of the input, and copies that back at the end."""
    chains = {copy: versions for copy in graph.find(COPY_INTO) if (versions := _versions(graph, copy))}
    aliases = _aliases(graph) if chains else {}
    changing = _storages(version for versions in chains.values() for version in versions)
    replacements: dict[Node, Node | None] = {}
    before: dict[Node, list[Node]] = {}
    for copy, (x, *scatters) in chains.items():
        *earlier, last = (aliases[version.storage] for version in (x, *scatters))
        own = _storages([x, *scatters])
        updates = {
            scatter: [made] for scatter in scatters if (made := _as_update(graph, scatter, x, own, changing))
        }
        if (
            len(updates) == len(scatters)
            and not any(alias.op is INPUT for alias in earlier[0] if alias is not x)
            and not any(user.op is OUTPUT for alias in last for user in graph.users[alias])
            and all(_is_last_use(graph, *pair, but_for=copy) for pair in zip(scatters, earlier, strict=True))
        ):
            replacements |= {copy: None, **dict.fromkeys(scatters, x)}
            before |= updates
    return graph.replace(replacements, before)


def _stays_in_aten(scatter: Node) -> bool:
    x, *indices, values = (operand.type for operand in scatter.operands)
    is_one = values.numel == 1 and len(indices) == 1
    return not x.is_cpu or (any(index.dtype.itemsize == 1 for index in indices) and not is_one)


def update_intermediates_in_place(graph: Graph) -> Graph:
    """For the scatters that are not fused, and whose operand is not needed afterwards."""
    scatters = sorted(filter(_stays_in_aten, graph.find(*_INDEXED)), key=lambda node: graph.position[node])
    aliases, replacements = _aliases(graph) if scatters else {}, {}
    for node in filter(_keeps_layout, scatters):
        x, *others = node.operands
        first, *_ = shared = aliases[x.storage]
        is_ours = (first.op in DVM_OP_REGISTRY and not is_view(first.op)) or first in scatters
        # ATen refuses operands that overlap the destination.
        if is_ours and _is_last_use(graph, node, shared) and not set(others) & set(shared):
            replacements[node] = node.but(op=_INDEXED[node.op])
            shared += aliases[node.storage]
            aliases[node.storage] = shared
    return graph.replace(replacements)
