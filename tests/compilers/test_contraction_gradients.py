"""Contractions with a backward step of their own."""

import pytest
import torch
import torch.nn.functional as F

from tests.harness.compilers import assert_same_bits, watch
from tests.harness.contractions import backward_of, check_steps, randn

pytestmark = pytest.mark.usefixtures("our_contractions")


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("learned", ["qkv", "v"])
def test_backward_of_attention(backend, learned, dynamic):
    def fn(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.3, enable_gqa=True)

    args = (
        x.transpose(1, 2).requires_grad_(name in learned)
        for x, name in zip(randn((2, 50, 6, 16), *[(2, 50, 3, 16)] * 2), "qkv", strict=True)
    )
    assert backward_of(backend, fn, *args, dynamic=dynamic).contractions == ["dvm::attention_backward"]


@pytest.mark.parametrize(
    ("shape", "taps", "step", "is_channels_last", "is_ours"),
    [((2, 6, 30), 4, 1, False, True), ((2, 6, 9, 11), 3, 2, False, True), ((2, 6, 9, 11), 7, 1, True, True),
     ((2, 6, 9, 11), 3, 1, True, False)],
)  # fmt: skip
def test_backward_of_a_depthwise_convolution(backend, shape, taps, step, is_channels_last, is_ours):
    def fn(x, filters, bias):
        return (F.conv1d if x.dim() == 3 else F.conv2d)(x, filters, bias, step, 2, groups=6)

    x, *rest = randn(shape, (6, 1, *[taps] * (len(shape) - 2)), (6,))
    x = x.contiguous(memory_format=torch.channels_last) if is_channels_last else x
    activity = backward_of(backend, fn, *(each.requires_grad_() for each in (x, *rest)))
    assert activity.contractions == ["dvm::depthwise_backward"] * is_ours


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_experts_of_transformers(backend, dynamic):
    import transformers.integrations.moe  # noqa: F401

    def fn(x, weights, ends):
        return torch.ops.transformers.grouped_mm_fallback(x, weights.mT, ends)

    args = *randn((50, 24), (4, 40, 24)), torch.tensor([7, 7, 8, 45], dtype=torch.int32)
    check_steps(backend, fn, *args, grouped_matmul=1, dynamic=dynamic)
    activity = backward_of(backend, fn, *(x.requires_grad_() for x in args[:2]), args[2], dynamic=dynamic)
    assert activity.contractions == ["dvm::grouped_matmul"] * 2


def test_torchs_grouped_matmul(backend):
    def fn(x, weights, ends):
        return F.grouped_mm(x, weights.mT, offs=ends)

    x, weights = (
        torch.randint(-2, 3, shape).bfloat16().requires_grad_() for shape in [(48, 16), (3, 32, 16)]
    )
    args, compiled = (
        (x, weights, torch.tensor([16, 16, 48], dtype=torch.int32)),
        torch.compile(fn, backend=backend),
    )

    def step(forward):
        return (y := forward(*args)), torch.autograd.grad(y, args[:2], y.detach().sign())

    activity = watch(step, compiled)
    assert_same_bits(activity.result, step(fn))
    assert activity.contractions == ["dvm::grouped_matmul"] * 3
