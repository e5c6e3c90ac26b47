"""All that is public. What was released keeps working: add to these lists, but change no entry."""

import pkgutil

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import online_dispatch
from online_dispatch import Call, DispatchException, OpFailedError, PtdbgDispatch, Run, check
from online_dispatch._cli import _parser
from tests.harness.surface import commands, public_names, signature
from tests.online_dispatch.devices import BAD_TANH, Device

SIGNATURES = {
    "check": (
        "(out_dir, *, steps=None, ops=None, skip_ops=None, modules=None, sample=1.0, stop_on_failure=False, "
        "config=None, dump_budget_mb=256, max_op_mb=1024, quiet=False, fallback=None)"
    ),
    "watch": "(out_dir, *, keep_mb=1024, quiet=False)",
    "fallback": "(ops, *, quiet=False)",
    "register_reference": "(op, reference=Ellipsis)",
    "PtdbgDispatch": (
        "(dump_mode='OFF', api_list=None, debug=False, dump_path=None, tag=None, process_num=0, "
        "*, config=None)"
    ),
    "DispatchException": "(err_code, err_msg='')",
}
MADE_ONLY_BY_THE_PACKAGE = {"Call", "OpFailedError", "Run"}
COMMANDS = {
    "": "--version",
    "run": (
        "-o/--out-dir=online-dispatch-out --steps= --ops= --skip-ops= --modules= --sample= "
        "-x/--stop-on-failure --dump-budget-mb= --max-op-mb= -q/--quiet --fallback= --no-check "
        "--kept-step= -m= SCRIPT -c/--config= --import="
    ),
    "watch": "-o/--out-dir=online-dispatch-watch --keep-mb=1024 -q/--quiet -m= SCRIPT",
    "report": "RUN -o/--output=",
    "replay": "DUMP -d/--device= --script= --shrink -c/--config= --import=",
    "diff": "A B --rtol= --limit=5 --by-module",
    "parse": "",
    "parse pt": "-n/--name=",
    "parse cn": (
        "-m/--my_dump_path= -g/--golden_dump_path= -p/--print=20 -al/--atol=0.001 -rl/--rtol=0.001 -s/--save"
    ),
    "parse vc": "-m/--my_dump_path= -g/--golden_dump_path= -out/--output_path= -cmp_path/--msaccucmp_path=",
    "parse pk": "-f/--file= -n/--name=",
    "parse dc": "-n/--name= -f/--format= -out/--output_path= -cmp_path/--msaccucmp_path=",
    "parse cad": "-m/--my_dump_path= -out/--output_path= -asc/--msaccucmp_path=",
}


def words(text):
    return set(text.split())


def test_names_and_signatures():
    names = SIGNATURES.keys() | MADE_ONLY_BY_THE_PACKAGE
    assert public_names(online_dispatch) == set(online_dispatch.__all__) == names
    assert {name: signature(getattr(online_dispatch, name)) for name in SIGNATURES} == SIGNATURES
    assert all(module.name.startswith("_") for module in pkgutil.iter_modules(online_dispatch.__path__))


def test_the_checkers(tmp_path):
    with check(tmp_path) as run, PtdbgDispatch(dump_path=tmp_path) as old:
        torch.ones(2)
    findings = words("failures warnings counts skipped summary folder")
    assert isinstance(run, Run) and run.counts.keys() == words("pass warn fail skip")
    newer_torchs = words("supports_higher_order_operators ignore_compile_internals")
    assert public_names(run, TorchDispatchMode()) - newer_torchs == findings | words("step current_step")
    assert public_names(old, TorchDispatchMode()) - newer_torchs == findings
    assert signature(run.step) == signature(run.summary) == "()"


def test_a_call_and_its_parts(tmp_path):
    with pytest.raises(OpFailedError) as raised, Device(BAD_TANH), check(tmp_path, stop_on_failure=True):
        torch.ones(2).tanh()
    assert isinstance(raised.value, RuntimeError) and public_names(raised.value, RuntimeError) == {"call"}
    call = raised.value.call
    assert isinstance(call, Call)
    assert public_names(call) == words("""
        op inputs device module rank step phase index stack forward_stack source status kind reason outputs
        worst dump layouts process replaced reaches self_checked
    """)
    assert call.source._fields == ("file", "line", "function")
    assert public_names(call.worst) == words("""
        name dtype shape status kind reason ratio cosine max_abs_error max_rel_error max_ulps device reference
        error_map
    """)
    assert public_names(call.worst.device) == words("max min mean norm nan inf")


def test_a_watch_and_its_alarm(tmp_path):
    with online_dispatch.watch(tmp_path, quiet=True) as watching:
        torch.nn.Linear(2, 2)(torch.full((2,), torch.nan))
    assert public_names(watching) == words("alarms folder step summary")
    assert public_names(watching.alarms[0]) == words(
        "step rank kind reason stage module detail position kept"
    )


def test_msprobes_exception():
    error = DispatchException(DispatchException.INVALID_PARAMETER, "why")
    assert public_names(error, Exception) == words("INVALID_PARAMETER err_code err_msg")
    assert (error.err_code, error.err_msg) == (0, "why")


def test_commands():
    assert commands(_parser()) == COMMANDS
