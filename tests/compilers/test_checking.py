"""DVM_FUSION_CHECK on any backend."""

import re
import runpy

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import flex_attention

from dvm_fusion import AccuracyError
from dvm_fusion._checking import checker
from tests.harness.compilers import watch
from tests.harness.processes import run_python

# A fault that both compilers pick up, in this process or another.
BREAK_TANH = """
from dvm_fusion._lowering.promotion import pointwise, tanh
pointwise("tanh")(lambda x: tanh(x) * 1.01)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("DVM_FUSION_CHECK", str(path := tmp_path / 'it\'s "mine"'))
    return path


@pytest.fixture
def broken_tanh(monkeypatch):
    from dvm_fusion import DVM_OP_REGISTRY

    op = torch.ops.aten.tanh.default
    monkeypatch.setitem(DVM_OP_REGISTRY, op, DVM_OP_REGISTRY[op])
    exec(BREAK_TANH, {})


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_check_passes_right_kernels(backend, folder, dtype, dynamic):
    def fn(x, weight, count):
        count.add_(1)
        left, right = F.dropout(F.gelu(x @ weight, approximate="tanh"), 0.3).chunk(2, -1)
        scores = left.masked_fill(right > 2, -torch.inf).softmax(-1) + torch.arange(left.shape[-1])
        return F.layer_norm(scores * right, right.shape[-1:]).exp().sum()

    x, weight = torch.randn(5, 8, dtype=dtype), torch.randn(8, 12, dtype=dtype, requires_grad=True)
    compiled, count = torch.compile(fn, backend=backend, dynamic=dynamic), torch.zeros(3)
    compiled(x, weight, count).backward()
    activity = watch(lambda: compiled(x, weight, count).backward())
    assert activity.kernels
    assert activity.aten >= {"gelu", "gelu_backward"}  # the unfused graphs ran too
    assert count.tolist() == [2, 2, 2]
    assert not folder.exists()


def faulty(x, total):
    y = (x * 2).cumsum(0)
    total += y.t()[1:].tanh().sum() / x.shape[0]


@pytest.mark.usefixtures("cumsum_in_aten")
@pytest.mark.usefixtures("broken_tanh")
@pytest.mark.parametrize("dynamic", [pytest.param(False, marks=pytest.mark.slow), True])
def test_check_writes_the_first_bad_group_as_a_test(backend, folder, dynamic):
    with pytest.raises(AccuracyError) as raised:
        torch.compile(faulty, backend=backend, dynamic=dynamic)(torch.rand(6, 4), torch.zeros(()))
    (test,) = folder.glob("*/test_*.py")
    line = f"{__file__}:{faulty.__code__.co_firstlineno + 2}"
    assert re.match(rf"{backend}_tanh_sum_div_add \(from {line}\): 1 of the 1 elements", str(raised.value))
    assert str(raised.value).endswith(f"run {test}")
    assert "cumsum" not in test.read_text()

    # In one process: it passes with a sound compiler, and fails with this one.
    script = f"""
