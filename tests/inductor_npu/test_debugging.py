import pytest
import torch

from inductor_npu import AccuracyError, FusedLayoutContractError, _runtime
from tests.harness.compilers import check
from tests.harness.processes import run_python


def scaled(x):
    return (x * 2).softmax(-1)


LINE = rf"inductor_npu_mul_softmax \(from {__file__}:{scaled.__code__.co_firstlineno + 1}\)"


@pytest.mark.parametrize("tier", ["vm", "native"])
def test_checks_pass_a_right_kernel(tier):
    def fn(x, y):
        return scaled(x), y.add_(x).sum(0)

    options = {"check_layout": True, "check_accuracy": True, "tier": tier}
    calls = [(torch.randn(rows, 64), torch.randn(rows, 64)) for rows in (3, 5)]
    compiled = torch.compile(fn, backend="inductor_npu", options=options, dynamic=True)
    for x, y in calls:
        torch.testing.assert_close(compiled(x, y.clone()), fn(x, y))


@pytest.mark.parametrize("wrong", [torch.ones(4, 3).t(), torch.ones(12), torch.ones(3, 4).double()])
def test_layout_check_names_the_kernel_and_the_line(wrong, kernels):
    check("inductor_npu", scaled, (torch.randn(3, 4),), options={"check_layout": True})
    with pytest.raises(
        FusedLayoutContractError, match=rf"{LINE}: tensor 0 is .* shape \(3, 4\) and strides \(4, 1\)"
    ):
        kernels[0](wrong, torch.empty(3, 4))


def test_accuracy_check_names_the_kernel_and_the_line(monkeypatch):
    right = _runtime.TieredKernel.on_vm
    monkeypatch.setattr(
        _runtime.TieredKernel, "on_vm", lambda self, x, out: right(self, x, out) or out[1, 2].add_(0.01)
    )
    with pytest.raises(
        AccuracyError, match=rf"{LINE}: 1 of the 12 elements of result 0 are wrong, .* at \(1, 2\)"
    ):
        torch.compile(scaled, backend="inductor_npu", options={"check_accuracy": True})(torch.randn(3, 4))


def test_debug_folder(tmp_path):
    # A quote in the user's path must stay text in all that is generated.
    script = tmp_path / 'it\'s "mine".py'
    script.write_text(
        "import torch\n"
        "torch.compile(lambda x: x.exp().lgamma(), backend='inductor_npu', dynamic=True)(torch.ones(9, 32))"
    )
    run_python(script, env={"TORCH_COMPILE_DEBUG": "1"}, cwd=tmp_path)
    files = {path.name: path for path in (tmp_path / "torch_compile_debug").rglob("inductor_npu_*")}
    assert "Fallback 1x aten.lgamma.default" in files["inductor_npu_summary.txt"].read_text()
    assert "aten.lgamma.default(%" in files["inductor_npu_plan.txt"].read_text()
    assert "= exp(v0)" in files["inductor_npu_exp_0.ir.txt"].read_text()
    assert "op::exp" in files["inductor_npu_exp_0.cpp"].read_text()
    heading, *timings = run_python(files["inductor_npu_exp_0_benchmark.py"]).stdout.splitlines()
    assert heading == f"inductor_npu_exp (from {script}:2)"
    assert [line.split()[0] for line in timings] == ["vm", "native"]
