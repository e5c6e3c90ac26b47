"""A report of what the compiler makes of a function."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from ._backend import compile_with
from ._fx.compile import CompiledGraph
from ._fx.partition import label
from ._fx.support import Role, source_line
from ._torch import OpOverload, compiling_backward_at_once, hint, tree_leaves

_UNKNOWN_SIZE = 1  # for a size that depends on the data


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


def op_name(node: fx.Node) -> str:
    return str(
        node.target if isinstance(node.target, OpOverload) else getattr(node.target, "__name__", node.target)
    )


def _bytes_touched(node: fx.Node) -> int:
    def stored_elements(tensor: torch.Tensor) -> int:
        sizes = (
            hint(n) for n, stride in zip(tensor.shape, tensor.stride(), strict=True) if hint(stride) != 0
        )
        return math.prod(_UNKNOWN_SIZE if size is None else size for size in sizes)

    values = tree_leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])
    return sum(stored_elements(v) * v.element_size() for v in values if isinstance(v, torch.Tensor))


def _kernel_reports(phase: str, compiled: CompiledGraph) -> Iterator[KernelReport]:
    symbols = {}
    for symbol, (node, method, dim) in compiled.support.symbols.bindings.items():
        value = hint(getattr(node.meta["val"], method)(dim) if method else node.meta["val"])
        symbols[symbol] = _UNKNOWN_SIZE if value is None else value
    for group, program in compiled.programs:
        origins, counted = program.graph.origins, set()
        for name, computed, moved in program.facts(symbols):
            numbers = sorted({origins[node] for node in computed if node in origins})
            nodes = [node for number in numbers if label(node := group.nodes[number])]
            unfused = sum(_bytes_touched(node) for node in nodes if node not in counted) if nodes else moved
            counted.update(nodes)
            ops = tuple(str(node.target) for node in nodes)
            sources = tuple(dict.fromkeys(filter(None, map(source_line, nodes))))
            yield KernelReport(name, phase, ops, sources, moved, unfused)


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Compile `fn` for these arguments, call it once, and report on its graphs, backward included."""
    graphs: list[tuple[str, CompiledGraph]] = []

    def backend(module: fx.GraphModule, inputs: Any) -> Any:
        return compile_with(module, inputs, lambda phase, compiled: graphs.append((phase, compiled)))

    with compiling_backward_at_once():
        settings: dict[str, Any] = {"dynamic": False, "isolate_recompiles": True}
        torch.compile(fn, backend=backend, **settings)(*args, **kwargs)
    fallbacks = (
        FallbackReport(op_name(node), phase, reason, source_line(node))
        for phase, compiled in graphs
        for node, reason in compiled.support.reasons.items()
    )
    roles = (item for _, compiled in graphs for item in compiled.support.roles.items())
    return Explanation(
        tuple(report for graph in graphs for report in _kernel_reports(*graph)),
        tuple(fallbacks),
        sum(role is Role.FUSED and bool(label(node)) for node, role in roles),
    )
