"""`mstx-patch run` must leave the job as `python` would have run it."""

import json
import os
import signal
import subprocess
import sys
import sysconfig
import textwrap
import time
from pathlib import Path

import pytest

import mstx_patch
from tests.harness.processes import run_python

from .perfetto_engine import SLICES, query
from .support import FIXTURES, LOOPBACK, cli, counts, summary, wait_until
from .written import loop, write

COMMAND = Path(sysconfig.get_path("scripts")) / "mstx-patch"


@pytest.fixture
def job(tmp_path):
    def write(source):
        (tmp_path / "job.py").write_text(textwrap.dedent(source))
        return tmp_path / "job.py"

    return write


def run(trace, *arguments, **options):
    return run_python(COMMAND, "run", "-o", trace, *arguments, **options)


@pytest.mark.parametrize("form", [["job.py"], ["-m", "job"], ["--", "job.py"]])
def test_the_job_sees_what_it_would_under_python_and_torch_is_not_imported_for_it(trace, job, form):
    script = job("""
        import sys
        print(sys.argv, sys.path, __name__, __file__, sys.flags, "torch" in sys.modules, input())
    """)
    arguments = [*form, "-o", "x", "--steps", "--", "-m", "a b", "$HOME", "--help"]

    def output(*launcher):
        command = [sys.executable, "-O", *launcher, *arguments]
        return subprocess.run(
            command, cwd=script.parent, input=b"typed", capture_output=True, check=True
        ).stdout

    assert output("-m", "mstx_patch", "run", "-o", trace) == output()


@pytest.mark.parametrize(
    "ending",
    [
        "raise SystemExit(7)",
        "raise SystemExit('why')",
        "1 / 0",
        "import os; os._exit(9)",
        "import os; os.kill(os.getpid(), 15)",
        "syntax error",
    ],
)
def test_the_exit_code_and_traceback_are_the_jobs(trace, job, ending):
    recorded, plain = run(trace, job(ending), check=False), run_python(job(ending), check=False)
    assert (recorded.returncode, recorded.stderr) == (plain.returncode, plain.stderr)
    assert plain.returncode != 0


def test_the_users_own_sitecustomize_still_runs(trace, job, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('theirs')")
    script = job("import sitecustomize; print(sitecustomize.__file__)")
    done = run(trace, script, env={"PYTHONPATH": str(tmp_path)})
    assert done.stdout.split()[-2:] == ["theirs", str(tmp_path / "sitecustomize.py")]


def test_a_job_may_use_the_package_itself_even_first_inside_compiled_code(trace, job):
    script = job("""
        import sys, mstx_patch, torch

        @torch.compile(backend="eager", fullgraph=True)
        def compiled(x):
            with mstx_patch.annotate("silent"):
                return x.sin()

        compiled(torch.ones(1))
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters())
        with mstx_patch.apply_mstx_patch(model=model):
            pass
        for _ in range(4):
            with mstx_patch.annotate("mine"):
                model(torch.ones(1)).backward()
            optimizer.step()
        sys.exit(3)
    """)
    done = run(trace, "--steps", "2:", script, check=False, cwd=script.parent)
    assert (done.returncode, done.stderr) == (3, "")
    assert counts(trace) == dict.fromkeys(["step", "mine", "forward", "backward", "optimizer"], 2)


@pytest.fixture
def start(trace):
    """Gives a function that starts a job and waits for its first line."""
    processes = []

    def start(*arguments):
        command = [sys.executable, COMMAND, "run", "-o", trace, *arguments]
        processes.append(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True))
        assert processes[-1].stdout.readline() == "ready\n"
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def test_ctrl_c_in_a_loader_closes_the_ranges_and_the_file(trace, job, start):
    process = start(
        job("""
        from mstx_patch import annotate, range_start
        import signal, time, torch

        def stall(samples):
            print("ready", flush=True)
            time.sleep(120)

        signal.signal(signal.SIGINT, signal.default_int_handler)  # A test runner may have had it ignored.
        range_start("never ended")
        with annotate("epoch"):
            next(iter(torch.utils.data.DataLoader([1], collate_fn=stall)))
        """)
    )
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == -signal.SIGINT
    assert process.stderr.read().endswith("KeyboardInterrupt\n")
    assert counts(trace) == {"never ended": 1, "epoch": 1, "dataloader": 2}


@pytest.fixture
def killed_after_ticks(job, start):
    """Kills a job that records ticks of at least 10 ms, and gives the number that it had reported."""
    process = start(
        "--signal=USR1",
        "--paused",
        job("""
        import itertools, time
        from mstx_patch import annotate, range_end, range_start

        print("ready", flush=True)
        while not (first := range_start("switched on")):
            time.sleep(0.01)
        range_end(first)
        for tick in itertools.count(1):
            with annotate("tick"):
                time.sleep(0.01)
            print(tick, flush=True)
        """),
    )
    process.send_signal(signal.SIGUSR1)
    wait_until(lambda: int(process.stdout.readline()) >= 1)
    time.sleep(3.5)
    process.kill()
    return int(process.stdout.read().split()[-1])


