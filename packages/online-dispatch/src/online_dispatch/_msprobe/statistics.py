"""The parse shell's `pk`: an op's statistics and call stack from a run, or msprobe's `.pkl` or `dump.json`.

The `.pkl` files are JSON Lines in spite of their name. Nothing is ever unpickled.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._errors import InputError
from .._records import Call
from .._store.reader import open_run
from .._store.writer import RECORDS, TABLE

_FIGURES = ("dtype", "shape", "max", "min", "mean")


def _values(path: Path) -> Iterator[tuple[int, Any]]:
    """Each JSON value in the file, with its line: there may be one a line, or one in all."""
    data = path.read_bytes()
    if data.startswith((b"\x80", b"PK")):
        raise InputError(f"{path} is a real pickle, which is never opened; pk reads msprobe's JSON files")
    text = data.decode(json.detect_encoding(data), errors="replace")
    decoder, position, line = json.JSONDecoder(), 0, 1
    while position < len(text):
        start = position
        if text[position].isspace():
            position += 1
        else:
            try:
                value, position = decoder.raw_decode(text, position)
            except json.JSONDecodeError as error:
                raise InputError(f"{path}, line {error.lineno}: not JSON ({error.msg})") from None
            yield line, value
        line += text.count("\n", start, position)


def _statistics(name: str, *figures: object) -> str:
    return f"[{name}]" + "".join(f"[{key}: {value}]" for key, value in zip(_FIGURES, figures, strict=True))


def _tensors(name: str, entry: Any) -> Iterator[str]:
    """From an entry of dump.json, where tensors may be nested in lists and keywords."""
    if isinstance(entry, dict) and "shape" in entry and "dtype" in entry:
        yield _statistics(name, *(entry.get(key) for key in ("dtype", "shape", "Max", "Min", "Mean")))
    elif isinstance(entry, dict | list):
        for key, item in entry.items() if isinstance(entry, dict) else enumerate(entry):
            yield from _tensors(f"{name}.{key}", item)


def _records(path: Path, prefix: str) -> Iterator[tuple[int, Any]]:
    if not path.is_dir() and path.name not in (RECORDS, TABLE):
        return _values(path)
    calls = (call for saved in open_run(path) for call in saved.calls())
    return ((0, record) for record in _as_msprobe_has_them(calls, prefix))


def _as_msprobe_has_them(calls: Iterator[Call], prefix: str) -> Iterator[list[Any]]:
    """A run's calls are named as in `aten.mm.default.rank0.12`, or without the namespace if the prefix is."""
    stacks = set()
    for call in calls:
        op = call.op if call.op.startswith(prefix) else call.op.partition(".")[2]
        if op.startswith(prefix):
            name = ".".join(filter(None, (op, f"rank{call.rank}", call.process, str(call.index))))
            if (stack := call.forward_stack or call.stack) not in stacks:
                stacks.add(stack)
                yield [name, [[*frame, ""] for frame in stack[::-1]]]
            for out in call.outputs:
                figures = [out.device.max, out.device.min, out.device.mean]
                yield [f"{name}.{out.name}", None, None, out.dtype, list(out.shape), figures]


def show(path: Path, prefix: str) -> None:
    traces: list[str] = []
    statistics: list[str] = []
    for line, record in _records(path, prefix):
        match record:
            case {"data": dict(entries)}:
                for name, entry in entries.items():
                    statistics += _tensors(name, entry) if name.startswith(prefix) else ()
            case [str(name), *_] if not name.startswith(prefix):
                pass
            case [str(name), list(frames)] if all(isinstance(f, list) and len(f) == 4 for f in frames):
                traces.append(f"Trace back({name}):")
                traces += [
                    '  File "{}", line {}, in {}\n    {}'.format(*frame).rstrip()
                    for frame in reversed(frames)
                ]
            case [str(name), _, _, dtype, shape, [high, low, mean, *_], *_]:
                statistics.append(_statistics(name, dtype, shape, high, low, mean))
            case _:
                raise InputError(f"{path}, line {line}: neither statistics nor a call stack of msprobe's")
    if not traces and not statistics:
        raise InputError(f"nothing in {path} has a name that starts with {prefix!r}")
    print("\n".join([*traces, *(["Statistic Info:"] if statistics else []), *statistics]))
