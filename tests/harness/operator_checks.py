"""Holding a backend to eager on batches of PyTorch's operator samples."""

import collections
import functools
import itertools
import warnings

import torch
from torch.utils._pytree import tree_leaves

from . import opinfo
from .compilers import (
    assert_same_values,
    assert_same_zeros,
    copied,
    in_float64,
    tensors_in,
    watch,
    without_dynamo,
)

DTYPES = [
    getattr(torch, name) for name in "float64 float16 bfloat16 int64 int32 int16 int8 uint8 bool".split()
]
# In their main dtype, some or all of their samples need an op that has no lowering.
LEFT_TO_ATEN = [
    *"""cdouble cfloat chalf complex digamma erfinv frexp gcd hash_tensor i0
    igamma igammac lcm lgamma linalg.vecdot native_group_norm nextafter
    nn.functional.binary_cross_entropy nn.functional.group_norm nn.functional.rrelu polar""".split(),
    *(name for name in opinfo.ENTRIES if name.startswith(("mvlgamma", "polygamma", "special."))),
]
for _name in ("special.entr", "special.ndtr", "special.xlog1py"):
    LEFT_TO_ATEN.remove(_name)
# They look at their tensors' values, so torch.compile breaks the graph there.
UNTRACEABLE = ["nn.functional.ctc_loss", "nn.functional.gaussian_nll_loss"]
# Eager skips a NaN, and the formula that tracing puts in its place does not. No backend sees the op itself.
TRACED_DIFFERENTLY = ["nn.functional.multilabel_margin_loss"]
INTEGER_CASTS = ("byte", "char", "short", "int", "long")


def _evaluate(function, samples, prepare, *, gradients=True):
    """For each sample, its results and then its gradients."""
    torch.default_generator.manual_seed(0)
    inputs = [prepare(tensors_in(sample.tensors)) for sample in samples]
    for tensors, sample in zip(inputs, samples, strict=True):
        for tensor, like in zip(tensors, sample.tensors, strict=True):
            tensor.requires_grad_(like.requires_grad)
    results = function(*itertools.chain(*inputs))
    differentiable = [result for result in results if result.requires_grad]
    if not (differentiable and gradients):
        return tensors_in(results)
    weights = [_weights(tuple(result.shape), result.dtype) for result in differentiable]
    wanted = [tensor for tensor in itertools.chain(*inputs) if tensor.requires_grad]
    return tensors_in(results, torch.autograd.grad(differentiable, wanted, weights, materialize_grads=True))


def _weights(shape, dtype):
    return torch.tensor([n % 7 - 2.5 for n in range(torch.Size(shape).numel())], dtype=dtype).view(shape)


def _together(samples):
    """One graph for all, since a compile has a fixed cost."""

    def fn(*tensors):
        given = iter(tensors)
        results = [sample.fn(*itertools.islice(given, len(sample.tensors))) for sample in samples]
        # The copy makes a kernel read through a result that is only a view.
        return [leaf.clone() for leaf in tree_leaves(results) if isinstance(leaf, torch.Tensor)]

    return fn


def _with_gaps(tensors):
    return [torch.stack([tensor, tensor], -1)[..., 0] for tensor in tensors]


def _compare(backend, name, samples, extreme):
    fn = _together(samples)
    compiled = without_dynamo(fn, backend)
    reference = without_dynamo(fn, "aot_eager") if extreme and name in TRACED_DIFFERENTLY else fn
    # Eager's vector code differs from its scalar code in some zeros' signs, and its fmod can overflow.
    scalar = functools.cache(lambda: _evaluate(fn, samples, _with_gaps))
    spread = _with_gaps if name in opinfo.ELEMENTWISE else list
    exact = functools.cache(lambda: _evaluate(fn, samples, lambda ts: spread(in_float64(ts))))
    got, want = _evaluate(compiled, samples, copied), _evaluate(reference, samples, copied)
    for n, (ours, eager) in enumerate(zip(got, want, strict=True)):
        try:
            assert_same_values(ours, eager, lambda n=n: exact()[n], one_by_one=extreme)
            if extreme and name in opinfo.ELEMENTWISE:
                assert_same_zeros(ours, eager, lambda n=n: (scalar()[n], exact()[n]))
        except AssertionError as error:
            raise AssertionError(f"result {n} of {name} on {[s.text for s in samples]}: {error}") from None
    return watch(_evaluate, compiled, samples, lambda ts: ts, gradients=False)


def _is_traceable(sample):
    """Where a graph depends on the data, torch.compile breaks it, and no backend sees it whole."""
    try:
        _evaluate(without_dynamo(_together([sample]), "aot_eager"), [sample], copied)
    except Exception:
        return False
    return True


def check_samples(backend, name, samples, *, extreme=False):
    """Counts the samples: checked, run with no ATen arithmetic, and impossible to trace."""
    if not samples:
        return collections.Counter()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            activity = _compare(backend, name, samples, extreme)
        except Exception:
            if len(samples) > 1:
                counts = (check_samples(backend, name, [sample], extreme=extreme) for sample in samples)
                total = sum(counts, collections.Counter())
                if total["untraceable"]:
                    return total
            elif not _is_traceable(samples[0]):
                return collections.Counter(untraceable=1)
            raise
    fused = len(samples) * (not activity.aten)
    return collections.Counter(checked=len(samples), fused=fused, launches=len(activity.kernels))


def extreme_samples(name, dtype):
    samples = opinfo.extreme_sample(name, dtype)
    for fn, tensors, _ in samples:
        if name in INTEGER_CASTS and dtype.is_floating_point:
            tensors[0].masked_fill_(
                ~(tensors[0].abs() < 128), 100.5
            )  # beyond the range, C++ defines no result
        elif name in opinfo.ELEMENTWISE and not dtype.is_floating_point and len(tensors) > 1:
            try:
                fn(*tensors)
            except RuntimeError:  # a division by zero has a test of its own
                divisor = tensors[not name.startswith("__r")]
                divisor.masked_fill_(divisor == 0, 5)
    return samples


def check_extreme_values(backend, name, dtype):
    return check_samples(backend, name, extreme_samples(name, dtype), extreme=True)


def check_entry(backend, name, limit):
    """In every dtype. `limit` samples are float32, and half as many have gradients."""
    counts = collections.Counter()
    for dtype in (torch.float32, *DTYPES) if name not in LEFT_TO_ATEN else (main_dtype(name), torch.bfloat16):
        counts += check_samples(
            backend, name, opinfo.samples(name, dtype, limit=limit if dtype == torch.float32 else 2)
        )
        counts += check_extreme_values(backend, name, dtype)
    for dtype, most in [(torch.float32, limit // 2), (torch.bfloat16, 2)]:
        counts += check_samples(backend, name, opinfo.samples(name, dtype, limit=most, requires_grad=True))
    assert bool(counts["checked"]) is (name not in UNTRACEABLE)
    assert counts["launches"] or name in (*LEFT_TO_ATEN, *UNTRACEABLE)
    return dict(counts)


def main_dtype(name):
    return torch.float32 if torch.float32 in opinfo.OPS[name].supported_dtypes("cpu") else torch.int64
