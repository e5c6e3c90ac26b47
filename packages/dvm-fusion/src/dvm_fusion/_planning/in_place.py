"""Turning a scatter back into an update in place, which saves copying its tensor."""

import torch
from torch import fx

from .._lowering.registry import DVM_OP_REGISTRY
from .._torch import HigherOrderOperator, is_dense, statically_known_true, storage_identity, tree_leaves

aten = torch.ops.aten
_IN_PLACE = {aten.index_put.default: aten.index_put_, aten.index_copy.default: aten.index_copy_}


def _storages(node: fx.Node) -> set[int]:
    return {storage_identity(leaf) for leaf in tree_leaves(node.meta.get("val")) if is_dense(leaf)}


def _has_layout_of(a: torch.Tensor, b: torch.Tensor) -> bool:
    pairs = zip((*a.stride(), a.storage_offset()), (*b.stride(), b.storage_offset()), strict=True)
    return all(statically_known_true(ours == theirs) for ours, theirs in pairs)


def _is_new(node: fx.Node) -> bool:
    info = DVM_OP_REGISTRY.get(node.target)  # type: ignore[call-overload]
    return info is not None and not info._is_view


def _is_copied_back(scatter: fx.Node, later: set[fx.Node]) -> bool:
    """Whether all that is left to do with an input is to overwrite it with this result."""
    uses = [(user.target, user.args, len(user.users)) for user in later]
    return uses == [(aten.copy_.default, (scatter.args[0], scatter), 0)]


def update_in_place(graph: fx.Graph) -> None:
    scatters = [node for node in graph.nodes if node.target in _IN_PLACE]
    sharing: dict[int, list[fx.Node]] = {}  # the tensors in each storage
    for node in graph.nodes if scatters else ():
        for storage in _storages(node):
            sharing.setdefault(storage, []).append(node)
    for node in scatters:
        x, *others = (arg for arg in tree_leaves(node.args) if isinstance(arg, fx.Node))
        old, new = x.meta.get("val"), node.meta.get("val")
        if not is_dense(old) or not is_dense(new) or not _has_layout_of(old, new):
            continue
        aliases, results = sharing[storage_identity(old)], sharing[storage_identity(new)]
        users = {user for alias in aliases for user in alias.users}
        later = {user for user in users if user > node}
        # ATen refuses operands that overlap the destination. A body's result may be one of its inputs.
        if set(others) & set(aliases) or any(isinstance(user.target, HigherOrderOperator) for user in users):
            continue
        is_returned = any(user.op == "output" for result in results for user in result.users)
        inputs = [alias for alias in aliases if alias.op != "call_function"]
        if inputs == [x] and x.op == "placeholder" and _is_copied_back(node, later) and not is_returned:
            graph.erase_node(*later)
        elif later or not (_is_new(aliases[0]) or aliases[0] in scatters):
            continue
        node.target = _IN_PLACE[node.target].default
        aliases += results
        sharing[storage_identity(new)] = aliases
