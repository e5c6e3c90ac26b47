"""What users expect of any torch.compile backend."""

import collections
import concurrent.futures

import hypothesis
import pytest
import torch
import torch.nn.functional as F

from tests.harness.compilers import assert_same_bits, assert_same_call, assert_same_values, check, watch
from tests.harness.edge_cases import CASES
from tests.harness.programs import SETTINGS, check_program, programs

LEFT_TO_ATEN = {"overlapping_arguments": {"as_strided_scatter"}}


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("name", CASES)
def test_edge_case(backend, name, dynamic):
    fn, make_inputs = CASES[name]
    compiled = torch.compile(fn, backend=backend, fullgraph=True, dynamic=dynamic)
    for call in range(len(make_inputs())):
        assert_same_call(compiled, fn, lambda call=call: make_inputs()[call])
    activity = watch(compiled, *make_inputs()[-1])
    assert activity.kernels
    assert activity.aten - {"copy_"} == LEFT_TO_ATEN.get(name, set())


def test_backward_is_fused(backend):
    def fn(x, weight):
        return F.gelu(F.layer_norm(x, (33,), weight)).logsumexp(-1).sum()

    args = torch.randn(7, 33, requires_grad=True), torch.randn(33, requires_grad=True)
    compiled = torch.compile(fn, backend=backend)
    torch.autograd.grad(compiled(*args), args)
    loss = compiled(*args)
    activity = watch(torch.autograd.grad, loss, args, torch.ones(()))
    assert activity.kernels
    assert not activity.aten
    torch.testing.assert_close(activity.result, torch.autograd.grad(fn(*args), args))


def test_new_shapes_build_no_new_graph(backend):
    def fn(x, bias):
        left, right = (x + bias).chunk(2, -1)
        return torch.cat([right, -left], -1).view(-1, x.shape[-1]).softmax(-1) / x.shape[0]

    compiled = torch.compile(fn, backend=backend, dynamic=True)
    compiled(torch.randn(3, 5, 8), torch.randn(8))
    with torch.compiler.set_stance("fail_on_recompile"):
        for shape in [(2, 7, 12), (9, 4, 600), (31, 3, 34)]:
            args = torch.randn(shape), torch.randn(shape[-1])
            activity = watch(compiled, *args)
            torch.testing.assert_close(activity.result, fn(*args))
            assert activity.kernels
            assert not activity.aten


def test_sizes_that_depend_on_data(backend):
    def fn(x):
        chosen = x[x > 0]
        return (chosen.log() * 2).sum(), chosen + 1

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        check(backend, fn, (torch.randn(50),), (-torch.ones(50),), (torch.randn(50),), aten={"index"})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(backend, dtype):
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.LayerNorm(32))
    x = torch.randn(5, 16)

    def step(forward, enabled=True):
        with torch.autocast("cpu", dtype, enabled):
            y = forward(x)
        return y, *torch.autograd.grad(y.float().sin().sum(), list(model.parameters()))

    compiled = torch.compile(model, backend=backend)
    step(compiled)
    activity = watch(step, compiled)
    # The input is rounded to half precision first, so eager's result for one that lies as near is as right.
    nearby = [
        step(lambda x: model(x * (1 + torch.randn_like(x) * torch.finfo(dtype).eps / 4))) for _ in range(8)
    ]
    for got, want, exact, *others in zip(
        activity.result, step(model), step(model, enabled=False), *nearby, strict=True
    ):
        assert_same_values(got, want, exact.detach, nearby=others)
    assert len(activity.kernels) >= 4


def test_graph_break(backend):
    def fn(x):
        y = x.sin() + 1
        return y.cos() * 2 if y.sum() > 0 else y

    x = torch.rand(9)
    compiled = torch.compile(fn, backend=backend)
    compiled(x)
    activity = watch(compiled, x)
    torch.testing.assert_close(activity.result, fn(x))
    assert len(activity.kernels) == 2


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.bfloat16], ids=str)
def test_thin_matrix_products_keep_their_dtype(backend, dtype):
    def fn(x):
        y = x * 2
        return y @ y.mT, y[0] @ y[1].T, y.mT @ y

    x, compiled = torch.randint(-9, 9, (4, 1, 64)).to(dtype), torch.compile(fn, backend=backend)
    assert_same_call(compiled, fn, lambda: (x,))
    assert watch(compiled, x).kernels


