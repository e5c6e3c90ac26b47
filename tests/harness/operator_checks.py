"""Holding a backend to eager on batches of PyTorch's operator samples."""

import collections
import functools
import itertools
import warnings

import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

from . import opinfo
from .compilers import (
    assert_same_values,
    assert_same_zeros,
    copied,
    in_float64,
    one_rounding_away,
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
    igamma igammac lcm lgamma linalg.vecdot nextafter
    nn.functional.interpolate.trilinear nn.functional.multi_margin_loss nn.functional.multilabel_margin_loss
    nn.functional.binary_cross_entropy nn.functional.rrelu polar""".split(),
    *(name for name in opinfo.ENTRIES if name.startswith(("mvlgamma", "polygamma", "special."))),
]
for _name in ("special.entr", "special.ndtr", "special.xlog1py"):
    LEFT_TO_ATEN.remove(_name)
# Their forward is fused, but their backward needs an op that has no lowering.
BACKWARD_IN_ATEN = ["as_strided", "nn.functional.soft_margin_loss", "unfold"]
BACKWARD_IN_ATEN += [f"nn.functional.interpolate.{mode}" for mode in ("linear", "bilinear", "bicubic")]
# They look at their tensors' values, so torch.compile breaks the graph there.
UNTRACEABLE = ["nn.functional.ctc_loss", "nn.functional.gaussian_nll_loss"]
INTEGER_CASTS = ("byte", "char", "short", "int", "long")


def _evaluate(function, samples, prepare, run=lambda fn, *args: fn(*args)):
    """For each sample, its results and then its gradients. `run` makes each of the two calls."""
    torch.default_generator.manual_seed(0)
    inputs = [prepare(tensors_in(sample.tensors)) for sample in samples]
    for tensors, sample in zip(inputs, samples, strict=True):
        for tensor, like in zip(tensors, sample.tensors, strict=True):
            tensor.requires_grad_(like.requires_grad)
    results = run(function, *itertools.chain(*inputs))
    differentiable = [result for result in results if result.requires_grad]
    if not differentiable:
        return tensors_in(results)
    weights = [_weights(result) for result in differentiable]
    wanted = [tensor for tensor in itertools.chain(*inputs) if tensor.requires_grad]
    found = run(functools.partial(torch.autograd.grad, allow_unused=True), differentiable, wanted, weights)
    return tensors_in(
        results,
        [torch.zeros_like(x) if grad is None else grad for grad, x in zip(found, wanted, strict=True)],
    )


def _weights(result):
    """In the result's layout, or else AOTAutograd would copy them."""
    return torch.empty_like(result).copy_((torch.arange(result.numel()) % 7 - 2.5).view(result.shape))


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
    # Eager's vector code differs from its scalar code in some zeros' signs, and its fmod can overflow.
    scalar = functools.cache(lambda: _evaluate(fn, samples, _with_gaps))
    spread = _with_gaps if name in opinfo.ELEMENTWISE else list

    @functools.cache
    def exact():
        # Eager's fused attention turns a row of NaN into zeros, if it is shorter than a vector.
        with sdpa_kernel(SDPBackend.MATH):
            return _evaluate(fn, samples, lambda ts: spread(in_float64(ts)))

    got, want = _evaluate(compiled, samples, copied), _evaluate(fn, samples, copied)
    for n, (ours, eager) in enumerate(zip(got, want, strict=True)):
        try:
            nearby = (
                _evaluate(fn, samples, lambda ts, seed=seed: one_rounding_away(ts, seed))[n]
                for seed in range(8 * (not extreme))
            )
            assert_same_values(ours, eager, lambda n=n: exact()[n], one_by_one=extreme, nearby=nearby)
            if extreme and name in opinfo.ELEMENTWISE:
                assert_same_zeros(ours, eager, lambda n=n: (scalar()[n], exact()[n]))
        except AssertionError as error:
            raise AssertionError(f"result {n} of {name} on {[s.text for s in samples]}: {error}") from None
    activities = []
    _evaluate(compiled, samples, list, lambda *call: activities.append(watch(*call)) or activities[-1].result)
    return activities


def _excuse(sample):
    """Why no backend can be held to this sample, if that is so."""
    try:
        _evaluate(_together([sample]), [sample], copied)
    except (RuntimeError, ValueError, IndexError):
        return "refused by eager"
    try:
        _evaluate(without_dynamo(_together([sample]), "aot_eager"), [sample], copied)
    except (DataDependentOutputException, DynamicOutputShapeException, GuardOnDataDependentSymNode):
        return "untraceable"  # torch.compile breaks the graph there
    return None


def check_samples(backend, name, samples, *, extreme=False):
    """Counts the samples: checked, with no ATen arithmetic in forward, with some in backward, and excused."""
    if not samples:
        return collections.Counter()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            forward, *backward = _compare(backend, name, samples, extreme)
        except Exception:
            excuses = [_excuse(sample) for sample in samples]
            if not any(excuses):
                raise
            others = [sample for sample, excuse in zip(samples, excuses, strict=True) if not excuse]
            excused = collections.Counter(filter(None, excuses))
            return excused + check_samples(backend, name, others, extreme=extreme)
    return collections.Counter(
        checked=len(samples),
        fused=len(samples) * (not forward.aten),
        backward_in_aten=len(samples) * any(activity.aten for activity in backward),
        launches=len(forward.kernels),
        contractions=len(forward.contractions),
    )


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
