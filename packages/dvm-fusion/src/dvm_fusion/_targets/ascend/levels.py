"""Which values of a tensor graph can share a DVM kernel, and which must pass through memory.

DVM's reshapes and permutations work only in some kernels, so none is asked of it. A value that is
viewed is stored, torch makes the view, and a later kernel loads it.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..._ir import tensor as ir
from ..._ir.sizes import Shape
from ..._ir.tensor import Node


def has_views(dtype: torch.dtype) -> bool:
    """Whether DVM reads and writes it with strides."""
    return dtype.itemsize in (2, 4)


def is_broadcast(node: Node) -> bool:
    if not isinstance(node, ir.View) or node.dtype == torch.int64:
        return False
    (source,) = node.args
    extra = node.rank - source.rank
    aligned = extra >= 0 and all(a in (1, b) for a, b in zip(source.shape, node.shape[extra:], strict=True))
    padded = (1,) * extra + source.shape
    return aligned and list(node.index) == ir.identity_index(padded)[extra:]


def is_joined(node: Node) -> bool:
    """Whether it is a cat whose parts are stored straight into their places."""
    return isinstance(node, ir.Cat) and has_views(node.dtype)


def is_loaded(node: Node) -> bool:
    """Whether it is a tensor that a kernel loads rather than computes."""
    return isinstance(node, ir.Input | ir.Iota | ir.Reshape | ir.Cat | ir.Gather) or (
        isinstance(node, ir.View) and not is_broadcast(node)
    )


class Space(NamedTuple):
    """What binds a kernel: its matmul, or its reductions. It can have only one."""

    shapes: tuple[Shape, ...]  # the matmul's, or those before and after reducing
    matmul: Node | None = None


class Levels:
    """The kernels of one level need only those of earlier ones."""

    def __init__(self, nodes: list[Node]) -> None:
        self.level: dict[Node, int] = {}  # the first that can use a node
        self.space: dict[Node, Space | None] = {}
        self.stored: dict[Node, None] = {}  # what a later level or torch needs
        self.repeatable: set[Node] = set()  # cheaper to compute at each level than to store
        self._batches: dict[Node, frozenset[Shape]] = {}  # of the tensors that a node is computed from
        for node in nodes:
            self._add(node)

    def _fits(self, node: Node, space: Space, operands: list[Node]) -> bool:
        if isinstance(node, ir.Reduce):
            return space == Space((node.args[0].shape, node.shape))
        if node.shape not in space.shapes or space.matmul is None:
            return node.shape in space.shapes
        # torch_npu builds no epilogue that broadcasts an operand over the batch.
        others = (batch for arg in operands for batch in self._batches[arg])
        return all((1,) * (node.rank - 2 - len(batch)) + batch == node.shape[:-2] for batch in others)

    def _add(self, node: Node) -> None:
        level, args = self.level, list(node.args)
        needs_memory = is_loaded(node) or isinstance(node, ir.Matmul)
        waits = [is_joined(node) or (needs_memory and not is_loaded(arg)) for arg in args]
        level[node] = max((level[arg] + wait for arg, wait in zip(args, waits, strict=True)), default=0)
        spaces = {space for arg in args if level[arg] == level[node] and (space := self.space[arg])}
        if len(spaces) > 1 or not all(self._fits(node, space, args) for space in spaces):
            level[node] += 1
            spaces.clear()
        if isinstance(node, ir.Reduce):
            spaces = {Space((args[0].shape, node.shape))}
        self.space[node] = (
            Space((node.shape,), node) if isinstance(node, ir.Matmul) else next(iter(spaces), None)
        )

        # Those are the casts and broadcasts of what is loaded, and the arithmetic on single numbers.
        moves = isinstance(node, ir.Convert | ir.View)
        is_cheap = not needs_memory and (moves or not node.rank)
        if is_cheap and all(arg in self.repeatable or (moves and is_loaded(arg)) for arg in args):
            self.repeatable.add(node)
        if isinstance(node, ir.Matmul):  # DVM crashes unless it loads the operands
            self.repeatable.difference_update(args)
        batches = {node.shape[:-2]} if needs_memory else set()
        for arg in args:
            is_apart = needs_memory or (level[arg] < level[node] and arg not in self.repeatable)
            if is_apart and not is_loaded(arg) and not is_joined(node):
                self.stored[arg] = None
            if not needs_memory:
                batches |= {arg.shape[:-2]} if is_apart else self._batches[arg]
        self._batches[node] = frozenset(batches)

    def computed_for(self, nodes: list[Node], level: int) -> list[Node]:
        """What a kernel of that level computes to get them, operands first. It loads all else."""
        return ir.in_order(nodes, known=_InMemory(self, level))


@dataclass
class _InMemory:
    levels: Levels
    level: int

    def __contains__(self, node: Node) -> bool:
        is_earlier = node in self.levels.stored and self.levels.level[node] < self.level
        return is_loaded(node) or (is_earlier and node not in self.levels.repeatable)
