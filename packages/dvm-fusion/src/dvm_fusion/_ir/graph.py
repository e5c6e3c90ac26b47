"""The graph of a whole model: calls of ATen, contractions and updates, in the order in which they run.

Nodes never change. A pass builds replacements from the nodes of the graph that it is given, and
`Graph.replace` makes the new graph. A node's type has all that later steps need, so nothing here refers to a
real or a fake tensor.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeGuard

import sympy
import torch

from .._torch import is_pure, mutates, named_arguments
from . import loop
from .contractions import Operation
from .evaluate import evaluated, leaves
from .plan import target_name
from .sizes import Shape, Size, contiguous_strides, may_overlap, product
from .tensor import type_text

# The ops that are no function. The argument of a constant is a real tensor, and that of the output a nest. If
# AOTAutograd made the graph, the output's keyword `saved` counts the last results that only the backward
# gets.
INPUT, CONSTANT, OUTPUT = "input", "constant", "output"
PICK = operator.getitem  # takes one result out of a node that has several
COPY_INTO = torch.ops.aten.copy_.default

_may_overlap = functools.lru_cache(maxsize=1024)(may_overlap)


@dataclass(frozen=True, slots=True)
class TensorType:
    dtype: torch.dtype
    shape: Shape
    strides: Shape
    device: str = "cpu"
    offset: Size = 0  # of the first element in its storage
    is_strided: bool = True  # a sparse or nested tensor is not, and its strides mean nothing
    is_negated: bool = False  # a lazily negated view

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Size:
        return product(self.shape)

    @property
    def is_cpu(self) -> bool:
        return self.device == "cpu"

    def new(self, shape: Sequence[Size], strides: Shape | None = None, dtype: Any = None) -> TensorType:
        """The type of a new tensor on the same device. It is contiguous unless `strides` are given."""
        return TensorType(
            dtype or self.dtype, tuple(shape), strides or contiguous_strides(shape), self.device
        )

    def __str__(self) -> str:
        return f"{type_text(self.dtype, self.shape)} by {list(self.strides)}" + f" on {self.device}" * (
            not self.is_cpu
        )


def is_strided(kind: Any) -> TypeGuard[TensorType]:
    return isinstance(kind, TensorType) and kind.is_strided


def is_on_host(kind: Any) -> TypeGuard[TensorType]:
    return is_strided(kind) and kind.is_cpu


def has_static_layout(kind: Any) -> TypeGuard[TensorType]:
    """Whether it is on the host and not empty, and none of its sizes or strides is symbolic."""
    return (
        is_on_host(kind) and all(type(n) is int for n in (*kind.shape, *kind.strides)) and 0 not in kind.shape
    )


def tensors_in(kind: Any) -> list[TensorType]:
    """The tensors among a node's results."""
    return [kind] if isinstance(kind, TensorType) else [x for x in leaves(kind) if isinstance(x, TensorType)]


class Mod(NamedTuple):
    """Flex attention's `score_mod` or `mask_mod`, as a kernel."""

    kernel: loop.Kernel
    operands: range  # the positions of the tensors that it captures, among the contraction's arguments
    nodes: tuple[Node, ...]  # what it computes


@dataclass(frozen=True, eq=False)
class Contraction:
    """The op of a matmul, a convolution, a pooling or attention. An argument that is absent is None."""

    operation: Operation
    arity: (
        int  # the operation takes the first so many arguments; the others are for the mods and the reference
    )
    replaces: Any  # the function that the user called
    reference: Graph  # the same in calls of ATen, with an input for each argument
    mods: tuple[Mod | None, ...] = (None, None)
    note: str = ""  # for `explain`: the quantized format that it reads, or why it reads none


class Update(NamedTuple):
    """The op that writes a part of an input in place. It takes `function`'s arguments."""

    function: Any


def map_nodes(nest: Any, function: Callable[[Node], Any]) -> Any:
    kind = type(nest)
    if kind is Node:
        return function(nest)
    if kind is tuple or kind is list:
        # Most items are nodes or integers, and a call for each would double the time of every pass.
        return kind(
            [
                x if type(x) is int else function(x) if type(x) is Node else map_nodes(x, function)
                for x in nest
            ]
        )
    return {key: map_nodes(item, function) for key, item in nest.items()} if kind is dict else nest


