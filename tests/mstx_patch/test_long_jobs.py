"""A summary's memory does not grow with the size of the trace's text."""

import json

import pytest

from tests.harness.processes import run_python

from .written import write

# All that a step of a distributed job records.
STEP = "".join(
    f',\n{{"ph":"{kind}","name":"{name}","cat":"mstx_patch.{category}",{args}"pid":1,"tid":{tid},"ts":%d,"dur":{length}}}'
    for kind, name, category, args, tid, length in [
        ("X", "dataloader", "phase", '"args":{"dataset":"Samples"},', 1, 500),
        ("M", "mstx_patch_batch", "reading", '"args":{"model":"Net","shape":[8,16]},', 1, 0),
        ("M", "mstx_patch_model", "reading", "", 1, 3000),
        ("X", "gradient_sync", "collective", "", 1, 1000),
        ("X", "backward", "phase", "", 1, 5000),
        ("X", "optimizer", "phase", "", 1, 1000),
        ("C", "memory", "reading", '"args":{"host":300000000},', 2, 0),
        ("X", "step", "phase", '"args":{"step":%d},', 2, 10000),
    ]
)
MEASURED = """
import re, resource, sys
from mstx_patch._cli import main

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024

resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
before, status = peak(), main()
print(before, peak(), file=sys.stderr)
sys.exit(status)
"""


def summarize(trace, steps):
    """The summary, and the bytes in use before it and at most."""
    path = write(trace, [])
    with path.open("r+") as file:
        file.seek(path.stat().st_size - len("\n]\n"))
        for step in range(steps):
            at = step * 10_000
            file.write(
                STEP % (at, at + 550, at + 600, at + 8000, at + 4000, at + 9000, at + 10_000, step, at)
            )
    try:
        done = run_python(
            "-c",
            MEASURED,
            "summary",
            "--json",
            trace,
            "--html",
            env={"OPENBLAS_NUM_THREADS": "1"},
            timeout=1800,
        )
    finally:
        path.unlink()
    result = json.loads(done.stdout)
    assert result["steady_steps"] == {"count": steps - 1, "p50_ms": 10, "mean_ms": 10}
    shares = {name: owner["share"] for name, owner in result["breakdown"]["owners"].items()}
    expected = {
        "backward": 40,
        "forward": 30,
        "gradient_sync": 10,
        "optimizer": 10,
        "dataloader": 5,
        "no phase": 5,
    }
    assert shares == pytest.approx({name: percent / 100 for name, percent in expected.items()})
    return map(int, done.stderr.split()[-2:])


def test_a_trace_takes_less_memory_than_its_text(trace):
    before, peak = summarize(trace, 60_000)
    assert peak - before < 60_000 * len(STEP)


@pytest.mark.slow
def test_two_million_steps_fit_in_500_mb(trace):
    _, peak = summarize(trace, 2_000_000)
    assert peak < 500e6
