"""These tests run on the simulation and on a real card alike: see `python -m tests.harness.ascend`."""

import pytest
import torch

from tests.harness.ascend import cann

from .support import start_device

start_device()


@pytest.fixture(autouse=True)
def fresh_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def every_launch_arrives():
    if not cann.is_simulated():
        yield
        return
    from tests.harness.ascend.kernels import launched

    before, launched[:] = cann.launches(), []
    yield
    assert cann.launches() - before >= len(launched)


@pytest.fixture
def launches(monkeypatch):
    """Each DVM kernel that is launched during the test, once for each launch."""
    from dvm_fusion._targets.ascend.runtime import DeviceKernel

    found, launch = [], DeviceKernel.__call__
    monkeypatch.setattr(
        DeviceKernel, "__call__", lambda self, *args: found.append(self) or launch(self, *args)
    )
    return found


@pytest.fixture
def events():
    """Gives what has reached CANN since it was last called. Only the simulation keeps such a log."""
    if not cann.is_simulated():
        pytest.skip("a real runtime keeps no log of calls")
    cann.take_events()
    return cann.take_events
