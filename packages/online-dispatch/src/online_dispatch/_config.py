"""The user's YAML file.

It is read as a tree of nodes, not as Python values: that keeps line numbers and repeated keys, and
YAML 1.1 would take `1e-3` for text.
"""

import codecs
import difflib
import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import yaml
from numpy.typing import NDArray

from ._errors import InputError
from ._ops.names import selects

MAX_BYTES = 1 << 20
_KEYS = ("aten_ops_blacklist", "npu_adjust_autograd", "npu_adjust_autogard", "tolerances")
_DTYPES = ("float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2")
_DTYPE_ALIASES = {"fp16": "float16", "half": "float16", "bf16": "bfloat16", "fp32": "float32"}
_DTYPE_ALIASES |= {"float": "float32", "fp64": "float64", "double": "float64"}
_OP_PATTERN = re.compile(r"[\w*?][\w.:*?]*", re.ASCII)


@dataclass(frozen=True)
class FixedTolerance:
    """Replaces the built-in tolerance: an error may be at most `atol + rtol * abs(reference)`."""

    rtol: float = 0.0
    atol: float = 0.0

    def allowed(self, magnitude: NDArray[Any]) -> NDArray[Any]:
        allowed: NDArray[Any] = magnitude * self.rtol + self.atol
        return allowed


@dataclass
class Config:
    blacklist: list[str] = field(default_factory=list)
    adjust_autograd: list[str] = field(default_factory=list)
    dtype_tolerances: dict[str, FixedTolerance] = field(default_factory=dict)
    op_tolerances: dict[str, FixedTolerance] = field(default_factory=dict)

    def tolerance(self, op: str, dtype: str) -> FixedTolerance | None:
        for pattern in reversed(self.op_tolerances):
            if selects(pattern, op):
                return self.op_tolerances[pattern]
        return self.dtype_tolerances.get(dtype)


def load_config(path: str | os.PathLike[str] | None) -> Config:
    config = Config()
    if path is None:
        return config
    try:
        for document in yaml.compose_all(_read_text(Path(path)), Loader=yaml.SafeLoader):
            _read_document(document, config)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        hint = "; indent with spaces, not tabs" if "'\\t'" in str(error.problem) else ""
        hint = "; put quotes round a pattern that starts with *" if "alias" in str(error) else hint
        raise InputError(f"{path}, line {line}: {error.problem}{hint}") from None
    except (yaml.YAMLError, UnicodeError, RecursionError) as error:
        raise InputError(f"{path} is not readable YAML: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read the config {path}: {error.strerror}") from None
    return config


def _read_text(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES:,} bytes, too large for a config")
    # Names and numbers are ASCII, so bytes of a legacy encoding can only be in comments.
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
    # Tabs and no-break spaces come with pasting. Only a tab that indents is ambiguous.
    lines = (line.replace("\xa0", " ").rstrip() for line in text.splitlines())
    return "\n".join(re.sub(r"(?<=\S)[ \t]+", " ", line) if "\t" in line else line for line in lines)


def _refuse(node: yaml.Node, problem: str) -> NoReturn:
    raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def _is_empty(node: yaml.Node) -> bool:
    return node.tag.endswith(":null") or not node.value


def _entries(node: yaml.Node, what: str) -> Iterator[tuple[yaml.Node, yaml.Node]]:
    if _is_empty(node):
        return
    if not isinstance(node, yaml.MappingNode):
        _refuse(node, f"{what} must hold `key: value` lines, with a space after each colon")
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode):
            _refuse(key, f"a key of {what} must be a name")
        if key.tag.endswith(":merge"):
            yield from _entries(value, what)
        else:
            yield key, value


def _known_key(key: yaml.Node, known: Sequence[str]) -> str:
    if key.value not in known:
        close = difflib.get_close_matches(key.value.lower(), known, n=1)
        hint = f"did you mean {close[0]!r}?" if close else f"the keys are {', '.join(known)}"
        _refuse(key, f"unknown key {key.value!r}; {hint}")
    return str(key.value)


def _read_document(document: yaml.Node, config: Config) -> None:
    for key, value in _entries(document, "the config"):
        name = _known_key(key, _KEYS)
        if name == "tolerances":
            _read_tolerances(value, config)
        else:
            names = config.blacklist if name == "aten_ops_blacklist" else config.adjust_autograd
            names += [op for op in dict.fromkeys(_op_names(value, name)) if op not in names]


def _op_names(node: yaml.Node, what: str) -> Iterator[str]:
    for item in node.value if isinstance(node, yaml.SequenceNode) else [node]:
        if _is_empty(item):
            continue
        if not isinstance(item, yaml.ScalarNode):
            _refuse(item, f"{what} must be a list of op names")
        for name in filter(None, map(str.strip, item.value.split(","))):
            if not _OP_PATTERN.fullmatch(name):
                _refuse(item, f"{name!r} is not an op name; write one a line, as in `- mm`")
            yield name


def _read_tolerances(node: yaml.Node, config: Config) -> None:
    for key, value in _entries(node, "tolerances"):
        if key.value in ("rtol", "atol"):
            _refuse(key, f"{key.value} goes under a dtype or an op, as in `float16: {{{key.value}: 1e-3}}`")
        given = ((_known_key(name, ("rtol", "atol")), number) for name, number in _entries(value, key.value))
        bounds = {name: _bound(number) for name, number in given if not _is_empty(number)}
        dtype = key.value.lower().removeprefix("torch.")
        dtype = _DTYPE_ALIASES.get(dtype, dtype)
        close = difflib.get_close_matches(dtype, _DTYPES, n=1, cutoff=0.75)
        if dtype in _DTYPES:
            table, name = config.dtype_tolerances, dtype
        elif close:
            _refuse(key, f"unknown dtype {key.value!r}; did you mean {close[0]!r}?")
        elif _OP_PATTERN.fullmatch(key.value):
            table, name = config.op_tolerances, key.value
        else:
            _refuse(key, f"{key.value!r} is neither a dtype nor an op name")
        if bounds:
            table[name] = FixedTolerance(**vars(table.get(name, FixedTolerance())) | bounds)


def _bound(node: yaml.Node) -> float:
    if not isinstance(node, yaml.ScalarNode):
        _refuse(node, "a tolerance must be one number, such as 1e-3")
    try:
        number = float(node.value)
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        _refuse(node, f"a tolerance must be a number of 0 or more, such as 1e-3, not {node.value!r}")
    return number
