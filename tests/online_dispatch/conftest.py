import contextlib
import sys

import pytest
import torch

import online_dispatch
from online_dispatch._cli import main
from online_dispatch._intercept.attachment import INTERNAL_ERROR
from tests.online_dispatch.devices import Device


@pytest.fixture(autouse=True)
def _seeded_on_one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def checked(tmp_path):
    """Runs a function under the checker, on a device with the given kernels, and returns the run."""

    def run_checked(function, kernels=None, out="out", **options):
        device = Device(kernels) if kernels else contextlib.nullcontext()
        with device, online_dispatch.check(tmp_path / out, quiet=True, **options) as run:
            function()
        assert not any(reason == INTERNAL_ERROR for _, reason in run.skipped), run.summary()
        return run

    return run_checked


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs the command in this process, and returns its exit status and all that it printed."""

    # This process goes on after a program that the command has run.
    monkeypatch.setattr("online_dispatch._launch.shut_down", lambda: None)
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])

    def run_command(*args):
        capsys.readouterr()
        try:
            status = main(list(map(str, args)))
        except SystemExit as stop:
            status = stop.code
        return status, "".join(capsys.readouterr())

    return run_command
