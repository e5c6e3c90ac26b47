import pytest

from tests.harness.feature_suite import *  # noqa: F403


@pytest.fixture(params=["vm", pytest.param("native", marks=pytest.mark.slow)])
def backend(request, monkeypatch, kernels):
    """Some of these programs load no kernel, and a branch that is not taken never compiles its own."""
    monkeypatch.setenv("INDUCTOR_NPU_TIER", request.param)
    yield "inductor_npu"
    assert not kernels or request.param in {kernel.tier for kernel in kernels}
