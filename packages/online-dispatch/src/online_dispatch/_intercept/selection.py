"""Which calls to check: by step, op, module and chance."""

import difflib
import random
import re
import sys
from collections.abc import Callable, Collection, Container, Iterable
from fnmatch import fnmatchcase
from functools import lru_cache
from numbers import Integral

from .._errors import InputError
from .._ops.names import any_selects, nearest_names, op_name, selects

Steps = int | str | Container[int] | None
Patterns = str | Iterable[str] | None
_STEPS_PASSED_ON = 100_000


def _name_of_op_or_function(op: object) -> str:
    # `torch.mm`, `F.linear` or `nn.LayerNorm`.
    module, name = getattr(op, "__module__", None) or "", getattr(op, "__name__", "")
    if (
        module.partition(".")[0] == "torch"
        and not module.startswith(("torch._ops", "torch._library"))
        and name
    ):
        return f"torch.{name}"
    return op_name(op)


def op_patterns(patterns: Patterns) -> tuple[str, ...]:
    return _split(patterns, _name_of_op_or_function)


def _unmatched(option: str, nearest: dict[str, list[str]]) -> list[str]:
    if not nearest:
        return []
    names = [
        f"{name!r}" + (f" (nearest: {', '.join(near)})" if near else "") for name, near in nearest.items()
    ]
    return [f"in {option}, no call matched {', '.join(names)}."]


def unmatched_ops(option: str, patterns: Iterable[str], seen: Collection[str]) -> list[str]:
    """A note on the names that selected none of these ops, if there are any."""
    seen = [op for op in seen if op.count(".") == 2]
    unused = [pattern for pattern in patterns if not any(selects(pattern, op) for op in seen)]
    return _unmatched(option, {pattern: nearest_names(pattern, seen) for pattern in unused})


def _is_in_module(path: str, pattern: str) -> bool:
    """A pattern matches any run of whole components, so it takes in the module's children too."""
    return fnmatchcase(f".{path}.", f"*.{pattern}.*")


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
        self.blacklist: tuple[str, ...] = ()
        self._modules = _split(modules, _refuse_module)
        self._modules_seen: set[str] = set()
        self._sample = sample
        # Private and seeded: the user's random state is untouched, and two runs sample alike.
        self._chance = random.Random(0)
        self.has_op = lru_cache(maxsize=None)(self._has_op)
        self.has_module = lru_cache(maxsize=8192)(self._has_module)

    def has_step(self, step: int) -> bool:
        return not self._steps or any(step in steps for steps in self._steps)

    def is_sampled(self) -> bool:
        return self._sample == 1 or self._chance.random() < self._sample

    @property
    def is_thinned(self) -> bool:
        """Whether only some of a module's calls are checked."""
        return bool(self._ops) or self._sample < 1

    def _has_op(self, name: str) -> bool:
        is_left_out = any_selects((*self._skip_ops, *self.blacklist), name)
        return (not self._ops or any_selects(self._ops, name)) and not is_left_out

    def _has_module(self, path: str) -> bool:
        if self._modules:
            self._modules_seen.add(path)
        return not self._modules or any(_is_in_module(path, pattern) for pattern in self._modules)

    def unmatched(self, ops_seen: Collection[str]) -> list[str]:
        """Notes on the names that selected nothing."""
        lists = {"ops": self._ops, "skip_ops": self._skip_ops, "aten_ops_blacklist": self.blacklist}
        notes = [note for option, names in lists.items() for note in unmatched_ops(option, names, ops_seen)]
        paths = [path.split(".") for path in self._modules_seen]
        nearest = {}
        for pattern in self._modules:
            if not any(_is_in_module(path, pattern) for path in self._modules_seen):
                length = pattern.count(".") + 1
                runs = {".".join(parts[i : i + length]) for parts in paths for i in range(len(parts))}
                nearest[pattern] = difflib.get_close_matches(pattern, sorted(runs))
        return notes + _unmatched("modules", nearest)

    def as_options(self) -> dict[str, object]:
        """As JSON values, for another process."""
        spans = []
        for steps in self._steps:
            if isinstance(steps, range) and steps.step == 1:
                spans += [f"{max(steps.start, 0)}-{steps.stop - 1}"] * (steps.stop > max(steps.start, 0))
            else:
                listed = (
                    steps if isinstance(steps, list | tuple | set | frozenset) else range(_STEPS_PASSED_ON)
                )
                spans += [str(int(step)) for step in listed if step in steps]
        names = {"ops": self._ops, "skip_ops": self._skip_ops, "modules": self._modules}
        return {"steps": (",".join(spans) or []) if self._steps else None, "sample": self._sample, **names}
