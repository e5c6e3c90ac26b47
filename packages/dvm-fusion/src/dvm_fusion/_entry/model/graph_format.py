"""A program's graph and signature as JSON, which docs/model-file.md defines.

Every later release must read it, so nothing here follows the names in our own classes, which are free to
change.
"""

import os
from typing import Any

import sympy
import torch

from ..._ir.graph import INPUT, OUTPUT, Graph, Node, TensorType
from .program import Argument, Constraint, Signature, Tree
from .vocabulary import EXPRESSIONS, function_named, name_of

_TORCH_CONSTANTS = {"dtype": torch.dtype, "layout": torch.layout, "memory_format": torch.memory_format}
_FACTS = "integer", "real", "positive", "nonnegative"
_KINDS_OF_TREE = "leaf", "tuple", "list", "dict", "namedtuple", "record"
_LARGEST_POWER = 64


class Unsavable(ValueError):
    """The program holds something that the format has no words for."""


def _write(value: Any, numbers: dict[Node, int] | None = None) -> Any:
    def each(items: Any) -> list[Any]:
        return [_write(item, numbers) for item in items]

    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, float | sympy.Float):
        return {"float": float(value).hex(), **({"is_expression": True} if type(value) is not float else {})}
    if isinstance(value, complex):
        return {"complex": each((value.real, value.imag))}
    if isinstance(value, list | tuple):
        return each(value) if isinstance(value, list) else {"tuple": each(value)}
    if isinstance(value, Node) and numbers:
        return {"node": numbers[value]}
    if isinstance(value, Graph):
        return {"graph": write_graph(value)}
    if isinstance(value, TensorType) and value.is_strided and value.is_cpu and not value.is_negated:
        layout = {"shape": each(value.shape), "strides": each(value.strides), "offset": _write(value.offset)}
        return {"tensor": _write(value.dtype) | layout}
    if isinstance(value, sympy.Symbol):
        return {"symbol": value.name, "facts": [fact for fact in _FACTS if value.assumptions0.get(fact)]}
    if isinstance(value, sympy.Rational):
        return value.p if value.q == 1 else {"rational": [value.p, value.q]}
    if value is sympy.true or value is sympy.false:
        return bool(value)
    if isinstance(value, sympy.Basic) and type(value).__name__ in EXPRESSIONS:
        return {"expression": type(value).__name__, "of": each(value.args)}
    if isinstance(value, torch.device) and value.type == "cpu":
        return {"device": "cpu"}
    for key, kind in _TORCH_CONSTANTS.items():
        if isinstance(value, kind):
            return {key: str(value).removeprefix("torch.")}
    raise Unsavable(f"it uses {value}, and a model file holds only dense tensors on the CPU and plain values")


def _expression(name: str, operands: list[Any]) -> Any:
    # sympy would evaluate a string as code, and a huge power for hours.
    if not all(isinstance(x, int | float | sympy.Basic) for x in operands):
        raise ValueError(f"{name} takes only numbers")
    if (
        "Pow" in name
        and (exponent := sympy.sympify(operands[-1])).is_number
        and abs(exponent) > _LARGEST_POWER
    ):
        raise ValueError("a power is too large")
    kind = EXPRESSIONS[name]
    # Trying to decide a comparison would only take time.
    return kind(*operands, evaluate=False) if kind.is_Relational is True else kind(*operands)


def _read(data: Any, nodes: list[Node] | None = None) -> Any:
    def each(items: list[Any]) -> list[Any]:
        return [_read(item, nodes) for item in items]

    match data:
        case None | bool() | int() | str():
            return data
        case list():
            return each(data)
        case {"node": int(number)} if nodes and 0 <= number < len(nodes):
            return nodes[number]
        case {"tensor": {"dtype": dtype, "shape": list(shape), "strides": list(strides), "offset": offset}}:
            return TensorType(
                _read({"dtype": dtype}), tuple(each(shape)), tuple(each(strides)), "cpu", _read(offset)
            )
        case {"float": str(digits)}:
            return (sympy.Float if data.get("is_expression") else float)(float.fromhex(digits))
        case {"complex": list(parts)}:
            return complex(*each(parts))
        case {"tuple": list(items)}:
            return tuple(each(items))
        case {"graph": graph}:
            return read_graph(graph)
        case {"symbol": str(name), "facts": list(facts)} if name.isidentifier() and set(facts) <= set(_FACTS):
            return sympy.Symbol(name, **dict.fromkeys(facts, True))
        case {"rational": [int(numerator), int(denominator)]}:
            return sympy.Rational(numerator, denominator)
        case {"expression": str(name), "of": list(operands)} if name in EXPRESSIONS:
            return _expression(name, each(operands))
        case {"device": "cpu"}:
            return torch.device("cpu")
    for key, kind in _TORCH_CONSTANTS.items():
        if isinstance(constant := vars(torch).get(data.get(key)), kind):
            return constant
    raise ValueError(f"it holds the unknown item {str(data)[:80]}")


