"""`online-dispatch run`, and what all the commands share."""

import os
import pty
import py_compile
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import online_dispatch
from online_dispatch._store.reader import open_run
from tests.harness.processes import REPOSITORY, run_python

FAULTY = """
import sys, torch
library = torch.library.Library("aten", "IMPL")
library.impl("tanh", lambda x: (2 * (2 * x).sigmoid() - 1) * (1 + (x.dtype is torch.float32)), "CPU")
torch.ones(3).tanh()
print("finished")
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(text, name="train.py"):
        (tmp_path / name).write_text(f"import sys, torch\n{text}")
        return name

    return write


@pytest.mark.parametrize(
    "command", [[], ["run"], ["watch"], ["report"], ["replay"], ["diff"], ["parse"], ["parse", "cn"]]
)
def test_help(cli, command):
    status, printed = cli(*command, "--help")
    assert status == 0 and printed.startswith(" ".join(["usage: online-dispatch", *command]))


def test_version(cli):
    assert cli("--version") == (0, f"online-dispatch {online_dispatch.__version__}\n")


@pytest.mark.parametrize("how", [["train.py"], ["--", "train.py"], ["-m", "train"]], ids=str)
def test_a_program_runs_as_under_python(cli, script, tmp_path, how):
    script("VALUE = 7", "od_sibling.py")
    script("import od_sibling\nprint(__name__, sys.argv[1:], torch.ones(od_sibling.VALUE).sum().item())")
    status, printed = cli("run", "--ops", "sum", *how, "--ops", "--s", "-m", "--", "-h")
    assert status == 0 and "__main__ ['--ops', '--s', '-m', '--', '-h'] 7.0" in printed
    (call,) = open_run(tmp_path / "online-dispatch-out")[0].calls()
    assert call.op == "aten.sum.default" and call.source.line == 3


@pytest.mark.filterwarnings("ignore:.*NOTHING WAS CHECKED")
@pytest.mark.parametrize(
    ("text", "expected", "words"),
    [
        ("torch.ones(2) / 0", 0, "1 warned"),
        ("torch.ones(2); sys.exit(5)", 5, "1 passed"),
        ("torch.ones(2); sys.exit('gave up')", 1, "gave up"),
        ("torch.ones(2); 1 / 0", 1, 'last):\n  File "HERE/train.py", line 2'),
        ("torch.ones(2); raise KeyboardInterrupt", 130, "1 passed"),
        ("pass", 3, "NOTHING WAS CHECKED"),
    ],
)
def test_exit_status(cli, script, text, expected, words):
    status, printed = cli("run", script(text))
    assert status == expected and words in printed.replace(os.getcwd(), "HERE")


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["run"], "name a script"),
        (["run", "absent.py"], "no script absent.py"),
        (["run", "python3", "train.py"], "leave out `python`"),
        (["run", "torchrun", "train.py"], "put torchrun first"),
        (["run", "-m", "od_absent"], "no module od_absent"),
        (["run", "--sample", "2", "train.py"], "sample must be"),
        (["run", "--import", "od_absent", "train.py"], "--import od_absent"),
        (["report", "absent"], "absent does not exist"),
        (["report", "."], "holds no run"),
        (["report", ".", "-o", "calls.jsonl"], "must end in .html"),
        (["diff", "train.py", "."], "is not a run"),
    ],
    ids=str,
)
def test_bad_input_is_named_and_leaves_nothing_behind(cli, script, tmp_path, args, words):
    script("")
    status, printed = cli(*args)
    assert status == 2 and words in printed and os.listdir(tmp_path) == ["train.py"]


LATE_SAVES = """
import atexit, concurrent.futures, threading

class Model(torch.nn.Linear):
    pass

def save(name):
    torch.save(model, name)
    print(name, torch.ones(1).cos().shape, __file__ == sys.modules["__main__"].__file__, sys.argv[1:])

def outlive():
    threading.main_thread().join()
    save("thread.pt")

