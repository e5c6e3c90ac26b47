"""Each lowering against eager, on PyTorch's own samples. Graphs are traced without Dynamo, for speed."""

import contextlib

import pytest
import torch
from torch._functorch.aot_autograd import aot_function
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._pytree import tree_leaves

from dvm_fusion._fx.compile import compile_graph
from tests.harness import opinfo
from tests.harness.compilers import assert_same_values, copied, in_float64, tensors_in

POINTWISE = """abs acos acosh add addcdiv addcmul asin asinh atan atan2 atanh bitwise_and bitwise_left_shift
bitwise_not bitwise_or bitwise_right_shift bitwise_xor ceil clamp clamp_max clamp_min copysign cos cosh
deg2rad div.floor_rounding div.no_rounding_mode div.trunc_rounding eq erf erfc exp exp2 expm1 fill floor
floor_divide fmax fmin fmod frac ge gt heaviside hypot isfinite isinf isnan isneginf isposinf le lerp log
log10 log1p log2 logaddexp logaddexp2 logical_and logical_not logical_or logical_xor logit lt masked_fill
maximum minimum mul nan_to_num ne neg pow rad2deg reciprocal remainder round round.decimals_3
round.decimals_neg_3 rsqrt rsub sgn sigmoid sign signbit sin sinc sinh special.xlog1py sqrt square sub tan
tanh trunc where xlogy bool byte char short int long half bfloat16 float double""".split()
NEURAL = """celu elu gelu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish prelu relu
relu6 selu silu softplus softshrink softsign tanhshrink threshold layer_norm group_norm batch_norm rms_norm
normalize softmin cross_entropy nll_loss mse_loss l1_loss smooth_l1_loss huber_loss soft_margin_loss
binary_cross_entropy_with_logits pad.constant""".split()
REDUCTIONS = """all amax amin aminmax any argmax argmin count_nonzero linalg.vector_norm log_softmax logsumexp
max.reduction_no_dim max.reduction_with_dim mean min.reduction_no_dim min.reduction_with_dim nansum prod
softmax std std_mean sum var var_mean""".split()
SHAPES = """__getitem__ cat chunk clone diagonal expand flip full_like gather index_select narrow new_full
ones_like permute repeat reshape roll select select_scatter slice slice_scatter split split_with_sizes
squeeze stack t transpose tril triu unbind unfold unsqueeze view zeros_like""".split()
NAMES = [*POINTWISE, *(f"nn.functional.{name}" for name in NEURAL), *REDUCTIONS, *SHAPES]
# Their gradients scatter, scan, or hold a tensor constant or a lazy zero.
GRADIENT_IN_ATEN = """__getitem__ diagonal gather index_select max.reduction_with_dim min.reduction_with_dim
nn.functional.soft_margin_loss prod sgn unfold""".split()
pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom")
UNTRACEABLE = DataDependentOutputException, DynamicOutputShapeException, GuardOnDataDependentSymNode
OTHER_DTYPES = "float64 float16 bfloat16 int64 int32 int16 int8 uint8 bool".split()


def results_and_gradients(fn, tensors):
    results = [leaf for leaf in tree_leaves(fn(*tensors)) if isinstance(leaf, torch.Tensor)]
    differentiable = [result for result in results if result.requires_grad]
    if not differentiable:
        return results
    weights = [(torch.arange(r.numel()) % 7 - 2.5).view(r.shape).to(r.dtype) for r in differentiable]
    wanted = [tensor for tensor in tensors if tensor.requires_grad]
    return tensors_in(results, torch.autograd.grad(differentiable, wanted, weights, materialize_grads=True))


def check_sample(sample):
    """Returns whether kernels did all the work."""
    graphs = []

    def compiler(module, _):
        graphs.append(compile_graph(module))
        graphs[-1].run._boxed_call = True
        return graphs[-1].run

    def fn(*tensors):
        # The copy makes a kernel read through a result that is only a view.
        return [leaf.clone() for leaf in tree_leaves(sample.fn(*tensors)) if isinstance(leaf, torch.Tensor)]

    def run(function, prepare):
        inputs = prepare(tensors_in(sample.tensors))
        pairs = zip(inputs, sample.tensors, strict=True)
        return results_and_gradients(function, [x.requires_grad_(like.requires_grad) for x, like in pairs])

    got = run(aot_function(fn, compiler, keep_inference_input_mutations=True), copied)
    for n, (ours, eager) in enumerate(zip(got, run(fn, copied), strict=True)):
        try:
            assert_same_values(ours, eager, lambda n=n: run(fn, in_float64)[n])
        except AssertionError as error:
            raise AssertionError(f"result {n} of {sample.text}: {error}") from None
    return not any(graph.support.reasons for graph in graphs)


def check_samples(name, dtype, limit, requires_grad=False):
    fused = []
    for sample in opinfo.samples(name, dtype, limit=limit, requires_grad=requires_grad):
        # torch.compile would break the graph there.
        with contextlib.suppress(*UNTRACEABLE):
            fused.append(check_sample(sample))
    return fused


def main_dtype(name):
    return torch.float32 if torch.float32 in opinfo.OPS[name].supported_dtypes("cpu") else torch.int64


@pytest.mark.parametrize("name", NAMES)
def test_operator(name):
    fused = check_samples(name, main_dtype(name), limit=5)
    assert sum(fused) > len(fused) / 2


@pytest.mark.parametrize("name", [name for name in NAMES if opinfo.OPS[name].supports_autograd])
def test_gradient(name):
    fused = check_samples(name, torch.float32, limit=3, requires_grad=True)
    assert any(fused) or (fused and name in GRADIENT_IN_ATEN)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_operator_in_every_dtype(name):
    fused = check_samples(name, torch.float32, limit=40)
    for dtype in OTHER_DTYPES:
        fused += check_samples(name, getattr(torch, dtype), limit=5)
    for dtype in (torch.float32, torch.bfloat16) * opinfo.OPS[name].supports_autograd:
        check_samples(name, dtype, limit=12, requires_grad=True)
    assert sum(fused) > len(fused) / 2