def _structure(value: Any) -> Any:
    kind = type(value)
    if kind is Node:
        return value.type
    if kind is tuple or kind is list:
        return tuple([x if type(x) is int else _structure(x) for x in value])
    if kind is dict:
        return tuple([(key, _structure(item)) for key, item in value.items()])
    # Python takes 1, 1.0 and True for equal, and 0.0 for -0.0.
    return (kind, repr(value)) if kind in (bool, float, complex) else value


@dataclass(eq=False, repr=False, slots=True)
class Node:
    """One op and its result. Its arguments are nests of nodes, constants and symbolic expressions."""

    op: Any  # a function, a `Contraction`, an `Update`, or one of the names above
    args: tuple[Any, ...]
    type: Any  # a TensorType, a number or an expression, a tuple of those, or None if tracing did not tell
    kwargs: dict[str, Any] = field(default_factory=dict)
    source: str = ""  # the user's line, as "file:line"
    storage: object = field(default_factory=object)  # equal for the tensors that share memory
    # The graphs that stand for what the op does: a registered decomposition, or flex attention's two
    # functions.
    bodies: tuple[Graph | None, ...] = ()
    refusal: str = ""  # why it must stay a call
    operands: tuple[Node, ...] = field(init=False)  # the nodes among its arguments, with repeats

    def __post_init__(self) -> None:
        found: list[Node] = []
        map_nodes((self.args, self.kwargs) if self.kwargs else self.args, found.append)
        self.operands = tuple(found)

    def but(self, **changes: Any) -> Node:
        """A copy with other values for some fields."""
        return dataclasses.replace(self, **changes)

    def with_operands(self, function: Callable[[Node], Any]) -> Node:
        args, kwargs = map_nodes(self.args, function), self.kwargs and map_nodes(self.kwargs, function)
        return Node(self.op, args, self.type, kwargs, self.source, self.storage, self.bodies, self.refusal)

    def with_argument(self, position: int, value: Any) -> Node:
        return self.but(args=(*self.args[:position], value, *self.args[position + 1 :]))

    def structure(self) -> Any:
        """A hashable value that is equal for nodes that do the same to operands of the same types."""
        return self.op, _structure(self.args), _structure(self.kwargs), self.type, self.refusal

    @property
    def function(self) -> Any:
        """What eager calls for it."""
        op = self.op
        return op.replaces if type(op) is Contraction else op.function if type(op) is Update else op

    @property
    def operation(self) -> Any:
        """A contraction's operation, and None for any other node."""
        return self.op.operation if type(self.op) is Contraction else None

    @property
    def label(self) -> str:
        """Its word in a kernel's name. Empty for bookkeeping."""
        function = self.function
        return (
            ""
            if function is PICK or function is COPY_INTO
            else getattr(function, "__name__", "").partition(".")[0]
        )

    @property
    def mutates(self) -> bool:
        return mutates(self.function)

    def named_arguments(self) -> dict[str, Any]:
        return named_arguments(self.op, self.args, self.kwargs)

    def __repr__(self) -> str:
        return f"<{target_name(self.function)}: {self.type}>"


