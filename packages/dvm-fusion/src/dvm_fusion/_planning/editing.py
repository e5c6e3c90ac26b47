"""Adding nodes to a traced graph."""

from typing import Any

from torch import fx

from .._torch import mutates, tree_leaves
from .support import COPY_INTO, traced


def updates_in_place(graph: fx.Graph) -> bool:
    """Other than the inputs at its end. Reads cannot be moved past such an update."""
    return any(mutates(node.target) and node.target is not COPY_INTO for node in graph.nodes)


def retrace(node: fx.Node, fake_mode: Any = None) -> None:
    """Work out its example value from those of its arguments."""
    args, kwargs = fx.map_arg((node.args, node.kwargs), traced)
    with fake_mode or next(leaf.fake_mode for leaf in tree_leaves(args) if hasattr(leaf, "fake_mode")):
        node.meta["val"] = node.target(*args, **kwargs)  # type: ignore[operator]


def insert(
    before: fx.Node, target: Any, *args: Any, example: Any = None, kwargs: Any = None, fake_mode: Any = None
) -> fx.Node:
    """It stands for the same line of the user's as the node that follows it."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target)
    node.args, node.kwargs = args, kwargs or {}  # given above, a SymInt draws a warning
    node.meta = {"val": example, "stack_trace": before.meta.get("stack_trace")}
    if example is None:
        retrace(node, fake_mode)
    return node


def erase_unused(node: fx.Node) -> None:
    """With all that only it used. They must have no side effects."""
    pending = [node]
    while pending:
        node = pending.pop()
        is_drawn = "nondeterministic_seeded" in str(getattr(node.target, "tags", ""))
        is_pure = (
            getattr(node.target, "namespace", "") == "aten" and not is_drawn and not mutates(node.target)
        )
        if (
            not node.users
            and not node._erased
            and (is_pure or getattr(node.target, "__name__", "") == "getitem")
        ):
            pending += node.all_input_nodes
            node.graph.erase_node(node)


def empty_like(example: Any, shape: Any, strides: Any) -> Any:
    with example.fake_mode:
        return example.new_empty_strided(shape, strides)
