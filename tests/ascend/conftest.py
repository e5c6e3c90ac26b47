"""These tests run on the simulation and on a real card alike: see `python -m tests.harness.ascend`."""

import weakref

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

    found, build = [], DeviceKernel._build

    class Counted:
        def __init__(self, owner, kernel):
            self._owner, self._kernel = weakref.ref(owner), kernel

        def __getattr__(self, name):
            return getattr(self._kernel, name)

        def run(self, *args):
            found.append(self._owner())
            self._kernel.run(*args)

    def counted(self, *args):
        kernel, arguments = build(self, *args)
        return Counted(self, kernel), arguments

    monkeypatch.setattr(DeviceKernel, "_build", counted)
    return found


@pytest.fixture
def events():
    """Gives what has reached CANN since it was last called. Only the simulation keeps such a log."""
    if not cann.is_simulated():
        pytest.skip("a real runtime keeps no log of calls")
    cann.take_events()
    return cann.take_events
