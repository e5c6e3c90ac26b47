import pytest


@pytest.fixture(autouse=True)
def on_the_vm(fresh_compiler, monkeypatch):
    monkeypatch.setenv("INDUCTOR_NPU_TIER", "vm")


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("INDUCTOR_NPU_CACHE_DIR", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


@pytest.fixture(params=["vm", pytest.param("native", marks=pytest.mark.slow)])
def tier(request, monkeypatch, kernels):
    monkeypatch.setenv("INDUCTOR_NPU_TIER", request.param)
    yield request.param
    assert request.param in {kernel.tier for kernel in kernels}
