"""Deciding for each node whether it is fused, by trying to lower it."""

import enum
import operator
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from .._ir import tensor as ir
from .._ir.constants import constants_of
from .._ir.contractions import READ_THROUGH
from .._ir.tensor import Node, Unsupported
from .._lowering.lower import Lowerer, why_unregistered
from .._lowering.registry import DVM_OP_REGISTRY, info_of
from .._options import Options
from .._targets.devices import check_for
from .._torch import hint, is_strided, statically_known_true, storage_identity, tree_leaves
from .dropout import draw_dropout_mask
from .symbols import Symbols

aten = torch.ops.aten
COPY_INTO = aten.copy_.default
_UNINITIALISED = (aten.empty.memory_format, aten.empty_like.default, aten.new_empty.default)
_READS_STORAGE = (aten.as_strided.default, aten.as_strided_scatter.default, aten.as_strided_copy.default)
_SCATTERS = (aten.slice_scatter.default, aten.select_scatter.default, aten.diagonal_scatter.default)


class Role(enum.Enum):
    FUSED = enum.auto()
    VIEW = enum.auto()  # copied into each group that reads it, and evaluated for all other readers
    DERIVED = enum.auto()  # a number that follows from the symbols
    OTHER = enum.auto()


def traced(node: fx.Node) -> Any:
    try:
        return node.meta["val"]
    except KeyError:
        raise Unsupported("tracing left no example value") from None


def device_of(node: fx.Node) -> torch.device:
    if isinstance(value := traced(node), torch.Tensor):
        return value.device
    return next(leaf.device for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor))


def source_line(node: fx.Node) -> str:
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    return ":".join(frames[-1]) if frames else ""


def lower_node(lowerer: Lowerer, node: fx.Node, tensor_of: Callable[[fx.Node], Any]) -> Any:
    if node.target is operator.getitem:
        parent, index = node.args
        assert isinstance(parent, fx.Node)
        return tensor_of(parent)[index]

    def lowered(arg: fx.Node) -> Any:
        value = traced(arg)
        return tensor_of(arg) if isinstance(value, torch.Tensor) else value

    arguments: Any = node.args, node.kwargs
    op = aten.copy.default if node.target is COPY_INTO else node.target
    return lowerer.call(op, fx.map_arg(arguments, traced), fx.map_arg(arguments, lowered), traced(node))


def may_overlap(tensor: torch.Tensor) -> bool:
    dims = [(hint(stride), hint(size)) for stride, size in zip(tensor.stride(), tensor.shape, strict=True)]
    if any(None in dim for dim in dims):  # its sizes depend on data
        return any(stride == 0 and size != 1 for stride, size in dims)
    span = 1
    for stride, size in sorted(dims):
        if size > 1 and stride < span:
            return True
        span += stride * (size - 1)
    return False


def _is_offset_observed(node: fx.Node) -> bool:
    """AOTAutograd rebuilds a returned view of a mutated input from that view's offset."""
    pending = [(node, False)]
    while pending:
        node, is_view = pending.pop()
        for user in node.users:
            if user.target in _READS_STORAGE or (is_view and user.op == "output"):
                return True
            views = user.target is operator.getitem or getattr(user.target, "is_view", False)
            if (views or user.target in _SCATTERS) and user.args[0] is node:
                pending.append((user, is_view or views))
    return False


