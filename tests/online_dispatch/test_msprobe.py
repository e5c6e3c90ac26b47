"""`PtdbgDispatch`, and reading what msprobe wrote."""

import codecs
import csv
import re
import shutil

import numpy as np
import pytest
import torch

from online_dispatch import DispatchException, PtdbgDispatch
from tests.online_dispatch.devices import BAD_TANH, Device, aten, scaled
from tests.online_dispatch.saved import SAMPLES, saved_calls
from tests.online_dispatch.training import make_trainer


def program():
    x = torch.tensor([[1.0, 2.0], [3.0, 5.0]], dtype=torch.bfloat16)
    x.add_(x.tanh(), alpha=2)
    torch.cat([x, x]).topk(1)
    x.tanh()


def table(run, kind):
    (path,) = run.folder.glob(f"accuracy_checking_{kind}_*.csv")
    data = path.read_bytes()
    assert re.fullmatch(r"\D+\d{14}\.csv", path.name) and data.count(codecs.BOM_UTF8) == 1
    assert data.count(b"\n") == data.count(b"\r\n")
    return list(csv.DictReader(data.decode("utf-8-sig").splitlines()))


def arrays(run):
    return {path.relative_to(run.folder).as_posix(): np.load(path) for path in run.folder.rglob("*.npy")}


def test_folder_tables_and_arrays_have_msprobes_names(tmp_path):
    with Device(BAD_TANH), PtdbgDispatch("all", None, False, str(tmp_path), "my-tag", 0) as run:
        program()
    assert re.fullmatch(r"msprobe_my-tag_rank0_\d{14}", run.folder.name)
    assert [(row["API name"], row["Forward Test Success"]) for row in table(run, "result")] == [
        *(("tanh_1_output", "False"), ("add__1_output", "True"), ("cat_1_output", "True")),
        *(("topk_1_output", "True"), ("tanh_2_output", "False")),
    ]
    details = table(run, "details")
    assert [row["Npu Name"] for row in details[3:5]] == [f"topk_1_output.forward.output.{i}" for i in (0, 1)]
    first = details[0]
    assert (first["Bench Dtype"], first["NPU Dtype"], first["Shape"]) == (
        "torch.float32",
        "torch.bfloat16",
        "(4,)",
    )
    assert (first["max_abs_diff"], first["max_abs_idx"], first["Status"]) == (
        "1.00000000000000",
        "3",
        "False",
    )
    assert float(first["error_balance"]) == pytest.approx(0.93, abs=0.01)

    saved = arrays(run)
    names = {"add__1_input.0", "add__1_input.1", "add__1_input_alpha", "add__1_output", "cat_1_input.0.1"}
    assert {f"npu/{name}.npy" for name in names} | {"cpu/topk_1_output.1.npy"} <= saved.keys()
    assert saved["npu/add__1_input.0.npy"].tolist() == [[1, 2], [3, 5]]
    assert (saved["npu/add__1_input.0.npy"].dtype, saved["npu/add__1_input_alpha.npy"].shape) == (
        np.float32,
        (),
    )
    assert {path.stat().st_mode & 0o777 for path in run.folder.rglob("*.*")} == {0o640}
    assert [call.status for call in saved_calls(tmp_path)] == ["fail", "pass", "pass", "pass", "fail"]


@pytest.mark.parametrize(
    ("mode", "dumped"),
    [("OFF", set()), ("auto", {"tanh"}), ("list", {"cat"}), ("all", {"tanh", "add_", "cat", "topk"})],
)
def test_dump_modes(tmp_path, capsys, mode, dumped):
    with Device(BAD_TANH), PtdbgDispatch(mode, ["cat", "mmm"], dump_path=tmp_path, debug=True) as run:
        program()
    assert {re.match(r"\w+/(\w+?)_\d", name)[1] for name in arrays(run)} == dumped
    assert len(run.failures) == 2 and (run.folder / "cpu").is_dir() and (run.folder / "npu").is_dir()
    printed = capsys.readouterr().err
    assert ("'mmm'" in printed) == (mode == "list")
    assert "cat_1 pass in" in printed and "1. aten.tanh.default" in printed


