"""Apart from the others, because transformers imports torchao wherever it finds it."""

from collections import Counter

import pytest
import torch
from torchao.quantization import Int8WeightOnlyConfig, quantize_

from tests.harness.compilers import watch
from tests.harness.contractions import steps_of

pytestmark = pytest.mark.usefixtures("our_contractions")


@torch.no_grad()
@pytest.mark.parametrize("backend", ["dvm", "inductor_npu"])
@pytest.mark.parametrize("rows", [1, 50])
def test_int8_weights_are_read_as_they_are(backend, rows):
    torch.compiler.reset()
    torch.manual_seed(0)
    model, x = torch.nn.Sequential(torch.nn.Linear(96, 200), torch.nn.Linear(200, 64)), torch.randn(rows, 96)
    quantize_(model, Int8WeightOnlyConfig())
    compiled = torch.compile(model, backend=backend, options={"tier": "vm"} if backend != "dvm" else None)
    torch.testing.assert_close(compiled(x), model(x))
    assert steps_of(compiled, x) == Counter(matmul=2, inside=2)


@pytest.mark.parametrize("backend", ["dvm", "inductor_npu"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_gradients_pass_through_int8_weights(backend, dynamic):
    torch.compiler.reset()
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(96, 200), torch.nn.GELU(), torch.nn.Linear(200, 64))
    quantize_(model.requires_grad_(False), Int8WeightOnlyConfig())
    compiled = torch.compile(model, backend=backend, dynamic=dynamic, fullgraph=True)

    def step(fn, x):
        return (result := fn(x)), torch.autograd.grad(result.square().sum(), x)

    for rows in (33, 45):
        x = torch.randn(rows, 96, requires_grad=True)
        torch.testing.assert_close(step(compiled, x), step(model, x))
    assert watch(step, compiled, x).kernels
