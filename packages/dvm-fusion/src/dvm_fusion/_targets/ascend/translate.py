"""Making one stage's calls to DVM's builder."""

from typing import Any

import sympy
import torch

from ..._ir import tensor as ir
from ..._ir.primitives import HALVES, dtype_name
from ..._ir.sizes import Shape
from ..._ir.tensor import Node
from .chips import METHODS, is_number
from .composed import COMPOSED
from .stages import Stage


def _number(node: Node) -> Any:
    """A constant with its casts applied, or an expression to evaluate at each launch."""
    value = node.value if isinstance(node, ir.Scalar) else _number(node.args[0])
    if isinstance(value, sympy.Basic):
        return value
    wide = torch.float64 if isinstance(value, float) else torch.int64
    return torch.tensor(value, dtype=wide, device="cpu").to(node.dtype).item()


class Translator:
    """The kernel's arguments are the stage's loads, then the values of `scalars`."""

    def __init__(self, module: Any, kernel: Any, stage: Stage, *, dynamic: bool) -> None:
        self._module, self._kernel, self._kind = module, kernel, stage.kind
        self.scalars: dict[tuple[sympy.Expr, type], Any] = {}
        self._values: dict[Node, Any] = {}
        for node in stage.loads:
            # DVM has no 0-dim tensors.
            shape = [-1] * max(node.rank, 1) if dynamic else list(node.shape or (1,))
            self._values[node] = kernel.load(shape, self._type(node.dtype))
        self._reused = {arg for node in stage.nodes for arg in node.args}
        for node in stage.nodes:
            if not is_number(node):
                self._tensor(node)
        for node in stage.stores:
            kernel.store(self._tensor(node))

    def _type(self, dtype: torch.dtype) -> Any:
        return getattr(self._module.DataType, dtype_name(dtype))

    def _scalar(self, value: Any, dtype: torch.dtype) -> Any:
        kind = float if dtype.is_floating_point else int
        if not isinstance(value, sympy.Basic):
            return kind(value)
        if (value, kind) not in self.scalars:
            self.scalars[value, kind] = self._kernel.scalar(
                self._type(torch.float32 if kind is float else dtype)
            )
        return self.scalars[value, kind]

    def _shape(self, shape: Shape) -> list[Any]:
        return [self._scalar(size, torch.int64) for size in shape or (1,)]

    def _filled(self, node: Node, shape: Shape) -> Any:
        # Only these two types are known to fill properly.
        plain = torch.float32 if node.dtype in (*HALVES, torch.float32, torch.bool) else torch.int32
        filled = self._kernel.full(self._scalar(_number(node), plain), self._shape(shape), self._type(plain))
        return filled if node.dtype == plain else self._kernel.cast(filled, self._type(node.dtype))

    def _tensor(self, node: Node) -> Any:
        if node not in self._values:
            self._values[node] = self._filled(node, ()) if is_number(node) else self._compute(node)
        return self._values[node]

    def _compute(self, node: Node) -> Any:
        kernel, first = self._kernel, node.args[0]
        if isinstance(node, ir.View):
            if is_number(first):
                return self._filled(first, node.shape)
            return kernel.broadcast(self._tensor(first), self._shape(node.shape))
        if isinstance(node, ir.Convert):
            return self._converted(first, node.dtype)
        if isinstance(node, ir.Matmul):
            return kernel.matmul(*map(self._tensor, node.args), *node.swapped)
        assert isinstance(node, ir.Apply | ir.Reduce)
        if node.op in COMPOSED:
            return self._tensor(COMPOSED[node.op](*node.args))
        method = getattr(kernel, METHODS[node.args[-1].dtype][node.op])
        if isinstance(node, ir.Reduce):
            result = method(self._tensor(first), list(node.dims), True)
            if self._kind == "spec" and node in self._reused:
                kernel.spec_next()
            return result
        takes_a_number = (
            len(node.args) == 2 and first.dtype != torch.bool and not all(map(is_number, node.args))
        )
        return method(
            *(
                self._scalar(_number(arg), arg.dtype)
                if takes_a_number and is_number(arg)
                else self._tensor(arg)
                for arg in node.args
            )
        )

    def _converted(self, source: Node, dtype: torch.dtype) -> Any:
        if source.dtype == dtype:  # a half-precision value is always rounded here
            return self._tensor(source)
        if dtype == torch.bool:  # a cast would not see 0.25 or NaN as true
            wide = ir.convert(source, torch.float32) if source.dtype in HALVES else source
            return self._tensor(ir.apply("ne", wide, 0))
        return self._kernel.cast(self._tensor(source), self._type(dtype))
