"""Checking a call of a loaded model against its signature, and nesting its results."""

import collections
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch

from ..._ir.evaluate import evaluated
from ..._ir.graph import TensorType
from .program import Signature, Tree, named_sizes

_REMEMBERED_CALLS = 1024


class Results(dict[str, Any]):
    """Stands for a class with named fields, such as transformers' outputs. It takes names and positions."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the results have no {name!r}, only {', '.join(self)}")
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else tuple(self.values())[key]


def nester(tree: Tree) -> Callable[[Iterator[Any]], Any]:
    """A function that takes its leaves from an iterator."""
    if tree.kind == "leaf":
        return next
    children = list(map(nester, tree.children))
    make: Any = {"tuple": tuple, "list": list}.get(tree.kind)
    if tree.kind == "namedtuple":
        kind: Any = collections.namedtuple("Results", tree.keys, rename=True)  # type: ignore[misc]
        make = kind._make
    if make:
        return lambda leaves: make([child(leaves) for child in children])
    mapping = dict if tree.kind == "dict" else Results
    return lambda leaves: mapping(zip(tree.keys, [child(leaves) for child in children], strict=True))


def _flatten(tree: Tree, value: Any, path: str, leaves: list[Any]) -> None:
    if tree.kind == "leaf":
        leaves.append(value)
        return
    if isinstance(value, Mapping):
        given = dict(value)
    elif isinstance(value, tuple | list):
        given = dict(zip(tree.keys if tree.kind == "namedtuple" else range(len(value)), value, strict=False))
        given = given if len(value) == len(tree.keys) else dict(enumerate(value))
    else:
        given = {
            key: getattr(value, key) for key in tree.keys if isinstance(key, str) and hasattr(value, key)
        }
    if given.keys() != set(tree.keys):
        raise TypeError(
            f"{path} must be a {tree.kind} with the items {list(tree.keys)}, "
            f"not a {type(value).__name__} with {list(given)}"
        )
    for key, child in zip(tree.keys, tree.children, strict=True):
        _flatten(child, given[key], f"{path}[{key!r}]", leaves)


class Bound(NamedTuple):
    """What follows from the dtypes, sizes and strides of a call."""

    numbers: tuple[Any, ...]  # the symbols' values
    strides: dict[int, tuple[int, ...]]  # by position, those that a tensor must be copied into


class Arguments:
    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self._paths = signature.paths
        if len(self._paths) != len(signature.leaves):
            raise ValueError("its arguments do not fit their types")
        kinds = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
        self.python = inspect.Signature(
            [inspect.Parameter(each.name, kinds[each.is_keyword_only]) for each in signature.arguments]
        )
        self._is_flat = all(
            each.tree.kind == "leaf" and not each.is_keyword_only for each in signature.arguments
        )
        self.tensors = [at for at, leaf in enumerate(signature.leaves) if isinstance(leaf, TensorType)]
        self._checked = functools.lru_cache(_REMEMBERED_CALLS, typed=True)(self._check)

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        if self._is_flat and not kwargs and len(args) == len(self._paths):
            return list(args)
        given, leaves = self.python.bind(*args, **kwargs).arguments, list[Any]()
        for name, tree, _ in self._signature.arguments:
            _flatten(tree, given[name], name, leaves)
        return leaves

    def bind(self, leaves: Sequence[Any]) -> Bound:
        return self._checked(*map(_outline, leaves))

    def _check(self, *outlines: Any) -> Bound:
        sizes: dict[str, tuple[Any, int]] = {}  # by name, each one's expression and value
        for path, wanted, given in zip(self._paths, self._signature.leaves, outlines, strict=True):
            values = _numbers_of(path, wanted, given)
            sizes |= {
                name: (size, n)
                for (name, size), n in zip(named_sizes(path, wanted).items(), values, strict=True)
            }
        known = _solve(sizes)
        for condition, text in self._signature.constraints:
            if not evaluated(condition, known):
                found = ", ".join(
                    f"{name} is {value}"
                    for name, (size, value) in sizes.items()
                    if name in text and type(size) is not int
                )
                raise ValueError(f"the model was exported for {text}, but {found or 'that does not hold'}")
        copies = {}
        for at in self.tensors:
            strides = evaluated(self._signature.leaves[at].strides, known)
            dims = zip(outlines[at].shape, outlines[at].strides, strides, strict=True)
            if 0 not in outlines[at].shape and any(size > 1 and own != wanted for size, own, wanted in dims):
                copies[at] = strides
        return Bound(tuple(known[symbol] for symbol in self._signature.symbols), copies)


class _Outline(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Other(NamedTuple):
    """Stands for a value that no argument can be."""

    description: str


def _outline(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        is_plain = value is None or isinstance(value, int | float | str)
        return value if is_plain else _Other(f"a {type(value).__name__}")
    if not value.is_cpu or value.layout is not torch.strided or value.is_nested:
        return _Other(f"a {'nested' if value.is_nested else value.layout} tensor on {value.device}")
    return _Outline(value.dtype, value.shape, value.stride())


def _numbers_of(path: str, wanted: Any, given: Any) -> Sequence[int]:
    """Checks all but the argument's sizes, and returns those."""
    shown = (
        "a tensor"
        if isinstance(given, _Outline)
        else given.description
        if isinstance(given, _Other)
        else repr(given)
    )
    if isinstance(wanted, sympy.Basic):
        if type(given) is not int:
            raise TypeError(f"{path} must be an int, not {shown}")
        return [given]
    if not isinstance(wanted, TensorType):
        if type(given) is not type(wanted) or repr(given) != repr(wanted):
            raise ValueError(f"{path} must be {wanted!r}, as it was in the export, not {shown}")
        return []
    if not isinstance(given, _Outline):
        raise TypeError(f"{path} must be a dense tensor on the CPU, not {shown}")
    if given.dtype != wanted.dtype:
        raise TypeError(f"{path} must have the dtype {wanted.dtype}, not {given.dtype}")
    if len(given.shape) != wanted.rank:
        raise ValueError(f"{path} must have {wanted.rank} dimensions, but has the shape {list(given.shape)}")
    return given.shape