import runpy, sys, torch._inductor.config
torch._inductor.config.fx_graph_cache = False
runpy.run_path(sys.argv[1], run_name="__main__")
print("passed")
{BREAK_TANH}
runpy.run_path(sys.argv[1], run_name="__main__")
"""
    done = run_python("-c", script, test, env={"DVM_FUSION_CHECK": ""}, check=False)
    assert done.stdout == "passed\n", done.stderr
    assert re.search(r"AssertionError: .* elements of result \d are wrong", done.stderr)


@pytest.mark.usefixtures("broken_tanh")
@pytest.mark.parametrize("masked", [1, 7])
def test_huge_values_excuse_no_other_element(backend, folder, masked):
    def fn(x):
        return x.tanh().masked_fill(torch.arange(8) < masked, torch.finfo(x.dtype).min)

    with pytest.raises(AccuracyError, match=f"{4 * (8 - masked)} of the 32 elements"):
        torch.compile(fn, backend=backend)(torch.rand(4, 8) + 0.1)


@pytest.mark.parametrize("scale", [1e-6, 1, 1e5])
def test_check_passes_terms_that_cancel(backend, folder, scale):
    def fn(x, weight):
        y = (x - x.mean(-1, keepdim=True)) @ weight
        return y.sum(0), (x - x.mean(-1, keepdim=True)).sum(-1), F.gelu(x / scale * 3) * scale

    compiled = torch.compile(fn, backend=backend, options={"cpu_matmul": True})
    assert watch(compiled, torch.randn(70, 3000) * scale, torch.randn(3000, 64)).kernels
    assert not folder.exists()


def test_check_sees_our_matmul(backend, folder, monkeypatch):
    """Its result is spoilt on the way to the judge, since the kernel cannot be broken from here."""
    right = checker.first_difference

    def spoiling(got, reference, args):
        return right([got[0] * (1.01 if len(args) == 2 else 1)], reference, args)

    monkeypatch.setattr(checker, "first_difference", spoiling)
    compiled = torch.compile(lambda x, w: x.relu() @ w.t(), backend=backend, options={"cpu_matmul": True})
    with pytest.raises(AccuracyError, match=rf"{backend}_mm \(from {__file__}"):
        compiled(torch.randn(8, 40), torch.randn(48, 40))
    (test,) = folder.glob("*/test_*.py")
    assert "'cpu_matmul': True" in test.read_text()
    assert "torch.ops.aten.mm.default(v0, v1)" in test.read_text()


CONTRACTIONS = {
    "convolution": lambda x, w: F.conv2d(F.pad(x, (0, 1)), w[:4, :4, :3, :3]),
    "max_pool2d": lambda x, w: F.max_pool2d(x, 2),
    "avg_pool2d": lambda x, w: F.avg_pool2d(x, 2),
    "flash_attention": lambda x, w: F.scaled_dot_product_attention(x, w, w, is_causal=True),
    "attention": lambda x, w: (x @ w.mT * 0.2).softmax(-1) @ w,
}


@pytest.mark.parametrize("name", CONTRACTIONS)
def test_check_sees_each_contraction(backend, folder, monkeypatch, name):
    right, args = checker.first_difference, torch.randn(2, 4, 4, 40, 40).unbind()
    compiled = torch.compile(
        lambda x, w: CONTRACTIONS[name](x, w) * 2, backend=backend, options={"cpu_matmul": True}
    )
    assert watch(compiled, *args).contractions
    assert not folder.exists()

    def spoiling(got, reference, args):
        is_chosen = any(name in str(step.target) for step in reference.plan.steps)
        return right([got[0] + is_chosen, *got[1:]], reference, args)

    monkeypatch.setattr(checker, "first_difference", spoiling)
    with pytest.raises(AccuracyError, match=rf"\(from {__file__}"):
        compiled(*args)
    monkeypatch.delenv("DVM_FUSION_CHECK")
    (test,) = folder.glob("*/test_*.py")
    written = runpy.run_path(str(test))
    monkeypatch.setitem(written["unfused"].__globals__, "first_difference", lambda *_: "it was compared")
    with pytest.raises(AssertionError, match="it was compared"):
        written["test_compiled_gives_eagers_answer"]()


@pytest.mark.usefixtures("cumsum_in_aten")
@pytest.mark.parametrize("freezing", [False, True])
def test_check_sees_epilogues_and_prologues(backend, folder, request, freezing):
    class Scaled(torch.nn.Linear):
        def forward(self, x):
            return F.linear(x, self.weight.tanh() if self.is_prologue else self.weight).tanh().cumsum(0)

    def run(is_prologue, rows=50):
        torch.compiler.reset()
        model, options = Scaled(40, 48).requires_grad_(False), {"cpu_matmul": True, "freezing": freezing}
        model.is_prologue = is_prologue
        return watch(torch.compile(model, backend=backend, options=options), torch.randn(rows, 40))

    assert run(False).contractions and run(True).contractions
    assert not folder.exists()
    request.getfixturevalue("broken_tanh")
    for is_prologue in (False, True):
        with pytest.raises(AccuracyError, match=f"{backend}_tanh"):
            run(is_prologue, rows=51)  # Inductor's cache holds the right plan for 50


@pytest.mark.usefixtures("broken_tanh")
def test_check_reports_a_fault_even_if_it_cannot_write(backend, folder):
    folder.write_text("not a folder")
    with pytest.raises(AccuracyError, match=r"are wrong, .* No test could be written to DVM_FUSION_CHECK"):
        torch.compile(torch.tanh, backend=backend)(torch.ones(3))


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_check_writes_flex_attention_with_its_functions(backend, folder, request):
    def fn(q, slopes):
        def score_mod(score, b, h, i, j):
            return (score * slopes[h]).tanh() * torch.tensor([4.0, -torch.inf])[j % 2]

        return flex_attention(q, q, q, score_mod)

    args = torch.rand(1, 2, 9, 8), torch.rand(2) + 1
    assert watch(torch.compile(fn, backend=backend), *args).contractions
    assert not folder.exists()
    torch.compiler.reset()
    request.getfixturevalue("broken_tanh")
    with pytest.raises(AccuracyError, match=f"{backend}_flex_attention"):
        torch.compile(fn, backend=backend, options={"fx_graph_cache": False} if backend != "dvm" else {})(
            *args
        )
    (test,) = folder.glob("*/test_*.py")
    with pytest.raises(Exception, match="elements of result 0 are wrong"):
        runpy.run_path(str(test), run_name="__main__")
