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
