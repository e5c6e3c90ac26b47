"""PyTorch's own samples on both tiers. The lowerings are dvm-fusion's, whose tests take more samples."""

import ctypes

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config
from torch.utils._pytree import tree_leaves

from inductor_npu import NpuInductorAutoTuneKernel
from inductor_npu._native import library
from tests.harness import opinfo
from tests.harness.compilers import assert_same_bits, copied, without_dynamo
from tests.harness.operator_checks import (
    DTYPES,
    LEFT_TO_ATEN,
    UNTRACEABLE,
    check_entry,
    check_extreme_values,
    check_samples,
    extreme_samples,
    main_dtype,
)

ONE_OF_EACH_KIND = """add div.floor_rounding lerp where half bitwise_left_shift isnan nn.functional.gelu
argmax var logsumexp softmax native_layer_norm nn.functional.cross_entropy cat gather unfold roll""".split()
ENTRIES_IN_A_KERNEL = 24
# PyTorch's samples of these cannot be stretched, mostly because other arguments name their sizes.
WITH_LONG_ROWS = {
    "native_group_norm": lambda x: torch.native_group_norm(x, x[0, 0, :4], x[1, 1, :4], 3, 4, 45, 2, 1e-5),
    "native_layer_norm": lambda x: torch.native_layer_norm(x, [45], x[0, 0], x[1, 1], 1e-5),
    "nn.functional.layer_norm": lambda x: F.layer_norm(x, [4, 45]),
    "nn.functional.rms_norm": lambda x: F.rms_norm(x, [45], x[0, 0]),
    "nn.functional.interpolate.nearest": lambda x: F.interpolate(x, 70),
    "nn.functional.interpolate.nearest-exact": lambda x: F.interpolate(x, 70, mode="nearest-exact"),
    "as_strided": lambda x: x.as_strided((5, 40), (7, 1), 2),
    "broadcast_to": lambda x: x[:, :1].broadcast_to(2, 3, 4, 45),
    "expand_as": lambda x: x[0].expand_as(x),
    "hsplit": lambda x: x.hsplit(2),
    "new_full": lambda x: x.new_full((3, 45), 2.5),
    "roll": lambda x: x.roll(1, 1),
    "unfold": lambda x: x.unfold(2, 40, 2),
}


@pytest.fixture(autouse=True)
def no_graph_cache():
    with config.patch(fx_graph_cache=False):  # no graph comes twice, and its key is a fifth of the time
        yield


@pytest.fixture
def generated_loops(monkeypatch, kernels):
    """Gives the share of the loaded kernels' tiles that generated loops ran, and not the VM."""
    generate = library.generate

    def counting(spec):
        generated = generate(spec)
        source = generated.source.replace("return true;", "return ++tiles[0];")
        source = source.replace("return false;", "return !++tiles[1];")
        counters = 'extern "C" { __attribute__((visibility("default"))) long tiles[2]; }\n'
        return generated._replace(source=counters + source)

    def share():
        paths = {
            k.compiled._library.cache.folder / "v1" / k.compiled._library.key / "kernel.so" for k in kernels
        }
        tiles = [(ctypes.c_long * 2).in_dll(ctypes.CDLL(str(path)), "tiles") for path in paths]
        return sum(ran for ran, _ in tiles) / sum(map(sum, tiles))

    monkeypatch.setattr(library, "generate", counting)
    return share


@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
def test_operator(name):
    counts = check_samples("inductor_npu", name, opinfo.samples(name, main_dtype(name), limit=4))
    counts += check_extreme_values("inductor_npu", name, main_dtype(name))
    assert counts["fused"] == counts["checked"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", opinfo.ENTRIES)
def test_operator_in_every_dtype(name, record_property):
    record_property("samples", check_entry("inductor_npu", name, limit=4))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, *DTYPES], ids=str)
def test_native_code_gives_the_vms_bits(dtype, kernels, monkeypatch, generated_loops):
    """Each elementwise entry on extreme values. Those with the same operands share a kernel."""
    names = [name for name in opinfo.ELEMENTWISE if name not in LEFT_TO_ATEN]
    samples = [sample for name in names for sample in extreme_samples(name, dtype)]
    for first in range(0, len(samples), ENTRIES_IN_A_KERNEL):
        batch, distinct = samples[first : first + ENTRIES_IN_A_KERNEL], {}
        keys = [[(t.dtype, t.shape, str(t.tolist())) for t in sample.tensors] for sample in batch]
        for sample, own in zip(batch, keys, strict=True):
            distinct.update(zip(own, sample.tensors, strict=True))

        def fn(*tensors, batch=batch, keys=keys, distinct=distinct):
            given = dict(zip(distinct, tensors, strict=True))
            results = [s.fn(*map(given.get, own)) for s, own in zip(batch, keys, strict=True)]
            # One channels-last result would leave its whole kernel's tiles to the VM.
            return [result.clone(memory_format=torch.contiguous_format) for result in results]

        assert_tiers_agree(fn, list(distinct.values()), kernels, monkeypatch)
        assert generated_loops() == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [n for n in opinfo.ENTRIES if n not in (*opinfo.ELEMENTWISE, *LEFT_TO_ATEN, *UNTRACEABLE)]
)
def test_other_entries_on_the_native_tier(name, monkeypatch, kernels, generated_loops):
    monkeypatch.setenv("INDUCTOR_NPU_TIER", "native")
    monkeypatch.setattr(NpuInductorAutoTuneKernel, "tune", lambda *args, **kwargs: True)
    samples = [each for each in opinfo.samples(name, main_dtype(name), limit=12) if has_elements(each)]
    wide = [each for each in map(with_long_rows, samples) if has_elements(each)]
    largest = max(
        wide or samples, key=lambda sample: (sample.tensors[0].shape[-1:], sample.tensors[0].numel())
    )
    if name in WITH_LONG_ROWS:
        largest = opinfo.Sample(WITH_LONG_ROWS[name], [torch.randn(3, 4, 45)], "long rows")
    counts = check_samples("inductor_npu", name, [largest])
    assert counts["untraceable"] or {kernel.tier for kernel in kernels} == {"native"}
    assert counts["untraceable"] or generated_loops() > 0


def with_long_rows(sample):
    """The generated loops leave rows of fewer than 32 elements to the VM, and PyTorch's samples are small."""
    last = sample.tensors[0].shape[-1:]
    times = -(-45 // max(last[0], 1)) if last else 1
    tensors = [t.repeat([times if (n,) == last else 1 for n in t.shape]) for t in sample.tensors]
    return sample._replace(tensors=tensors)


def has_elements(sample):
    try:
        return any(result.numel() for result in tree_leaves(sample.fn(*copied(sample.tensors))))
    except (RuntimeError, ValueError, IndexError):  # its other arguments name the sizes
        return False


def assert_tiers_agree(fn, tensors, kernels, monkeypatch):
    monkeypatch.setattr(NpuInductorAutoTuneKernel, "tune", lambda *args, **kwargs: True)
    results = []
    for tier in ("vm", "native"):
        kernels.clear()
        monkeypatch.setenv("INDUCTOR_NPU_TIER", tier)
        results.append(without_dynamo(fn, "inductor_npu")(*copied(tensors)))
        assert {kernel.tier for kernel in kernels} == {tier}
    assert_same_bits(*results)
