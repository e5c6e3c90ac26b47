"""A model as it is saved: a graph of ATen's calls, its tensors, and how it is called."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import sympy
import torch

from ..._ir.graph import Graph, TensorType


class Tree(NamedTuple):
    """How a value is nested. A record is any class with named fields, such as transformers' outputs."""

    kind: str = "leaf"  # or tuple, list, dict, namedtuple or record
    keys: tuple[Any, ...] = ()  # for a tuple or a list, the positions
    children: tuple["Tree", ...] = ()

    def paths(self, prefix: str) -> Iterator[str]:
        """Names each leaf as the caller would write it."""
        if self.kind == "leaf":
            yield prefix
        for key, child in zip(self.keys, self.children, strict=True):
            yield from child.paths(
                f"{prefix}.{key}" if self.kind in ("namedtuple", "record") else f"{prefix}[{key!r}]"
            )


class Argument(NamedTuple):
    name: str
    tree: Tree
    is_keyword_only: bool


def paths_of(arguments: Iterable[Argument]) -> list[str]:
    return [path for name, tree, _ in arguments for path in tree.paths(name)]


def named_sizes(path: str, leaf: Any) -> dict[str, Any]:
    """The numbers of an argument that may vary, by the names that messages give them."""
    if isinstance(leaf, TensorType):
        return {f"{path}.shape[{dim}]": size for dim, size in enumerate(leaf.shape)}
    return {path: leaf} if isinstance(leaf, sympy.Basic) else {}


class Constraint(NamedTuple):
    condition: sympy.Basic
    text: str  # in terms of the arguments


class Signature(NamedTuple):
    arguments: tuple[Argument, ...]
    leaves: tuple[Any, ...]  # for each of theirs a TensorType, an expression, or the constant that it must be
    written: tuple[int, ...]  # the positions of the leaves that the program updates
    symbols: tuple[sympy.Symbol, ...]
    constraints: tuple[Constraint, ...]
    results: Tree

    @property
    def paths(self) -> list[str]:
        return paths_of(self.arguments)


class Program(NamedTuple):
    """The graph takes the symbols, the arguments' tensors, the state, and then the weights."""

    graph: Graph
    signature: Signature
    state: dict[str, torch.Tensor]  # the buffers that it updates, with their first values
    weights: dict[str, torch.Tensor]
