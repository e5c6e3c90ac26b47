"""Every entry of PyTorch's operator database, on operands that have no values yet."""

import functools
import warnings

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

import dvm_fusion
from tests.harness import opinfo
from tests.harness.compilers import (
    assert_same_values,
    copied,
    fused,
    in_float64,
    one_rounding_away,
    significant_strides,
    tensors_in,
    watch,
)
from tests.harness.operator_checks import LEFT_TO_ATEN

# Those return memory that was never written, need CUDA, take no dense tensor, or read outside their operand.
WITHOUT_ANSWER = ("empty", "new_empty", "resize", "jiterator", "sparse.", "as_strided.partial_views")
READ_NO_VALUES = ("rand_like", "randint_like", "randn_like")
NAMES = [
    name
    for name, op in opinfo.OPS.items()
    if torch.float32 in op.supported_dtypes("cpu") and not name.startswith(WITHOUT_ANSWER)
]


def pending(x):
    """The same values. Integers take a detour, since a few of them would be computed at once."""
    if x.layout != torch.strided:
        return x
    if x.dtype in (torch.int64, torch.bool) or not x.dim():
        return torch.where(torch.ones(2, 1).sum() > 0, x, x)
    return x.clone()


def with_gradients(fn):
    def run(*tensors):
        results = [leaf for leaf in tree_leaves(fn(*map(pending, tensors))) if torch.is_tensor(leaf)]
        wanted = [x for x in tensors if x.requires_grad]
        roots = [x for x in results if x.requires_grad and x.layout == torch.strided and not x.is_complex()]
        weights = [(torch.arange(x.numel()) % 7 - 2.5).view(x.shape).to(x.dtype) for x in roots]
        return results, torch.autograd.grad(roots, wanted, weights, allow_unused=True) if roots else ()

    return run


def check(sample):
    """Returns how many kernels ran, or None if eager refuses the sample."""
    fn = with_gradients(sample.fn)

    def evaluate(function, prepare=copied):
        torch.manual_seed(0)
        is_dense = all(x.layout == torch.strided for x in sample.tensors)
        tensors = prepare(tensors_in(sample.tensors)) if is_dense else tensors_in(sample.tensors)
        for tensor, like in zip(tensors, sample.tensors, strict=True):
            tensor.requires_grad_(like.requires_grad)
        return [x.to_dense() for x in tensors_in(function(*tensors))]

    @functools.cache
    def exact():
        with sdpa_kernel(SDPBackend.MATH):
            return evaluate(fn, in_float64)

    ours = fused(fn)
    try:
        want = evaluate(fn)
    except Exception as error:
        with pytest.raises(type(error)):
            evaluate(ours)
        return None
    for _ in range(2):  # the second call finds what each function did in the first
        activity = watch(evaluate, ours)
        for n, (got, eager) in enumerate(zip(activity.result, want, strict=True)):
            nearby = (evaluate(fn, lambda ts, seed=seed: one_rounding_away(ts, seed))[n] for seed in range(8))
            assert_same_values(got, eager, lambda n=n: exact()[n], nearby=nearby)
            assert not eager.numel() or significant_strides(got) == significant_strides(eager), sample.text
    return len(activity.kernels)


def check_entry(name, dtypes, limit):
    warnings.simplefilter("ignore")
    samples = [
        *(sample for dtype in dtypes for sample in opinfo.samples(name, dtype, limit=limit)),
        *opinfo.samples(name, torch.float32, limit=limit // 2, requires_grad=True),
        *opinfo.samples(name, torch.float32, limit=limit // 2, in_place=True),
    ]
    launches = list(map(check, samples))
    has_values = any(x.numel() for sample in samples for x in sample.tensors)
    assert any(launches) or not has_values or name in READ_NO_VALUES


@pytest.mark.parametrize("name", NAMES[::6])
def test_some_operators(name):
    check_entry(name, [torch.float32], 4)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_operator(name):
    check_entry(name, [torch.float32, torch.bfloat16, torch.int32], 6)


@pytest.mark.parametrize(
    "name",
    [
        n
        for n in (*opinfo.ELEMENTWISE, *opinfo.REDUCTIONS, *opinfo.NORMS_AND_SOFTMAXES)
        if n not in LEFT_TO_ATEN
    ],
)
def test_what_torch_compile_fuses_is_deferred(name):
    for sample in opinfo.samples(name, torch.float32, limit=2):
        report = dvm_fusion.explain(fused(lambda *xs, fn=sample.fn: fn(*map(pending, xs))), *sample.tensors)
        assert not report.fallbacks
