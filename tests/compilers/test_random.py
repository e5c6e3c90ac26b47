"""Random numbers from inside the kernels, under any backend.

The seeds are fixed. Each bound is one that a true random source passes but for once in a million times.
"""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.special import ndtr
from torch.utils.checkpoint import checkpoint

from tests.harness.compilers import assert_same_bits, watch, with_threads

COUNT, SIGMAS = 1 << 20, 5


def in_kernels(fn, backend, **settings):
    options = {"fallback_random": False} | settings.pop("options", {})
    return torch.compile(fn, backend=backend, fullgraph=True, options=options, **settings)


def drawn(fn, backend, *args):
    compiled = in_kernels(fn, backend)
    compiled(*args)
    activity = watch(compiled, *args)
    assert activity.kernels
    assert activity.aten == {"randint"}
    return activity.result


def assert_uniform(u, bins=256):
    """By Kolmogorov and Smirnov, and by chi-squared on neighbours at the distances that the layout has."""
    u = u.double().flatten()
    assert (u.sort().values - torch.linspace(0, 1, len(u))).abs().max() * len(u) ** 0.5 < 2.7
    side = math.isqrt(bins)
    cells = (u * side).long().clamp(max=side - 1)
    for distance in (1, 16, 32, 64, 1024):
        first, second = cells.view(-1, 2, distance).unbind(1)
        counts = (first * side + second).flatten().bincount(minlength=bins).double()
        assert (
            abs(((counts - counts.mean()) ** 2 / counts.mean()).sum() - bins + 1) < SIGMAS * (2 * bins) ** 0.5
        )


def assert_frequency(events, probability):
    spread = (probability * (1 - probability) / events.numel()) ** 0.5
    assert abs(events.double().mean() - probability) < SIGMAS * spread


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_uniform_and_normal_numbers(backend, dtype):
    def fn(x):
        return torch.rand_like(x), x.clone().uniform_(-3, 5), torch.randn_like(x), x.clone().normal_(2, 3)

    unit, wide, normal, shifted = drawn(fn, backend, torch.empty(1024, COUNT // 1024, dtype=dtype))
    uniforms = torch.stack([unit, (wide + 3) / 8, ndtr(normal), ndtr((shifted - 2) / 3)])
    for each in uniforms:
        assert_uniform(each)
    assert (uniforms.flatten(1).corrcoef() - torch.eye(4)).abs().max() < SIGMAS / COUNT**0.5
    assert_frequency(normal.abs() > 3.5, math.erfc(3.5 / 2**0.5))
    last_bit = (unit.double() * (2 / torch.finfo(dtype).eps)) % 2
    assert_frequency(last_bit, 0.5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_narrow_uniform_numbers_stay_below_their_bound(backend, dtype):
    unit, wide = drawn(
        lambda x: (torch.rand_like(x), x.clone().uniform_(1, 2)), backend, torch.empty(COUNT, dtype=dtype)
    )
    step = torch.finfo(dtype).eps
    assert [each.item() for each in (*unit.aminmax(), *wide.aminmax())] == [0, 1 - step / 2, 1, 2 - step]


@pytest.mark.parametrize("p", [0.1, 0.5, 0.999])
def test_dropout(backend, p):
    x = torch.ones(1024, COUNT // 1024, requires_grad=True)
    first, second = drawn(lambda x: (F.dropout(x, p), F.dropout(x, p)), backend, x)
    assert first.unique().tolist() == pytest.approx([0, 1 / (1 - p)])
    assert_frequency(first == 0, p)
    assert_frequency((first == 0) & (second == 0), p * p)
    assert_frequency((first[::2] == 0) & (first[1::2] == 0), p * p)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)


def test_seed_decides_and_threads_do_not(backend):
    def fn(x):
        return (
            F.dropout(x @ x.t(), 0.3).softmax(-1),
            F.dropout2d(x.view(6, 100, 8, 8)),
            torch.randn(len(x), 999).t() + 1,
        )

    compiled, x = in_kernels(fn, backend, dynamic=True), torch.randn(600, 64)

    def run(seed, threads):
        torch.manual_seed(seed)
        return [with_threads(threads, compiled, x) for _ in range(2)]

    first = run(1, 1)
    assert_same_bits(run(1, 3), first)
    for other in (first[1], run(2, 1)[0]):
        assert not any(map(torch.equal, first[0], other))


def test_every_reader_sees_the_same_numbers(backend):
    def fn(x):
        noise = torch.rand_like(x)
        return noise + 0, noise.t().contiguous(), noise[torch.arange(50) * 7 % 50, ::3], noise.amax(0)

    noise, *others = drawn(fn, backend, torch.empty(300, 50).t())
    assert noise.stride() == (1, 50)
    assert_same_bits(others, [noise.t(), noise[torch.arange(50) * 7 % 50, ::3], noise.amax(0)])


@pytest.mark.parametrize("is_inside", [False, True])
def test_checkpoint_draws_the_same_mask_again(backend, is_inside):
    def block(x):
        return F.dropout(x, 0.5).square()

    def recomputed(fn):
        return lambda x: checkpoint(fn, x, use_reentrant=False)

    fn = in_kernels(recomputed(block), backend) if is_inside else recomputed(in_kernels(block, backend))
    fn(x := torch.ones(999, requires_grad=True))
    activity = watch(fn, x)
    assert activity.kernels
    assert ("randint" in activity.aten) is not is_inside
    assert torch.equal(torch.autograd.grad(activity.result.sum(), x)[0], 2 * activity.result)


def test_other_draws_stay_with_aten(backend):
    compiled = in_kernels(lambda x: x.clone().exponential_() + F.dropout(x, 1.0), backend)
    compiled(x := torch.ones(99))
    assert "randint" not in watch(compiled, x).aten


def test_draws_can_be_checked(backend, tmp_path):
    compiled = in_kernels(lambda x: F.dropout(x.exp(), 0.2), backend, options={"check": str(tmp_path)})
    assert_frequency(compiled(torch.randn(99, 101)) == 0, 0.2)
    assert watch(compiled, torch.randn(99, 101)).kernels
