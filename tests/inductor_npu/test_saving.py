import pytest

from tests.harness.saving_suite import *  # noqa: F403


@pytest.fixture(params=["vm", pytest.param("native", marks=pytest.mark.slow)])
def backend(request, monkeypatch):
    """A function that is only saved launches no kernel, so no tier is asserted."""
    monkeypatch.setenv("INDUCTOR_NPU_TIER", request.param)
    return "inductor_npu"