@pytest.mark.parametrize("p", [0.3, 1.0])
@pytest.mark.parametrize("transposed", [False, True])
def test_seeded_run_draws_eagers_numbers(backend, p, transposed):
    def fn(x):
        return F.dropout(x.tanh(), p) + torch.rand(x.shape)

    x = torch.randn(40, 70).t() if transposed else torch.randn(70, 40)
    compiled = torch.compile(fn, backend=backend)
    results = []
    for function in (compiled, fn):
        torch.manual_seed(1)
        results.append((function(x), torch.rand(3)))
    torch.testing.assert_close(*results)
    activity = watch(compiled, x)
    assert len(activity.kernels) == 1
    assert "mul" not in activity.aten


def test_complex_tensors_run_in_aten(backend):
    x = torch.randn(9, dtype=torch.complex64)
    check(backend, lambda x: (x * x).abs() + 1, (x,), kernels=1, aten={"mul", "abs"})


def test_negated_view(backend):
    x = torch.randn(9, dtype=torch.complex64).conj().imag
    assert x.is_neg()
    torch.testing.assert_close(torch.compile(lambda x: x * 2 + 1, backend=backend)(x), x * 2 + 1)


@pytest.mark.parametrize("index", [5, -1, 2**40])
def test_index_out_of_range_raises(backend, index):
    compiled = torch.compile(lambda table, ids: F.embedding(ids, table) * 2, backend=backend)
    with pytest.raises(IndexError, match=f"_embedding_mul: index {index} is out of range .* size 5"):
        compiled(torch.randn(5, 3), torch.tensor([0, index, 1]))


def test_integer_division_by_zero_raises(backend):
    compiled = torch.compile(lambda a, b: a // b + 1, backend=backend)
    with pytest.raises(RuntimeError, match="ZeroDivisionError in "):
        compiled(torch.arange(5), torch.tensor([1, 2, 0, 4, 5]))


def test_unused_side_of_a_cat_raises_nothing(backend):
    def fn(a, b, ids):
        return torch.cat([a.div(b, rounding_mode="trunc"), a[ids], a]) + 1

    check(backend, fn, (torch.arange(5), torch.arange(1, 6), torch.tensor([4, -5])), kernels=1)


def test_callable_from_several_threads(backend):
    def fn(x):
        return (x * 2).softmax(-1), x.sum(0)

    compiled = torch.compile(fn, backend=backend, dynamic=True)
    inputs = [torch.randn(50 + 7 * n, 900 + n) for n in range(4)]
    expected = [compiled(x) for x in inputs]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(compiled, inputs * 25))
    assert_same_bits(results, expected * 25)
    torch.testing.assert_close(expected, [fn(x) for x in inputs])


def test_activation_checkpointing(backend):
    def fn(x):
        block = lambda x: F.dropout(x.sin() @ x, 0.5).tanh()  # noqa: E731
        return torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False).sum()

    x = torch.randn(6, 6, requires_grad=True)
    gradients = []
    for function in (torch.compile(fn, backend=backend), fn):
        torch.manual_seed(1)
        gradients.append(watch(lambda f=function: torch.autograd.grad(f(x), x)))
    torch.testing.assert_close(gradients[0].result, gradients[1].result)
    assert gradients[0].kernels


def test_negated_remainder_of_a_size(backend):
    check(backend, lambda x: x.roll(2, -1) + 1, (torch.randn(3, 7),), (torch.randn(4, 9),), dynamic=True)


@pytest.mark.parametrize(("unfused", "count"), [(False, 40), (True, 15)])
def test_random_programs(backend, unfused, count):
    counts = collections.Counter()

    @hypothesis.seed(0)
    @hypothesis.settings(SETTINGS, max_examples=count)
    @hypothesis.given(programs(unfused))
    def gives_eagers_answer(program):
        counts.update(check_program(program, backend))

    gives_eagers_answer()
    assert counts["with kernels"] >= 0.6 * count
    assert min(counts["with gradients"], counts["dynamic"]) > 0, counts


