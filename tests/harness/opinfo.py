"""PyTorch's own operator samples, as functions of flat lists of tensors."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    # Importing the database otherwise freezes torch.backends' flags for the whole process.
    frozen = torch.backends.disable_global_flags
    torch.backends.disable_global_flags = lambda: None
    from torch.testing._internal.common_methods_invocations import op_db

    torch.backends.disable_global_flags = frozen

OPS = {op.full_name: op for op in op_db}


class Sample(NamedTuple):
    fn: Callable
    tensors: list
    text: str


def _flat(op, sample):
    leaves, spec = tree_flatten(((sample.input, *sample.args), sample.kwargs))
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def fn(*tensors):
        filled = list(leaves)
        for place, tensor in zip(places, tensors, strict=True):
            filled[place] = tensor
        args, kwargs = tree_unflatten(filled, spec)
        return op.op(*args, **kwargs)

    return Sample(fn, [leaves[place] for place in places], sample.summary())


def samples(name, dtype, *, limit, requires_grad=False):
    """Up to `limit` of an op's samples, evenly spread, every other one with non-contiguous tensors."""
    op = OPS[name]
    if dtype not in (op.supported_backward_dtypes if requires_grad else op.supported_dtypes)("cpu"):
        return []
    torch.manual_seed(0)
    found = list(op.sample_inputs("cpu", dtype, requires_grad=requires_grad))
    chosen = found[:: -(-len(found) // limit) or 1]
    return [_flat(op, sample.noncontiguous() if n % 2 else sample) for n, sample in enumerate(chosen)]
