"""Each test here takes `backend`, and so runs on `dvm` and on both tiers of `inductor_npu`.

The two backends share their planner and their runtime. So the quick suite gives `inductor_npu` a sample of
these tests, and the slow suite has the rest.
"""

import importlib.util
import zlib

import pytest

ONE_IN = 6
BACKENDS = ["dvm"]
if importlib.util.find_spec("inductor_npu"):
    BACKENDS += ["inductor_npu:vm", pytest.param("inductor_npu:native", marks=pytest.mark.slow)]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        is_inductor = (
            getattr(item, "callspec", None) and item.callspec.params.get("backend") == "inductor_npu:vm"
        )
        if is_inductor and zlib.crc32(item.name.encode()) % ONE_IN:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(params=BACKENDS)
def backend(request, fresh_compiler, monkeypatch):
    name, _, tier = request.param.partition(":")
    kernels = request.getfixturevalue("kernels") if tier else []
    monkeypatch.setenv("INDUCTOR_NPU_TIER", tier or "vm")
    yield name
    # A kernel that is never launched, as in a function that is only saved, stays untuned.
    assert all(kernel.tier == tier or kernel._untuned for kernel in kernels)
