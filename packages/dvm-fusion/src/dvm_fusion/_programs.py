"""What the programs of all targets have in common."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from ._ir.primitives import ELEMENTWISE, REDUCTIONS
from ._ir.sizes import Shape
from ._ir.tensor import Graph, Node
from ._source import Source

_NAMED_OPS = 4


class KernelFacts(NamedTuple):
    name: str
    nodes: Sequence[Node]
    bytes_moved: int


class AnyProgram(Protocol):
    graph: Graph
    run: Callable[..., tuple[torch.Tensor, ...]]

    def facts(self, symbols: Mapping[Any, Any]) -> Iterator[KernelFacts]: ...
    def dump(self) -> str: ...
    def das(self) -> str: ...


def kernel_name(prefix: str, ops: Iterable[str]) -> str:
    words = list(dict.fromkeys(re.sub(r"\W", "_", op).strip("_") for op in ops if op)) or ["copy"]
    return "_".join([prefix, *words[:_NAMED_OPS], *["etc"] * (len(words) > _NAMED_OPS)])


def name_for(graph: Graph, nodes: Sequence[Node]) -> str:
    """After the ATen ops that these nodes came from, or else after their own."""
    origins = sorted({graph.origins[node] for node in nodes if node in graph.origins})
    own = (node.op for node in reversed(nodes) if node.op in ELEMENTWISE or node.op in REDUCTIONS)
    return kernel_name("dvm", [graph.labels[origin] for origin in origins] or own)


def result_layouts(graph: Graph) -> Callable[..., Sequence[tuple[Shape, Shape]]]:
    """From the values of the symbols, which may be SymInts, to each result's shape and strides."""
    source = Source("layouts", [str(symbol) for symbol in graph.symbols])
    layouts = [(node.shape, strides) for node, strides, into in graph.outputs if into is None]
    source.line(f"return {source.value(layouts)}")
    return source.function()