class Support:
    def __init__(self, graph: fx.Graph, options: Options, *, for_plan: bool = True) -> None:
        """Only a plan of the whole graph can mutate inputs and derive numbers."""
        self.symbols = Symbols(graph)
        self.roles: dict[fx.Node, Role] = {}
        self.reasons: dict[fx.Node, str] = {}
        self.bases: dict[fx.Node, fx.Node] = {}  # of each view
        self._options, self._for_plan = options, for_plan
        self._storage_users: Counter[int] = Counter()  # tensors in one storage that are not views here
        self._copies: dict[fx.Node, fx.Node] = {}  # by the input that they overwrite
        self._at_offset: set[fx.Node] = set()  # the tensors that start inside their storage
        for node in graph.nodes:
            self._classify(node)

    def base(self, node: fx.Node) -> fx.Node:
        return self.bases.get(node, node)

    def is_unshared(self, node: fx.Node) -> bool:
        """Whether no other tensor that ATen makes or the caller passes has this one's memory."""
        return self._storage_users[storage_identity(traced(node))] <= 1

    def _classify(self, node: fx.Node) -> None:
        # Such a scatter keeps its operand's offset, although tracing does not always say so.
        inherits = node.target in _SCATTERS and node.args[0] in self._at_offset
        offset = own.storage_offset() if is_strided(own := node.meta.get("val")) else 0
        if inherits or not statically_known_true(offset == 0):
            self._at_offset.add(node)
        for arg in node.all_input_nodes:
            if copy := self._copies.pop(self.base(arg), None):
                self.roles[copy], self.reasons[copy] = Role.OTHER, "the tensor is read again afterwards"
        try:
            role = self._role(node)
        except Unsupported as refusal:
            role, self.reasons[node] = Role.OTHER, str(refusal)
        self.roles[node] = role
        if role is Role.VIEW:
            self.bases[node] = self.base(node.all_input_nodes[0])
        elif node.target is COPY_INTO:
            if role is Role.FUSED:
                self._copies[node.all_input_nodes[0]] = node
        elif role is Role.OTHER and is_strided(value := node.meta.get("val")):
            self._storage_users[storage_identity(value)] += 1

    def _role(self, node: fx.Node) -> Role:
        if node.op != "call_function" or node.target in (constants_of, *READ_THROUGH):
            return Role.OTHER
        if node.target is operator.getitem:
            role = self.roles[node.all_input_nodes[0]]
            return Role.OTHER if role is Role.DERIVED else role
        if node.target is draw_dropout_mask:
            raise Unsupported("random numbers stay in ATen, so that a seed gives eager's")
        value = node.meta.get("val")
        if isinstance(value, torch.SymInt) or (type(value) is int and node.target is aten.sym_size.int):
            derived = self._for_plan and self.symbols.known_for([value], node)
            return Role.DERIVED if derived else Role.OTHER
        if not any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(value)):
            return Role.OTHER
        if node.target is COPY_INTO:
            self._check_overwrite(node)
        if node.target in _UNINITIALISED and any(user.target not in DVM_OP_REGISTRY for user in node.users):
            raise Unsupported("it only allocates")
        self._try_lowering(node)
        info = info_of(node.target)
        if info and info._is_view:
            return Role.VIEW
        self._check_results(node)
        return Role.FUSED

    def _check_overwrite(self, node: fx.Node) -> None:
        destination = node.all_input_nodes[0]
        if not self._for_plan or destination.op != "placeholder" or node.users:
            raise Unsupported("it mutates a tensor")
        if not self.is_unshared(destination):
            raise Unsupported("it mutates memory that another tensor shares")

    def _check_results(self, node: fx.Node) -> None:
        for result in tree_leaves(traced(node)):
            if result is None:
                continue
            if not self.symbols.known_for(result.stride(), node):
                raise Unsupported("its strides are not known before it runs")
            if hint(result.numel()) != 0 and may_overlap(result):
                raise Unsupported("several elements of its result share memory")
        if node in self._at_offset and _is_offset_observed(node):
            raise Unsupported("its place in the storage is observed")

    def _try_lowering(self, node: fx.Node) -> None:
        lowerer = Lowerer(device_of(node))

        def placeholder(arg: fx.Node) -> Node:
            return ir.placeholder(0, lowerer.shape(traced(arg)), traced(arg).dtype)

        if node.target is not COPY_INTO and not info_of(node.target):
            raise Unsupported(why_unregistered(node.target))
        try:
            results = lower_node(lowerer, node, placeholder)
        except (TypeError, ValueError) as error:
            raise Unsupported(f"these arguments are not handled: {error}") from error
        check = check_for(lowerer.device, self._options)
        made = [leaf for leaf in tree_leaves(results) if leaf is not None]
        # A result may be stored, so even a mere number must be a tensor that the target can hold.
        for lowered in ir.in_order([*made, *(ir.placeholder(0, each.shape, each.dtype) for each in made)]):
            check(lowered)
        if unknown := self.symbols.unknown(lowerer.symbols, node):
            raise Unsupported(f"the size {unknown[0]} is not known before it runs")
