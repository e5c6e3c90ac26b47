"""All that is public. What was released keeps working: add to these lists, but change no entry."""

import pkgutil

import mstx_patch
from mstx_patch._cli import _parser
from tests.harness.surface import commands, public_names, signature

FUNCTIONS = {
    "annotate": "(message='', stream=None, domain='default')",
    "apply_mstx_patch": (
        "(output_dir='mstx_trace', *, model=None, steps=None, signal=None, paused=False, sync=False, "
        "max_mb=256)"
    ),
    "mark": "(message, stream=None, domain='default')",
    "range_end": "(range_id, domain='default')",
    "range_start": "(message, stream=None, domain='default')",
    "remove_mstx_patch": "()",
}
COMMANDS = {
    "": "--version",
    "run": "-o/--output-dir=mstx_trace --forward --steps= --signal= --paused --sync --max-mb=256 -m JOB",
    "summary": "TRACES --json --html= --peak-tflops=",
    "profile": "TRACES --steps=3 --rank= --timeout=300.0",
    "watch": "TRACES --interval=1.0",
    "merge": "TRACES -o/--output=",
    "compare": "BASELINE CANDIDATE --threshold=10.0 --phase= --json",
}


def test_functions():
    assert {name: signature(getattr(mstx_patch, name)) for name in mstx_patch.__all__} == FUNCTIONS


def test_nothing_else_is_public():
    assert public_names(mstx_patch) == FUNCTIONS.keys()
    assert all(module.name.startswith("_") for module in pkgutil.iter_modules(mstx_patch.__path__))
    assert not public_names(mstx_patch.annotate("a range"))
    assert not public_names(mstx_patch.apply_mstx_patch(None))


def test_commands():
    assert commands(_parser()) == COMMANDS
