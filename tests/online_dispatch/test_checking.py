"""The mode in a user's program: where it says a call came from, what it selects, and what it leaves alone."""

import copy
import inspect
import random

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import online_dispatch
from online_dispatch import _run, check
from online_dispatch._intercept.compiled import COMPILES_UNDER_MODES
from tests.harness.processes import run_python
from tests.online_dispatch.devices import BAD_TANH, BAD_TANH_BACKWARD, Device, aten, scaled
from tests.online_dispatch.training import TANH_LINE, Block, Net, make_trainer, train

F = torch.nn.functional


def test_a_failure_names_its_op_module_line_step_and_phase(checked):
    run = checked(lambda: train(2), BAD_TANH)
    assert isinstance(run, TorchDispatchMode)
    assert [(call.op, call.module, call.step, call.phase) for call in run.failures] == [
        ("aten.tanh.default", f"Net.blocks.{block}", step, "forward") for step in (0, 1) for block in (0, 1)
    ]
    call = run.failures[0]
    assert call.source == (inspect.getfile(Block), TANH_LINE, "forward")
    assert "train" in [frame.function for frame in call.stack]
    assert f"training.py:{TANH_LINE}" in str(call)


@pytest.mark.parametrize(
    "reentrant", [None, False, True], ids=["plain", "checkpoint", "reentrant checkpoint"]
)
def test_a_backward_op_points_to_its_forward_line(checked, reentrant):
    model = (
        Net() if reentrant is None else Net(lambda block, x: checkpoint(block, x, use_reentrant=reentrant))
    )
    run = checked(lambda: train(1, model), BAD_TANH_BACKWARD, ops="tanh_backward")
    assert [(call.module, call.phase, call.source.line) for call in run.failures] == [
        ("Net.blocks.1", "backward", TANH_LINE),
        ("Net.blocks.0", "backward", TANH_LINE),
    ]
    assert run.failures[0].stack[-1].function == "train"


def test_so_does_the_backward_of_a_view_and_of_a_custom_function(checked):
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x + x)
        backward = staticmethod(lambda context, grad: grad.tanh())

    def program():
        x = Double.apply(torch.ones(4, requires_grad=True))
        x = x[1:]
        x.sum().backward()

    first = inspect.getsourcelines(program)[1]
    run = checked(program, BAD_TANH | {aten.slice_backward.default: scaled(2)})
    lines = [
        [frame.line for frame in call.forward_stack if frame.function == "program"] for call in run.failures
    ]
    assert lines == [[first + 2], [first + 1]]


def test_the_optimizer_is_a_phase(checked):
    run = checked(lambda: train(1), {aten.add_.Tensor: lambda op, x, *_, **__: x})
    assert {(call.phase, call.module) for call in run.failures} == {("optimizer", "")}


def test_modules_are_named_when_called_by_forward_or_made_on_the_fly(checked):
    model = Net(lambda block, x: torch.nn.Tanh()(x))
    run = checked(lambda: model.forward(torch.ones(4)), BAD_TANH)
    assert [call.module for call in run.failures] == ["Net.Tanh"] * 2


@pytest.mark.parametrize(
    ("steps", "expected"),
    [(2, [2]), ([0, 3], [0, 3]), (range(1, 3), [1, 2]), ("0,3-", [0, 3, 4]), ("1-2", [1, 2])],
)
def test_steps(checked, steps, expected):
    assert (
        sorted({call.step for call in checked(lambda: train(5), BAD_TANH, steps=steps).failures}) == expected
    )


def test_steps_counted_by_hand_replace_the_optimizer(tmp_path):
    with Device(BAD_TANH), check(tmp_path, quiet=True) as run:
        for _ in range(3):
            train(1)
            run.step()
    assert [call.step for call in run.failures] == [0, 0, 1, 1, 2, 2]


def test_two_optimizers_make_one_step(checked):
    model = Net()
    optimizers = [torch.optim.SGD(block.parameters()) for block in model.blocks]

    def program():
        for _ in range(3):
            model(torch.ones(4)).backward()
            for optimizer in optimizers:
                optimizer.step()

    assert [call.step for call in checked(program, BAD_TANH).failures] == [0, 0, 1, 1, 2, 2]


def test_an_optimizer_that_calls_its_base_class_makes_one_step(checked):
    class Derived(torch.optim.SGD):
        def step(self):
            return super().step()

    model = Net()
    torch.optim.SGD(model.parameters())  # From here on, the base class's step runs the hooks too.
    optimizer = Derived(model.parameters())

    def program():
        for _ in range(3):
            model(torch.ones(4)).backward()
            optimizer.step()

    assert [call.step for call in checked(program, BAD_TANH).failures] == [0, 0, 1, 1, 2, 2]


