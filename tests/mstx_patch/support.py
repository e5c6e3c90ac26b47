"""Small jobs, and reading what they recorded without the package's own reader."""

import contextlib
import inspect
import io
import json
import os
import socket
import sys
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from mstx_patch._cli import main
from tests.harness.processes import REPOSITORY

FIXTURES = Path(__file__).with_name("fixtures")
EXAMPLE = REPOSITORY / "examples" / "mstx_patch_train.py"
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def events(directory):
    return [event for file in sorted(directory.glob("rank*.json")) for event in json.loads(file.read_text())]


def ranges(directory, name=None):
    """In order of their start. Collections come when they please, so they are left out unless named."""
    found = [event for event in events(directory) if event["ph"] in "Xb"]
    wanted = [each for each in found if (each["name"] == name if name else each["name"] != "gc")]
    return sorted(wanted, key=lambda event: event["ts"])


def counts(directory):
    return dict(Counter(event["name"] for event in ranges(directory)))


def contains(outer, inner):
    """To within the nanosecond that adding two floats may lose."""
    return outer["ts"] <= inner["ts"] and inner["ts"] + inner["dur"] <= outer["ts"] + outer["dur"] + 0.002


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))


def make_loader(batches, **options):
    return DataLoader(TensorDataset(torch.arange(batches * 8.0).view(-1, 4) / 100), batch_size=2, **options)


def train(batches, model=None, optimizer=None, accumulate=1):
    model = make_model() if model is None else model
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.01)
    for index, (inputs,) in enumerate(make_loader(batches), 1):
        model(inputs).sum().backward()
        if index % accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
    return model


def cli(*arguments):
    """Run a command that does not launch a job, in this process."""
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["mstx-patch", *map(str, arguments)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            status = main()
        except SystemExit as stop:
            status = stop.code
    return SimpleNamespace(status=status, out=out.getvalue(), err=err.getvalue())


def summary(directory):
    done = cli("summary", "--json", directory)
    assert done.status == 0, done.err
    return json.loads(done.out)


def verdicts(directory):
    return [(verdict["kind"], verdict["ranks"]) for verdict in summary(directory)["verdicts"]]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def torchrun():
    """The arguments of `python` that start two ranks on the loopback address."""
    return [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)


def in_fork(action):
    """Run `action` in a child that leaves as abruptly as multiprocessing's do. Gives its pid."""
    if (pid := os.fork()) == 0:
        status = 1
        try:
            action()
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(pid, 0)[1] == 0
    return pid


def place_of(function, text="sleep"):
    """The file and the number of the function's first line that has the text."""
    lines, first = inspect.getsourcelines(function)
    return inspect.getsourcefile(function), first + next(at for at, line in enumerate(lines) if text in line)


def place(line):
    """The same of a line in a summary."""
    return line["file"], line["line"]


def printed(*arguments):
    """A command's output, without its line breaks and the spaces that align its tables."""
    return " ".join(cli(*arguments).out.split())
