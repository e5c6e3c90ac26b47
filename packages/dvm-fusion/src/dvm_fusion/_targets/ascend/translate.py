"""Making one part's calls to DVM's builder."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import sympy
import torch

from ..._ir import tensor as ir
from ..._ir.primitives import HALVES, dtype_name
from ..._ir.sizes import Shape
from ..._ir.tensor import Node
from .chips import METHODS, is_number, number_of
from .composed import COMPOSED
from .stages import Part


class Number(NamedTuple):
    """An argument of a dynamic kernel."""

    expression: sympy.Expr
    kind: type


class Stride(NamedTuple):
    """Another: that of a tensor which is stored."""

    tensor: int
    dim: int


class Translator:
    """It adds to `arguments` what a launch passes before the results: a tensor's position, or a number."""

    def __init__(
        self, module: Any, kernel: Any, part: Part, arguments: list[Any], fixed: Mapping[Any, Any] | None
    ) -> None:
        """A static kernel is built for the `fixed` values of the expressions, and a dynamic one without."""
        self._module, self._kernel, self._part = module, kernel, part
        self._arguments, self._fixed, self._dynamic = arguments, fixed or {}, fixed is None
        self._scalars: dict[Number, Any] = {}
        self._values: dict[Node, Any] = {}
        self._reused = {arg for node in part.nodes for arg in node.args} if part.kind == "spec" else set()

    def run(self, loads: Iterator[tuple[int, Any]], stores: Iterator[tuple[int, Any]]) -> None:
        """Each gives the next tensor's position, and its strides if it is a view."""
        kernel = self._kernel
        for node, (position, strides) in zip(self._part.loads, loads, strict=False):
            # DVM has no 0-dim tensors.
            shape = [-1] * max(node.rank, 1) if self._dynamic else self._shape(node.shape)
            layout = (shape, shape if self._dynamic else list(strides)) if strides else (shape,)
            self._values[node] = (kernel.view_load if strides else kernel.load)(
                *layout, self._type(node.dtype)
            )
            self._arguments.append(position)
        for node in self._part.nodes:
            if not is_number(node):
                self._tensor(node)
        stored: list[Any] = []
        for (node, _), (position, strides) in zip(self._part.stores, stores, strict=False):
            value = self._tensor(node)
            if any(value is other for other in stored) and node.dtype != torch.int64:
                value = kernel.copy(value)
            stored.append(value)
            if strides and self._dynamic:
                strides = [self._declare(Stride(position, dim), torch.int64) for dim in range(node.rank)]
            kernel.view_store(value, list(strides)) if strides else kernel.store(value)

    def _type(self, dtype: torch.dtype) -> Any:
        return getattr(self._module.DataType, dtype_name(dtype))

    def _declare(self, argument: Number | Stride, dtype: torch.dtype) -> Any:
        self._arguments.append(argument)
        return self._kernel.scalar(self._type(dtype))

    def _scalar(self, value: Any, dtype: torch.dtype) -> Any:
        kind = float if dtype.is_floating_point else int
        if not isinstance(value, sympy.Basic):
            return kind(value)
        if not self._dynamic:
            return kind(self._fixed[value])
        if (number := Number(value, kind)) not in self._scalars:
            self._scalars[number] = self._declare(number, torch.float32 if kind is float else torch.int64)
        return self._scalars[number]

    def _shape(self, shape: Shape) -> list[Any]:
        return [self._scalar(size, torch.int64) for size in shape or (1,)]

    def _filled(self, node: Node, shape: Shape) -> Any:
        # Only these two types are known to fill properly.
        plain = torch.float32 if node.dtype in (*HALVES, torch.float32, torch.bool) else torch.int32
        filled = self._kernel.full(
            self._scalar(number_of(node), plain), self._shape(shape), self._type(plain)
        )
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
        if isinstance(node, ir.GroupedMatmul):
            a, b, groups, *bias = map(self._tensor, node.args)
            how = 2 * (node.rank == 3), int(node.has_sizes)
            return kernel.grouped_matmul(a, b, *node.swapped, *bias or [None], groups, *how)
        if isinstance(node, ir.Matmul):
            return kernel.matmul(*map(self._tensor, node.args), *node.swapped)
        assert isinstance(node, ir.Apply | ir.Reduce)
        if node.op in COMPOSED:
            return self._tensor(COMPOSED[node.op](*node.args))
        method = getattr(kernel, METHODS[node.args[-1].dtype][node.op])
        if isinstance(node, ir.Reduce):
            result = method(self._tensor(first), list(node.dims), True)
            if node in self._reused:
                kernel.spec_next()
            return result
        takes_a_number = (
            len(node.args) == 2 and first.dtype != torch.bool and not all(map(is_number, node.args))
        )
        return method(
            *(
                self._scalar(number_of(arg), arg.dtype)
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