def test_workers_do_the_work_and_give_the_same_files(tmp_path, monkeypatch):
    def run_with(workers):
        with Device(BAD_TANH), PtdbgDispatch("all", dump_path=tmp_path, process_num=workers) as run:
            for _ in range(3):
                program()
        return run

    alone = run_with(0)
    monkeypatch.setattr("online_dispatch._msprobe.dispatch.perform", lambda task: 1 / 0)
    shared = run_with(2)
    assert table(shared, "details") == table(alone, "details") and len(shared.failures) == 6
    np.testing.assert_equal(arrays(shared), arrays(alone))
    assert all(process.poll() is not None for process in shared._workers.processes)


def test_a_dead_worker_loses_nothing(tmp_path):
    with Device(BAD_TANH), PtdbgDispatch(dump_path=tmp_path, process_num=1) as run:
        run._workers.processes[0].kill()
        program()
    assert len(table(run, "result")) == 5 and len(run.failures) == 2


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_whole_step_has_no_false_alarm_and_an_all_zero_softmax_is_caught(tmp_path, precision):
    _, step = make_trainer("gpt2", precision, layers=1)
    run = PtdbgDispatch(dump_path=tmp_path)
    with run:
        step()
    assert {row["Forward Test Success"] for row in table(run, "result")} == {"True"}
    with Device({aten._safe_softmax: scaled(0)}), run:
        step()
    assert [row["API name"] for row in table(run, "result") if row["Message"].startswith("fail")] == [
        "_safe_softmax_2_output"
    ]
    assert sum(call.status == "warn" for call in saved_calls(run.folder)) == run.counts["warn"]


@pytest.mark.parametrize(
    "arguments",
    [
        *({"dump_mode": "ALL"}, {"api_list": "mm"}, {"api_list": [1]}, {"debug": 1}, {"dump_path": None}),
        *({"dump_path": "/absent"}, {"tag": "../up"}, {"process_num": -1}, {"process_num": True}),
        *({"process_num": 10**6}, {"config": "absent.yaml"}),
    ],
    ids=str,
)
def test_a_bad_argument_is_named(tmp_path, arguments):
    with pytest.raises(DispatchException, match=next(iter(arguments))) as raised:
        PtdbgDispatch(**{"dump_path": tmp_path} | arguments)
    assert raised.value.err_code == DispatchException.INVALID_PARAMETER and not list(tmp_path.iterdir())


def resaved(text):
    """As a spreadsheet in Germany would save it."""
    rows = csv.reader(text.splitlines())
    cells = (
        [re.sub(r"(?<=\d)\.(?=\d)", ",", cell).replace("False", "FALSE") for cell in row] for row in rows
    )
    return "\n\n".join(";".join(row) for row in cells)


@pytest.mark.parametrize("change", [str, resaved], ids=["as written", "resaved"])
def test_old_headerless_tables_are_read(tmp_path, cli, change):
    folder = shutil.copytree(next(SAMPLES.glob("msprobe_*")), tmp_path / "msprobe_rank3_2025010112000")
    for path in folder.glob("*.csv"):
        path.write_text(change(path.read_text("utf-8-sig")), "utf-8-sig")
    calls = saved_calls(tmp_path)
    assert [(call.op, call.status, call.rank) for call in calls] == [
        *(
            ("mul_", "pass", 3),
            ("native_dropout_backward", "pass", 3),
            ("mm", "fail", 3),
            ("argmax", "pass", 3),
        )
    ]
    assert (calls[2].worst.max_abs_error, calls[2].worst.ratio) == (0.25, pytest.approx(4096))
    for source in (folder, *folder.glob("*.csv")):
        status, printed = cli("report", source)
        assert status == 0 and "1. mm: mismatch in 1 of 1 call" in printed


def test_an_old_run_can_be_compared_with_a_new_one(checked, cli):
    x = torch.rand(4, 4)
    run = checked(lambda: (x.mul_(2) @ x).argmax())
    status, printed = cli("diff", next(SAMPLES.glob("msprobe_*")), run.folder)
    assert status == 1 and "3 calls aligned, of which 1 differ; 1 in one run only" in printed


def test_a_table_of_something_else_is_named(tmp_path, cli):
    (tmp_path / "other.csv").write_text("add_1_output,True,Nan\nadd_2_output,maybe,Nan\n")
    status, printed = cli("report", tmp_path / "other.csv")
    assert status == 2 and "line 2: the status is 'maybe'" in printed
