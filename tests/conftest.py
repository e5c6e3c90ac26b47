import os

import pytest

# Test workers share the cores, and an OpenMP thread that spins while it waits starves the others.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

pytest.register_assert_rewrite("tests.harness")


@pytest.fixture
def cumsum_in_aten(monkeypatch):
    """For a compiler's test that needs a call of ATen between its kernels."""
    import torch

    from dvm_fusion import DVM_OP_REGISTRY

    monkeypatch.delitem(DVM_OP_REGISTRY, torch.ops.aten.cumsum.default)


@pytest.fixture(scope="session")
def shared_kernel_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("kernels")


@pytest.fixture
def fresh_compiler(tmp_path, shared_kernel_cache, monkeypatch):
    import torch

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    monkeypatch.setenv("INDUCTOR_NPU_CACHE_DIR", str(shared_kernel_cache))
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def our_contractions(monkeypatch):
    """Also on a processor where the library would get some."""
    monkeypatch.setenv("DVM_FUSION_CPU_MATMUL", "1")


@pytest.fixture
def kernels(monkeypatch):
    """Every kernel of inductor_npu's that is loaded during the test."""
    from inductor_npu._runtime import TieredKernel

    found, initialise = [], TieredKernel.__init__
    monkeypatch.setattr(
        TieredKernel, "__init__", lambda self, spec: initialise(self, spec) or found.append(self)
    )
    return found
