"""Compiling one ATen graph."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import fx

from .._checking.checker import Checker, is_checking
from .._programs import AnyProgram
from .._targets import make_program
from .dropout import split_dropout
from .partition import Group, lower_group, partition
from .support import Support
from .wrapper import FusedCall, write_wrapper

log = logging.getLogger("dvm_fusion")


@dataclass(frozen=True)
class CompiledGraph:
    run: Callable[[list[Any]], Any]
    programs: list[tuple[Group, AnyProgram]]
    support: Support


def compile_graph(module: fx.GraphModule) -> CompiledGraph:
    split_dropout(module.graph)
    support = Support(module.graph, owns_wrapper=True)
    for node, reason in support.reasons.items():
        log.debug("%s runs in ATen: %s", node.target, reason)
    programs = []
    items: list[fx.Node | FusedCall] = []
    for item in partition(module.graph, support):
        if isinstance(item, Group):
            lowered = lower_group(item, support)
            program = make_program(lowered.graph)
            programs.append((item, program))
            run = Checker.of("dvm", item, lowered).around(program.run) if is_checking() else program.run
            items.append(FusedCall(run, lowered.inputs, lowered.graph.symbols, list(item.outputs)))
        else:
            items.append(item)
    return CompiledGraph(write_wrapper(module, support, items).function(), programs, support)
