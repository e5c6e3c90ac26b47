"""One verdict across ranks: a NaN is put down to the rank where it began."""

import pytest

from tests.harness.processes import run_python

JOB = """
import pathlib, sys, torch, torch.distributed as dist, online_dispatch

# DDP imports this module, whose default arguments hold the process group if one exists by then. Gloo's
# threads would outlive destroy_process_group, and one that frees a collective as Python shuts down aborts.
import torch.distributed.nn

class Root(torch.nn.Module):
    def forward(self, x):
        return (x * x * self.sign + self.shift).sqrt()

def train(trouble):
    torch.manual_seed(0)
    root = Root()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(4, 4), root))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(4):
        root.sign, root.shift = trouble if (rank, step) == (1, 2) else (1, 1)
        optimizer.zero_grad()
        model(torch.randn(8, 4)).sum().backward()
        optimizer.step()

def gather():
    parts = [torch.empty(2) for _ in range(2)]
    dist.all_gather(parts, (torch.ones(2) - 2 * rank).log())
    torch.cat(parts).sum().item()

def send():
    if rank:
        dist.send(torch.full((2,), 3e38) * 10, 0)
    else:
        dist.recv(x := torch.empty(2), 1)
        (x - x).sum().item()

dist.init_process_group("gloo")
rank = dist.get_rank()
JOBS = {"forward": lambda: train((-1, 0)), "backward": lambda: train((0, 0)), "gather": gather, "send": send}
for name, tool in [(name, "check") for name in JOBS] + [("forward", "watch"), ("backward", "watch")]:
    print(f"=== {tool} {name}", file=sys.stderr)
    with getattr(online_dispatch, tool)(f"{tool}-{name}"):
        JOBS[name]()
    dist.barrier()
dist.destroy_process_group()
"""
LAUNCHER = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")


def launch(folder, *args):
    """What rank 0 has printed."""
    logs = folder / f"logs{len(args)}"
    run_python(
        *LAUNCHER, "--log-dir", logs, "--redirects=2", *args, cwd=folder, env={"GLOO_SOCKET_IFNAME": "lo"}
    )
    return next(logs.glob("*/attempt_0/0/stderr.log")).read_text()


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    (folder / "job.py").write_text(JOB)
    return folder, dict(part.split("\n", 1) for part in launch(folder, "job.py").split("=== ")[1:])


@pytest.mark.parametrize(
    ("name", "origin"),
    [
        ("forward", "aten.sqrt.default in DistributedDataParallel.module.1 (rank 1, step 2, forward)"),
        ("backward", "aten.div.Tensor in DistributedDataParallel.module.1 (rank 1, step 2, backward)"),
        ("gather", "aten.log.default (rank 1, step 0, forward)"),
        ("send", "aten.mul.Tensor (rank 1, step 0, forward)"),
    ],
)
def test_the_rank_that_receives_a_nan_names_the_op_that_made_it(job, cli, name, origin):
    folder, printed = job
    for text in (printed[f"check {name}"], cli("report", folder / f"check-{name}")[1]):
        assert f"First NaN or inf: {origin}" in text and "Rank 0 receives it" in text, text
        assert "from another rank, by c10d." in text and "no checked op" not in text


@pytest.mark.parametrize(
    ("name", "place"), [("forward", "module.1, forward"), ("backward", "module.0, backward")]
)
def test_so_does_a_watch(job, cli, name, place):
    folder, printed = job
    for text in (printed[f"watch {name}"], cli("report", folder / f"watch-{name}")[1]):
        assert "Step 2, rank 1" in text and place in text and "It also shows on rank 0" in text, text


@pytest.mark.slow
def test_each_rank_checks_its_own_kept_step(cli, tmp_path):
    script = JOB.partition("for name, tool")[0].replace(
        "trouble if (rank, step) == (1, 2) else (1, 1)", "1, 0"
    )
    script = script.replace(
        "model(torch.randn(8, 4))", "model(torch.randn(8, 4) * (1e30 if (rank, step) == (1, 2) else 1))"
    )
    (tmp_path / "job.py").write_text(f"{script}train(None)\n")
    launch(tmp_path, "-m", "online_dispatch", "watch", "job.py")
    kept = "online-dispatch-watch/rank1/steps/00000002.npz"
    launch(tmp_path, "-m", "online_dispatch", "run", "--kept-step", kept, "job.py")
    printed = cli("report", tmp_path / "online-dispatch-out")[1]
    assert "on rank 0" not in printed
    assert (
        "First NaN or inf: aten.mul.Tensor in DistributedDataParallel.module.1 (rank 1, step 2" in printed
    ), printed
