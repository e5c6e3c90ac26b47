"""Which calls to check: by step, op, module and chance."""

import random
import re
import sys
from collections.abc import Callable, Container, Iterable
from fnmatch import fnmatchcase
from functools import lru_cache
from numbers import Integral

from .._errors import InputError

Steps = int | str | Container[int] | None
Patterns = str | Iterable[str] | None


def op_matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether a pattern names `aten.mm.default`: as `mm`, `aten.mm`, `aten::mm`, in full or by a glob."""
    namespace, bare, overload = name.split(".")
    spellings = (bare, f"{bare}.{overload}", f"{namespace}.{bare}", name)
    return any(
        fnmatchcase(spelling, pattern.removeprefix("torch.ops.").replace("::", "."))
        for pattern in patterns
        for spelling in spellings
    )


def op_name(op: object) -> str:
    """`namespace.name`, perhaps with an overload, for a `torch.ops` entry, a custom op or such a name."""
    name = str(getattr(op, "_opoverload", op)).removeprefix("torch.ops.").replace("::", ".")
    if not re.fullmatch(r"[^\W\d]\w*\.\w+(\.\w+)?", name):
        raise InputError(f"{op!r} is not an op: pass torch.ops.mylib.my_op or 'mylib::my_op'")
    return name


def op_patterns(patterns: Patterns) -> tuple[str, ...]:
    return _split(patterns, op_name)


def _refuse_module(module: object) -> str:
    raise InputError(f"modules takes paths such as 'h.0.attn', not a {type(module).__name__}")


def _split(patterns: Patterns, name_of: Callable[[object], str]) -> tuple[str, ...]:
    if patterns is None:
        return ()
    # Ops and nn.Sequential can be iterated too.
    is_one = isinstance(patterns, str) or callable(patterns) or not isinstance(patterns, Iterable)
    items: Iterable[object] = [patterns] if is_one else patterns
    texts = [item if isinstance(item, str) else name_of(item) for item in items]
    return tuple(part.strip() for text in texts for part in text.split(",") if part.strip())


def _parse_steps(text: str) -> list[range]:
    ranges = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d+)\s*(-\s*(\d*))?\s*", part)
        if not match or (match[3] and int(match[3]) < int(match[1])):
            raise InputError(f"steps: cannot read {part.strip()!r}; write steps as in '0,10-12,100-'")
        first = int(match[1])
        last = first if not match[2] else int(match[3] or sys.maxsize)
        ranges.append(range(first, last + 1))
    return ranges


class Selection:
    def __init__(
        self,
        steps: Steps = None,
        ops: Patterns = None,
        skip_ops: Patterns = None,
        modules: Patterns = None,
        sample: float = 1.0,
    ) -> None:
        if not isinstance(sample, int | float) or not 0 < sample <= 1:
            raise InputError(f"sample must be above 0 and at most 1, not {sample!r}")
        self._steps: list[Container[int]] = []
        if isinstance(steps, int | str):
            self._steps += _parse_steps(str(steps))
        elif isinstance(steps, Container):
            for step in steps if isinstance(steps, list | tuple | set | frozenset) else ():
                if not isinstance(step, Integral) or int(step) < 0:
                    raise InputError(f"steps are whole numbers from 0, and {step!r} is not one")
            self._steps.append(steps)
        elif steps is not None:
            raise InputError(f"steps must be a number, a list, a range or text such as '0-2', not {steps!r}")
        self._ops, self._skip_ops = op_patterns(ops), op_patterns(skip_ops)
        self._modules = _split(modules, _refuse_module)
        self._sample = sample
        # Private and seeded: the user's random state is untouched, and two runs sample alike.
        self._chance = random.Random(0)
        self.has_op = lru_cache(maxsize=None)(self._has_op)
        self.has_module = lru_cache(maxsize=8192)(self._has_module)

    def has_step(self, step: int) -> bool:
        return not self._steps or any(step in steps for steps in self._steps)

    def is_sampled(self) -> bool:
        return self._sample == 1 or self._chance.random() < self._sample

    def _has_op(self, name: str) -> bool:
        return (not self._ops or op_matches(name, self._ops)) and not op_matches(name, self._skip_ops)

    def _has_module(self, path: str) -> bool:
        """A pattern matches any run of whole components, so it takes in the module's children too."""
        return not self._modules or any(fnmatchcase(f".{path}.", f"*.{part}.*") for part in self._modules)
