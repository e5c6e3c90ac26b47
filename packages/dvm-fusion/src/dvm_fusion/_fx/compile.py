"""Compiling one ATen graph for the CPU."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import fx

from .._host.program import HostTarget, Program
from .dropout import split_dropout
from .partition import Group, lower_group, partition
from .support import Support
from .wrapper import FusedCall, write_wrapper

log = logging.getLogger("dvm_fusion")


@dataclass(frozen=True)
class CompiledGraph:
    run: Callable[[list[Any]], Any]
    programs: list[tuple[Group, Program]]
    support: Support


def compile_graph(module: fx.GraphModule) -> CompiledGraph:
    split_dropout(module.graph)
    support = Support(module.graph, HostTarget(), owns_wrapper=True)
    for node, reason in support.reasons.items():
        log.debug("%s runs in ATen: %s", node.target, reason)
    programs = []
    items: list[fx.Node | FusedCall] = []
    for item in partition(module.graph, support):
        if isinstance(item, Group):
            lowered = lower_group(item, support)
            program = Program(lowered.graph)
            programs.append((item, program))
            items.append(FusedCall(program.run, lowered.inputs, lowered.graph.symbols, list(item.outputs)))
        else:
            items.append(item)
    return CompiledGraph(write_wrapper(module, support, items).function(), programs, support)
