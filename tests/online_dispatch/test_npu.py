"""Ascend's ops and habits, as far as they can be tried without torch_npu."""

from pathlib import Path

import pytest
import torch

from online_dispatch import check
from online_dispatch._judge.references import ascend_aten
from tests.harness.processes import REPOSITORY, run_python
from tests.online_dispatch.devices import scaled

F = torch.nn.functional


@pytest.mark.skipif(
    not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this torch cannot have a device that is written in Python",
)
def test_on_an_emulated_npu():
    done = run_python("-m", "pytest", "-q", Path(__file__).with_name("on_npu.py"), cwd=REPOSITORY)
    assert "16 passed" in done.stdout


def rotary(x, cos, sin, rotary_mode="half", rotate=None):
    """Each pair of features is a complex number, which is turned by multiplying it by i."""
    shape, axis = ((2, -1), -2) if rotary_mode == "half" else ((-1, 2), -1)
    turned = torch.complex(*x.float().unflatten(-1, shape).unbind(axis)) * 1j
    return (x.float() * cos + torch.stack((turned.real, turned.imag), axis).flatten(-2) * sin).to(x.dtype)


def rms_norm(x, gamma, epsilon=1e-6):
    variance = x.float().norm(dim=-1, keepdim=True) ** 2 / x.shape[-1]
    return F.rms_norm(x, gamma.shape, gamma, epsilon), (variance + epsilon) ** -0.5