model = Model(2, 2)
atexit.register(save, "atexit.pt")
threading.Thread(target=outlive).start()
concurrent.futures.ThreadPoolExecutor(1).submit(int)
sys.excepthook = lambda *_: save("hook.pt")
raise ValueError
"""


@pytest.mark.parametrize("how", [["train.py"], ["-m", "train"]], ids=str)
def test_what_a_program_does_after_its_last_line_is_done_and_checked(script, tmp_path, how):
    script(LATE_SAVES)
    done = run_python("-m", "online_dispatch", "run", "--ops", "cos", *how, "x", check=False)
    names = ["hook.pt", "thread.pt", "atexit.pt"]
    assert done.stdout.splitlines() == [f"{name} torch.Size([1]) True ['x']" for name in names], done.stderr
    assert done.returncode == 1 and "3 calls checked" in done.stderr
    assert all(b"__main__\nModel" in (tmp_path / name).read_bytes() for name in names)


@pytest.mark.parametrize("how", [["od_job"], ["-m", "od_job"], ["od_job.zip"], ["od_job.pyc"]], ids=str)
def test_a_folder_a_package_a_zip_file_and_bytecode_run_as_main(cli, script, tmp_path, how):
    (tmp_path / "od_job").mkdir()
    main = script("torch.ones(1)\nassert vars(sys.modules['__main__']) is globals()", "od_job/__main__.py")
    shutil.make_archive("od_job", "zip", "od_job")
    py_compile.compile(main, "od_job.pyc")
    status, printed = cli("run", *how)
    assert status == 0 and "1 passed" in printed


def test_a_nan_in_the_loss_gives_status_1_if_it_stops_the_program(cli, script):
    name = script("torch.zeros(1).div(0).item()\nprint('finished')")
    status, printed = cli("run", "-x", name)
    assert status == 1 and "stopped at aten.div" in printed and "finished" not in printed
    assert cli("run", name)[0] == 0


def test_a_failure_gives_status_1_and_can_stop_the_program(script):
    done = run_python("-m", "online_dispatch", "run", "-x", script(FAULTY), check=False)
    assert done.returncode == 1 and "1. aten.tanh.default: mismatch" in done.stderr
    assert "finished" not in done.stdout and "Traceback" not in done.stderr


def test_a_terminal_shows_progress_and_failures_while_the_program_runs(script):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "online_dispatch", "run", script(FAULTY + "sys.stdin.read()")]
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY)}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=theirs, env=environment) as process:
        os.close(theirs)
        seen = b""
        while b"checked, 1 failed" not in seen or b"FAIL aten.tanh.default" not in seen:
            seen += os.read(ours, 4096)
    os.close(ours)
    assert process.returncode == 1


def test_under_torchrun_each_rank_writes_its_own_and_the_report_joins_them(cli, script):
    name = script("""
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(2):
    model(torch.randn(2, 4)).sum().backward()
    optimizer.step()
total = torch.ones(1)
torch.distributed.all_reduce(total)
assert total == 2
torch.tensor([float(1 - torch.distributed.get_rank())]).log()

from torch.distributed.fsdp import fully_shard
sharded = fully_shard(torch.nn.Linear(4, 4), mesh=torch.distributed.init_device_mesh("cpu", (2,)))
sharded(torch.randn(2, 4)).sum().backward()
torch.optim.AdamW(sharded.parameters()).step()
torch.distributed.destroy_process_group()
""")
    launcher = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
    run_python(*launcher, "-m", "online_dispatch", "run", "-o", "out", name, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert sorted(os.listdir("out")) == ["rank0", "rank1"]
    status, printed = cli("report", "out")
    assert status == 0 and "0 failed, 1 warned" in printed and "first on rank 1, step 2" in printed
    assert "is a collective" in printed and "error in online-dispatch" not in printed
    assert "aten.addcdiv_.default" in [call.op for call in open_run(Path("out"))[1].calls()]
