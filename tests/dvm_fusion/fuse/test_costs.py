"""When `fuse` steps aside, what it keeps, and what it reports."""

import gc
import weakref

import pytest
import torch
from torch.nn import functional as F

import dvm_fusion
from dvm_fusion._entry.eager import caches, plans, recorder, trace
from dvm_fusion._entry.eager.fuse import fusion_of
from dvm_fusion._lowering.registry import DvmOpInfo
from tests.harness.compilers import fused, watch


def chain(x):
    return (x * 2 + 1).tanh()


def test_it_steps_aside_for_tiny_tensors_and_comes_back_for_large_ones():
    ours, tiny = fused(chain), torch.ones(4)
    assert watch(ours, tiny).kernels
    for _ in range(100):
        ours(tiny)
    assert not watch(ours, tiny).kernels
    assert watch(ours, torch.ones(1 << 20)).kernels


def test_it_never_steps_aside_where_bits_must_repeat():
    ours = fused(chain)
    torch.use_deterministic_algorithms(True)
    try:
        assert all(watch(ours, torch.ones(4)).kernels for _ in range(100))
    finally:
        torch.use_deterministic_algorithms(False)


def winding(x, number):
    """Each number gives a trace of its own."""
    y, rows = x * 1, x.unbind()
    for bit in range(10):
        y = y.view(-1).add_(1).view_as(x) if number >> bit & 1 else y.t().cos().t() + rows[bit % 3]
    return y, x.add_(1), y.max(0)


def test_traces_that_never_repeat_are_replayed_and_forgotten():
    ours, x, eager = (
        fused(lambda x: [winding(x, n)[0].tolist() for n in range(300)]),
        torch.ones(3, 5),
        torch.ones(3, 5),
    )
    activity = watch(ours, x)
    torch.testing.assert_close(
        activity.result, [winding(eager, n)[0].tolist() for n in range(300)], rtol=1e-4, atol=1e-4
    )
    assert torch.equal(x, eager)
    structures = fusion_of(ours).caches.plans._structures.values()
    assert activity.kernels
    assert len(structures) == plans._MOST_STRUCTURES
    assert sum(len(each.variants) for each in structures) < 100


def test_ever_new_numbers_fill_no_cache(monkeypatch):
    monkeypatch.setattr(caches, "_MOST_ENTRIES", 16)
    ours = fused(lambda x, n: F.pad(x[n:], (0, n)) * (n + 0.1))
    for n in range(2, 60):
        x = torch.randn(100_000 + n)
        torch.testing.assert_close(ours(x, n), F.pad(x[n:], (0, n)) * (n + 0.1))
    tables = [table for table in vars(fusion_of(ours).caches).values() if isinstance(table, dict)]
    assert 0 < max(map(len, tables)) <= 16


@pytest.mark.parametrize(
    "use",
    [torch.add, lambda total, batch: batch.float().sort()[0], lambda total, batch: batch[total.long() * 0]],
)
def test_a_trace_keeps_a_bounded_amount_alive(use, monkeypatch):
    monkeypatch.setattr(recorder, "_MOST_HELD_BYTES", 40_000)
    batches = []

    def fn():
        total, most = torch.zeros(1000), 0
        for _ in range(100):
            total = use(total, batch := torch.rand(1000))
            batches.append(weakref.ref(batch))
            most = max(most, sum(each() is not None for each in batches))
        return most

    assert dvm_fusion.fuse(fn)() < 15


def test_a_long_trace_is_cut(monkeypatch):
    monkeypatch.setattr(trace, "MOST_CALLS", 10)
    activity = watch(fused(lambda x: sum(x + n for n in range(50))), torch.zeros(9))
    assert (activity.result[0], len(activity.kernels)) == (1225, 10)


def test_nothing_outlives_the_call():
    ours = fused(chain)
    gc.disable()
    try:
        for _ in range(2):
            result = ours(x := torch.ones(99))
            references = [weakref.ref(each.untyped_storage()) for each in (x, result)]
            del x, result
            assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_explain_says_what_caused_each_flush():
    def fn(x):
        y = chain(x)
        if y.sum() > 0:
            y = (y * 2).sort()[0]
        y[y.int()] = 1
        return y + 1

    report, first = dvm_fusion.explain(dvm_fusion.fuse(fn), torch.rand(9) / 9), fn.__code__.co_firstlineno
    assert [(each.reason.split()[0], each.source) for each in report.breaks] == [
        (cause, f"{__file__}:{first + line}")
        for cause, line in (("__bool__", 2), ("sort", 3), ("aten.index_put_.default", 4))
    ]
    assert "flush: __bool__ reads a tensor" in str(report)
    assert f"{__file__}:{chain.__code__.co_firstlineno + 1}" in report.kernels[0].sources
    assert [each.op for each in report.fallbacks] == ["sort", "aten.index_put_.default"]


def test_the_check_names_a_wrong_kernel_and_its_line(monkeypatch, tmp_path):
    monkeypatch.setenv("DVM_FUSION_CHECK", str(tmp_path))
    x, kept = torch.randn(50), []
    torch.testing.assert_close(fused(chain)(x), chain(x))
    monkeypatch.setitem(dvm_fusion.DVM_OP_REGISTRY, torch.ops.aten.tanh.default, DvmOpInfo(lambda out, x: x))
    with pytest.raises(dvm_fusion.AccuracyError, match=rf"dvm_mul_add_tanh \(from {__file__}:"):
        fused(lambda x: kept.append(chain(x)))(x)
    assert kept[0].isnan().all()


@torch.library.custom_op("fuse_tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


def test_a_registered_operator_is_fused(monkeypatch):
    op = torch.ops.fuse_tests.cube.default
    monkeypatch.setitem(dvm_fusion.DVM_OP_REGISTRY, op, None)
    dvm_fusion.register_dvm_op(op, rule=lambda x: None if x.dim() == 1 else "not a vector")(
        lambda x: x * x * x
    )
    for x, kernels in ((torch.randn(9), 1), (torch.randn(3, 3), 2)):
        activity = watch(fused(lambda x: cube(x + 1) + 1), x)
        torch.testing.assert_close(activity.result, (x + 1) ** 3 + 1)
        assert len(activity.kernels) == kernels
