"""Finding the functions whose strides torch's tracing mispredicts, and the backends fail to correct."""

import contextlib
import random
import warnings

import pytest
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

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


class Recording(TorchDispatchMode):
    """Lists the operators that a sample calls. A program may call those itself, under other names."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op._schema.is_mutable:
            self.calls[op] = args, kwargs or {}
        return op(*args, **(kwargs or {}))


def compared(fn, args, kwargs):
    """For each result, whether tracing gives it eager's strides."""
    with contextlib.suppress(Exception):  # eager or tracing refuses the sample
        with FakeTensorMode(allow_non_fake_inputs=True) as mode, enable_python_dispatcher():
            fakes, named = tree_map_only(torch.Tensor, mode.from_tensor, (args, kwargs))
            with operators_as_in_eager(), Correcting():
                traced = fn(*fakes, **named)
        pairs = zip(tensors_in(traced), tensors_in(fn(*args, **kwargs)), strict=True)
        return [not b.numel() or significant_strides(a) == significant_strides(b) for a, b in pairs]
    return []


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
                with contextlib.suppress(Exception), Recording() as recording:
                    sample.fn(*tensors)
                calls = {
                    str(op): (op, *given)
                    for op, given in recording.calls.items()
                    if op.__name__.split(".")[0] != name
                }
                for label, call in {name: (sample.fn, tensors, {}), **calls}.items():
                    checked += len(are_right := compared(*call))
                    wrong.update([] if all(are_right) else [label])
    assert (wrong, checked > 10_000) == (set(), True)
