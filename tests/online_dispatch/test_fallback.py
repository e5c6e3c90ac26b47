"""Going on with the CPU's result."""

import contextlib
import re
import threading

import pytest
import torch

import online_dispatch
from online_dispatch import check, fallback
from tests.online_dispatch.devices import BAD_TANH, Device, aten, scaled
from tests.online_dispatch.faults import SMALL_FAULTS, TRAINING_FAULTS, after, clobbering
from tests.online_dispatch.saved import saved_calls
from tests.online_dispatch.training import make_trainer

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*[Oo]verrid")


def trained(name, *contexts):
    """The losses, gradients and state after two steps."""
    model, step = make_trainer(name, layers=1)
    with contextlib.ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        losses = [step(), step()]
    state = [value.float() for name, value in model.state_dict().items() if "running" in name]
    return losses, [parameter.grad for parameter in model.parameters()], state


@pytest.mark.parametrize(
    "form", ["failed", *(pytest.param(form, marks=pytest.mark.slow) for form in ("named", "unchecked"))]
)
@pytest.mark.parametrize(
    "fault",
    ["swapped rows", "wrong sign", "in-place op does nothing", "stale running statistics"],
)
def test_training_goes_as_on_a_right_device(tmp_path, fault, form):
    name, _, op, _, kernel = TRAINING_FAULTS[fault]
    context = {
        "failed": lambda: check(tmp_path, fallback="failed", ops=op, stop_on_failure=True, quiet=True),
        "named": lambda: check(tmp_path, fallback=op, steps=0, ops=op, quiet=True),
        "unchecked": lambda: fallback(op),
    }[form]()
    right = trained(name)
    torch.testing.assert_close(trained(name, Device({op: kernel}), context), right, rtol=1e-3, atol=1e-4)
    if form == "unchecked":
        with pytest.raises(AssertionError):
            torch.testing.assert_close(trained(name, Device({op: kernel})), right, rtol=1e-3, atol=1e-4)
    else:
        assert context.failures and all(call.replaced for call in context.failures)
        assert "went on with the CPU's result" in context.summary() and "--fallback" not in context.summary()


@pytest.mark.parametrize(
    "fault", [name for name, entry in SMALL_FAULTS.items() if entry[2] != "distribution"]
)
def test_each_kind_of_wrong_result_is_put_right(checked, tmp_path, fault):
    """A second checker, above the first, sees what the program gets."""
    program, op, _, kernel = SMALL_FAULTS[fault]
    with Device({op: kernel}), check(tmp_path, fallback="failed", quiet=True) as run:
        second = checked(program)
    assert run.failures and not second.failures, second.summary()


def test_a_clobbered_input_is_restored():
    x = torch.zeros(3)
    with Device({aten.tanh: clobbering}), fallback("tanh"):
        x.tanh()
    assert not x.any()


def test_random_ops_get_fresh_samples():
    with Device({aten.rand: after(torch.zeros_like)}), fallback("rand"):
        first, second = torch.rand(1000), torch.rand(1000)
    assert 0.45 < first.mean() < 0.55 and not torch.equal(first, second)


def test_the_result_has_the_devices_dtype_and_strides_and_keeps_its_graph():
    x = torch.randn(4, 6).bfloat16().requires_grad_()
    with Device({aten.tanh: lambda op, x: op(x * 2).t().contiguous().t()}), fallback("tanh"):
        result = x.tanh()
    assert result.stride() == (1, 4) and torch.equal(result, x.float().tanh().bfloat16())
    assert result.grad_fn.name() == "TanhBackward0"


@contextlib.contextmanager
def wrong_cpu_kernels():
    """Wrong in float32 only, so that there is a right reference."""

    def sin(x):
        return torch.cos(x - torch.pi / 2) * (2 if x.dtype is torch.float32 else 1)

    def mul_(x, y):
        return x if x.dtype is torch.float32 else x.copy_(x * y)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("sin", sin, "CPU")
        library.impl("mul_.Tensor", mul_, "CPU")
        yield


def test_the_light_form_takes_over_only_its_ops_on_every_thread_and_then_lets_go(capsys):
    x, results = torch.rand(5).requires_grad_(), []
    sines = x.detach().sin()
    with wrong_cpu_kernels():
        with fallback(["sin", "mul_", "sinh"]):
            assert not torch._C._len_torch_dispatch_stack()
            x.cos().sum().backward()
            thread = threading.Thread(target=lambda: results.append(x.detach().sin()))
            thread.start(), thread.join()
            with torch.inference_mode():
                results.append(x.sin().mul_(0.5).mul_(torch.tensor(2.0)))
        results.append(x.detach().sin() / 2)
    torch.testing.assert_close([-x.grad, *results], [sines] * 4)
    printed = capsys.readouterr().err
    assert "3 calls of aten.sin.default" in printed and "no call matched 'sinh' (nearest: sin)" in printed


def test_ops_that_have_no_kernel_of_their_own_or_take_numbers(capsys):
    x = torch.rand(3, 3)

    def program():
        with torch.inference_mode():
            return x @ x, x.softmax(0), 1 - x, x // 0.3, torch.multiply(x, 2), x.int() * 0.5, x.repeat(2, 1)

    with fallback("matmul,softmax,rsub,floor_divide,multiply,repeat"):
        assert not torch._C._len_torch_dispatch_stack()
        results = program()
    torch.testing.assert_close(results, program())
    assert "did not fall back" not in capsys.readouterr().err


def test_named_ops_fall_back_in_steps_that_are_not_checked(tmp_path):
    x, results = torch.rand(5), []
    with wrong_cpu_kernels(), check(tmp_path, steps=1, fallback="sin", quiet=True) as run:
        for _ in range(3):
            results.append(x.sin())
            run.step()
    torch.testing.assert_close(results, [x.sin()] * 3)
    assert "3 calls of aten.sin.default" in run.summary()
    assert [(call.step, call.status, call.replaced) for call in saved_calls(tmp_path)] == [(1, "fail", True)]


def test_an_op_with_no_reference_says_that_it_did_not_fall_back(capsys):
    with fallback("sin,own", quiet=True), torch.library._scoped_library("od_fallback", "FRAGMENT") as library:
        library.define("own(Tensor x) -> Tensor")
        library.impl("own", torch.neg, "CPU")
        torch.ops.od_fallback.own(torch.ones(2))
    assert "od_fallback.own.default did not fall back: it is a custom op" in capsys.readouterr().err
    with pytest.raises(ValueError, match="name the ops"):
        online_dispatch.fallback("failed")


def test_the_line_that_the_summary_prints_works(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", []), monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "job.py").write_text("import torch\nprint(f'{torch.ones(1).tanh().item():.2f}')")
    with Device(BAD_TANH | {aten.exp: scaled(2)}):
        status, printed = cli("run", "job.py")
        assert status == 1 and printed.startswith("1.52")
        flags = re.search(r"run with (--fallback \S+),", printed)[1].split()
        status, printed = cli("run", *flags, "--no-check", "-o", "unused", "job.py")
        assert status == 0 and printed.startswith("0.76") and not (tmp_path / "unused").exists()
        assert cli("run", *flags, "job.py")[1].startswith("0.76")
    for args, words in (
        (["--no-check"], "needs --fallback"),
        ([*flags, "--no-check", "--steps=1"], "--steps is"),
    ):
        status, printed = cli("run", *args, "job.py")
        assert status == 2 and words in printed