def test_after_sigkill_all_but_the_last_two_seconds_are_there(trace, killed_after_ticks):
    ticks = killed_after_ticks  # 200 of them are at least two seconds.
    result = summary(trace)
    kept = result["phases"]["tick"]["count"]
    assert ticks - 200 <= kept <= ticks + 1
    assert "is unfinished" in result["notes"][0]


@pytest.mark.tools
def test_perfetto_reads_the_trace_of_a_killed_job(trace, killed_after_ticks):
    (file,) = trace.iterdir()
    (slices,) = query(file.read_bytes(), SLICES)
    assert sum(row["name"] == "tick" for row in slices) == summary(trace)["phases"]["tick"]["count"] > 0


def test_ranks_that_the_job_spawns_are_recorded_under_their_own_numbers(trace, job, tmp_path):
    script = job("""
        import sys, torch, torch.distributed as dist

        def work(rank):
            dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=2)
            dist.barrier()
            dist.destroy_process_group()

        if __name__ == "__main__":
            torch.multiprocessing.spawn(work, nprocs=2)
    """)
    run(trace, script, tmp_path / "store", env=LOOPBACK)
    result = summary(trace)
    assert ([rank["rank"] for rank in result["ranks"]], result["notes"]) == ([0, 1], [])
    assert result["phases"]["barrier"]["count"] == 2


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], "name the job"),
        (["absent.py"], "there is no script absent.py"),
        (["python", "train.py"], "leave out `python`"),
        (["torchrun", "train.py"], "-m torch.distributed.run"),
        (["--steps", "9:3", __file__], "not a window of steps"),
        (["--steps", "5", __file__], "not a window of steps"),
        (["--signal", "TERM", __file__], "SIGTERM cannot switch"),
        (["--paused", __file__], "needs a signal"),
        (["--max-mb", "0", __file__], "at least 1 MB"),
        (["-o", __file__, __file__], "it is not a folder"),
    ],
)
def test_a_bad_command_line_starts_nothing(monkeypatch, tmp_path, arguments, complaint):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(os, "execve")
    done = cli("run", *arguments)
    assert done.status == 2 and complaint in done.err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("variable", ["", "ASCEND_HOME_PATH", "TORCH_DEVICE_BACKEND_AUTOLOAD"])
def test_torch_npu_without_cann_gets_advice(trace, job, tmp_path, monkeypatch, variable):
    monkeypatch.delenv("ASCEND_HOME_PATH", raising=False)
    monkeypatch.delenv("TORCH_DEVICE_BACKEND_AUTOLOAD", raising=False)
    (tmp_path / "torch_npu.py").touch()
    done = run(trace, job(""), env={"PYTHONPATH": str(tmp_path)} | ({variable: "0"} if variable else {}))
    assert ("set_env.sh" in done.stderr) == (not variable)


def test_help_and_version():
    assert cli("--version").out == f"mstx-patch {mstx_patch.__version__}\n"
    for command in ("run", "summary", "watch", "merge", "compare"):
        assert command in cli("--help").out
        assert cli(command, "--help").out.startswith(f"usage: mstx-patch {command}")


def test_traces_can_be_read_where_torch_cannot_be_imported(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('libhccl.so: cannot open shared object file')")
    done = run_python(COMMAND, "summary", "--json", FIXTURES / "trace-v1", env={"PYTHONPATH": str(tmp_path)})
    assert json.loads(done.stdout)["world_size"] == 2


def test_a_library_that_is_itself_what_imports_torch_is_observed(trace, job, tmp_path):
    script = job("from safetensors.torch import save_file; save_file({}, 'state')")
    assert run(trace, script, cwd=tmp_path).stderr == ""
    assert counts(trace) == {"save_checkpoint": 1}


@pytest.mark.parametrize(
    ("options", "source", "reason"),
    [
        ([], "print()", "the job never imported torch"),
        ([], "import torch; torch.ones(2).sum()", "the job used no data loader, backward pass, optimizer"),
        (
            ["--steps", "9:"],
            "import torch\nmodel = torch.nn.Linear(1, 1)\nfor _ in range(3): model(torch.ones(1))",
            "the job took 3 steps, and recording was to start at step 9",
        ),
        pytest.param(
            ["--signal=USR1", "--paused"], "import torch", "it started paused", marks=pytest.mark.slow
        ),
    ],
)
def test_a_run_that_recorded_nothing_says_why_and_so_does_its_summary(trace, job, options, source, reason):
    write(trace, loop())  # An earlier run must not pass for this one.
    assert run(trace, *options, job(source)).stderr.startswith(f"mstx-patch recorded nothing: {reason}")
    done = cli("summary", trace)
    assert done.status == 2 and f"recorded nothing: {reason}" in done.err