def pick(node: Node, position: int) -> Node:
    return Node(PICK, (node, position), node.type[position], source=node.source)


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    nodes: tuple[Node, ...]  # the inputs come first, and the output last
    examples: Mapping[sympy.Symbol, Any] = field(
        default_factory=dict
    )  # none for a symbol that depends on data

    @staticmethod
    def of(inputs: Iterable[Node], nodes: Iterable[Node], outputs: Any, examples: Any = None) -> Graph:
        return Graph((*inputs, *nodes, Node(OUTPUT, (outputs,), None)), examples or {})

    @functools.cached_property
    def _by_op(self) -> dict[Any, list[Node]]:
        found: dict[Any, list[Node]] = {}
        for node in self.nodes:
            op = node.op
            found.setdefault(type(op.operation) if type(op) is Contraction else op, []).append(node)
        return found

    @property
    def ops(self) -> Iterable[Any]:
        return self._by_op.keys()

    def find(self, *ops: Any) -> list[Node]:
        """The nodes of each op in turn. A class of operation, such as `Matmul`, finds those contractions."""
        return [node for op in ops for node in self._by_op.get(op, ())]

    @property
    def inputs(self) -> list[Node]:
        return self.find(INPUT)

    @property
    def output(self) -> Node:
        return self.nodes[-1]

    @functools.cached_property
    def position(self) -> dict[Node, int]:
        return {node: number for number, node in enumerate(self.nodes)}

    @functools.cached_property
    def users(self) -> dict[Node, list[Node]]:
        """For each node, those that take it, once each."""
        found: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for operand in dict.fromkeys(node.operands):
                found[operand].append(node)
        return found

    def only_user(self, node: Node) -> Node | None:
        return users[0] if len(users := self.users[node]) == 1 else None

    def picks(self, node: Node) -> dict[int, Node] | None:
        """By position, the nodes that take its results. None if it is also used as a whole."""
        found = {user.args[1]: user for user in self.users[node] if user.op is PICK}
        return found if len(found) == len(self.users[node]) else None

    @functools.cached_property
    def updates_in_place(self) -> bool:
        """Other than the inputs at its end. A read cannot be moved past such an update."""
        return any(op is not COPY_INTO and nodes[0].mutates for op, nodes in self._by_op.items())

    @functools.cached_property
    def _example_sizes(self) -> dict[Size, Any]:
        return {}

    def example(self, size: Size) -> Any:
        """The value that a number had when the graph was traced, or None if it depends on data."""
        if not isinstance(size, sympy.Basic):
            return size
        if size not in self._example_sizes:
            known = {symbol: self.examples.get(symbol) for symbol in size.free_symbols}
            self._example_sizes[size] = None if None in known.values() else evaluated(size, known)
        return self._example_sizes[size]

    def may_overlap(self, tensor: TensorType) -> bool:
        """Whether several of its elements may share memory."""
        return _may_overlap(tuple(map(self.example, tensor.shape)), tuple(map(self.example, tensor.strides)))

    def replace(
        self, replacements: Mapping[Node, Any], before: Mapping[Node, Sequence[Node]] | None = None
    ) -> Graph:
        """The graph in which each node of `replacements` gives way to its value, and unused nodes are gone.

        A value is an earlier node or a new one, a tuple of those for a node with several results, or None for
        a node that nothing uses. New nodes take earlier nodes of this graph as their operands, and run where
        they are first needed. `before` adds new nodes at a fixed place.
        """
        if not replacements and not before:
            return self
        new: dict[Node, Any] = {}
        order: list[Node] = []

        def rebuilt(node: Node) -> Any:
            if node not in new:
                is_changed = tuple(map(rebuilt, node.operands)) != node.operands
                if node.op is PICK and type(results := new[node.args[0]]) is tuple:
                    new[node] = results[node.args[1]]
                else:
                    made = new[node] = node.with_operands(new.__getitem__) if is_changed else node
                    if is_changed and node.storage == node.operands[0].storage:  # a view follows its operand
                        made.storage = made.operands[0].storage
                    order.append(made)
            return new[node]

        for node in self.nodes:
            if before:
                map_nodes(before.get(node, ()), rebuilt)
            new[node] = map_nodes(replacements[node], rebuilt) if node in replacements else rebuilt(node)
        return Graph(without_unused(order), self.examples)

    def __repr__(self) -> str:
        return f"<graph of {len(self.nodes)} nodes>"

    def __str__(self) -> str:
        lines = []
        for number, node in enumerate(self.nodes):
            args, kwargs = map_nodes((node.args, node.kwargs), lambda x: sympy.Symbol(f"%{self.position[x]}"))
            words = [*map(str, args), *(f"{key}={value}" for key, value in kwargs.items())]
            results = ", ".join(map(str, leaves(node.type)))
            lines.append(
                f"%{number}: {results} = {node.operation or target_name(node.function)}({', '.join(words)})"
            )
        return "\n".join(lines)


def _is_gather(node: Node) -> bool:
    """Whether it indexes by integers. Only a mask would give its result a size that others may need."""
    return node.op is torch.ops.aten.index.Tensor and all(
        x.type.dtype.itemsize > 1 for x in node.operands[1:]
    )


def without_unused(nodes: Sequence[Node]) -> tuple[Node, ...]:
    needed: set[Node] = set()
    kept = []
    for node in reversed(nodes):
        is_tensor = isinstance(node.type, TensorType | tuple)
        if (
            node in needed
            or not is_tensor
            or not (node.op is PICK or node.operation is not None or is_pure(node.op) or _is_gather(node))
        ):
            kept.append(node)
            needed.update(node.operands)
    return tuple(reversed(kept))
