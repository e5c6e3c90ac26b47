"""Applying the registry to one traced call."""

from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch

from .._ir import tensor as ir
from .._ir.primitives import COMPUTE_DTYPE, dtype_name
from .._ir.sizes import Shape, Size, canonical
from .._ir.tensor import Node, Unsupported
from .._torch import (
    SYMBOLIC,
    TorchDispatchMode,
    expression,
    hint,
    is_strided,
    statically_known_true,
    tree_leaves,
    tree_map,
)
from .registry import DVM_OP_REGISTRY, Result, info_of


def traced_size(value: Any) -> Size:
    return value if type(value) is int else canonical(expression(value))


def check_tensor(tensor: torch.Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise Unsupported(f"its tensors are on {device} and on {tensor.device}")
    if tensor.dtype not in COMPUTE_DTYPE:
        raise Unsupported(f"dtype {dtype_name(tensor.dtype)}")
    if not is_strided(tensor):
        raise Unsupported("a tensor that is not dense")


class Lowerer:
    """Lowers calls, and notes the symbols that they need."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.symbols: set[sympy.Symbol] = set()

    def number(self, value: Any) -> Any:
        if isinstance(value, torch.SymBool):
            raise Unsupported("a symbolic bool")
        expr = expression(value)
        self.symbols |= expr.free_symbols
        return canonical(expr) if isinstance(value, torch.SymInt) else expr

    def sizes(self, values: Sequence[Any]) -> Shape:
        return tuple(value if type(value) is int else self.number(value) for value in values)

    def shape(self, tensor: torch.Tensor) -> Shape:
        check_tensor(tensor, self.device)
        shape = list(tensor.shape)
        for dim, size in enumerate(shape):
            # Whether a dimension broadcasts must be known.
            if type(size) is not int and hint(size) == 1:
                if not statically_known_true(size == 1):
                    raise Unsupported(f"the size {size} is 1 now, but may not stay so")
                shape[dim] = 1
        return self.sizes(shape)

    def plain(self, value: Any) -> Any:
        """An argument with expressions for its symbolic numbers."""
        if isinstance(value, list | tuple):
            return [self.plain(item) for item in value]
        return self.number(value) if isinstance(value, SYMBOLIC) else value

    def _results(self, traced: Any) -> Any:
        if isinstance(traced, list | tuple):
            return [self._results(item) for item in traced]
        return None if traced is None else Result(self.shape(traced), traced.dtype, traced.is_cpu)

    def call(
        self, op: Any, traced: tuple[Any, Mapping[str, Any]], lowered: tuple[Any, Any], result: Any
    ) -> Any:
        """`traced` and `lowered` are (args, kwargs), once with fake tensors and once with nodes."""
        info = info_of(op)
        if info is None:
            raise Unsupported(why_unregistered(op))
        if info._rule and (reason := info._rule(*traced[0], **traced[1])) is not None:
            if not isinstance(reason, str):
                raise TypeError(f"the rule for {op} must return None or a reason, not {reason!r}")
            raise Unsupported(reason)
        expected = self._results(result)
        if info._decomposes:
            return _conform(
                _Decomposing(self, op, traced, lowered).run(info._function), expected, exactly=True
            )
        kwargs = {name: self.plain(value) for name, value in lowered[1].items()}
        return _conform(info._function(expected, *self.plain(lowered[0]), **kwargs), expected)


def why_unregistered(op: Any) -> str:
    name = getattr(op, "__name__", "")
    if any(word in name for word in ("mm.", "convolution", "attention")):
        return "a library kernel is used"
    if torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()):
        return "random numbers stay in ATen, so that a seed gives eager's"
    return "not in DVM_OP_REGISTRY"


def _conform(lowered: Any, expected: Any, *, exactly: bool = False) -> Any:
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


class _Decomposing(TorchDispatchMode):
    """Runs a decomposition on fake tensors, and lowers each operator that it calls."""

    def __init__(self, lowerer: Lowerer, op: Any, traced: tuple[Any, Any], lowered: tuple[Any, Any]) -> None:
        super().__init__()
        self._lowerer, self._op, self._traced = lowerer, op, traced
        self._nodes: dict[int, tuple[torch.Tensor, Node]] = {}  # holding the tensor keeps its id in use
        self._remember(traced, lowered)

    def _remember(self, traced: Any, lowered: Any) -> None:
        for tensor, node in zip(tree_leaves(traced), tree_leaves(lowered), strict=True):
            if isinstance(tensor, torch.Tensor):
                self._nodes[id(tensor)] = tensor, node

    def _lowered(self, values: Any) -> Any:
        def node(value: Any) -> Any:
            if isinstance(value, torch.Tensor) and id(value) not in self._nodes:
                raise Unsupported("its decomposition uses a tensor that is not an argument")
            return self._nodes[id(value)][1] if isinstance(value, torch.Tensor) else value

        return tree_map(node, values)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        traced = args, kwargs or {}
        if func is self._op:
            raise Unsupported("its decomposition calls the operator itself")
        if func not in DVM_OP_REGISTRY and func.namespace != "prim":
            with self:
                if (result := func.decompose(*args, **traced[1])) is not NotImplemented:
                    return result
        result = func(*args, **traced[1])
        if any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(result)):
            try:
                self._remember(result, self._lowerer.call(func, traced, self._lowered(traced), result))
            except Unsupported as refusal:
                raise Unsupported(f"its decomposition calls {func}: {refusal}") from None
        return result

    def run(self, decomposition: Any) -> Any:
        args, kwargs = self._traced
        fake_mode = next(tensor for tensor, _ in self._nodes.values()).fake_mode  # type: ignore[attr-defined]
        with torch.no_grad(), torch.autocast(self._lowerer.device.type, enabled=False), fake_mode, self:
            return self._lowered(decomposition(*args, **kwargs))
