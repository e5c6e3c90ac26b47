"""A plan as bytes, for a program that has the native runtime and no Python. runtime/stored.h reads them."""

import struct
from collections.abc import Iterable, Mapping
from typing import Any

from ._ir.plan import Plan, refs_in
from ._loader import Loader
from ._options import Options


def counted(data: bytes) -> bytes:
    return struct.pack("q", len(data)) + data


def listed(items: Iterable[bytes]) -> bytes:
    items = list(items)
    return struct.pack("q", len(items)) + b"".join(items)


def words(numbers: Iterable[int]) -> bytes:
    return listed(struct.pack("q", number) for number in numbers)


def stored(
    plan: Plan, options: Options, instruction_set: str, more: Mapping[str, Any] | None = None
) -> bytes:
    """The plan must call nothing of torch's. `more` adds fields to its description."""
    plan.validate()
    loader, numbers = Loader(plan, options), dict[Any, int]()
    description = loader.description() | dict(more or {})
    launchers = {launcher.native: launcher for launcher in loader.launchers}

    def kernel(native: Any) -> bytes:
        if native in numbers:
            return struct.pack("q", numbers[native])
        number, launcher = numbers.setdefault(native, len(numbers)), launchers[native]
        names = b"".join(counted(name.encode()) for name in (launcher.name, instruction_set))
        return struct.pack("q", number) + names + words(memoryview(launcher.bytecode.words).cast("q"))

    def encoded(item: Any) -> bytes:
        match item:
            case None:
                return b"n"
            case int():
                return b"i" + struct.pack("q", item)
            case float():
                return b"f" + struct.pack("d", item)
            case str():
                return b"s" + counted(item.encode())
            case tuple():
                return b"t" + listed(map(encoded, item))
            case dict():
                # Without torch, nobody can ask for less precision, and there is no library to fall back on.
                own = {"instruction_set": instruction_set, "may_round": None, "fallback": None}
                return b"d" + listed(counted(key.encode()) + encoded(own.get(key, item[key])) for key in item)
            case [function, _, _]:
                return b"c" if function else b"r" + words(refs_in(plan.outputs))
        return b"k" + kernel(item)

    return encoded(description)
