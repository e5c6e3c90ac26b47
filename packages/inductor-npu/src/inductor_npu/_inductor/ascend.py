"""Graphs with `npu` tensors.

DVM takes whole-tensor ops, which do not survive Inductor's lowering. So the groups are formed on the
FX graph, and all else is an ATen call: Inductor orders the calls and frees their memory.
"""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._inductor import config, utils
from torch._inductor.codegen import common
from torch._inductor.codegen.cpu_device_op_overrides import CpuDeviceOpOverrides
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.scheduler import BaseScheduling
from torch.utils._pytree import tree_leaves


def touches_npu(node: fx.Node) -> bool:
    values = tree_leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])
    return any(isinstance(value, torch.Tensor) and value.device.type == "npu" for value in values)


class _CallsOnly(BaseScheduling):
    def group_fn(self, sizes: Any) -> Any:
        raise NotImplementedError("inductor_npu generates no loops for npu tensors")

    def can_fuse_horizontal(self, node1: Any, node2: Any) -> bool:
        return False

    can_fuse_vertical = can_fuse_horizontal

    def flush(self) -> None:
        """There is nothing to write out."""


@contextlib.contextmanager
def taking_over_npu(graph: fx.Graph) -> Iterator[None]:
    """Inductor has one slot for each device. torch_npu's backends get theirs back after each graph."""
    if not any(map(touches_npu, graph.nodes)):
        yield
        return
    common.get_device_op_overrides("cpu")  # fills the table that is saved below
    gpu_types = list(utils.GPU_TYPES)
    with (
        mock.patch.dict(common.device_codegens, npu=common.DeviceCodegen(_CallsOnly, PythonWrapperCodegen)),
        mock.patch.dict(common.device_op_overrides_dict, npu=CpuDeviceOpOverrides()),
        config.patch(always_keep_tensor_constants=True),  # a small one would become a loop
    ):
        utils.GPU_TYPES[:] = [name for name in gpu_types if name != "npu"]  # a GPU needs Triton
        try:
            yield
        finally:
            utils.GPU_TYPES[:] = gpu_types
