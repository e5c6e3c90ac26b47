import pytest

from tests.harness.backward_suite import *  # noqa: F403
from tests.harness.contraction_suite import *  # noqa: F403
from tests.harness.freezing_suite import *  # noqa: F403


@pytest.fixture(params=["vm", pytest.param("native", marks=pytest.mark.slow)])
def backend(request, monkeypatch, kernels):
    """Some of these graphs have no loop kernel."""
    monkeypatch.setenv("INDUCTOR_NPU_TIER", request.param)
    yield "inductor_npu"
    assert {kernel.tier for kernel in kernels} <= {request.param}
