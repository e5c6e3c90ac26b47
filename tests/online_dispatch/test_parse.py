"""The parse shell. CANN's converter is stood in for by a script that records how it was called."""

import csv
import io
import json
import os
import pickle
import pty
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from online_dispatch import PtdbgDispatch
from online_dispatch._msprobe import cann
from tests.online_dispatch.devices import BAD_TANH, Device, aten, scaled
from tests.online_dispatch.saved import SAMPLES

CONVERTER = """
import json, pathlib, sys, numpy
with open("calls.log", "a") as log:
    print(json.dumps(sys.argv[1:]), file=log)
source, out = pathlib.Path(sys.argv[3]), pathlib.Path(sys.argv[-1])
if "Broken" in source.name:
    sys.exit(4)
numpy.save(out / f"{source.name}.output.0.npy", numpy.ones(2))
"""


@pytest.fixture(autouse=True)
def _in_an_empty_folder_without_cann(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cann, "_STANDARD_TOOLKIT", str(tmp_path / "cann"))
    for name in ("ASCEND_TOOLKIT_HOME", "ASCEND_HOME_PATH"):
        monkeypatch.delenv(name, raising=False)


def save(name, values=None, dtype=np.float32):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    if values is None:
        Path(name).write_bytes(b"\x01binary")
    else:
        np.save(name, np.array(values, dtype))
    return name


@pytest.fixture
def converter_calls():
    Path(save("cann/tools/operator_cmp/compare/msaccucmp.py")).write_text(CONVERTER)
    return lambda: [json.loads(line) for line in Path("calls.log").read_text().splitlines()]


def test_pt(cli):
    status, printed = cli("parse", "pt", "-n", save("a.npy", np.arange(200).reshape(2, 100) / 2))
    assert (
        status == 0 and "[Shape: (2, 100)] [Dtype: float32] [Max: 99.5] [Min: 0.0] [Mean: 49.75]" in printed
    )
    assert "63.5" in printed and "64.0" not in printed
    assert np.array_equal(np.loadtxt("a.npy.txt"), np.load("a.npy"))
    Path("a.npy.txt").write_text("mine")
    assert (
        "left as it is" in cli("parse", "pt", "--name", "a.npy")[1]
        and Path("a.npy.txt").read_text() == "mine"
    )


@pytest.mark.parametrize(
    ("values", "dtype"), [(3, np.int64), ([], np.float32), ([True], bool), ([1j], complex)]
)
def test_scalars_and_other_unusual_arrays(cli, values, dtype):
    name = save("a.npy", values, dtype)
    assert cli("parse", "pt", "-n", name)[0] == cli("parse", "cn", "-m", name, "-g", name, "-s")[0] == 0


def test_cn(cli):
    files = ("-m", save("m.npy", [1, 2.5, np.nan, 4, np.inf]), "-g", save("g.npy", [1, 2, 3, 4.001, np.inf]))
    status, printed = cli("parse", "cn", *files)
    errors = printed.split("Top Item Table")[0].splitlines()[2:]
    assert status == 1 and [line.split() for line in errors] == [
        ["1", "2.5", "2", "0.5"],
        ["2", "nan", "3", "nan"],
    ]
    assert "NumCnt: 5\nAllClose: False" in printed and "ErrorPer: 0.4" in printed
    assert "ErrorPer: 0.2" in cli("parse", "cn", *files, "-al", "0.6", "-rl", "0", "-p", "1", "-s")[1]
    assert Path("m.npy.txt").exists() and Path("g.npy.txt").exists()
    printed = cli("parse", "cn", "-m", save("m.npy", [3, 4, 0]), "-g", save("g.npy", [4, 3]))[1]
    assert "shapes differ" in printed and "CosSim: 0.96\nErrorPer: 1" in printed