def test_assertion_on_a_tensor(backend):
    def fn(x):
        torch._assert_async((x > 0).all(), "must be positive")
        return x.log()

    check(backend, fn, (torch.rand(5) + 1,), aten={"_assert_async"})
    with pytest.raises(RuntimeError, match="must be positive"):
        torch.compile(fn, backend=backend)(-torch.ones(5))


def test_control_flow(backend):
    def fn(x):
        y = torch.cond(x.sum() > 0, lambda a: a.sin() + 1, lambda a: a.cos() * 2, (x,))
        return torch.while_loop(lambda i, a: i < 3, lambda i, a: (i + 1, a * 2), (torch.tensor(0), y))[1] + 1

    compiled = torch.compile(fn, backend=backend, fullgraph=True)
    for x in (torch.rand(9), -torch.rand(9)):
        torch.testing.assert_close(compiled(x), fn(x))
    assert not watch(compiled, x).aten & {"sin", "cos", "mul", "add"}


@pytest.mark.parametrize("dynamic", [False, True])
def test_gradient_through_a_repeated_region(backend, dynamic):
    """The region hands its input back to be saved, so what went into it must not be overwritten later."""
    block = torch.compiler.nested_compile_region(lambda x: x.sin())

    def fn(x):
        return block(block(x)).pow(2).sum()

    x = torch.randn(8, 64, requires_grad=True)
    compiled = torch.compile(fn, backend=backend, fullgraph=True, dynamic=dynamic)
    torch.autograd.grad(compiled(x), x)
    activity = watch(lambda: torch.autograd.grad(compiled(x), x))
    torch.testing.assert_close(activity.result[0], 2 * x.sin().sin() * x.sin().cos() * x.cos())
    assert activity.kernels
    assert not activity.aten & {"sin", "cos", "mul"}


@pytest.mark.parametrize("mode", [None, *torch._inductor.list_mode_options()])
def test_every_mode_is_accepted(backend, mode):
    compiled = torch.compile(lambda x: x * 2 + 1, backend=backend, mode=mode)
    assert compiled(torch.ones(3)).tolist() == [3, 3, 3]
    assert len(watch(compiled, torch.ones(3)).kernels) == 1


@pytest.mark.usefixtures("cumsum_in_aten")
@pytest.mark.parametrize(
    ("dynamic", "ours"), [(False, True), pytest.param(True, True, marks=pytest.mark.slow), (True, False)]
)
def test_convolutions_run_channels_last_and_results_keep_eagers_strides(backend, dynamic, ours):
    def fn(x, first, second):
        y = F.max_pool2d(F.conv2d(x, first).relu(), 2)
        z = F.conv2d(y, second, padding=1) + y
        return z, z.flatten(1), y.cumsum(1), z.mean((2, 3))

    weights = [torch.randint(-2, 3, shape).float() for shape in [(8, 3, 3, 3), (8, 8, 3, 3)]]
    calls = [(torch.randint(-2, 3, (n, 3, 5 * n, 12)).float(), *weights) for n in (2, 3)[: 1 + dynamic]]
    aten = {"cumsum"} if ours else {"convolution", "max_pool2d_with_indices", "cumsum"}
    for wanted in (True, False):
        options = {"cpu_matmul": ours} | ({} if wanted else {"layout_optimization": False})
        check(backend, fn, *calls, aten=aten, dynamic=dynamic, options=options)
        compiled = torch.compile(fn, backend=backend, fullgraph=True, dynamic=dynamic, options=options)
        compiled(*calls[-1])
        with torch.profiler.profile(record_shapes=True) as profile:
            compiled(*calls[-1])
        seen = [
            e.structured_input_strides[0][1] for e in profile.events() if e.name.endswith("::convolution")
        ]
        assert [stride == 1 for stride in seen] == [wanted and not ours, wanted]
        torch.compiler.reset()
