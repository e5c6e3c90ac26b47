"""The IRs as JSON, so that they can travel through Inductor's cache and in a model file."""

import base64
import dataclasses
import importlib
import json
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch

from .._torch import OperatorBase, is_strided, outside_tracing, size_functions
from . import contractions, loop, plan, quantization, sizes, tensor
from .evaluate import leaves

VERSION = 10
_LARGEST_CONSTANT = 1 << 16  # elements
_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
_FUNCTION_HOMES = ("_operator", "builtins", "math", "torch", "dvm_fusion")
_RECORDS: dict[str, Any] = {
    f"{module.__name__.rpartition('.')[2]}.{name}": kind
    for module in (contractions, loop, plan, quantization, sizes, tensor)
    for name, kind in vars(module).items()
    if getattr(kind, "__module__", "") == module.__name__
    and (hasattr(kind, "_fields") or dataclasses.is_dataclass(kind))
}
_NAMES = {kind: name for name, kind in _RECORDS.items()}


class MissingObject(ValueError):
    """The text refers to an object that is no data, and so stayed in the process that wrote it."""


class Vocabulary(NamedTuple):
    """The functions and the kinds of expression that a text may name."""

    name_of: Callable[[Any], str | None]
    function_named: Callable[[str], Any]
    expressions: Mapping[str, Any]


def _any_function(name: str) -> Any:
    module, _, attribute = name.partition(":")
    if module == "torch.ops":
        return operator.attrgetter(attribute)(torch.ops)
    is_known = module.partition(".")[0] in _FUNCTION_HOMES
    return getattr(importlib.import_module(module), attribute, None) if is_known else None


def _any_name(function: Any) -> str | None:
    if isinstance(function, OperatorBase):
        return f"torch.ops:{function.namespace}.{function.__name__}"  # type: ignore[attr-defined]
    name = f"{getattr(function, '__module__', None)}:{getattr(function, '__name__', '')}"
    return name if _any_function(name) is function else None


# For caches that only their own user writes.
_TRUSTED = Vocabulary(
    _any_name,
    _any_function,
    {
        name: kind
        for home in (sympy, size_functions)
        for name, kind in vars(home).items()
        if isinstance(kind, type)
    },
)


class _Encoder:
    def __init__(self, objects: list[Any], vocabulary: Vocabulary) -> None:
        self.objects, self.vocabulary = objects, vocabulary
        self.table: list[Any] = []  # what several places may share: nodes, kernels and plans
        self.positions: dict[Any, int] = {}

    def encode(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, tensor.Node | loop.Kernel | plan.Plan):
            if (position := self.positions.get(value)) is None:
                self.table.append(self.record(value))
                position = self.positions[value] = len(self.table) - 1
            return {"shared": [position]}
        if isinstance(value, tensor.Graph):
            self.encode(tuple(value.nodes()))  # in order, so that a long chain needs no deep recursion
        if type(value) in _NAMES:
            return self.record(value)
        if isinstance(value, tuple):
            return [self.encode(item) for item in value]
        kind, *items = self.describe(value)
        return {kind: self.encode(tuple(items))}

    def record(self, value: Any) -> Any:
        items = (
            value if isinstance(value, tuple) else (getattr(value, f.name) for f in dataclasses.fields(value))
        )
        return {_NAMES[type(value)]: self.encode(tuple(items))}

    def describe(self, value: Any) -> Sequence[Any]:
        if isinstance(value, list | dict):
            return ("list", *value) if isinstance(value, list) else ("dict", *value.items())
        if isinstance(value, sympy.Symbol):
            facts = ("integer", "real", "positive", "nonnegative")
            return "symbol", value.name, *(fact for fact in facts if value.assumptions0.get(fact))
        if isinstance(value, sympy.Rational | sympy.Float):
            return ("Float", float(value)) if value.is_Float else ("Rational", value.p, value.q)
        if (
            isinstance(value, sympy.Basic)
            and value.args
            and type(value).__name__ in self.vocabulary.expressions
        ):
            return type(value).__name__, *value.args
        if isinstance(value, _TORCH_CONSTANTS):
            return "torch", str(value).removeprefix("torch.")
        if isinstance(value, torch.device):
            return "device", str(value)
        if callable(value) and (name := self.vocabulary.name_of(value)):
            return "function", name
        is_plain = (
            type(value) is torch.Tensor and is_strided(value) and value.is_cpu and not value.is_quantized
        )
        if is_plain and value.is_contiguous() and 0 < value.numel() <= _LARGEST_CONSTANT:
            with outside_tracing():
                data = bytes(value.detach().flatten().clone().view(torch.uint8).tolist())
            return "constant", value.dtype, tuple(value.shape), base64.b64encode(data).decode()
        self.objects.append(value)
        return "object", len(self.objects) - 1


class _Decoder:
    def __init__(self, objects: Sequence[Any], vocabulary: Vocabulary) -> None:
        self.objects, self.vocabulary = objects, vocabulary
        self.table: list[Any] = []

    def decode(self, data: Any) -> Any:
        if type(data) is list:
            return tuple(map(self.decode, data))
        if type(data) is not dict:
            return data
        ((kind, encoded),) = data.items()
        items = self.decode(encoded)
        if kind in _RECORDS:
            return _RECORDS[kind](*items)
        match kind, *items:
            case "shared", position:
                return self.table[position]
            case (("list" | "dict"), *_):
                return list(items) if kind == "list" else dict(items)
            case "symbol", name, *facts if name.isidentifier():
                return sympy.Symbol(name, **dict.fromkeys(facts, True))
            case "torch", name if isinstance(constant := getattr(torch, name, None), _TORCH_CONSTANTS):
                return constant
            case "Float", float(number):
                return sympy.Float(number)
            case "Rational", int(numerator), int(denominator):
                return sympy.Rational(numerator, denominator)
            case "device", name:
                return torch.device(name)
            case "function", name if function := self.vocabulary.function_named(name):
                return function
            case "constant", dtype, shape, text:
                with outside_tracing():
                    memory = torch.frombuffer(bytearray(base64.b64decode(text)), dtype=dtype)
                    return memory.view(shape).clone()
            case "object", position:
                if position >= len(self.objects):
                    raise MissingObject("a stored plan refers to an object that was not stored with it")
                return self.objects[position]
        maker = self.vocabulary.expressions.get(kind)
        # sympy evaluates strings as code.
        if not maker or any(isinstance(item, str) for item in leaves(items)):
            raise ValueError(f"a stored plan holds the unknown item {kind}")
        return maker(*items)


def to_json(value: Any, objects: list[Any] | None = None, vocabulary: Vocabulary = _TRUSTED) -> str:
    """Whatever is no data, such as a module or a large tensor, is added to `objects`."""
    encoder = _Encoder([] if objects is None else objects, vocabulary)
    root = encoder.encode(value)
    return json.dumps([VERSION, encoder.table, root], separators=(",", ":"))


def from_json(text: str, objects: Sequence[Any] = (), vocabulary: Vocabulary = _TRUSTED) -> Any:
    version, *contents = json.loads(text)
    if version != VERSION:
        raise ValueError(f"a stored plan has format {version}, not {VERSION}: clear Inductor's cache")
    decoder, (table, root) = _Decoder(objects, vocabulary), contents
    for entry in table:
        decoder.table.append(decoder.decode(entry))
    return decoder.decode(root)
