"""How many threads the kernels take, and what those do while they wait."""

import pytest
import torch
from torch.nn import functional as F

import dvm_fusion
from dvm_fusion import _vm
from dvm_fusion._targets.host.cores import NO_QUOTA, cpu_quota
from tests.harness.compilers import assert_same_bits, threads
from tests.harness.contractions import small_cnn
from tests.harness.models import build_model
from tests.harness.processes import run_python

COUNTING = """
import os, time, torch
from dvm_fusion import _loader, _vm
from tests.harness.compilers import watch

def new_threads(compiled):
    before = len(os.listdir("/proc/self/task"))
    for _ in range(3):
        compiled(x)
    return len(os.listdir("/proc/self/task")) - before

torch.set_num_threads(1)
x, model = torch.ones(1, 1024), torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(6)))
model.requires_grad_(False)
options = ({"cpu_matmul": True, "arena_mb": n} for n in (1, 2))
first, second = (torch.compile(model, backend="dvm", options=each) for each in options)
torch.set_num_threads(64)
cores = os.sched_getaffinity(0)

_loader.cpu_quota = lambda: 1
print(len(watch(first, x).contractions), new_threads(first), _vm.pool_threads())

_loader.cpu_quota = lambda: 1000
os.sched_setaffinity(0, {min(cores)})
time.sleep(0.2)
print(len(watch(second, x).contractions), new_threads(second), _vm.pool_threads())

os.sched_setaffinity(0, cores)
time.sleep(0.2)
print(new_threads(second) < len(cores), _vm.pool_threads() == min(64, len(cores)))
"""


def test_threads_keep_to_the_quota_and_the_affinity_mask():
    assert run_python("-c", COUNTING).stdout.splitlines() == ["6 0 1", "6 0 1", "True True"]


def test_pinning_by_openmp_leaves_all_cores_in_use():
    script = """
import os
cores = len(os.sched_getaffinity(0))
import torch
from dvm_fusion import _vm
torch.set_num_threads(cores)
print(_vm.pool_threads() == cores)
"""
    assert run_python("-c", script, env={"OMP_PROC_BIND": "true"}).stdout == "True\n"


WAITING = """
import signal, time, torch
from dvm_fusion import _vm

def wait(*_):
    global used
    before = time.process_time()
    time.sleep(1)
    used = time.process_time() - before

def fn(x):
    for _ in range(30):
        x = x @ x
    return x

torch.set_num_threads(2), _vm.assume_cores(2)
compiled, x = torch.compile(fn, backend="dvm", options={"cpu_matmul": True}), torch.zeros(1000, 1000)
compiled(x)
signal.signal(signal.SIGALRM, wait)  # it runs between two steps, while the other thread waits for the next
signal.setitimer(signal.ITIMER_REAL, 0.02)
compiled(x)
print(used < 0.2)
"""


def test_thread_that_waits_for_the_next_step_goes_to_sleep():
    assert run_python("-c", WAITING, env={"OMP_WAIT_POLICY": "ACTIVE"}).stdout == "True\n"


@pytest.mark.parametrize("name", ["cnn", "bert"])
@torch.no_grad()
def test_a_team_of_96_threads_gives_the_bits_of_one(name):
    is_text = name == "bert"
    net = (build_model(name) if is_text else small_cnn()).eval()
    x = torch.randint(200, (48, 60)) if is_text else torch.randn(48, 3, 30, 31)
    fused, results = dvm_fusion.fuse(lambda: net(x)[0] if is_text else net(x), {"cpu_matmul": True}), []
    for count in (1, 96, 96, 96):  # a plan keeps its threads together from its second call on
        with threads(count):
            results.append(fused())
    assert_same_bits(results[1:], results[:1] * 3)
    torch.testing.assert_close(results[0], net(x)[0] if is_text else net(x), rtol=1e-4, atol=1e-4)


def test_threads_take_only_the_working_memory_that_they_use():
    """Each reserves 2.6 MB for a matmul."""
    script = """
import resource, torch, dvm_fusion
from tests.harness.compilers import threads
fused, x = dvm_fusion.fuse(lambda x: (x @ x[:64]).relu(), {"cpu_matmul": True}), torch.ones(20_000, 64)
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
fused(x)
before = peak()
with threads(96):
    steps = dvm_fusion._vm.time_shares(96, lambda: fused(x))
    print(max(len(shares) for *_, launches in steps for shares in launches))
    for _ in range(5):
        fused(x)
print((peak() - before) >> 10)
"""
    count, megabytes = map(int, run_python("-c", script).stdout.split())
    assert count == 96 and megabytes < 60


def attention_gradients(x):
    x = x.view(1, 2, -1, 64)[:, :, :4096].detach().requires_grad_()
    return torch.autograd.grad(F.scaled_dot_product_attention(x, x, x, is_causal=True).sum(), x)


@pytest.mark.parametrize(
    ("fn", "name"),
    [
        (lambda x: (x + 1).sum(), "sum"),
        (lambda x: F.layer_norm(x, x.shape[1:]), "norm"),
        (attention_gradients, "attention_backward"),
    ],
)
def test_few_long_rows_or_heads_give_work_to_96_threads(fn, name):
    fused, x = dvm_fusion.fuse(fn, {"cpu_matmul": True}), torch.ones(4, 1 << 21)
    steps = _vm.time_shares(96, lambda: fused(x))
    ((seconds, launches),) = [step[1:] for step in steps if name in step[0]]
    assert max(map(len, launches)) > 64 and 0 < sum(map(sum, launches)) < seconds


V1 = "3:cpuset:/\n2:cpu,cpuacct:/pod/job\n"


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/\n", {"cpu.max": "200000 100000\n"}, 2),
        ("0::/\n", {"cpu.max": "max 100000\n"}, NO_QUOTA),
        ("0::/pod/job\n", {"pod/job/cpu.max": "max 100000\n", "pod/cpu.max": "150000 100000\n"}, 2),
        ("0::/a:b\n", {"a:b/cpu.max": "10000 100000\n", "cpu.max": "800000 100000\n"}, 1),
        (V1, {"cpu,cpuacct/cpu.cfs_quota_us": "300000\n", "cpu,cpuacct/cpu.cfs_period_us": "100000\n"}, 3),
        (V1, {"cpu,cpuacct/cpu.cfs_quota_us": "-1\n", "cpu,cpuacct/cpu.cfs_period_us": "100000\n"}, NO_QUOTA),
        (None, {}, NO_QUOTA),
    ],
)
def test_quota_of_a_cgroup(groups, files, cores, tmp_path):
    for name, text in (files | ({"groups": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cpu_quota(tmp_path / "groups", tmp_path) == cores
