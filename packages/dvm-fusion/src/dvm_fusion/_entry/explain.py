"""A report of what the compiler makes of a function."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from .._ir.plan import Plan
from .._options import Options
from .._torch import compiling_backward_at_once, recording_frames
from .backend import compile_with
from .eager.caches import Caches
from .eager.dispatch_mode import users_line
from .eager.fuse import Fusion, fusion_of
from .eager.recorder import Recorder, Report
from .eager.recording import record


@dataclass(frozen=True)
class KernelReport:
    name: str  # as torch.profiler shows it
    phase: str  # forward or backward, and eager under `fuse`
    ops: tuple[str, ...]
    sources: tuple[str, ...]  # "file:line"
    bytes_moved: int
    bytes_unfused: int  # what its ops would read and write one by one
    quantization: str = ""  # the format that a matmul or a convolution reads, or why it reads none


@dataclass(frozen=True)
class FallbackReport:
    op: str
    phase: str
    reason: str
    source: str


@dataclass(frozen=True)
class BreakReport:
    """A place where Dynamo's graph ends and Python takes over, or where `fuse` has to run its trace."""

    reason: str
    source: str
    skips_function: bool  # the whole function runs uncompiled, although what it calls may not


class _Flush(BreakReport):
    """One of `fuse`'s."""


@dataclass(frozen=True)
class Explanation:
    """Print it for a summary."""

    kernels: tuple[KernelReport, ...]
    fallbacks: tuple[FallbackReport, ...]
    fused_ops: int  # views are not counted
    breaks: tuple[BreakReport, ...]

    @property
    def bytes_saved(self) -> int:
        return sum(kernel.bytes_unfused - kernel.bytes_moved for kernel in self.kernels)

    def __str__(self) -> str:
        skipped = sum(each.skips_function for each in self.breaks)
        lines = [
            f"{self.fused_ops} ops fused into {len(self.kernels)} kernels, "
            f"{len(self.fallbacks)} left to ATen; {_amount(self.bytes_saved)} of memory traffic saved"
        ]
        if self.breaks and not isinstance(self.breaks[0], _Flush):
            lines.append(
                f"Not counted is what ran outside the graphs. Graph breaks: {len(self.breaks) - skipped}. "
                f"Functions that Dynamo skipped: {skipped}."
            )
        for each, times in Counter(self.breaks).items():
            kind = (
                "flush"
                if isinstance(each, _Flush)
                else "skipped function"
                if each.skips_function
                else "graph break"
            )
            lines.append(f"{times:4}x {kind}: {each.reason}")
            lines += [f"        {each.source}"] * bool(each.source)
        for kernel, times in Counter(self.kernels).items():
            traffic = f"{_amount(kernel.bytes_moved)} instead of {_amount(kernel.bytes_unfused)}"
            lines.append(f"{times:4}x {kernel.name} ({kernel.phase}, {len(kernel.ops)} ops): {traffic}")
            lines += [f"        {text}" for text in (kernel.quantization, *kernel.sources) if text]
        for fallback, times in Counter(self.fallbacks).items():
            lines.append(f"{times:4}x ATen {fallback.op} ({fallback.phase}): {fallback.reason}")
            lines += [f"        {fallback.source}"] * bool(fallback.source)
        return "\n".join(lines)


def _amount(count: int) -> str:
    unit = max((power for power in range(4) if abs(count) >= 1000**power), default=0)
    return f"{count / 1000**unit:.3g} {('B', 'kB', 'MB', 'GB')[unit]}"


def _break(message: str, file: str | None, line: int | None, *, skips_function: bool = False) -> BreakReport:
    """Dynamo's message has a headline, an explanation and then hints."""
    headline, *rest = map(str.strip, message.splitlines() or [""])
    reason = next(
        (text.removeprefix("Explanation: ") for text in rest if text.startswith("Explanation: ")), headline
    )
    is_users = file and "_dynamo" not in file  # Dynamo wraps torch's own modules in a function of its own
    return BreakReport(
        "it branches on a tensor's value" if headline.startswith("generic_jump") else reason,
        f"{file}:{line}" if is_users else "",
        skips_function,
    )


def _breaks_without_graph(frames: list[Any]) -> Iterator[BreakReport]:
    """The backend never hears of a frame that is skipped, or that breaks before its first op."""
    for frame in frames:
        if frame.fail_reason:
            place = (
                frame.fail_user_frame_filename or frame.co_filename,
                frame.fail_user_frame_lineno or frame.co_firstlineno,
            )
            yield _break(frame.fail_reason, *place, skips_function=True)
        elif not frame.graph_op_count:
            yield from (
                _break(text, frame.co_filename, frame.co_firstlineno) for text in frame.restart_reasons or ()
            )


def _explanation(plans: list[tuple[str, Plan]], breaks: Iterable[BreakReport]) -> Explanation:
    kernels = (
        KernelReport(origin.name, phase, *origin[1:]) for phase, plan in plans for origin in plan.kernels()
    )
    fallbacks = (
        FallbackReport(origin.ops[0], phase, reason, "".join(origin.sources))
        for phase, plan in plans
        for origin, reason in plan.fallbacks()
    )
    fused_ops = sum(len(plan.fused_ops) for _, plan in plans)
    return Explanation(tuple(kernels), tuple(fallbacks), fused_ops, tuple(breaks))


class _EagerReport(Report):
    wants_lines = True

    def __init__(self) -> None:
        self.plans: list[tuple[str, Plan]] = []
        self.flushes: list[BreakReport] = []
        self.at_once: list[FallbackReport] = []

    def planned(self, plan: Plan) -> None:
        self.plans.append(("eager", plan))

    def flushed(self, reason: str) -> None:
        self.flushes.append(_Flush(reason, users_line(), False))

    def ran_at_once(self, op: str, reason: str) -> None:
        self.at_once.append(FallbackReport(op, "eager", reason, users_line()))


def _explain_fused(fn: Callable[..., Any], fusion: Fusion, args: Any, kwargs: Any) -> Explanation:
    report = _EagerReport()
    record(Recorder(Caches(Options.read(fusion.given), report.planned), report), fn, args, kwargs)
    whole = _explanation(report.plans, report.flushes)
    return replace(whole, fallbacks=(*whole.fallbacks, *report.at_once))


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Compile `fn` for these arguments, call it once, and report on its graphs, backward included.

    A function, a module or a method from `fuse` is recorded instead, and the report is on its traces.
    """
    if fusion := fusion_of(fn):
        return _explain_fused(fn, fusion, args, kwargs)
    plans: list[tuple[str, Plan]] = []
    breaks: list[BreakReport] = []

    def backend(module: fx.GraphModule, inputs: Any) -> Any:
        end: Any = module.compile_subgraph_reason
        if end.graph_break:
            breaks.extend(_break(end.reason, frame.filename, frame.lineno) for frame in end.user_stack[-1:])
        return compile_with(module, inputs, lambda phase, plan: plans.append((phase, plan)))

    with compiling_backward_at_once(), recording_frames() as frames:
        settings: dict[str, Any] = {"dynamic": False, "isolate_recompiles": True}
        torch.compile(fn, backend=backend, **settings)(*args, **kwargs)
    return _explanation(plans, (*breaks, *_breaks_without_graph(frames)))