def swiglu(x, dim=-1):
    return (F.glu(x.float().roll(x.shape[dim] // 2, dim), dim) * x.chunk(2, dim)[0]).to(x.dtype)


def rotary_backward(grad, x, cos, sin, rotary_mode="half"):
    return torch.func.vjp(lambda *args: rotary(*args, rotary_mode), x, cos, sin)[1](grad)


def rms_norm_backward(grad, x, gamma, rstd):
    grad_x, grad_gamma = torch.func.vjp(lambda *args: rms_norm(*args)[0], x.float(), gamma.float())[1](
        grad.float()
    )
    return grad_x.to(x.dtype), grad_gamma


def swiglu_backward(grad, x, dim=-1):
    return torch.func.vjp(lambda x: swiglu(x, dim), x)[1](grad)[0]


# torch_npu's schemas, with kernels that are written differently from our references.
KERNELS = {
    "npu_rotary_mul(Tensor input, Tensor r1, Tensor r2, str rotary_mode='half', Tensor? rotate=None)"
    " -> Tensor": rotary,
    "npu_rotary_mul_backward(Tensor grad, Tensor input, Tensor r1, Tensor r2, str rotary_mode='half')"
    " -> (Tensor, Tensor, Tensor)": rotary_backward,
    "npu_rms_norm(Tensor input, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)": rms_norm,
    "npu_rms_norm_backward(Tensor dy, Tensor input, Tensor gamma, Tensor rstd)"
    " -> (Tensor, Tensor)": rms_norm_backward,
    "npu_add_rms_norm(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor, Tensor)": (
        lambda x1, x2, *rest: (*rms_norm(x1 + x2, *rest), x1 + x2)
    ),
    "npu_swiglu(Tensor input, int dim=-1) -> Tensor": swiglu,
    "npu_swiglu_backward(Tensor grad_output, Tensor input, int dim=-1) -> Tensor": swiglu_backward,
    "npu_dtype_cast(Tensor input, int dtype, int? input_dtype=None) -> Tensor": lambda x, dtype: x.half(),
    "_npu_dtype_cast(Tensor input, ScalarType dtype) -> Tensor": torch.Tensor.to,
    "_npu_dtype_cast_backward(Tensor grad, ScalarType dtype) -> Tensor": torch.Tensor.to,
    "npu_format_cast(Tensor input, int acl_format, *, int? customize_dtype=None) -> Tensor": lambda x, _: (
        x.clone()
    ),
    "_npu_format_cast(Tensor input, int acl_format) -> Tensor": lambda x, _: x.clone(),
}
KERNELS = {schema.partition("(")[0]: (schema, kernel) for schema, kernel in KERNELS.items()}


@pytest.fixture(scope="module")
def npu():
    with torch.library._scoped_library("npu", "FRAGMENT") as library:
        for schema, _ in KERNELS.values():
            library.define(schema)
        yield torch.ops.npu


def calls(dtype):
    x, grad, wide = (torch.randn(2, 5, 3, size).to(dtype) for size in (16, 16, 32))
    angles, gamma = torch.randn(1, 5, 1, 16), torch.randn(16).to(dtype)
    tables = (angles.cos().to(dtype), angles.sin().to(dtype))
    return [
        *(("npu_rotary_mul", x, *tables, mode) for mode in ("half", "interleave")),
        *(("npu_rotary_mul_backward", grad, x, *tables, mode) for mode in ("half", "interleave")),
        ("npu_rms_norm", x, gamma, 1e-2),
        ("npu_rms_norm_backward", grad, x, gamma, rms_norm(x, gamma)[1]),
        ("npu_add_rms_norm", x, grad, gamma),
        ("npu_swiglu", x),
        ("npu_swiglu", x, 0),
        ("npu_swiglu_backward", grad, wide),
        ("npu_dtype_cast", x, 5),
        ("_npu_dtype_cast", x, torch.float16),
        ("_npu_dtype_cast_backward", x, torch.float16),
        ("npu_format_cast", x, 29),
        ("_npu_format_cast", x, 29),
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_fused_ops_pass_when_right_and_fail_when_wrong(checked, npu, dtype):
    for name, *args in calls(dtype):
        op, right = getattr(npu, name), KERNELS[name][1](*args)
        first, *rest = right if isinstance(right, tuple) else [right]
        for result, status in ((right, "pass"), ((first * 1.1, *rest) if rest else first * 1.1, "fail")):
            run = checked(lambda: op(*args), {op: lambda *_: result})  # noqa: B023
            assert run.counts[status] == 1, f"{name}: {run.summary()}"


@pytest.mark.parametrize("key", ["npu_adjust_autograd", "npu_adjust_autogard"])
def test_a_backend_kernel_that_relies_on_autograd_keeps_its_graph(tmp_path, key):
    """Such a kernel calls other ops, and leaves it to them to record the graph."""
    config = tmp_path / "config.yaml"
    config.write_text(f"{key}: [whole]")
    x = torch.ones(3, requires_grad=True)
    with torch.library._scoped_library("od_backend", "FRAGMENT") as library:
        library.define("whole(Tensor x) -> Tensor")
        library.impl("whole", lambda x: x * 3, "CPU")
        library.impl("whole", torch.library.fallthrough_kernel, "AutogradCPU")
        with check(tmp_path, quiet=True):
            assert not (torch.ops.od_backend.whole(x) + 1).requires_grad
        with check(tmp_path, config=config, quiet=True):
            torch.ops.od_backend.whole(x).sum().backward()
    assert x.grad.tolist() == [3, 3, 3]


def test_a_composite_op_with_a_backend_kernel_is_checked_whole_and_keeps_its_graph(tmp_path):
    x = torch.randn(4, 5, requires_grad=True)
    (expected,) = torch.autograd.grad(x.log_softmax(1)[0, 0] * 2, x)
    with torch.library._scoped_library("aten", "IMPL") as library:

        def kernel(x, dim, dtype=None):
            return scaled(2 if x.dtype == torch.float32 and x.requires_grad else 1)(
                torch._log_softmax, x, dim, False
            )

        library.impl("log_softmax.int", kernel, "CPU")
        library.impl("log_softmax.int", torch.library.fallthrough_kernel, "AutogradCPU")
        with check(tmp_path, quiet=True) as run:
            x.log_softmax(1)[0, 0].backward()
    assert [call.op for call in run.failures] == ["aten.log_softmax.int"]
    assert torch.equal(x.grad, expected)


def test_torch_npu_without_cann_gets_advice(tmp_path):
    plugin = tmp_path / "torch_npu-1.dist-info"
    plugin.mkdir()
    (plugin / "METADATA").write_text("Metadata-Version: 2.1\nName: torch_npu\nVersion: 1\n")
    (plugin / "entry_points.txt").write_text("[torch.backends]\ntorch_npu = torch_npu:_autoload\n")
    (tmp_path / "torch_npu.py").write_text("raise ImportError('libhccl.so: cannot open shared object file')")
    environment = {"TORCH_DEVICE_BACKEND_AUTOLOAD": "1"}
    done = run_python("-m", "online_dispatch", "run", "train.py", cwd=tmp_path, env=environment, check=False)
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert all(
        words in done.stderr for words in ("libhccl.so", "set_env.sh", "TORCH_DEVICE_BACKEND_AUTOLOAD=0")
    )


@pytest.mark.parametrize(
    "shapes",
    [((3,), (3,)), ((3,), (2, 3, 4)), ((2, 5, 3), (3,)), ((2, 5, 3), (3, 4)), ((2, 1, 5, 3), (6, 3, 4))],
)
def test_reference_for_matmul_backward_is_autograds(checked, shapes):
    a, b = map(torch.randn, shapes)
    result, gradients = torch.func.vjp(torch.matmul, a, b)
    op, right = torch.ops.aten.matmul_backward.default, gradients(result)
    for given, status in ((right, "pass"), ((right[0], right[1] * 1.01), "fail")):
        assert checked(lambda: op(result, a, b, [True, True]), {op: lambda *_: given}).counts[status] == 1  # noqa: B023


def test_reference_for_linear_backward_is_autograds():
    x, weight, bias = torch.randn(2, 5, 3), torch.randn(4, 3), torch.randn(4)
    result, gradients = torch.func.vjp(F.linear, x, weight, bias)
    torch.testing.assert_close(ascend_aten.linear_backward(x, result, weight, [True] * 3), gradients(result))
