"""Our matmul against ATen's."""

import random

import pytest
import torch

from dvm_fusion import _vm
from tests.harness.compilers import assert_same_bits

from .test_vm import strided


def test_random_shapes_and_strides(instruction_set):
    """Small whole numbers keep every order of summation exact."""
    rng, declined = random.Random(0), 0
    for _ in range(120):
        rows, depth, columns = (
            rng.choice([least, least + 1, 47, 64, 200, 263]) for least in _vm.SMALLEST_MATMUL
        )
        batch = rng.choice([(), (), (1,), (3,)])
        columns += 1000 * (rng.random() < 0.1)
        a, b = (
            strided(rng, (*batch, *s), torch.float32, may_broadcast=True)
            for s in [(rows, depth), (depth, columns)]
        )
        bias = (
            []
            if batch
            else [strided(rng, rng.choice([(columns,), (rows, columns)]), torch.float32, may_broadcast=True)]
        )
        bias = bias[: rng.randrange(2)]
        frame = torch.full((*batch, rows + 1, columns + 3), 0.5)
        if _vm.matmul(instruction_set, *bias, a, b, out := frame[..., :-1, :-3]):
            assert torch.equal(out, a @ b + sum(bias))
            out.fill_(0.5)
        else:
            declined += 1
            assert bias[0].stride(-1) != 1
        assert (frame == 0.5).all()
    assert 0 < declined < 30


def test_same_bits_for_any_number_of_threads(instruction_set):
    a, b, threads = torch.randn(300, 700), torch.randn(700, 200), torch.get_num_threads()
    results = [torch.empty(300, 200) for _ in range(4)]
    try:
        for count, result in zip((1, 2, 3, 6), results, strict=True):
            torch.set_num_threads(count)
            assert _vm.matmul(instruction_set, a, b, result)
    finally:
        torch.set_num_threads(threads)
    assert_same_bits(results[1:], results[:1] * 3)
    exact = a.double() @ b.double()
    assert (results[0] - exact).abs().max() < 2 * (a @ b - exact).abs().max()


@pytest.mark.parametrize(
    ("operands", "error", "message"),
    [
        (lambda x: (x, x[1:]), ValueError, "shapes of a matmul do not fit"),
        (lambda x: (x, x.double()), TypeError, "tensor 1 has dtype torch.float64"),
        (lambda x: (x[None, None], x), ValueError, "an operand of a matmul has too many dimensions"),
        (lambda x: (None, x, x), TypeError, "tensor 0 is a NoneType"),
        (lambda x: (x,), TypeError, "expected an instruction set"),
    ],
)
def test_wrong_operands_are_refused(operands, error, message):
    with pytest.raises(error, match=message):
        _vm.matmul(_vm.INSTRUCTION_SETS[0], *operands(torch.ones(40, 40)), torch.empty(40, 40))
