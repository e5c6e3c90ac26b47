import pytest
import torch

import dvm_fusion
from tests.harness import model_checks
from tests.harness.models import MODELS, TRANSFORMERS, build_model, make_batch


@pytest.mark.parametrize("name", MODELS)
def test_forward_and_backward(name):
    model_checks.check_forward_and_backward(name, "dvm")


@pytest.mark.parametrize("name", MODELS)
def test_training(name):
    model_checks.check_training(name, "dvm")


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_share_of_fused_ops(name):
    report = dvm_fusion.explain(build_model(name, layers=1), **make_batch(name))
    assert {kernel.phase for kernel in report.kernels} == {"forward", "backward"}
    model_checks.assert_mostly_fused(report.fused_ops, [fallback.op for fallback in report.fallbacks])


def test_channels_last_resnet():
    model = build_model("resnet").to(memory_format=torch.channels_last)
    pixels = make_batch("resnet", length=32)["pixel_values"].to(memory_format=torch.channels_last)
    results = [
        torch.autograd.grad(forward(pixels).logits.square().sum(), list(model.parameters()))
        for forward in (torch.compile(model, backend="dvm"), model)
    ]
    model_checks.assert_each_close(*results)
    assert dvm_fusion.explain(model, pixels).fused_ops > 20


@pytest.mark.slow
def test_pretrained_model_generates_the_same_tokens():
    model_checks.generates_the_same_tokens("dvm")
