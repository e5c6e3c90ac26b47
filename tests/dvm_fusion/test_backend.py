"""torch.compile(backend="dvm") as a user meets it."""

import logging
import re

import pytest
import torch

from dvm_fusion._options import Options
from tests.harness.compilers import check
from tests.harness.processes import run_python


def test_needs_no_import_no_compiler_and_no_inductor():
    script = """
import sys, torch
sys.addaudithook(lambda event, args: event == "subprocess.Popen" and print("ran", args[1]))
x = torch.randn(8, 8, requires_grad=True)
fn = torch.compile(lambda x: x.softmax(-1).square().sum(), backend="dvm")
fn(x).backward()
with torch.profiler.profile() as profile:
    fn(x).backward()
print(sum(event.name.startswith("dvm_") for event in profile.events()) >= 2)
print([m for m in ("compile_fx", "scheduler", "lowering") if f"torch._inductor.{m}" in sys.modules])
"""
    assert run_python("-c", script, env={"PATH": "", "CXX": "missing"}).stdout.split("\n") == [
        "True",
        "[]",
        "",
    ]


def test_import_leaves_inductor_alone():
    script = """
import torch, torch._inductor.config as config
before = config.get_config_copy()
import dvm_fusion
assert config.get_config_copy() == before and not hasattr(torch.ops.dvm, "fused")
"""
    run_python("-c", script)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"arena": 5}}, "'arena' is not an option. Did you mean 'arena_mb'?"),
        ({"options": {"zzz": 5}}, "'zzz' is not an option. The options are check, isa, "),
        ({"options": {"arena_mb": -1}}, "the option 'arena_mb' must be a number of megabytes, not -1"),
        ({"options": {"cpu_matmul": "1"}}, "the option 'cpu_matmul' must be True or False, not '1'"),
        ({"options": {"check": True}}, "the option 'check' must be a folder's path, not True"),
        ({"mode": "fast"}, "the mode must be one of default, "),
    ],
)
def test_bad_setting(settings, message):
    with pytest.raises(Exception, match=re.escape(message)):
        torch.compile(torch.sin, backend="dvm", **settings)(torch.ones(2))


def test_option_overrides_its_variable(monkeypatch):
    monkeypatch.setenv("DVM_FUSION_CPU_MATMUL", "1")
    monkeypatch.setenv("DVM_FUSION_ARENA_MB", " 1.5 ")
    options = Options.read({"cpu_matmul": False})
    assert (options.matmul_dtypes, options.arena_mb) == ((), 1.5)
    assert torch.float32 in Options.read().matmul_dtypes


@pytest.mark.usefixtures("cumsum_in_aten")
def test_unsupported_op_runs_in_aten_with_a_reason(caplog):
    with caplog.at_level(logging.DEBUG, "dvm_fusion"):
        check("dvm", lambda x: (x * 2).cumsum(0).exp(), (torch.randn(9),), kernels=2, aten={"cumsum"})
    assert "aten.cumsum.default runs in ATen: not in DVM_OP_REGISTRY" in caplog.messages
