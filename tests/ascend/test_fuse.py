"""`fuse` on `npu` tensors."""

import copy

import pytest
import torch

import dvm_fusion
from tests.harness.model_checks import assert_each_close
from tests.harness.models import build_model, make_batch

from .support import assert_like_cpu, on_npu
from .test_compilers import PROGRAMS


@pytest.mark.every_chip
@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name, launches):
    fn, _ = PROGRAMS[name]
    fused = dvm_fusion.fuse(fn)
    for rows, columns in [(6, 40), (9, 300), (7, 50)]:
        launches.clear()
        assert_like_cpu(fused, fn, (torch.randn(rows, columns), torch.randn(columns)))
        assert launches


def test_values_cross_to_the_host_and_to_another_stream(launches):
    def fn(x):
        y, side = x * 2 + 1, torch.npu.Stream()
        side.wait_stream(torch.npu.current_stream())
        with torch.npu.stream(side):
            z = y * 3
        torch.npu.current_stream().wait_stream(side)
        return (z + 1).cpu() * (y * 2).sum().item()

    x = torch.ones(4, 8)
    assert dvm_fusion.fuse(fn)(x.npu()).unique().tolist() == [1920]
    assert len(launches) == 3


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_forward_and_backward(name, launches):
    model, batch = build_model(name, layers=1, attn_implementation="eager").eval(), make_batch(name)

    def step(model, batch):
        loss = model(**batch).loss
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    on_device = copy.deepcopy(model).npu(), on_npu(batch)
    want = step(*on_device)
    assert_each_close(*([x.cpu() for x in (r[0], *r[1])] for r in (dvm_fusion.fuse(step)(*on_device), want)))
    assert len(launches) > 8