def test_pk_reads_both_of_msprobes_formats(cli):
    status, printed = cli("parse", "pk", "-f", SAMPLES / "statistics.pkl", "-n", "Torch_add_0")
    assert status == 0 and 'File "train.py", line 9, in <module>\n    model(x)\n  File "model.py"' in printed
    assert printed.endswith(
        "Statistic Info:\n[Torch_add_0_forward_output][dtype: torch.float32][shape: [2, 3]]"
        "[max: 1.5][min: -2.0][mean: 0.25]\n"
    )
    tensor = {"dtype": "torch.int64", "shape": [1], "Max": 3, "Min": 1, "Mean": 2}
    Path("dump.json").write_text(
        json.dumps({"data": {"Tensor.mul.0": {"input_args": [tensor, 5]}}}, indent=1)
    )
    assert (
        "[Tensor.mul.0.input_args.0][dtype: torch.int64]"
        in cli("parse", "pk", "-f", "dump.json", "-n", "Te")[1]
    )
    assert "nothing in dump.json" in cli("parse", "pk", "-f", "dump.json", "-n", "add")[1]


def test_nothing_is_unpickled(cli):
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("sprung",)

    Path("real.pkl").write_bytes(pickle.dumps(Trap()))
    np.save("objects.npy", np.array([Trap()]))
    for args in (("pk", "-n", "x", "-f", "real.pkl"), ("pt", "-n", "real.pkl"), ("pt", "-n", "objects.npy")):
        status, printed = cli("parse", *args)
        assert status == 2 and args[-1] in printed and not Path("sprung").exists()


def compared():
    (path,) = Path().rglob("batch_compare_*.csv")
    return list(csv.DictReader(path.read_text().splitlines()))


def test_vc_pairs_runs_by_position_and_survives_a_mismatch(cli):
    for side, stamp, values in (("m", 100, [2, 6]), ("g", 900, [2, 4])):
        save(f"{side}/Add/{stamp}/Add.{stamp}.output.0.npy", values)
        save(f"{side}/Mul/{stamp}/=Mul.{stamp}.output.0.npy", [1] * (stamp // 100))
    save("m/Only/1/a.npy", [1])
    status, printed = cli("parse", "vc", "-m", "m", "-g", "g")
    assert status == 1 and "has shape (1,)" in printed and "1 file had no partner" in printed
    add, mul = compared()
    assert list(add.values()) == [
        "Add.100.output.0.npy",
        "Add.900.output.0.npy",
        "4.0",
        "3.0",
        "False",
        "2.0",
        "0.5",
    ]
    assert mul["NPU File Name"].startswith("'=Mul")


def test_vc_compares_the_two_folders_of_a_dispatch_run(cli, tmp_path):
    with Device(BAD_TANH), PtdbgDispatch("all", dump_path=tmp_path) as run:
        torch.ones(2).tanh()
    assert cli("parse", "vc", "-m", run.folder / "npu", "-g", run.folder / "cpu", "-out", "result")[0] == 0
    assert {row["NPU File Name"]: round(float(row["Max Relative Error"]), 3) for row in compared()} == {
        "ones_1_output.npy": 0,
        "tanh_1_output.npy": 1,
    }


@pytest.mark.parametrize(
    "args", [("dc", "-n", "d/Add.a.1.2.3"), ("cad", "-m", "d"), ("vc", "-m", "d", "-g", "d")]
)
def test_a_missing_converter_is_explained(cli, args):
    save("d/Add.a.1.2.3")
    status, printed = cli("parse", *args)
    assert status == 2 and "needs CANN's converter msaccucmp.py" in printed and "--msaccucmp_path" in printed


def test_dc_cad_and_vc_call_the_converter(cli, converter_calls, tmp_path):
    dump = save("d/0/net/Add.layer.1 $(x);.7.0.1700")
    status, printed = cli("parse", "dc", "-n", dump, "-f", "NCHW")
    assert status == 0 and "1 npy file in parse_data/dump_convert" in printed
    save("d/0/net/Broken.b.8.0.1800")
    status, printed = cli("parse", "cad", "-m", "d", "-out", "o", "-asc", "cann/tools/operator_cmp/compare")
    assert status == 1 and "exit status 4" in printed and "Converted 1 of 2" in printed
    assert len(list(Path("o/layer.1 $(x);/1700").glob("*.output.0.npy"))) == 1
    assert cli("parse", "vc", "-m", "d", "-g", "d", "-out", "o")[0] == 0
    first, *_, last = converter_calls()
    assert first == [
        "convert",
        "-d",
        str(tmp_path / dump),
        "-f",
        "NCHW",
        "-out",
        str(tmp_path / "parse_data/dump_convert"),
    ]
    assert last == [
        "compare",
        "-m",
        str(tmp_path / "d"),
        "-g",
        str(tmp_path / "d"),
        "-out",
        str(tmp_path / "o"),
    ]


def test_only_a_trustworthy_converter_is_run(cli, converter_calls):
    dump = save("Add.a.1.2.3")
    assert "is not CANN's converter" in cli("parse", "dc", "-n", dump, "-cmp_path", save("other.py"))[1]
    next(Path("cann").rglob("*.py")).chmod(0o666)
    assert "is not run" in cli("parse", "dc", "-n", dump)[1] and not Path("calls.log").exists()


def test_no_typing_error_ends_the_shell_or_runs_a_program(cli, monkeypatch):
    save("my file.npy", [7])
    mistakes = [
        "touch ran",
        "!touch ran",
        "run touch ran",
        "pt",
        "pt -h",
        "pt -n 'open",
        "pt -n absent",
        "",
        "pt -n .",
    ]
    mistakes += ["cn -p x", "help me", "ptt", "pt -n \0", "help", "help cad"]
    monkeypatch.setattr(
        sys, "stdin", io.StringIO("\n".join([*mistakes, "pt -n 'my file.npy'", "exit", "pt -n x"]))
    )
    status, printed = cli("parse")
    assert status == 0 and printed.count("Parse >>> ") == len(mistakes) + 2
    assert all(words in printed for words in ("did you mean pt?", "--msaccucmp_path", "[Max: 7.0]"))
    assert sorted(os.listdir()) == ["my file.npy", "my file.npy.txt"]


def test_tab_completes_commands_flags_and_paths_on_a_terminal():
    save("dumps/tensor.npy", [7])
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "online_dispatch", "parse"]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)

        def answer(typed):
            os.write(ours, typed)
            seen = b""
            while b"Parse >>> " not in seen:
                seen += os.read(ours, 4096)
            return seen

        answer(b"")
        shown, helped = answer(b"pt --na\t du\tt\t\n"), answer(b"he\t ca\t\n")
        os.write(ours, b"\x04")
    os.close(ours)
    assert b"[Max: 7.0]" in shown and b"usage: cad" in helped and process.returncode == 0


