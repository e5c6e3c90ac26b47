"""Dumps, `replay`, and the stand-alone script."""

import ast
import json
import pickle
import runpy
import sys

import numpy as np
import pytest
import torch

from online_dispatch._present import repro
from online_dispatch._store.dumps import load_dump
from tests.harness.processes import run_python
from tests.online_dispatch.devices import Device, aten, scaled
from tests.online_dispatch.faults import SMALL_FAULTS, clobbering, leaving_statistics, r
from tests.online_dispatch.saved import SAMPLES


def test_inputs_are_dumped_as_they_were_before_the_call(checked):
    x, other = torch.randn(6, 8).bfloat16()[::2].t(), torch.tensor(2.5).expand(8, 3)
    before = x.clone()
    (call,) = checked(lambda: x.add_(other, alpha=3), {aten.add_: lambda op, x, y, alpha: op(x, y)}).failures
    evidence, finding = load_dump(call.dump)
    saved = evidence.arguments
    assert torch.equal(saved["self"], before) and not torch.equal(x, before)
    assert (saved["self"].dtype, saved["self"].stride(), saved["other"].stride()) == (
        x.dtype,
        (1, 16),
        (0, 0),
    )
    assert saved["alpha"] == 3 and finding == str(call)


def test_dumps_keep_to_the_budget_and_one_culprit_cannot_use_it_all(checked):
    x = torch.rand(25_000)
    kernels = dict.fromkeys([aten.exp, aten.sin], scaled(2))
    run = checked(
        lambda: ([x.exp() for _ in range(20)], x.sin(), x.repeat(20).sin()), kernels, dump_budget_mb=1
    )
    assert sum(path.stat().st_size for path in (run.folder / "dumps").iterdir()) <= 2**20
    assert [bool(call.dump) for call in run.failures] == [True] * 5 + [False] * 15 + [True, False]
    assert "16 failed calls did not fit in dump_budget_mb" in run.summary()


FAULTS = {
    name: (SMALL_FAULTS[name][0], {SMALL_FAULTS[name][1]: SMALL_FAULTS[name][3]})
    for name in (
        *("wrong shape", "narrower dtype", "integers through float", "one-pass variance", "moved NaN"),
        *(
            "missing conjugate",
            "wrong out=",
            "foreach skips one",
            "wrong argmax",
            "wide normal",
            "wrong item",
        ),
    )
} | {
    "clobbering": (lambda: r().t().tanh(), {aten.tanh: clobbering}),
    "infinite scalar": (lambda: r().masked_fill(r() > 0, -torch.inf), {aten.masked_fill: scaled(2)}),
    "dtype and device": (lambda: torch.arange(5, dtype=torch.bfloat16), {aten.arange: scaled(2)}),
    "optional indices": (lambda: r()[:, torch.tensor([1, 1])], {aten.index: scaled(2)}),
    "empty input": (lambda: torch.cat([r(0, 64), r()]), {aten.cat: scaled(2)}),
    "hidden mutation": (lambda: torch.nn.BatchNorm1d(64)(r()), {aten.native_batch_norm: leaving_statistics}),
}


def run_script(path, monkeypatch):
    monkeypatch.setattr(sys, "argv", [str(path)])
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(str(path), run_name="__main__")
    return stop.value.code


@pytest.mark.parametrize("fault", FAULTS)
def test_replay_and_its_script_fail_on_the_faulty_device_only(checked, cli, tmp_path, monkeypatch, fault):
    program, kernels = FAULTS[fault]
    call, script = checked(program, kernels).failures[0], tmp_path / "bug.py"
    for writing_on, expected in ((kernels, 1), ({}, 0)):
        with Device(writing_on):
            status, printed = cli("replay", call.dump, "--script", script)
        assert status == expected and call.op in printed and "cosine" in printed, printed
        assert run_script(script, monkeypatch) == 0
        with Device(kernels):
            assert run_script(script, monkeypatch) == 1


def test_the_script_stands_alone_and_keeps_text_as_text(checked, cli, tmp_path, monkeypatch):
    module = type('"""\'\nraise SystemExit(7)\n$call', (torch.nn.Tanh,), {})()
    (call,) = checked(lambda: module(r()), {aten.tanh: scaled(2)}).failures
    monkeypatch.setattr(repro, "_MAX_EMBEDDED_BYTES", 100)
    script = tmp_path / "bug.py"
    assert "bug.py.npz" in cli("replay", call.dump, "--script", script)[1]
    imports = [
        node.names[0].name for node in ast.walk(ast.parse(script.read_text())) if isinstance(node, ast.Import)
    ]
    assert set(imports) - sys.stdlib_module_names == {"numpy", "torch"}
    printed = run_python(script, "cpu").stdout
    assert "raise SystemExit(7)\n$call" in printed and "output: right" in printed


def test_the_stored_dump_of_version_1_replays(cli):
    (dump,) = (SAMPLES / "run-v1/rank0/dumps").iterdir()
    assert load_dump(dump)[0].arguments["grad_output"].tolist() == [[1.0, 1.0]]
    assert cli("replay", dump)[0] == 0
    with Device({aten.tanh_backward: scaled(2)}):
        assert cli("replay", dump)[0] == 1


def test_bad_dumps_and_devices_are_named(cli, tmp_path):
    (dump,) = (SAMPLES / "run-v1/rank0/dumps").iterdir()
    arrays = dict(np.load(dump))

    def edited(**changes):
        manifest = json.dumps(json.loads(arrays["manifest"].tobytes()) | changes).encode()
        np.savez(path, **arrays | {"manifest": np.frombuffer(manifest, np.uint8)})

    path = tmp_path / "dump.npz"
    for make, words in [
        (lambda: None, "does not exist"),
        (lambda: path.write_bytes(dump.read_bytes()[:300]), "cut short"),
        (lambda: path.write_bytes(pickle.dumps({})), "is not a dump"),
        (lambda: np.savez(path, manifest=np.array([{}])), "not a readable dump"),
        (lambda: edited(version=2), "upgrade online-dispatch"),
        (lambda: edited(op="mylib.absent.default"), "--import"),
        (lambda: edited(op="aten.from_file.default"), "cannot be replayed"),
        (lambda: edited(arguments={"output": {"torch": "load"}}), "'load' is not a dtype"),
        (lambda: edited(device="npu:0"), "choose one with --device"),
    ]:
        make()
        status, printed = cli("replay", path)
        assert status == 2 and words in printed, printed
    assert cli("replay", path, "--device", "cpu")[0] == 0


@pytest.mark.slow
def test_the_script_imports_what_replay_did(checked, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path), monkeypatch.syspath_prepend(tmp_path)
    (call,) = checked(r().tanh, {aten.tanh: scaled(2)}).failures
    (tmp_path / "od_faulty.py").write_text(
        "from tests.online_dispatch.devices import BAD_TANH, Device\n"
        "if 'pytest' not in __import__('sys').modules:\n    Device(BAD_TANH).__enter__()"
    )
    (tmp_path / "bugs").mkdir()
    cli("replay", call.dump, "--import", "od_faulty", "--script", "bugs/bug.py")
    done = run_python("bugs/bug.py", cwd=tmp_path, check=False)
    assert done.returncode == 1 and "values are wrong" in done.stdout.partition("Now, with")[2], done.stderr
