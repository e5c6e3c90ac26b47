import torch
import torch_npu
from torch.utils._pytree import tree_map_only

from tests.harness.ascend import cann
from tests.harness.compilers import assert_same_values, copied, in_float64, significant_strides, tensors_in

# For a script in another process.
PRELUDE = """
import sys, torch, torch_npu
from tests.ascend.support import start_device
start_device()
x = torch.randn(4, 6).npu()

def fn(x):
    return (x * 2).softmax(-1)
"""


def start_device():
    if cann.is_simulated():
        from tests.harness.ascend import eager, graphs, kernels

        eager.install()
        graphs.install()
        kernels.install()
    torch_npu.npu.set_device(0)


def on_npu(values):
    def move(tensor):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="npu").copy_(
            tensor
        )

    return tree_map_only(torch.Tensor, move, values)


def assert_like_cpu(compiled, fn, args, *, strides=True):
    """Results and the arguments afterwards, against eager on the CPU."""
    ours, eager, wide = on_npu(args), copied(args), in_float64(args)
    got, want, exact = (
        tensors_in(compiled(*ours), ours),
        tensors_in(fn(*eager), eager),
        tensors_in(fn(*wide), wide),
    )
    for result, expected, truth in zip(got, want, exact, strict=True):
        assert result.device.type == "npu"
        assert not strides or significant_strides(result) == significant_strides(expected)
        assert_same_values(result.cpu(), expected, truth.detach)
