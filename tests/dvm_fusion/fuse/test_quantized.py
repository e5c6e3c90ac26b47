"""Quantized models under `fuse`."""

import pytest
import torch

import dvm_fusion
from tests.harness.compilers import fused, watch
from tests.harness.quantized import MODELS

pytestmark = pytest.mark.usefixtures("our_contractions")


@torch.no_grad()
@pytest.mark.parametrize("name", MODELS)
def test_matmuls_read_the_codes(name):
    model, x = MODELS[name]()
    ours = fused(model)
    for batch in (x, x[:2], x.repeat_interleave(2, 0)):
        activity = watch(ours, batch)
        torch.testing.assert_close(activity.result, model(batch), rtol=1e-4, atol=1e-4)
        assert activity.contractions
    *_, last = (kernel for kernel in dvm_fusion.explain(ours, x).kernels if kernel.name.startswith("dvm::"))
    assert last.quantization.startswith(("int", "float8")), last