def test_the_mode_leaves_the_stack_for_a_filtered_step_and_returns_to_its_place(tmp_path):
    stacks, optimizer = [], torch.optim.SGD(Net().parameters())
    with Device({}) as below, check(tmp_path, steps=[1], quiet=True) as run, Device({}) as above:
        for _ in range(3):
            stacks.append(_get_current_dispatch_mode_stack())
            torch.ones(1), optimizer.step()
    assert stacks == [[below, above], [below, run, above], [below, above]]
    assert _get_current_dispatch_mode_stack() == []


@pytest.mark.parametrize(
    "pattern", ["tanh", "aten.tanh", "aten::tanh", "aten.tanh.default", "ta?h", aten.tanh]
)
def test_ops(checked, pattern):
    assert checked(lambda: train(1), BAD_TANH, ops=pattern).counts["fail"] == 2
    assert checked(lambda: train(1), BAD_TANH, ops=[pattern]).counts["pass"] == 0
    assert checked(lambda: train(1), BAD_TANH, skip_ops=pattern).counts["fail"] == 0


@pytest.mark.parametrize("pattern", ["blocks.1", "Net.blocks.1", "*.1", ["nothing", "1"]])
def test_modules(checked, pattern):
    run = checked(lambda: train(1), BAD_TANH | BAD_TANH_BACKWARD | {aten.addmm: scaled(2)}, modules=pattern)
    assert [call.module for call in run.failures] == ["Net.blocks.1.linear", "Net.blocks.1", "Net.blocks.1"]


def test_sampling_is_at_the_rate_and_repeats(checked):
    x = torch.ones(1)
    counts = [checked(lambda: [x.neg() for _ in range(1000)], sample=0.2).counts for _ in range(2)]
    assert counts[0] == counts[1] and 150 < counts[0]["pass"] < 250


@pytest.mark.parametrize("kernels", [BAD_TANH, BAD_TANH_BACKWARD], ids=["forward", "backward"])
def test_stop_on_failure(tmp_path, kernels):
    run = check(tmp_path, stop_on_failure=True, quiet=True)
    with pytest.raises(online_dispatch.OpFailedError, match=r"aten\.tanh") as raised, Device(kernels), run:
        train(3)
    assert run.failures == [raised.value.call] and run.failures[0].dump
    assert _get_current_dispatch_mode_stack() == []


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"sample": 0}, "sample must be"),
        ({"sample": 5}, "sample must be"),
        ({"steps": "3-1"}, "cannot read '3-1'"),
        ({"steps": -1}, "cannot read '-1'"),
        ({"steps": 1.5}, "steps must be"),
        ({"steps": ["0"]}, "'0' is not one"),
        ({"steps": [0, -1]}, "-1 is not one"),
        ({"ops": [len]}, "function len.* is not an op"),
        ({"skip_ops": 0.5}, "0.5 is not an op"),
        ({"modules": torch.nn.Sequential()}, "takes paths .* not a Sequential"),
        ({"dump_budget_mb": -1}, "dump_budget_mb must be"),
        ({"config": "absent.yaml"}, "absent.yaml"),
    ],
)
def test_bad_options_are_named(tmp_path, options, words):
    with pytest.raises(ValueError, match=words):
        check(tmp_path, **options)


def test_a_run_has_no_folder_before_it_begins(tmp_path):
    with pytest.raises(RuntimeError, match="`with` block begins"):
        _ = check(tmp_path).folder


def test_a_run_that_checked_nothing_says_so(tmp_path, capsys):
    with pytest.warns(RuntimeWarning, match="NOTHING WAS CHECKED"), check(tmp_path, ops="matmull"):
        train(1)
    printed = capsys.readouterr().err
    assert "NOTHING WAS CHECKED" in printed and "is filtered out" in printed


@pytest.mark.parametrize(
    ("name", "precision"), [("gpt2", "float32"), ("bert", "autocast"), ("resnet", "bfloat16")]
)
def test_the_run_is_bit_for_bit_the_same(tmp_path, name, precision):
    def outcome(context):
        model, step = make_trainer(name, precision, layers=1)
        random.seed(0)
        np.random.seed(0)
        with context:
            losses = [step(), step()]
        return losses, model.state_dict(), torch.get_rng_state(), random.random(), np.random.rand()

    expected = outcome(torch.enable_grad())
    for options in ({}, {"sample": 0.5}):
        torch.testing.assert_close(outcome(check(tmp_path, quiet=True, **options)), expected, rtol=0, atol=0)


