"""What makes a backend fast, tested without a clock."""

import functools
import sys

import pytest
import torch
import torch.nn.functional as F

import dvm_fusion
from dvm_fusion import _vm
from tests.harness.compilers import watch
from tests.harness.model_checks import assert_each_close
from tests.harness.models import build_model, make_batch


def event_names(fn, *args):
    with torch.autograd.profiler.profile(use_kineto=False) as profile:
        fn(*args)
    return [event.name for event in profile.function_events]


@pytest.mark.parametrize("setting", ["0", "1"])
def test_own_matmul(backend, setting, monkeypatch):
    monkeypatch.setenv("DVM_FUSION_CPU_MATMUL", setting)

    def fn(x, weight, bias):
        y = F.linear(x, weight, bias).tanh()
        return (y @ y.mT).sum(0) @ y[0]

    args = [torch.randn(shape).div(8).requires_grad_() for shape in [(2, 40, 64), (48, 64), (48,)]]

    def step(function):
        return (y := function(*args)), torch.autograd.grad(y.square().sum(), args)

    compiled = torch.compile(fn, backend=backend)
    assert_each_close(step(compiled), step(fn))
    names = event_names(step, compiled)
    in_aten = sum(names.count(f"aten::{op}") for op in ("mm", "addmm", "bmm"))
    assert (names.count("dvm::matmul"), in_aten) == ((9, 0) if setting == "1" else (0, 9))


def test_short_matmuls_are_ours(backend, monkeypatch):
    monkeypatch.setenv("DVM_FUSION_CPU_MATMUL", "1")
    compiled = torch.compile(lambda x, w: (x @ w).softmax(-1), backend=backend, dynamic=True)
    for *batch, rows, k, columns in [(50, 64, 48), (50, 3, 48), (31, 64, 30), (90, 5, 7, 6), (3, 70, 8, 9)]:
        x, weight = torch.randn(*batch, rows, k), torch.randn(*batch, k, columns) / 8
        assert_each_close(compiled(x, weight), (x @ weight).softmax(-1))
        assert {"dvm::matmul", "aten::mm", "aten::bmm"} & set(event_names(compiled, x, weight)) == {
            "dvm::matmul"
        }


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("has_amx", [False, True])
def test_half_precision_matmul_is_ours_unless_the_processor_has_amx(backend, dtype, has_amx, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": has_amx, "amx_fp16": has_amx})
    args = [torch.randint(-2, 3, shape).to(dtype) for shape in [(40, 64), (48, 64), (48,)]]
    compiled = torch.compile(lambda *x: F.linear(*x).relu(), backend=backend)
    assert torch.equal(compiled(*args), F.linear(*args).relu())
    is_ours = not has_amx and _vm.INSTRUCTION_SETS[0].startswith("avx")
    assert ("dvm::matmul" in event_names(compiled, *args)) == is_ours


def test_wrong_matmul_setting(backend, monkeypatch):
    compiled = torch.compile(lambda x: (x @ x).relu(), backend=backend)
    compiled(torch.ones(2, 2))
    monkeypatch.setenv("DVM_FUSION_CPU_MATMUL", "yes")
    with pytest.raises(Exception, match="DVM_FUSION_CPU_MATMUL must be 0 or 1, not 'yes'"):
        compiled(torch.ones(3, 3))


@pytest.mark.parametrize(
    ("fn", "requires_grad", "is_direct"),
    [
        (lambda x: x.sin(), False, True),
        (lambda x: x.detach().sin(), True, False),
        (lambda x: x.add_(1).sin(), False, False),
        (lambda x: (x.sin(), x[1:]), False, False),
    ],
)
def test_autograds_wrapper_is_left_out_only_where_it_has_no_job(backend, fn, requires_grad, is_direct):
    compiled, x = torch.compile(fn, backend=backend), torch.ones(4, requires_grad=requires_grad)
    compiled(x)
    assert any("AOTDispatcher" in name for name in event_names(compiled, x)) is not is_direct


def test_autograds_wrapper_stays_if_its_record_has_an_unknown_entry(backend, monkeypatch):
    from torch._functorch._aot_autograd.schemas import ViewAndMutationMeta

    complete = ViewAndMutationMeta.__post_init__
    monkeypatch.setattr(
        ViewAndMutationMeta, "__post_init__", lambda self: complete(self) or setattr(self, "new", [0])
    )
    compiled, x = torch.compile(lambda x: x.sin(), backend=backend), torch.ones(4)
    assert watch(compiled, x).kernels
    assert any("AOTDispatcher" in name for name in event_names(compiled, x))


def test_direct_call_marks_dynamic_results_for_the_next_graph(backend):
    first, second = (
        torch.compile(torch.sin, backend=backend, dynamic=True),
        torch.compile(lambda x: x + 1, backend=backend),
    )
    second(first(torch.ones(3)))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert second(first(torch.zeros(9))).tolist() == [1] * 9


def test_a_hundred_lengths_build_no_kernel(backend, monkeypatch):
    model = build_model("llama", layers=1).eval().requires_grad_(False)
    compiled = torch.compile(model, backend=backend)
    for length in (5, 7):
        compiled(**make_batch("llama", length=length))
    monkeypatch.setattr(_vm, "Kernel", lambda *args: pytest.fail("a kernel was built"))
    with torch.compiler.set_stance("fail_on_recompile"):
        for length in range(8, 108):
            logits = compiled(**(batch := make_batch("llama", length=length))).logits
    assert_each_close(logits, model(**batch).logits)
    assert watch(compiled, **batch).kernels


def peak_bytes(step):
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    changes = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = torch.tensor([event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())])
    return held.cumsum(0).max().item()


