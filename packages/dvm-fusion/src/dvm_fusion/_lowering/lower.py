"""Applying the registry to one node of the graph."""

from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch

from .._ir import tensor as ir
from .._ir.graph import COPY_INTO, PICK, Graph, Node, TensorType, map_nodes
from .._ir.primitives import COMPUTE_DTYPE, dtype_name
from .._ir.sizes import Shape, Size
from .._ir.tensor import Unsupported
from .registry import Result, info_of


class Lowerer:
    """Lowers nodes of one graph and device to tensor expressions, and notes the symbols they need."""

    def __init__(self, graph: Graph, device: str) -> None:
        self.graph, self.device = graph, device
        self.symbols: set[sympy.Symbol] = set()

    def number(self, value: Any) -> Any:
        if isinstance(value, sympy.Basic):
            if not isinstance(value, sympy.Expr):
                raise Unsupported("a symbolic bool")
            self.symbols |= value.free_symbols
        return value

    def sizes(self, values: Sequence[Size]) -> Shape:
        return tuple([value if type(value) is int else self.number(value) for value in values])

    def shape(self, tensor: TensorType) -> Shape:
        if tensor.device != self.device:
            raise Unsupported(f"its tensors are on {self.device} and on {tensor.device}")
        if tensor.dtype not in COMPUTE_DTYPE:
            raise Unsupported(f"dtype {dtype_name(tensor.dtype)}")
        if not tensor.is_strided:
            raise Unsupported("a tensor that is not dense")
        for size in tensor.shape:
            if type(size) is not int and self.graph.example(size) == 1:  # whether it broadcasts must be known
                raise Unsupported(f"the size {size} is 1 now, but may not stay so")
        return self.sizes(tensor.shape)

    def placeholder(self, position: int, node: Node) -> ir.Input:
        return ir.placeholder(position, self.shape(node.type), node.type.dtype)

    def _results(self, kind: Any) -> Any:
        if isinstance(kind, tuple):
            return [self._results(item) for item in kind]
        if kind is None:
            return None
        is_channels_last = kind.rank > 2 and kind.strides[1] == 1 and kind.strides[-1] != 1
        return Result(self.shape(kind), kind.dtype, kind.is_cpu, is_channels_last)

    def _argument(self, value: Any, tensor_of: Callable[[Node], Any]) -> Any:
        if isinstance(value, list | tuple):
            return [self._argument(item, tensor_of) for item in value]
        if not isinstance(value, Node):
            return self.number(value)
        if value.type is None or isinstance(value.type, tuple):
            raise Unsupported("tracing left no example value")
        return tensor_of(value) if isinstance(value.type, TensorType) else self.number(value.type)

    def lower(self, node: Node, tensor_of: Callable[[Node], Any]) -> Any:
        """The node's result, or a list of them. `tensor_of` gives the expression of each operand."""
        if node.op is PICK:
            return tensor_of(node.args[0])[node.args[1]]
        info = info_of(torch.ops.aten.copy.default if node.op is COPY_INTO else node.op)
        if node.refusal or info is None:
            raise Unsupported(node.refusal or why_unregistered(node.op))
        expected = self._results(node.type)
        if info._decomposes:
            return _conform(self._decomposed(node, tensor_of), expected, exactly=True)
        kwargs = {name: self._argument(value, tensor_of) for name, value in node.kwargs.items()}
        return _conform(info._function(expected, *self._argument(node.args, tensor_of), **kwargs), expected)

    def _decomposed(self, node: Node, tensor_of: Callable[[Node], Any]) -> Any:
        (body,) = node.bodies
        assert body is not None
        tensors = (operand for operand in node.operands if isinstance(operand.type, TensorType))
        values = dict(zip(body.inputs, map(tensor_of, tensors), strict=True))
        for inner in body.nodes[len(values) : -1]:
            try:
                values[inner] = self.lower(inner, values.__getitem__)
            except Unsupported as refusal:
                raise Unsupported(f"its decomposition calls {inner.op}: {refusal}") from None
        return map_nodes(body.output.args[0], values.__getitem__)


def why_unregistered(op: Any) -> str:
    name = getattr(op, "__name__", "")
    if any(word in name for word in ("mm.", "convolution", "attention")):
        return "a library kernel is used"
    if torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()):
        return "random numbers stay in ATen, so that a seed gives eager's"
    return "not in DVM_OP_REGISTRY"


def _conform(lowered: Any, expected: Any, *, exactly: bool = False) -> Any:
    """Converts and broadcasts a lowering's result to the dtype and the shape that eager gives."""
    if expected is None:
        return None
    if not isinstance(expected, Result):
        return [_conform(*pair, exactly=exactly) for pair in zip(lowered, expected, strict=True)]
    if exactly and (lowered.rank, lowered.dtype) != (len(expected.shape), expected.dtype):
        wanted = ir.type_text(expected.dtype, expected.shape)
        raise Unsupported(
            f"its decomposition returns {ir.type_text(lowered.dtype, lowered.shape)}, not {wanted}"
        )
    return ir.expand(ir.convert(lowered, expected.dtype), expected.shape)
