"""torch_npu's own C++ kernels, over CANN operators that compute nothing.

Which ops are dispatched, and their results' shapes and dtypes, are then torch_npu's. `Values` fills those
results in.
"""

import contextlib
import itertools

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from . import cann, eager


@contextlib.contextmanager
def real_kernels():
    eager.uninstall()
    eager.compute_on_host(torch.ops.aten.copy_.default)  # Or no value could be read.
    cann.stub_operators(True)
    try:
        yield
    finally:
        torch.npu.synchronize()  # an op that is still in torch_npu's queue would find its stub gone
        cann.stub_operators(False)
        eager.uninstall()
        eager.install()


def _widened(tensor):
    copy = eager.on_host(tensor).detach().clone()
    return copy.float() if copy.is_floating_point() else copy


class Values(TorchDispatchMode):
    """Computes each call in float32 on the host, and writes that into what the real kernel returned.

    `kernels` maps an op's bare name to `kernel(real results, *args, **kwargs)`; other ops run on the CPU.
    A result that the kernel leaves out, or gives as None, is filled with random bytes.
    """

    def __init__(self, kernels):
        super().__init__()
        self.kernels = kernels

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = op.overloadpacket.__name__
        if op.is_view or name.startswith(
            ("empty", "new_empty", "copy_", "_unsafe_view", "set_", "_record", "get_npu")
        ):
            return op(*args, **kwargs)
        host_args, host_kwargs = tree_map_only(torch.Tensor, _widened, (args, kwargs))
        real = op(*args, **kwargs)
        if not any(getattr(leaf, "is_npu", False) for leaf in tree_leaves((args, real))):
            return real
        host_kwargs = tree_map_only(torch.device, lambda _: torch.device("cpu"), host_kwargs)
        if name in self.kernels:
            values = self.kernels[name](real, *host_args, **host_kwargs)
        else:
            values = op(*host_args, **host_kwargs)
        for tensor, value in zip(
            tree_leaves((args, kwargs)), tree_leaves((host_args, host_kwargs)), strict=True
        ):
            if torch.is_tensor(tensor) and not torch.equal(_widened(tensor), value):
                eager.on_host(tensor).copy_(value)
        # A result may be an input, or the same tensor as an earlier result.
        filled = {x.data_ptr() for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)}
        for tensor, value in itertools.zip_longest(tree_leaves(real), tree_leaves(values)):
            if not torch.is_tensor(tensor) or not tensor.numel():
                continue
            if value is not None and (tensor.data_ptr() not in filled or value is tree_leaves(values)[0]):
                eager.on_host(tensor).copy_(value.reshape(tensor.shape))
            elif tensor.is_npu and tensor.data_ptr() not in filled:
                eager.on_host(tensor).view(-1).view(torch.uint8).random_()
            filled.add(tensor.data_ptr())
        return real
