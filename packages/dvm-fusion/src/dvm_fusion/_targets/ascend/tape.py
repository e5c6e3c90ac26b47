"""The calls that launch a program for some tensors, noted so that the native core can repeat them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..._torch import reinterpret_tensor


class Step(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[int, ...]  # numbered as python/tapes.cpp says
    last_uses: tuple[int, ...]  # the results that are freed after it


class Tape(NamedTuple):
    constants: tuple[Any, ...]
    steps: tuple[Step, ...]
    results: tuple[int, ...]


class Player(NamedTuple):
    tapes: dict[
        bytes, Tape
    ]  # by the settings, and the arguments' numbers, dtypes, devices, layouts and formats
    settings: tuple[Callable[[], int], ...]
    lock: Any  # its `__enter__` and `__exit__`
    format_of: int  # the address of a C++ function


class Varying(NamedTuple):
    """A number that a tape computes anew in each call."""

    value: Any
    number: int


class Recorder:
    """Makes calls, and notes them. Each tensor that it is given must be an argument or come from it."""

    def __init__(self, args: Sequence[Any]) -> None:
        # A tensor that is given twice needs two names, since the next call may give two.
        self.args = [
            reinterpret_tensor(x, x.shape, x.stride(), 0)
            if any(x is y for y in args[:at]) and torch.is_tensor(x)
            else x
            for at, x in enumerate(args)
        ]
        self._numbers = {id(x): at for at, x in enumerate(self.args) if torch.is_tensor(x)}
        self._constants: list[Any] = []
        self._steps: list[
            tuple[Callable[..., Any], tuple[int, ...], Any]
        ] = []  # with the result, which keeps its id
        self._views: dict[
            int, tuple[torch.Tensor, int]
        ] = {}  # the base and the offset of each that is not noted yet
        self._kept: list[torch.Tensor] = []

    def _number(self, value: Any) -> int:
        if type(value) is Varying:
            return value.number
        if not torch.is_tensor(value):
            self._constants.append(value)
            return -len(self._constants)
        if id(value) not in self._numbers:
            base, offset = self._views[id(value)]
            self._note(reinterpret_tensor, (base, tuple(value.shape), value.stride(), offset), value)
        return self._numbers[id(value)]

    def _note(self, function: Callable[..., Any], args: Sequence[Any], result: Any) -> int:
        self._steps.append((function, tuple(map(self._number, args)), result))
        number = len(self.args) + len(self._steps) - 1
        if torch.is_tensor(result):
            self._numbers[id(result)] = number
        return number

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        result = function(*(x.value if type(x) is Varying else x for x in args))
        self._note(function, args, result)
        return result

    def vary(self, function: Callable[..., Any], positions: range) -> Varying:
        """The function of some arguments that are numbers."""
        value = function(*map(self.args.__getitem__, positions))
        return Varying(value, self._note(function, [Varying(None, at) for at in positions], None))

    def convert(self, kind: type, number: Varying) -> Varying:
        if type(number.value) is kind:
            return number
        return Varying(kind(number.value), self._note(kind, [number], None))

    def view(
        self, x: torch.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int = 0
    ) -> torch.Tensor:
        """`offset` counts from the tensor's first element. A view that no call takes costs a tape nothing."""
        if (x.shape, x.stride(), 0) == (tuple(shape), tuple(strides), offset):
            return x
        view = reinterpret_tensor(x, tuple(shape), tuple(strides), offset)
        base, start = self._views.get(id(x), (x, 0))
        self._views[id(view)] = base, start + offset
        self._kept.append(view)
        return view

    def tape(self, results: Sequence[torch.Tensor]) -> Tape:
        returned, first = tuple(map(self._number, results)), len(self.args)
        ends = {first + at: at for at in range(len(self._steps))}
        ends.update((n, at) for at, (_, numbers, _) in enumerate(self._steps) for n in numbers if n >= first)
        dying: list[list[int]] = [[] for _ in self._steps]
        for number in ends.keys() - set(returned):
            dying[ends[number]].append(number)
        steps = (
            Step(function, numbers, tuple(dead))
            for (function, numbers, _), dead in zip(self._steps, dying, strict=True)
        )
        return Tape(tuple(self._constants), tuple(steps), returned)
