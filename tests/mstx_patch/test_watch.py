"""`mstx-patch watch`."""

import os
import pty
import socket
import subprocess
import sys
from unittest import mock

import pytest
import torch

from mstx_patch import apply_mstx_patch
from mstx_patch._present import watch
from mstx_patch._record import writer

from .support import cli, make_model, train, wait_until
from .written import loop, write


def test_it_waits_for_a_job_follows_it_on_a_terminal_and_ends_with_it(trace, monkeypatch):
    monkeypatch.setattr(writer, "FLUSH_SECONDS", 0.01)
    ours, theirs = pty.openpty()
    os.set_blocking(ours, False)
    command = [sys.executable, "-m", "mstx_patch", "watch", "--interval", "0.02", trace]
    environment = os.environ | {"COLUMNS": "70", "LINES": "12"}
    process, screen = subprocess.Popen(command, stdout=theirs, env=environment), bytearray()

    def shows(text):
        try:
            screen.extend(os.read(ours, 65536))
        except BlockingIOError:
            return False
        return text.encode() in screen

    try:
        wait_until(lambda: shows("Waiting for a trace"))
        model = make_model()
        optimizer = torch.optim.SGD(model.parameters())
        with apply_mstx_patch(trace):
            for last in (4, 9):
                train(5, model, optimizer)
                wait_until(lambda last=last: shows(f"Running at step {last}."))
        wait_until(lambda: shows("Ended at step 9."))
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)
    pictures = [
        each.splitlines()
        for each in screen.decode(errors="ignore").split("\x1b[H\x1b[J")
        if "Running" in each
    ]
    assert max(map(len, pictures)) == 11 and max(len(line) for each in pictures for line in each) <= 70
    assert any("where the time went" in line for line in pictures[-1])


def test_only_the_end_of_a_long_trace_is_read(trace, monkeypatch):
    with apply_mstx_patch(trace, max_mb=1):
        train(600)
    monkeypatch.setattr(watch, "TAIL_BYTES", 20_000)
    first = cli("watch", trace).out.splitlines()[0].split()
    assert " ".join(first[:7]) == "Ended at step 599. The latest part:" and 10 < int(first[9]) < 40


def unfinished(trace, **header):
    path = write(trace, loop(loader=5), **header)
    path.write_text(
        path.read_text().replace('"open": [], "closed": true', '"open": ["backward"], "closed": false')
    )


def test_it_ends_when_the_job_was_killed(trace):
    gone = subprocess.Popen([sys.executable, "-c", ""])
    gone.wait()
    unfinished(trace, host=socket.gethostname(), pid=gone.pid)
    done = cli("watch", trace)
    assert done.status == 0 and done.out.startswith("Stopped at step 19.") and "Waiting on input" in done.out


def test_ctrl_c_ends_it_and_a_pipe_gets_each_picture_once(trace, monkeypatch):
    unfinished(trace)
    monkeypatch.setattr(watch, "time", mock.Mock(**{"sleep.side_effect": [None, None, KeyboardInterrupt]}))
    done = cli("watch", trace)
    assert (done.status, done.out.count("rank 0 is in backward"), "\x1b" in done.out) == (0, 1, False)


@pytest.mark.parametrize("interval", ["0", "nan", "soon"])
def test_a_bad_interval_is_refused(trace, interval):
    done = cli("watch", trace, "--interval", interval)
    assert done.status == 2 and "is not a number of seconds" in done.err
