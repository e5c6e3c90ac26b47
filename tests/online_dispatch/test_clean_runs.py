"""Right kernels never fail."""

import itertools
import re

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch._decomp import decomposition_table
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.harness.models import MODELS
from tests.harness.processes import run_python
from tests.online_dispatch.devices import OTHER_ROUNDING, Device, aten
from tests.online_dispatch.training import PRECISIONS, make_trainer

F = torch.nn.functional
ROUTINE_SKIPS = {"computes nothing", "returns uninitialised memory"}


def assert_clean_training(checked, step, kernels, steps):
    run = checked(lambda: [step() for _ in range(steps)], kernels)
    assert not run.failures, run.summary()
    assert run.counts["pass"] > 300 * steps
    assert {reason for _, reason in run.skipped} <= ROUTINE_SKIPS


@pytest.mark.parametrize("kernels", [{}, OTHER_ROUNDING], ids=["cpu", "other-rounding"])
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", MODELS)
def test_training_has_no_false_failure(checked, name, precision, kernels):
    assert_clean_training(checked, make_trainer(name, precision)[1], kernels, steps=2)


@pytest.mark.slow
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", MODELS)
def test_nor_has_a_larger_model_that_has_learnt_something(checked, name, precision):
    _, step = make_trainer(name, precision, width=128, batch=4, length=32)
    for _ in range(15):
        step()
    assert_clean_training(checked, step, OTHER_ROUNDING, steps=2)


def test_the_other_device_does_round_differently():
    x, weight = torch.randn(32, 256), torch.randn(256, 32)
    image, kernel = torch.randn(2, 8, 8, 8), torch.randn(4, 8, 3, 3)

    def results():
        return x @ weight, x.sum(1), x.softmax(1), F.layer_norm(x, [256]), F.conv2d(image, kernel)

    with Device(OTHER_ROUNDING):
        theirs = results()
    assert not any(map(torch.equal, results(), theirs))


@settings(max_examples=40, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    depth=st.sampled_from([1, 3, 64, 1000]),
    exponent=st.integers(-6, 1),
    offset=st.sampled_from([0, 1, 30]),
    seed=st.integers(0, 1000),
)
def test_no_scale_depth_or_offset_makes_a_right_kernel_fail(checked, dtype, depth, exponent, offset, seed):
    torch.manual_seed(seed)
    rows = 10.0 ** (exponent - 3 * torch.rand(12, 1))
    x = ((torch.randn(12, depth) + offset) * rows).to(dtype).requires_grad_()
    weight = torch.randn(depth, 7).to(dtype)

    def program():
        for result in (
            x @ weight,
            x.sum(1),
            x.mean(0),
            x.log_softmax(1),
            F.layer_norm(x, [depth]),
            F.gelu(x),
        ):
            result.backward(torch.randn_like(result))

    run = checked(program, OTHER_ROUNDING)
    assert not run.failures, run.summary()


