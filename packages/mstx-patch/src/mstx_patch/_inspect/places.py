"""Reading a stack: which module is running, and which line is worth naming."""

import enum
import functools
import linecache
import os
import site
import sysconfig
import zlib
from types import FrameType
from typing import NamedTuple

import torch
from torch import nn
from torch.autograd.function import BackwardCFunction

from .._format import Line, Module
from .._observe.intercept import is_callback
from .names import Names


class _Source(enum.Enum):
    USER = enum.auto()
    OURS = enum.auto()
    # torch, the code that it generates, and Python's own library.
    BASE = enum.auto()
    LIBRARY = enum.auto()


_USER, _OURS, _BASE, _LIBRARY = _Source
# The first prefix that fits a file decides: site-packages may lie within Python's library.
_PREFIXES = (
    (os.path.dirname(os.path.dirname(__file__)) + os.sep, _OURS),
    ((os.path.dirname(torch.__file__) + os.sep, "<frozen", "<eval_with_key"), _BASE),
    (
        tuple(os.path.join(path, "") for path in (site.getusersitepackages(), *site.getsitepackages())),
        _LIBRARY,
    ),
    (os.path.join(sysconfig.get_path("stdlib"), ""), _BASE),
)
_MODULE_CALL = nn.Module._wrapped_call_impl.__code__
_CUSTOM_BACKWARD_FILE = BackwardCFunction.apply.__code__.co_filename
_CUSTOM_BACKWARDS = ("apply", "apply_boxed")
_ENGINE = "_engine_run_backward"
_MAX_FILES = 4096
_sources: dict[str, _Source] = {}


class Place(NamedTuple):
    line: Line | None
    module: Module | None


class Stack(NamedTuple):
    place: Place
    # Whether autograd's engine is running a node: its own C++, or else the custom function `node`.
    in_node: bool
    node: str | None
    # Whether the line is within that custom function, rather than the line that began the backward pass.
    line_in_node: bool


def _source(frame: FrameType, file: str) -> _Source:
    found = next((source for prefixes, source in _PREFIXES if file.startswith(prefixes)), _USER)
    if found is _USER and str(frame.f_globals.get("__name__")).startswith("torch."):
        found = _BASE  # Inductor's generated code, which lies in its cache.
    if len(_sources) >= _MAX_FILES:
        _sources.clear()
    _sources[file] = found
    return found


def read_stack(frame: FrameType | None, names: Names, *, backward: bool = False) -> Stack:
    """The line is the user's innermost one, with the library function that it has led to.

    But where the user only calls a library's model, the line of that model says more than the call does.
    """
    innermost = library = named = module = stranger = node = None
    line_in_node = False
    while frame is not None:
        code = frame.f_code
        if code is _MODULE_CALL:
            named = named or library
            if module is None:
                stranger = frame.f_locals.get("self")
                module = names.get(stranger)
        elif named is None:
            source = _sources.get(code.co_filename) or _source(frame, code.co_filename)
            # Our own work, such as a search of a large heap for the optimizer, is no fault of their model.
            if source is _OURS and is_callback(frame):
                return Stack(Place(_line(frame, innermost), None), False, None, False)
            if source is _USER:
                named = frame
            elif source is not _OURS:
                innermost = innermost or frame
                library = library or (frame if source is _LIBRARY else None)
        elif module is not None and not backward:
            break
        if (
            backward
            and code.co_name in _CUSTOM_BACKWARDS
            and code.co_filename == _CUSTOM_BACKWARD_FILE
            and isinstance(context := frame.f_locals.get("self"), BackwardCFunction)
        ):
            node, line_in_node = type(context).__name__, named is not None
        frame = frame.f_back
    if module is None and isinstance(stranger, nn.Module):  # A loss or a transform, say.
        module = names.of(stranger)
    in_node = node is not None or (innermost is not None and innermost.f_code.co_name == _ENGINE)
    return Stack(Place(_line(named or library or innermost, innermost), module), in_node, node, line_in_node)


def _line(named: FrameType | None, innermost: FrameType | None) -> Line | None:
    if named is None:
        return None
    within = None
    if innermost is not None and innermost is not named:
        within = f"{innermost.f_globals.get('__name__')}.{innermost.f_code.co_name}"
    return Line(named.f_code.co_filename, named.f_lineno or 0, named.f_code.co_name, within)


@functools.lru_cache(maxsize=4096)
def checksum(file: str, line: int) -> int | None:
    """By this `compare` finds a line that has moved. The text itself stays out: it may hold a secret."""
    text = linecache.getline(file, line).strip()
    return zlib.crc32(text.encode(errors="replace")) if text else None
