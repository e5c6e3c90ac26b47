"""Comparing one call of a group."""

import functools
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .._fx.partition import Group, LoweredGroup, label
from .._fx.support import source_line
from .._programs import kernel_name
from .judge import copies, first_difference, outcome
from .reproducer import write_test
from .unfused import unfused_source

SWITCH = "DVM_FUSION_CHECK"


class AccuracyError(RuntimeError):
    """A kernel's result differs from its reference's."""


def is_checking() -> bool:
    return bool(os.environ.get(SWITCH))


@functools.lru_cache(maxsize=1024)
def _defined(source: str) -> Callable[..., Any]:
    namespace: dict[str, Any] = {"torch": torch, "math": math}
    exec(source, namespace)
    function: Callable[..., Any] = namespace["unfused"]
    return function


class Checker(NamedTuple):
    """All its fields are text, so that it can travel through Inductor's cache."""

    backend: str
    name: str
    lines: str  # the user's
    unfused: str

    @staticmethod
    def of(backend: str, group: Group, lowered: LoweredGroup) -> "Checker":
        lines = ", ".join(dict.fromkeys(filter(None, map(source_line, group.nodes)))) or "no line of yours"
        name = kernel_name(backend, map(label, group.nodes))
        return Checker(backend, name, lines, unfused_source(group, lowered))

    def check(self, got: Sequence[torch.Tensor], args: Sequence[Any]) -> None:
        with torch.no_grad(), torch.autocast(got[0].device.type, enabled=False):
            problem = first_difference(got, _defined(self.unfused), args)
        if problem is None:
            return
        try:
            folder = Path(os.environ.get(SWITCH, "")).expanduser().absolute()
            sequel = f"To repeat it, run {write_test(folder, self.name, self.backend, self.unfused, args)}"
        except OSError as error:
            sequel = f"No test could be written to {SWITCH}'s folder: {error}"
        raise AccuracyError(f"{self.name} (from {self.lines}): {problem}. {sequel}")

    def around(self, run: Callable[..., Any]) -> Callable[..., Any]:
        def checked(*args: Any) -> Any:
            before, got = copies(args), outcome(run, args)
            if got:
                self.check(got, before)
            return got[: len(got) - sum(isinstance(arg, torch.Tensor) for arg in args)]

        return checked
