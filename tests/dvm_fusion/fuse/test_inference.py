"""A miniature gives the types that the real sizes give."""

import random

import pytest
import torch

from dvm_fusion._ir.graph import TensorType
from dvm_fusion._lowering import inference

aten = torch.ops.aten


def laid_out(rng, shape, dtype=torch.float32):
    """In any order, perhaps with gaps or broadcast, and with any stride where the size is 1."""
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.5 else range(len(shape))[::-1]
    if len(shape) == 4 and rng.random() < 0.3:
        order = 1, 3, 2, 0
    strides, step = [0] * len(shape), 1
    for dim in order:
        step += rng.choice([0, 0, 0, 0, 3, step])
        strides[dim] = 0 if rng.random() < 0.05 else step
        step *= shape[dim] if strides[dim] else 1
    strides = [
        rng.choice(strides) if n == 1 and rng.random() < 0.3 else s
        for n, s in zip(shape, strides, strict=True)
    ]
    return TensorType(dtype, tuple(shape), tuple(strides))


def random_call(rng):
    shape = [rng.choice([1, 2, 3, 8, 8, 13]) for _ in range(rng.randint(2, 4))]
    x = laid_out(rng, shape)

    def broadcast(dtype=torch.float32):
        return laid_out(rng, [n if rng.random() < 0.7 else 1 for n in shape[rng.randrange(2) :]], dtype)

    def convolution():
        groups, rank = rng.choice([1, 1, 2, 8]), rng.choice([1, 2, 2])
        depth, count = rng.choice([1, 3, 8]), groups * rng.choice([1, 2, 5])
        image = laid_out(
            rng, [rng.choice([1, 2, 17]), groups * depth, *(rng.choice([1, 4, 30]) for _ in range(rank))]
        )
        filters = laid_out(rng, [count, depth, *(rng.choice([1, 1, 3]) for _ in range(rank))])
        window = [[rng.choice(choices)] * rank for choices in ([1, 2], [0, 1], [1, 1, 2])]
        return aten.convolution.default, image, filters, None, *window, False, [0] * rank, groups

    def attention():
        batch, heads, length = rng.choice([1, 2]), rng.choice([1, 3]), rng.choice([1, 6, 40])
        q, k = (
            TensorType(torch.float32, (), ()).new([batch, h, n, 16])
            for h, n in ((3 * heads, length), (heads, 40))
        )
        return aten._scaled_dot_product_flash_attention_for_cpu.default, q, k, k

    return rng.choice(
        [
            lambda: (aten.add.Tensor, *rng.sample([x, broadcast(torch.float16)], 2)),
            lambda: (aten.where.self, broadcast(torch.bool), broadcast(), x),
            lambda: (
                rng.choice([aten.gelu, aten.clone, aten._to_copy, aten.zeros_like, aten.tril]).default,
                x,
            ),
            lambda: (aten.mean.dim, x, [rng.randrange(len(shape))], rng.random() < 0.5),
            lambda: (aten._softmax.default, x, -1, False),
            lambda: (aten.native_layer_norm.default, x, shape[-rng.randint(1, 2) :], None, None, 1e-5),
            lambda: (
                aten._native_batch_norm_legit_no_training.default,
                x,
                *[laid_out(rng, shape[1:2])] * 4,
                0.1,
                1e-5,
            ),
            lambda: (aten.mm.default, laid_out(rng, shape[:2]), laid_out(rng, shape[-2:])),
            convolution,
            convolution,
            attention,
        ]
    )()


def outcome(op, *args):
    try:
        return inference.infer(op, args, {})
    except RuntimeError:
        return "refused"


@pytest.mark.parametrize("seed", range(4))
def test_miniatures(seed, monkeypatch):
    rng, sizes, zeros = random.Random(seed), [], inference._zeros
    monkeypatch.setattr(inference, "_zeros", lambda kind: sizes.append(kind.numel) or zeros(kind))
    totals = [0, 0]
    for _ in range(500):
        call, outcomes = random_call(rng), []
        for way, fewest in enumerate((0, 1 << 60)):
            monkeypatch.setattr(inference, "_FEWEST_TO_SHRINK", fewest)
            outcomes.append(outcome(*call))
            totals[way] += sum(sizes)
            sizes.clear()
        assert outcomes[0] == outcomes[1], call
    assert totals[0] < totals[1] / 2
