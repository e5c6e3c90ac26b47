"""Finding the functions whose strides torch's tracing mispredicts, and the backends fail to correct."""

import contextlib
import random
import warnings

import pytest
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode

from dvm_fusion._entry.tracing.operators import operators_as_in_eager
from dvm_fusion._entry.tracing.strides import with_eager_strides
from tests.harness import opinfo
from tests.harness.compilers import significant_strides, tensors_in

LAYOUTS = ("dense", "permuted", "permuted with gaps", "channels last", "expanded", "with gaps")


def laid_out(x, how, rng):
    if x.layout != torch.strided or not x.dim():
        return x
    order = list(range(x.dim()))
    if "permuted" in how:
        order = order[::-1] if rng.random() < 0.5 else rng.sample(order, x.dim())
    if how == "channels last" and x.dim() > 2:
        order = [0, *order[2:], 1]
    if how == "expanded":
        return x[:1].expand(x.shape)
    stored = x.permute(order).contiguous()
    stored = torch.stack([stored, stored], -1)[..., 0] if "gaps" in how else stored
    return stored.permute([order.index(dim) for dim in range(x.dim())])


class Correcting(TorchFunctionMode):
    """Treats each call as the backends treat a node of Dynamo's graph."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        return with_eager_strides(function.__name__, function, *args, **(kwargs or {}))


@pytest.mark.slow
def test_torchs_own_samples_get_eagers_strides():
    wrong, checked, rng = set(), 0, random.Random(0)
    warnings.simplefilter("ignore")
    for name in opinfo.OPS:
        for sample in (
            () if name.startswith(("jiterator", "sparse")) else opinfo.samples(name, torch.float32, limit=6)
        ):
            for how in (*LAYOUTS, "mixed"):
                tensors = [
                    laid_out(x, rng.choice(LAYOUTS) if how == "mixed" else how, rng) for x in sample.tensors
                ]
                with contextlib.suppress(Exception):  # eager or tracing refuses the sample
                    with FakeTensorMode(allow_non_fake_inputs=True) as mode, enable_python_dispatcher():
                        fakes = [*map(mode.from_tensor, tensors)]
                        with operators_as_in_eager(), Correcting():
                            traced = sample.fn(*fakes)
                    for ours, eager in zip(tensors_in(traced), tensors_in(sample.fn(*tensors)), strict=True):
                        checked += 1
                        if eager.numel() and significant_strides(ours) != significant_strides(eager):
                            wrong.add(name)
    assert (wrong, checked > 10_000) == (set(), True)
