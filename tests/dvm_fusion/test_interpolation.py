"""Our linear and cubic interpolation against ATen's."""

import math
import random

import pytest
import torch

from dvm_fusion._ir.contractions import Interpolation
from tests.harness.compilers import against_a_wall

from .contractions import DTYPES, assert_threads_change_no_bit, assert_writes_only, contract
from .test_convolution import laid_out


def random_interpolations(rng, dtype, count):
    for _ in range(count):
        rank, channels = rng.choice([1, 2, 2, 2]), rng.choice([1, 3, 3, 7, 16, 19, 48])
        sizes = rng.choices([1, 2, 7, 16, 37], k=rank)
        scales = rng.choices([0.3, 0.5, 1, 1, 1.02, 1.7, 2, 3, 8], k=2)
        outputs = [max(int(size * scale), 1) for size, scale in zip(sizes, scales[-rank:], strict=True)]
        operation = Interpolation(
            rank == 2 and rng.random() < 0.5, rng.random() < 0.3, rng.choice([(0, 0), tuple(scales)])
        )
        x = laid_out(rng, (rng.choice([0, 1, 1, 1, 2]), channels, *sizes), dtype)
        out = laid_out(rng, (len(x), channels, *outputs), dtype, is_result=True)
        yield operation, *against_a_wall([x], at_end=True), out


@pytest.mark.parametrize("dtype", DTYPES)
def test_random_interpolations(instruction_set, dtype):
    for operation, x, out in random_interpolations(random.Random(f"{instruction_set} {dtype}"), dtype, 150):
        (want,) = operation.reference([out.shape], x.float())
        with assert_writes_only(out):
            contract(instruction_set, operation, [x], [out])
            # A position is rounded to float32, so it may be off by some 2^-24 of the image's size.
            torch.testing.assert_close(
                out.float(),
                want,
                rtol=torch.finfo(dtype).eps,
                atol=2e-5,
                msg=str((operation, x.shape, x.stride())),
            )


def test_an_infinity_reaches_the_same_outputs_as_in_aten(instruction_set):
    rng = random.Random(instruction_set)
    for operation, x, out in random_interpolations(rng, torch.float32, 150):
        x = x.clone()
        if x.numel():
            x[tuple(map(rng.randrange, x.shape))] = math.inf
        (want,) = operation.reference([out.shape], x)
        contract(instruction_set, operation, [x], [out])
        assert torch.equal(out.isfinite(), want.isfinite()), (operation, x.shape, x.stride(), out.shape)
        assert torch.equal(out.isnan(), want.isnan()), (operation, x.shape, x.stride(), out.shape)


@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
def test_threads_change_no_bit(instruction_set, order):
    def resized(x):
        out = torch.empty(2, 24, 90, 70, memory_format=order)
        return contract(instruction_set, Interpolation(True, False, (0, 0)), [x], [out])

    assert_threads_change_no_bit(resized, torch.randn(2, 24, 41, 33).contiguous(memory_format=order))
