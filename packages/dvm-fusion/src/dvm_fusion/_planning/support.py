"""Deciding for each node whether it is fused, by trying to lower it."""

import enum
from collections import Counter
from typing import Any

import torch

from .._ir import tensor as ir
from .._ir.constants import constants_of
from .._ir.evaluate import leaves
from .._ir.graph import (
    CONSTANT,
    COPY_INTO,
    INPUT,
    OUTPUT,
    PICK,
    Graph,
    Node,
    is_on_host,
    is_strided,
    tensors_in,
)
from .._ir.primitives import FLOAT8
from .._ir.tensor import Unsupported
from .._lowering.lower import Lowerer, why_unregistered
from .._lowering.registry import DVM_OP_REGISTRY, info_of, is_view
from .._lowering.symbols import Symbols
from .._options import Options
from .._targets.devices import check_for

aten = torch.ops.aten
_UNINITIALISED = (aten.empty.memory_format, aten.empty_like.default, aten.new_empty.default)
_READS_STORAGE = (aten.as_strided.default, aten.as_strided_scatter.default, aten.as_strided_copy.default)
_SCATTERS = (aten.slice_scatter.default, aten.select_scatter.default, aten.diagonal_scatter.default)


class Role(enum.Enum):
    FUSED = enum.auto()
    VIEW = enum.auto()  # copied into each group that reads it, and evaluated for all other readers
    OTHER = enum.auto()


def device_of(node: Node) -> str:
    return tensors_in(node.type)[0].device


class Support:
    """The role of each node of a graph, and the reason for each call that is left to ATen."""

    def __init__(self, graph: Graph, options: Options, *, can_update_inputs: bool = True) -> None:
        self.graph, self.symbols = graph, Symbols(graph)
        self.roles: dict[Node, Role] = {}
        self.reasons: dict[Node, str] = {}
        self.structures: dict[Node, int] = {}  # equal numbers for fusible nodes that do the same
        self._bases: dict[Node, Node] = {}  # of each view
        self._options, self._can_update_inputs = options, can_update_inputs
        self._trials: dict[Any, tuple[int, str, set[Any]]] = {}
        self._storage_users: Counter[object] = Counter()  # tensors in one storage that are not views here
        self._copies: dict[Node, Node] = {}  # by the input that they overwrite
        self._at_offset: set[Node] = set()  # the tensors that start inside their storage
        for node in graph.nodes:
            self._classify(node)

    def base(self, node: Node) -> Node:
        return self._bases.get(node, node)

    def is_unshared(self, node: Node) -> bool:
        """Whether no other tensor that ATen makes or the caller passes has this one's memory."""
        return self._storage_users[node.storage] <= 1

    def _classify(self, node: Node) -> None:
        # Such a scatter keeps its operand's offset, although tracing does not always say so.
        if getattr(node.type, "offset", 0) != 0 or (node.op in _SCATTERS and node.args[0] in self._at_offset):
            self._at_offset.add(node)
        for operand in node.operands if self._copies else ():
            if copy := self._copies.pop(self.base(operand), None):
                self.roles[copy], self.reasons[copy] = Role.OTHER, "the tensor is read again afterwards"
        try:
            role = self._role(node)
        except Unsupported as refusal:
            role, self.reasons[node] = Role.OTHER, str(refusal)
        self.roles[node] = role
        if role is Role.VIEW:
            self._bases[node] = self.base(node.operands[0])
        elif node.op is COPY_INTO:
            if role is Role.FUSED:
                self._copies[node.args[0]] = node
        elif role is Role.OTHER and is_strided(node.type):
            self._storage_users[node.storage] += 1

    def _role(self, node: Node) -> Role:
        op = node.op
        if op is PICK and isinstance(node.args[0], Node):
            self.structures[node] = -1 - node.args[1]
            return self.roles[node.args[0]]
        if (
            op in (INPUT, CONSTANT, OUTPUT, constants_of)
            or node.operation is not None
            or not tensors_in(node.type)
        ):
            return Role.OTHER
        if op is COPY_INTO:
            self._check_overwrite(node)
        elif not info_of(op):
            raise Unsupported(node.refusal or why_unregistered(op))
        if op in _UNINITIALISED and any(user.op not in DVM_OP_REGISTRY for user in self.graph.users[node]):
            raise Unsupported("it only allocates")
        if is_view(op) and is_on_host(node.type) and node.type.dtype in FLOAT8:
            return Role.VIEW  # no kernel reads it, but a matmul may
        self._check_lowering(node)
        if is_view(op):
            return Role.VIEW
        self._check_results(node)
        return Role.FUSED

    def _check_overwrite(self, node: Node) -> None:
        destination = node.args[0]
        if not self._can_update_inputs or destination.op is not INPUT or self.graph.users[node]:
            raise Unsupported("it mutates a tensor")
        if not self.is_unshared(destination):
            raise Unsupported("it mutates memory that another tensor shares")

    def _check_results(self, node: Node) -> None:
        for result in tensors_in(node.type):
            if self.symbols.unknown(result.strides, node):
                raise Unsupported("its strides are not known before it runs")
            if self.graph.may_overlap(result):
                raise Unsupported("several elements of its result share memory")
        if node in self._at_offset and self._is_offset_observed(node):
            raise Unsupported("its place in the storage is observed")

    def _is_offset_observed(self, node: Node) -> bool:
        """AOTAutograd rebuilds a returned view of a mutated input from that view's offset."""
        pending = [(node, False)]
        while pending:
            node, is_viewed = pending.pop()
            for user in self.graph.users[node]:
                if user.op in _READS_STORAGE or (is_viewed and user.op is OUTPUT):
                    return True
                views = user.op is PICK or getattr(user.op, "is_view", False)
                if (views or user.op in _SCATTERS) and user.args[0] is node:
                    pending.append((user, is_viewed or views))
        return False

    def _check_lowering(self, node: Node) -> None:
        """Each structure is tried once, however many layers have it."""
        if (trial := self._trials.get(key := node.structure())) is None:
            lowerer, reason = Lowerer(self.graph, device_of(node)), ""
            try:
                self._try_lowering(node, lowerer)
            except Unsupported as refusal:
                reason = str(refusal)
            trial = self._trials[key] = len(self._trials), reason, lowerer.symbols
        self.structures[node], reason, symbols = trial
        if reason:
            raise Unsupported(reason)
        if unknown := self.symbols.unknown(symbols, node):
            raise Unsupported(f"the size {unknown[0]} is not known before it runs")

    def _try_lowering(self, node: Node, lowerer: Lowerer) -> None:
        try:
            results = lowerer.lower(node, lambda operand: lowerer.placeholder(0, operand))
        except (TypeError, ValueError) as error:
            raise Unsupported(f"these arguments are not handled: {error}") from error
        check = check_for(lowerer.device, self._options)
        made = [leaf for leaf in leaves(results) if leaf is not None]
        # A result may be stored, so even a mere number must be a tensor that the target can hold.
        for lowered in ir.in_order([*made, *(ir.placeholder(0, each.shape, each.dtype) for each in made)]):
            check(lowered)