@pytest.mark.parametrize("options", [{"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
def test_foreach_and_fused_optimizers_are_checked(checked, kind, options):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 2))
    optimizer, scaler = kind(model.parameters(), lr=0.1, **options), torch.amp.GradScaler("cpu")

    def train():
        for _ in range(2):
            scaler.scale(model(torch.randn(4, 8)).square().mean()).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
            scaler.step(optimizer)
            scaler.update()

    run = checked(train, ops=["_foreach_*", "_fused_*", "_amp_*"])
    assert not run.failures and run.counts["pass"] >= 8
    assert {reason for _, reason in run.skipped} <= {*ROUTINE_SKIPS, "is filtered out"}


def decomposed(op, *args, **kwargs):
    try:
        result = decomposition_table[op](*args, **kwargs)
    except Exception:
        result = NotImplemented
    return op(*args, **kwargs) if result is NotImplemented else result


def forward_and_backward(info, sample):
    torch.manual_seed(0)
    first, args, kwargs = inputs = tree_map_only(
        torch.Tensor,
        lambda tensor: tensor.detach().clone().requires_grad_(tensor.requires_grad),
        (sample.input, sample.args, sample.kwargs),
    )
    results = [
        leaf for leaf in tree_leaves(info.op(first, *args, **kwargs)) if isinstance(leaf, torch.Tensor)
    ]
    outputs = [leaf for leaf in results if leaf.requires_grad and leaf.layout == torch.strided]
    leaves = [leaf for leaf in tree_leaves(inputs) if getattr(leaf, "requires_grad", False)]
    grads = outputs and torch.autograd.grad(
        outputs, leaves, list(map(torch.randn_like, outputs)), allow_unused=True
    )
    return results + [grad for grad in grads if grad is not None]


def torch_samples(dtype):
    """A few of PyTorch's own sample inputs for each of its ops, with eager's results."""
    from torch.testing._internal.common_methods_invocations import op_db

    for info in op_db:
        # These return uninitialised memory, or need CUDA.
        if dtype in info.supported_dtypes("cpu") and not re.search("empty|resize|jiterator", info.name):
            grad = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
            samples = list(itertools.islice(info.sample_inputs("cpu", dtype, requires_grad=grad), 40))
            for sample in samples[:: len(samples) // 4 + 1]:
                try:
                    yield info, sample, forward_and_backward(info, sample)
                except (RuntimeError, TypeError, ValueError):
                    continue


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64, torch.int64], ids=str)
def test_no_op_of_torch_fails_or_changes(checked, dtype):
    # Under any dispatch mode, torch itself differentiates these by another formula.
    other_formula = {"prod", "masked.prod", "masked_fill"}
    tested = 0
    for number, (info, sample, expected) in enumerate(torch_samples(dtype)):
        results = []
        run = checked(lambda: results.extend(forward_and_backward(info, sample)), out=str(number))  # noqa: B023
        # This kernel is wrong: in half precision it gives NaN for results of about 1,000.
        is_broken = info.name == "matrix_exp" and dtype is torch.bfloat16
        assert is_broken or not run.failures, f"{info.name}: {run.summary()}"
        if info.name not in other_formula:
            torch.testing.assert_close(results, expected, rtol=0, atol=0, equal_nan=True, msg=info.name)
        tested += 1
    assert tested > 700


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_no_op_of_torch_fails_when_computed_by_its_decomposition(checked):
    # The decomposition of attention returns the weights where the kernel returns their log-sum-exp.
    ops = [op for op in decomposition_table if isinstance(op, torch._ops.OpOverload)]
    ops = [op for op in ops if not (op.is_view or op._schema.is_mutable or "attention" in op.name())]
    for number, (info, sample, _) in enumerate(torch_samples(torch.float32)):
        run = checked(lambda: forward_and_backward(info, sample), dict.fromkeys(ops, decomposed), str(number))  # noqa: B023
        assert not run.failures, f"{info.name}: {run.summary()}"


WILD = {
    "pooling": lambda wild: aten.adaptive_max_pool2d_backward(*torch.ones(2, 1, 2, 2), wild.view(1, 2, 2)),
    "embedding": lambda wild: aten.embedding_dense_backward(torch.ones(4, 2), wild, 3, -1, True),
    "likelihood": lambda wild: aten.nll_loss_backward(
        torch.ones(4), torch.ones(4, 3), wild, None, 0, -100, wild[0] * 1.0
    ),
    "division": lambda wild: wild.div(torch.full((4,), -1), rounding_mode="trunc"),
}


@pytest.mark.parametrize("case", WILD)
def test_wild_integers_reach_no_kernel_that_trusts_them(checked, case):
    ops = (aten.adaptive_max_pool2d_backward, aten.embedding_dense_backward, aten.nll_loss_backward, aten.div)
    wild = torch.tensor([0, 1 << 40, -(1 << 63), 1])
    run = checked(lambda: WILD[case](wild), dict.fromkeys(ops, lambda op, x, *_, **__: x.clone()))
    assert "would crash the CPU's kernel" in run.summary()


@pytest.mark.slow
def test_no_input_crashes_the_reference_of_any_op_of_torch():
    printed = run_python("-m", "tests.online_dispatch.wild_inputs", timeout=900).stdout
    assert "crashed" not in printed and int(printed.split()[-1]) > 900, printed
