"""A report of what the compiler makes of a function."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from .._ir.plan import Plan
from .._torch import compiling_backward_at_once
from .backend import compile_with


@dataclass(frozen=True)
class KernelReport:
    name: str  # as torch.profiler shows it
    phase: str  # forward or backward
    ops: tuple[str, ...]
    sources: tuple[str, ...]  # "file:line"
    bytes_moved: int
    bytes_unfused: int  # what its ops would read and write one by one


@dataclass(frozen=True)
class FallbackReport:
    op: str
    phase: str
    reason: str
    source: str


@dataclass(frozen=True)
class Explanation:
    """Print it for a summary."""

    kernels: tuple[KernelReport, ...]
    fallbacks: tuple[FallbackReport, ...]
    fused_ops: int  # views are not counted

    @property
    def bytes_saved(self) -> int:
        return sum(kernel.bytes_unfused - kernel.bytes_moved for kernel in self.kernels)

    def __str__(self) -> str:
        lines = [
            f"{self.fused_ops} ops fused into {len(self.kernels)} kernels, "
            f"{len(self.fallbacks)} left to ATen; {_amount(self.bytes_saved)} of memory traffic saved"
        ]
        for kernel, times in Counter(self.kernels).items():
            traffic = f"{_amount(kernel.bytes_moved)} instead of {_amount(kernel.bytes_unfused)}"
            lines.append(f"{times:4}x {kernel.name} ({kernel.phase}, {len(kernel.ops)} ops): {traffic}")
            lines += [f"        {source}" for source in kernel.sources]
        for fallback, times in Counter(self.fallbacks).items():
            lines.append(f"{times:4}x ATen {fallback.op} ({fallback.phase}): {fallback.reason}")
            lines += [f"        {fallback.source}"] * bool(fallback.source)
        return "\n".join(lines)


def _amount(count: int) -> str:
    unit = max((power for power in range(4) if abs(count) >= 1000**power), default=0)
    return f"{count / 1000**unit:.3g} {('B', 'kB', 'MB', 'GB')[unit]}"


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Compile `fn` for these arguments, call it once, and report on its graphs, backward included."""
    plans: list[tuple[str, Plan]] = []

    def backend(module: fx.GraphModule, inputs: Any) -> Any:
        return compile_with(module, inputs, lambda phase, plan: plans.append((phase, plan)))

    with compiling_backward_at_once():
        settings: dict[str, Any] = {"dynamic": False, "isolate_recompiles": True}
        torch.compile(fn, backend=backend, **settings)(*args, **kwargs)
    kernels = (
        KernelReport(name, phase, ops, sources, moved, unfused)
        for phase, plan in plans
        for name, ops, sources, moved, unfused in plan.kernels()
    )
    fallbacks = (
        FallbackReport(origin.ops[0], phase, reason, "".join(origin.sources))
        for phase, plan in plans
        for origin, reason in plan.fallbacks()
    )
    return Explanation(tuple(kernels), tuple(fallbacks), sum(len(plan.fused_ops) for _, plan in plans))
