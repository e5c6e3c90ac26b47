"""Torch's ahead-of-time route."""

import io

import pytest
import torch
import torch.nn.functional as F

import dvm_fusion
from dvm_fusion import _vm
from dvm_fusion._ir import serialize
from tests.harness.compilers import assert_same_call, copied, watch
from tests.harness.models import build_model
from tests.harness.processes import run_python


def saved(fn, backend, args, path, *, dynamic=None, **options):
    options["guard_filter_fn"] = dvm_fusion.keep_savable_guards
    compiled = torch.compile(fn, backend=backend, fullgraph=True, dynamic=dynamic, options=options)
    compiled.aot_compile((args, {})).save_compiled_function(str(path / "saved"))
    return (path / "saved").read_bytes()


def loaded(data):
    return torch.compiler.load_compiled_function(io.BytesIO(data))


def cached_layer(x, weight, cache, at):
    y = F.linear(x, weight).softmax(-1) * torch.tensor([2.0]) + x.cumsum(0).sum()
    cache.index_copy_(0, at, y[:1])
    return y, y.t(), x[0]


def layer_args(rows):
    return torch.randn(rows, 40), torch.randn(48, 40), torch.zeros(9, 48), torch.tensor([4])


@pytest.mark.usefixtures("cumsum_in_aten")
@pytest.mark.parametrize("dynamic", [False, True])
def test_saved_function_updates_and_aliases_as_eager_does(backend, dynamic, tmp_path):
    function = loaded(saved(cached_layer, backend, layer_args(5), tmp_path, dynamic=dynamic))
    function.save_compiled_function(str(tmp_path / "again"))
    function = loaded((tmp_path / "again").read_bytes())
    for args in map(layer_args, [5, 77][: 1 + dynamic]):
        assert_same_call(function, cached_layer, lambda args=args: copied(args), roundings=8)
    assert watch(function, *args).kernels
    with pytest.raises(RuntimeError, match="dtype mismatch"):
        function(args[0].double(), *args[1:])


def test_saved_function_checks_its_python_arguments(backend, tmp_path):
    def fn(x, negates, factor):
        return (-x if negates else x) * factor

    function = loaded(saved(fn, backend, (x := torch.ones(3), True, 2), tmp_path))
    assert function(x, True, 2).tolist() == [-2] * 3
    for others in [(False, 2), (True, 3)]:
        with pytest.raises(RuntimeError, match="check failed"):
            function(x, *others)


def test_saved_function_has_gradients(backend, tmp_path):
    def fn(x, weight):
        return torch.nn.functional.linear(x, weight).tanh().sum()

    args = [x.requires_grad_() for x in layer_args(33)[:2]]
    result = loaded(saved(fn, backend, args, tmp_path))(*args)
    activity = watch(torch.autograd.grad, result, args)
    torch.testing.assert_close(activity.result, torch.autograd.grad(fn(*args), args), rtol=1e-4, atol=1e-4)
    assert activity.kernels


def test_saved_function_with_nothing_to_compute(backend, tmp_path):
    x = torch.randn(3)
    assert loaded(saved(lambda x: x.contiguous(), backend, (x,), tmp_path))(x) is x


def test_backends_do_not_get_each_others_saved_graphs(backend, tmp_path):
    def fn(x):
        return x.sin() + 1

    x = torch.randn(9)
    for each in ("aot_eager", backend, "aot_eager"):
        torch.compile(fn, backend=each, fullgraph=True).aot_compile(((x,), {})).save_compiled_function(
            str(tmp_path / each)
        )
        assert bool(watch(loaded((tmp_path / each).read_bytes()), x).kernels) is (each == backend)


@pytest.mark.usefixtures("cumsum_in_aten")
def test_another_format_is_refused(backend, tmp_path, monkeypatch):
    data = saved(cached_layer, backend, layer_args(5), tmp_path)
    monkeypatch.setattr(serialize, "VERSION", 1000)
    with pytest.raises(
        ValueError, match=r"saved by dvm-fusion [\d.]+ in format \d+, and .* reads format 1000"
    ):
        loaded(data)


def forward(model, x):
    return model(x)


@torch.no_grad()
def test_saved_function_with_dynamic_shapes_and_a_float(backend, tmp_path):
    model, x = torch.nn.LayerNorm(8), torch.randn(7, 8)
    function = loaded(saved(forward, backend, (model, torch.randn(3, 8)), tmp_path, dynamic=True))
    activity = watch(function, model, x)
    torch.testing.assert_close(activity.result, model(x))
    assert activity.kernels
    model.eps = 1.0
    with pytest.raises(RuntimeError, match="eps == 1e-05"):
        function(model, x)


def test_saved_function_refuses_to_update_overlapping_arguments(backend, tmp_path):
    def fn(x, y):
        return x.add_(1) + y

    function, x = loaded(saved(fn, backend, (torch.ones(3), torch.ones(3)), tmp_path)), torch.zeros(7)
    assert function(x[:3], x[3:6]).tolist() == [1, 1, 1]
    with pytest.raises(ValueError, match="shares memory with another argument"):
        function(x[:3], x[1:4])
    assert x.tolist() == [1, 1, 1, 0, 0, 0, 0]


@torch.no_grad()
@pytest.mark.parametrize("freezing", [False, True])
def test_another_instruction_set(backend, freezing, tmp_path, monkeypatch):
    model, x, (best, *_, last) = torch.nn.Linear(64, 96), torch.randn(40, 64), _vm.INSTRUCTION_SETS * 2
    data = saved(forward, backend, (model, x), tmp_path, freezing=freezing, cpu_matmul=True)
    monkeypatch.setenv("DVM_FUSION_ISA", last)
    activity = watch(loaded(data), model, x)
    torch.testing.assert_close(activity.result, model(x))
    assert activity.contractions
    if freezing:
        monkeypatch.setattr(_vm, "INSTRUCTION_SETS", ("other",))
        with pytest.raises(ValueError, match=f"frozen for {best}, which this processor lacks"):
            loaded(data)


def logits(model, ids):
    return model(ids).logits


NEW_PROCESS = """
import sys, torch, torch._dynamo.convert_frame as dynamo
from dvm_fusion._planning.whole_graph import GraphPlanner
from tests.harness.compilers import watch
from tests.harness.models import build_model

dynamo.compile_frame = GraphPlanner.run = None
model, ids = build_model(sys.argv[2]).eval(), torch.arange(3, 19)[None]
with open(sys.argv[1], "rb") as file, torch.no_grad():
    activity = watch(torch.compiler.load_compiled_function(file), model, ids)
    torch.testing.assert_close(activity.result, model(ids).logits)
assert activity.kernels and activity.contractions
"""


@torch.no_grad()
@pytest.mark.parametrize("name", ["llama", pytest.param("bert", marks=pytest.mark.slow)])
def test_new_process_neither_traces_nor_plans_nor_compiles(backend, name, tmp_path):
    build_model("gpt2")  # transformers keeps a register of classes, which the other process fills otherwise
    saved(logits, backend, (build_model(name).eval(), torch.arange(16)[None]), tmp_path)
    run_python(
        "-c", NEW_PROCESS, tmp_path / "saved", name, env={"CXX": "/no/compiler", "INDUCTOR_NPU_TIER": "auto"}
    )