def test_a_runs_own_dumps_and_folders(checked, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = torch.tensor([[1.5, -2.0]], dtype=torch.bfloat16)
    a = checked(lambda: x * x.t(), {aten.mul: scaled(2)}, "a")
    b = checked(lambda: x * x.t().abs(), {aten.mul: scaled(2)}, "b")
    mine, golden = a.failures[0].dump, b.failures[0].dump

    status, printed = cli("parse", "pt", "-n", mine)
    assert status == 0 and "[Shape: (1, 2)] [Dtype: float32] [Max: 1.5] [Min: -2.0]" in printed
    assert Path(f"{mine}.other.txt").read_text() == "1.5\n-2\n"
    status, printed = cli("parse", "cn", "-m", mine, "-g", golden)
    assert status == 1 and re.findall("AllClose: (.*)", printed) == ["True", "False"]
    status, printed = cli("parse", "vc", "-m", "a", "-g", "b")
    assert status == 0 and printed.splitlines()[-1].startswith("Compared 2 pairs, of which 1 differs;")
    assert "of which 0 differ;" in cli("parse", "vc", "-m", a.folder / "dumps", "-g", a.folder / "dumps")[1]
    status, printed = cli("parse", "pk", "-f", "a", "-n", "mul")
    assert status == 0 and "[mul.Tensor.rank0.0.output][dtype: bfloat16][shape: [2, 2]][max: 8]" in printed
    assert "test_parse.py" in printed

    checked(x.exp, out="clean")
    status, printed = cli("parse", "vc", "-m", "a", "-g", "clean")
    assert status == 2 and "holds no dumps" in printed