def test_a_generator_of_the_users_is_not_advanced(checked):
    ours, theirs = torch.Generator().manual_seed(1), torch.Generator().manual_seed(1)
    torch.rand(9, generator=theirs), torch.ones(9).normal_(generator=theirs)
    checked(lambda: (torch.rand(9, generator=ours), torch.ones(9).normal_(generator=ours)))
    assert torch.equal(ours.get_state(), theirs.get_state())


def test_storage_stays_resizable_and_is_not_read_when_it_is_freed(checked):
    x = torch.ones(1000)

    def as_fsdp_does():
        x.add_(1).untyped_storage().resize_(0)
        assert torch.zeros_like(x).sum() == x.new_ones(1) - 1

    assert not checked(as_fsdp_does).failures


def test_kernels_that_conjugate_inside_are_not_broken(tmp_path):
    x = torch.randn(4, 3, dtype=torch.complex64)

    def program():
        return torch.linalg.pinv(x), x.mH @ x, x.conj().imag.exp()

    with check(tmp_path, quiet=True) as run:
        results = program()
    assert not run.failures and all(map(torch.equal, results, program()))


def test_aliased_arguments_are_no_clobbering(checked):
    x = torch.randn(8)
    run = checked(lambda: (x.add_(x), x.mul_(x.view(8)), torch.add(x, 1, out=x), x[:4].copy_(x[4:])))
    assert run.counts["pass"] == 4


def test_the_users_exception_passes_through(tmp_path):
    with pytest.raises(RuntimeError, match="cannot be multiplied"), check(tmp_path, quiet=True) as run:
        torch.ones(2, 3) @ torch.ones(2, 3)
    assert run.counts["pass"] == 2 and _get_current_dispatch_mode_stack() == []


def test_our_own_error_becomes_a_skip(tmp_path, monkeypatch):
    monkeypatch.setattr(_run, "judge", lambda expected: 1 / 0)
    with pytest.warns(RuntimeWarning), check(tmp_path, quiet=True) as run:
        assert torch.ones(2).sum() == 2
    assert "error in online-dispatch (ZeroDivisionError" in run.summary()


def test_other_modes_see_the_users_ops_and_no_more(tmp_path):
    x = torch.ones(8, 8)
    counter = {"display": False}
    with FlopCounterMode(**counter) as below, check(tmp_path, quiet=True) as outer:  # noqa: SIM117
        with check(tmp_path, quiet=True) as inner, FlopCounterMode(**counter) as above:
            x @ x
    assert below.get_total_flops() == above.get_total_flops() == 2 * 8**3
    assert outer.counts["pass"] == inner.counts["pass"] == 1


def test_a_default_device_does_not_reach_the_reference(checked):
    x = torch.randn(4, requires_grad=True)
    with torch.device("meta"):
        assert checked(lambda: (x * x).sum().backward()).counts["pass"] >= 4


def test_inference_mode_is_checked_op_by_op(checked):
    model, x, results = torch.nn.Sequential(Block(), torch.nn.Dropout()), torch.randn(3, 4), []
    with torch.inference_mode():
        torch.manual_seed(1)
        run = checked(lambda: results.append(model(x).half()), {aten.addmm.default: scaled(1.5)})
        torch.manual_seed(1)
        clean = checked(lambda: results.append(model(x).half()))
        torch.manual_seed(1)
        assert torch.equal(results[1], model(x).half())
    assert [call.op for call in run.failures] == ["aten.addmm.default"]
    assert clean.counts["pass"] >= 5 and not clean.failures


def quantized():
    return torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8).dequantize()


def fake():
    with torch._subclasses.FakeTensorMode():
        x = torch.ones(2) + 1
    return x + 1


SKIPPED = {
    "sparse": (lambda: torch.eye(3).to_sparse() @ torch.ones(3, 3), "sparse"),
    "meta": (lambda: torch.ones(2, device="meta") + 1, "meta or fake"),
    "fake": (fake, "fake tensors"),
    "quantized": (quantized, "dtype qint8"),
    "nested": (lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]) * 2, "nested"),
    "decomposition": (lambda: torch.linalg.svd(torch.ones(2, 2)), "many right answers"),
    "random arithmetic": (lambda: F.rrelu(torch.ones(2), training=True), "mixes random numbers"),
    "large": (lambda: torch.ones(300_000).sum(), "larger than max_op_mb"),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", SKIPPED)