@pytest.mark.parametrize(
    "name", ["gpt2", *(pytest.param(n, marks=pytest.mark.slow) for n in ("bert", "llama", "resnet"))]
)
def test_training_step_needs_no_more_memory_than_eager(backend, name):
    model, batch = build_model(name), make_batch(name, batch=4, length=64)

    def step(forward):
        forward(**batch).loss.backward()
        model.zero_grad()

    compiled = torch.compile(model, backend=backend)
    dvm_fusion.empty_cache()
    step(compiled)
    assert watch(step, compiled).kernels
    ours = (
        peak_bytes(lambda: step(compiled)) + dvm_fusion.arena_bytes()
    )  # the profiler does not see the arena
    assert 100_000 < ours <= peak_bytes(lambda: step(model))


@pytest.mark.usefixtures("our_contractions")
def test_a_large_training_step_has_an_arena_within_a_tenth_of_eagers_peak(backend):
    layers = [(torch.nn.Conv2d(32, 32, 1), torch.nn.BatchNorm2d(32), torch.nn.ReLU()) for _ in range(9)]
    model, x = torch.nn.Sequential(*sum(layers, ())), torch.randn(8, 32, 32, 32)

    def step(forward):
        forward(x).square().mean().backward()
        model.zero_grad()

    compiled = torch.compile(model, backend=backend)
    dvm_fusion.empty_cache()
    step(compiled)
    assert dvm_fusion.arena_bytes() >= x.nbytes
    assert peak_bytes(lambda: step(compiled)) + dvm_fusion.arena_bytes() <= 1.1 * peak_bytes(
        lambda: step(model)
    )


@pytest.mark.parametrize("freezing", [False, True])
@pytest.mark.parametrize(
    "name", ["resnet", *(pytest.param(n, marks=pytest.mark.slow) for n in ("gpt2", "bert", "llama"))]
)
@torch.no_grad()
def test_inference_needs_no_more_memory_than_eager(backend, name, freezing):
    """Freezing may add one copy of the weights."""
    model, batch = build_model(name).eval(), make_batch(name, batch=4, length=64)
    compiled = torch.compile(model, backend=backend, options={"freezing": freezing})
    compiled(**batch)
    assert watch(compiled, **batch).contractions
    dvm_fusion.empty_cache()
    model.load_state_dict(model.state_dict())  # so that the next call packs them again
    ours = peak_bytes(lambda: compiled(**batch)) + dvm_fusion.arena_bytes()
    weights = sum(weight.nbytes for weight in model.parameters())
    assert 100_000 < ours <= peak_bytes(lambda: model(**batch)) + freezing * weights


def python_calls(fn, *args):
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        fn(*args)
    finally:
        sys.setprofile(None)
    return len(calls)


@pytest.mark.usefixtures("cumsum_in_aten")
@pytest.mark.parametrize("dynamic", [False, True])
def test_no_python_runs_between_steps(backend, dynamic):
    def fn(x, weight, layers):
        for _ in range(layers):
            x = (x @ weight.t()).softmax(0).cumsum(1).tanh()
        return x

    counts, args = [], (torch.randn(6, 5), torch.randn(5, 5))
    for layers in (1, 6):
        torch.compiler.reset()
        compiled = torch.compile(functools.partial(fn, layers=layers), backend=backend, dynamic=dynamic)
        compiled(*args)
        assert len(watch(compiled, *args).kernels) == 2 * layers
        counts.append(python_calls(compiled, *args))
    assert counts[0] == counts[1]