def write_graph(graph: Graph) -> dict[str, Any]:
    numbers, storages, nodes = graph.position, dict[object, int](), []
    for node in graph.nodes[:-1]:
        where = f" at {node.source}" * bool(node.source)
        if not (name := "input" if node.op is INPUT else name_of(node.op)):
            raise Unsavable(f"it calls {node.op}{where}, which is not one of torch's own operators on values")
        try:
            nodes.append(
                {
                    "op": name,
                    "args": _write(list(node.args), numbers),
                    "kwargs": {key: _write(value, numbers) for key, value in node.kwargs.items()},
                    "type": _write(node.type),
                    "storage": storages.setdefault(node.storage, len(storages)),
                    "source": os.path.basename(
                        node.source
                    ),  # the file should not give away its writer's folders
                }
            )
        except Unsavable as error:
            raise Unsavable(f"{error} (in {name}{where})") from None
    examples = [{"of": _write(symbol), "value": _write(value)} for symbol, value in graph.examples.items()]
    return {"nodes": nodes, "outputs": _write(graph.output.args[0], numbers), "examples": examples}


def read_graph(data: dict[str, Any]) -> Graph:
    nodes, storages = list[Node](), dict[int, object]()
    for each in data["nodes"]:
        if not (op := INPUT if each["op"] == "input" else function_named(each["op"])):
            raise ValueError(f"it calls {each['op']!r}, which this torch lacks or a model file may not name")
        kwargs = {key: _read(value, nodes) for key, value in each["kwargs"].items()}
        storage = storages.setdefault(each["storage"], object())
        nodes.append(
            Node(op, tuple(_read(each["args"], nodes)), _read(each["type"]), kwargs, each["source"], storage)
        )
    examples = {_read(each["of"]): _read(each["value"]) for each in data["examples"]}
    return Graph((*nodes, Node(OUTPUT, (_read(data["outputs"], nodes),), None)), examples)


def _write_tree(tree: Tree) -> dict[str, Any]:
    return {
        "kind": tree.kind,
        "keys": _write(list(tree.keys)),
        "children": list(map(_write_tree, tree.children)),
    }


def _read_tree(data: dict[str, Any]) -> Tree:
    if data["kind"] not in _KINDS_OF_TREE or len(data["keys"]) != len(data["children"]):
        raise ValueError("a nest of arguments or results is malformed")
    return Tree(data["kind"], tuple(_read(data["keys"])), tuple(map(_read_tree, data["children"])))


def write_signature(signature: Signature) -> dict[str, Any]:
    return {
        "arguments": [
            {"name": name, "tree": _write_tree(tree), "is_keyword_only": is_keyword_only}
            for name, tree, is_keyword_only in signature.arguments
        ],
        "leaves": _write(list(signature.leaves)),
        "written": list(signature.written),
        "symbols": _write(list(signature.symbols)),
        "constraints": [
            {"condition": _write(condition), "text": text} for condition, text in signature.constraints
        ],
        "results": _write_tree(signature.results),
    }


def read_signature(data: dict[str, Any]) -> Signature:
    signature = Signature(
        tuple(
            Argument(each["name"], _read_tree(each["tree"]), each["is_keyword_only"])
            for each in data["arguments"]
        ),
        tuple(_read(data["leaves"])),
        tuple(data["written"]),
        tuple(_read(data["symbols"])),
        tuple(Constraint(_read(each["condition"]), each["text"]) for each in data["constraints"]),
        _read_tree(data["results"]),
    )
    # Nothing else looks at these before the first call, which would blame its arguments.
    tensors = [leaf for leaf in signature.leaves if isinstance(leaf, TensorType)]
    sizes = [size for tensor in tensors for size in (*tensor.shape, *tensor.strides)]
    if not all(type(size) is int or isinstance(size, sympy.Expr) for size in sizes):
        raise ValueError("a size or a stride of an argument is not a number")
    return signature
