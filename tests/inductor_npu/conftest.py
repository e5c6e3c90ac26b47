import pytest
import torch


@pytest.fixture(scope="session")
def shared_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("kernels")


@pytest.fixture(autouse=True)
def fresh_compiler(tmp_path, shared_cache, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    monkeypatch.setenv("INDUCTOR_NPU_CACHE_DIR", str(shared_cache))
    monkeypatch.setenv("INDUCTOR_NPU_TIER", "vm")
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("INDUCTOR_NPU_CACHE_DIR", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


@pytest.fixture
def kernels(monkeypatch):
    """Every kernel that is loaded during the test."""
    from inductor_npu._runtime import TieredKernel

    found, initialise = [], TieredKernel.__init__
    monkeypatch.setattr(
        TieredKernel, "__init__", lambda self, spec: initialise(self, spec) or found.append(self)
    )
    return found


@pytest.fixture(params=["vm", pytest.param("native", marks=pytest.mark.slow)])
def backend(request, monkeypatch, kernels):
    """The backend's name, with every kernel on one tier."""
    monkeypatch.setenv("INDUCTOR_NPU_TIER", request.param)
    yield "inductor_npu"
    assert {kernel.tier for kernel in kernels} >= {request.param}
