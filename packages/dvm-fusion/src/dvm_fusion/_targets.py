"""Choosing by device who runs a group."""

from typing import Protocol

import torch

from ._ascend import runtime
from ._ascend.chips import AscendTarget
from ._ascend.program import AscendProgram
from ._host.program import HostTarget, Program
from ._ir.tensor import Graph, Node, Unsupported
from ._programs import AnyProgram


class Target(Protocol):
    def check(self, node: Node) -> None:
        """Raise `Unsupported` if the target cannot run this node."""


def target_for(device: torch.device) -> Target:
    if device.type == "cpu":
        return HostTarget()
    if device.type == "npu":
        return AscendTarget(runtime.current_chip())
    raise Unsupported(f"a tensor on {device.type}")


def make_program(graph: Graph) -> AnyProgram:
    return Program(graph) if graph.device == "cpu" else AscendProgram(graph)
