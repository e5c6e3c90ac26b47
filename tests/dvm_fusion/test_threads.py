"""How many threads the kernels take, and what those do while they wait."""

import pytest

from dvm_fusion._targets.host.cores import NO_QUOTA, cpu_quota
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