def definitions(sizes: Mapping[str, Any]) -> Iterator[tuple[sympy.Symbol, str, Any, Any]]:
    """Yields each symbol, the name of a size that is `offset + step * symbol`, that offset and that step.

    Those two have only the symbols that came before.
    """
    known = set[sympy.Symbol]()
    for name, size in sorted(sizes.items(), key=lambda item: not isinstance(item[1], sympy.Symbol)):
        if len(new := getattr(size, "free_symbols", known) - known) == 1:
            known.add(symbol := new.pop())
            offset = 0 if size == symbol else size.subs(symbol, 0)
            yield symbol, name, offset, 1 if size == symbol else size.subs(symbol, 1) - offset


def _solve(sizes: Mapping[str, tuple[Any, int]]) -> dict[sympy.Symbol, int]:
    known, sources = dict[sympy.Symbol, int](), {}
    for symbol, name, offset, step in definitions({name: size for name, (size, _) in sizes.items()}):
        known[symbol] = (sizes[name][1] - evaluated(offset, known)) // evaluated(step, known)
        sources[symbol] = name
    for name, (size, value) in sizes.items():
        if (wanted := evaluated(size, known)) != value:
            others = sorted({sources[symbol] for symbol in getattr(size, "free_symbols", ())} - {name})
            if type(size) is int or others:
                reason = f"to fit {' and '.join(others)}" if others else "as it was in the export"
                raise ValueError(f"{name} must be {wanted}, {reason}, not {value}")
            form = size.subs(dict.fromkeys(size.free_symbols, sympy.Symbol("n")))
            raise ValueError(f"{name} must be {form} for a whole n, not {value}")
    return known