def test_what_cannot_be_compared_is_skipped_with_a_reason(checked, case):
    program, words = SKIPPED[case]
    run = checked(program, max_op_mb=1)
    assert not run.failures and any(words in reason for _, reason in run.skipped), run.skipped
    assert words in run.summary()


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_transforms_and_tracers_work_as_before(checked):
    x, results = torch.randn(3, 4), []

    def program():
        exported = torch.export.export(Block(), (x,)).run_decompositions()
        return [
            torch.vmap(torch.func.grad(lambda row: row.sin().sum()))(x),
            torch.func.jvp(torch.sin, (x,), (x,)),
            torch.func.functionalize(lambda x: x.clone().add_(1))(x),
            len(exported.graph.nodes),
            copy.deepcopy(x),
        ]

    try:
        run = checked(lambda: results.extend(program()))
        torch.testing.assert_close(results, program(), rtol=0, atol=0)
    finally:
        torch._dynamo.utils.counters.clear()
    assert not run.failures and run.counts["pass"] > 5


def test_fp8_complex_empty_and_wrapped_tensors_are_checked(checked):
    x, empty = torch.randn(16, 16), torch.ones(0, 3)
    jagged = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged)
    programs = [lambda: x.to(torch.float8_e4m3fn), lambda: torch.fft.fft(x), empty.exp, jagged.tanh]
    for program in programs:
        run = checked(program)
        assert run.counts["pass"] == 1 and not run.failures, run.summary()
    assert checked(
        programs[0], {aten._to_copy.default: lambda op, x, **kwargs: op(x * 1.2, **kwargs)}
    ).failures


def test_compiled_code_still_runs_compiled(tmp_path):
    graphs = []

    def backend(graph, example_inputs):
        graphs.append(graph)
        return graph

    x = torch.ones(3)
    try:
        with check(tmp_path, quiet=True) as run:
            result = torch.compile(lambda x: x.sin() + 1, backend=backend, fullgraph=True)(x)
            chosen = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
    finally:
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
    assert (
        len(graphs) == COMPILES_UNDER_MODES
        and torch.equal(result, x.sin() + 1)
        and torch.equal(chosen, x.sin())
    )
    assert not run.failures and run.counts["pass"] >= 2
    assert ("torch.compile.backend" in (run.folder / "calls.csv").read_text()) == COMPILES_UNDER_MODES
    assert "higher-order op" in run.summary()


@torch.library.custom_op("od_test::scaled_add", mutates_args=["total"])
def scaled_add(total: torch.Tensor, x: torch.Tensor, scale: float) -> torch.Tensor:
    scaled_add.calls += 1
    return total.add_(x, alpha=min(scale, 2)) * 2


def test_a_custom_op_is_checked_once_it_has_a_reference(checked):
    def program(scale):
        return lambda: scaled_add(torch.randn(50), torch.randn(50), scale)

    scaled_add.calls = 0
    assert "see register_reference" in checked(program(3.0)).summary()
    assert scaled_add.calls == 1

    @online_dispatch.register_reference(scaled_add)
    def reference(total, x, scale):
        return total.add_(x * scale) * 2

    try:
        assert checked(program(2.0), ops="scaled_add").counts["pass"] == 1
        assert checked(program(2.0), ops=scaled_add).counts["pass"] == 1
        (call,) = checked(program(3.0)).failures
        assert call.op == "od_test.scaled_add.default"
        assert [(output.name, output.status) for output in call.outputs] == [
            ("output", "fail"),
            ("total", "fail"),
        ]
        online_dispatch.register_reference(scaled_add, lambda *args: reference(*args).double())
        assert not checked(program(2.0)).failures
        online_dispatch.register_reference("od_test::scaled_add", lambda *args: 1 / 0)
        assert "could not be rerun on the CPU (division by zero)" in checked(program(2.0)).summary()
    finally:
        online_dispatch.register_reference(torch.ops.od_test.scaled_add, None)
    with pytest.raises(ValueError, match="is not an op"):
        online_dispatch.register_reference(torch.add)


def test_the_package_loads_torch_only_when_needed_and_changes_nothing_in_it():
    script = """
import sys, online_dispatch, online_dispatch._cli
assert "torch" not in sys.modules
import torch
before = dict(vars(torch.Tensor)), dict(vars(torch.nn.Module))
for name in online_dispatch.__all__:
    getattr(online_dispatch, name)
assert before == (dict(vars(torch.Tensor)), dict(vars(torch.nn.Module)))
assert not torch._C._len_torch_dispatch_stack()
"""
    run_python("-c", script)
