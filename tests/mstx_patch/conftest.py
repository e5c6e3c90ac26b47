import gc
import logging

import pytest
import torch

import mstx_patch
from mstx_patch import _faults
from mstx_patch._observe.slots import dynamo_has_compiled


@pytest.fixture(autouse=True)
def clean_slate(request, caplog, monkeypatch):
    """No test leaves the patch on. Faults are only logged, so one that was not expected fails the test."""
    for variable in ("RANK", "WORLD_SIZE"):
        monkeypatch.delenv(variable, raising=False)
    _faults._reported.clear()
    if dynamo_has_compiled():  # Models are found in another way then.
        torch.compiler.reset()
    # Collections and our searches take time for each object, and other tests leave millions behind.
    gc.freeze()
    yield
    gc.unfreeze()
    mstx_patch.remove_mstx_patch()
    if "faults" not in request.fixturenames:
        records = caplog.get_records("call") + caplog.records
        assert not [record.getMessage() for record in records if record.name == "mstx_patch"]


@pytest.fixture
def faults(caplog):
    """Gives the faults that were logged so far."""
    caplog.set_level(logging.WARNING, logger="mstx_patch")
    return lambda: [record.getMessage() for record in caplog.records if record.name == "mstx_patch"]


@pytest.fixture
def trace(tmp_path):
    return tmp_path / "trace"


@pytest.fixture
def one_thread():
    """On a busy machine, an operator with several threads may wait some milliseconds for one of them."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
