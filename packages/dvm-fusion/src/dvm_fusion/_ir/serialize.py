"""The IRs as JSON, so that they can travel inside Inductor's generated and cached code."""

import json
from typing import Any

import sympy
import torch

from .._torch import size_functions
from . import loop
from .primitives import dtype_name
from .sizes import Affine
from .tensor import Gather, Graph, Node, Output

VERSION = 1
_RECORDS: dict[str, Any] = {
    record.__name__: record
    for record in (Affine, Gather, loop.Axis, loop.Argument, loop.Access, loop.Value, loop.Store, loop.Kernel)
}


def encode(value: Any) -> Any:
    if isinstance(value, sympy.Symbol):
        facts = [
            fact for fact in ("integer", "real", "positive", "nonnegative") if value.assumptions0.get(fact)
        ]
        return {"symbol": [value.name, *facts]}
    if isinstance(value, sympy.Rational | sympy.Float):
        return {"Float": [float(value)]} if value.is_Float else {"Rational": [value.p, value.q]}
    if isinstance(value, sympy.Basic):
        return {type(value).__name__: [encode(arg) for arg in value.args]}
    if isinstance(value, torch.dtype):
        return {"dtype": [dtype_name(value)]}
    if isinstance(value, tuple):
        items = [encode(item) for item in value]
        return {type(value).__name__: items} if type(value).__name__ in _RECORDS else items
    return value


def decode(data: Any) -> Any:
    if isinstance(data, list):
        return tuple(map(decode, data))
    if not isinstance(data, dict):
        return data
    ((kind, items),) = data.items()
    if kind == "dtype":
        return getattr(torch, items[0])
    if kind in _RECORDS:
        return _RECORDS[kind](*map(decode, items))
    if kind == "symbol" and items[0].isidentifier():
        return sympy.Symbol(items[0], **dict.fromkeys(items[1:], True))
    maker = getattr(size_functions, kind, None) or getattr(sympy, kind, None)
    # sympy evaluates strings as code.
    if not isinstance(maker, type) or any(isinstance(item, str) for item in items):
        raise ValueError(f"a fused graph holds the unknown expression {kind}")
    return maker(*map(decode, items))


def to_json(graph: Graph) -> str:
    numbers = {node: number for number, node in enumerate(graph.nodes())}
    nodes = tuple(
        (
            *(
                node.op,
                tuple(numbers[arg] for arg in node.args),
                node.shape,
                node.dtype,
                node.attribute,
            ),
            *(graph.origins.get(node), graph.layouts.get(node)),
        )
        for node in numbers
    )
    outputs = tuple((numbers[node], strides, into) for node, strides, into in graph.outputs)
    contents = VERSION, len(graph.inputs), graph.symbols, graph.labels, graph.device, nodes, outputs
    return json.dumps(encode(contents), separators=(",", ":"))


def from_json(text: str) -> Graph:
    version, *contents = json.loads(text)
    if version != VERSION:
        raise ValueError(f"a fused graph has format {version}, not {VERSION}: clear Inductor's cache")
    inputs, symbols, labels, device, records, outputs = decode(contents)
    nodes: list[Node] = []
    origins, layouts = {}, {}
    for op, args, shape, dtype, attribute, origin, layout in records:
        nodes.append(node := Node(op, tuple(nodes[arg] for arg in args), shape, dtype, attribute))
        if origin is not None:
            origins[node] = origin
        if layout is not None:
            layouts[node] = layout
    results = tuple(Output(nodes[number], strides, into) for number, strides, into in outputs)
    return Graph(tuple(nodes[:inputs]), symbols, results, origins, labels, layouts, device)
