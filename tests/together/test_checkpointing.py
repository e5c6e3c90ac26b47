"""Activation checkpointing under each backend: eager's gradients, for less memory."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.harness.compilers import watch


@pytest.fixture(autouse=True)
def fresh_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("INDUCTOR_NPU_TIER", "vm")
    torch.compiler.reset()


@pytest.mark.parametrize("backend", ["dvm", "inductor_npu"])
@pytest.mark.parametrize("placement", ["inside the graph", "around the graph"])
def test_a_block_with_dropout_is_recomputed(backend, placement):
    nn = torch.nn
    torch.manual_seed(0)
    block = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 512), nn.GELU(), nn.Dropout(), nn.Linear(512, 16))
    x = torch.randn(64, 16, requires_grad=True)

    def recomputing(function):
        return lambda x: checkpoint(function, x, use_reentrant=False)

    def train(forward):
        """The results with the next random number, and the shapes kept for backward."""
        torch.manual_seed(1)
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t):
            y = forward(x)
        return (y, torch.autograd.grad(y.square().mean(), [x, *block.parameters()]), torch.rand(1)), saved

    if placement == "inside the graph":
        compiled = torch.compile(recomputing(block), backend=backend, fullgraph=True)
    else:
        compiled = recomputing(torch.compile(block, backend=backend, fullgraph=True))
    (got, saved), (want, saved_by_eager) = train(compiled), train(block)
    torch.testing.assert_close(got, want)
    assert (64, 512) in saved_by_eager
    assert (64, 512) not in saved
    assert any(
        name.startswith(backend) and "gelu_backward" in name for name in watch(train, compiled).kernels
    )
