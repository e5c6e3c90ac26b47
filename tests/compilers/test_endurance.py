"""Huge tensors, long runs and forks, on any backend."""

import pytest
import torch

from tests.harness.compilers import assert_same_bits, threads, watch
from tests.harness.processes import run_python

BEYOND_INT32 = 2**31 + 1000


def in_a_process(backend, script):
    """The script finds `BACKEND`. The tier comes with the environment."""
    return run_python("-c", f"BACKEND = {backend!r}\n{script}", timeout=1200).stdout


def run_a_kernel(backend):
    assert watch(torch.compile(torch.sin, backend=backend), torch.ones(3)).kernels


@pytest.mark.slow
def test_tensors_of_more_than_two_billion_elements(backend):
    def fn(x, positions):
        y = x * 3 + 1
        return y, y.sum(), x.argmax(), x[positions] + 1, x.view(-1, 8).amax(0)

    x = torch.zeros(BEYOND_INT32, dtype=torch.int8)
    x[5], x[-3] = 2, 7
    compiled = torch.compile(fn, backend=backend, options={"autotune": False} if backend != "dvm" else None)
    activity = watch(compiled, x, torch.tensor([5, 2**31, BEYOND_INT32 - 3]))
    y, total, position, picked, highest = activity.result
    assert activity.kernels
    assert (y[:7].tolist(), y[-4:].tolist()) == ([1, 1, 1, 1, 1, 7, 1], [1, 22, 1, 1])
    assert (y.min(), total, position) == (1, BEYOND_INT32 + 27, BEYOND_INT32 - 3)
    assert (picked.tolist(), highest.tolist()) == ([3, 1, 8], [0, 0, 0, 0, 0, 7, 0, 0])


LEAK_CHECK = """
import ctypes, gc, sys, torch
from tests.harness.compilers import watch

class MallocInfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in "a b c d mapped e f used g h".split()]

mallinfo = ctypes.CDLL(None).mallinfo2
mallinfo.restype = MallocInfo

def growth(work):
    def held():
        sys._clear_type_cache()  # it keeps up to 4,096 of the attribute names that C code makes
        gc.collect()
        return mallinfo().used + mallinfo().mapped, sys.getallocatedblocks(), sys.getrefcount(x)
    before = held()
    work()
    return [after - before for after, before in zip(held(), before)]

def fn(x, ids):
    for _ in range(25):  # each of these is a launch of its own
        x = (x[ids] * 2).softmax(-1)
        x = (x / x.sum(0)).tanh().flip(0)
    return x

torch.set_num_threads(1)
compiled, x, ids = torch.compile(fn, backend=BACKEND, dynamic=True), torch.rand(3, 5), torch.tensor([1, 0])
compiled(x, ids)
launches = len(watch(compiled, x, ids).kernels)

def failing(calls):
    for _ in range(calls):
        try:
            compiled(x, ids + 9)
        except IndexError:
            continue
        raise AssertionError

failing(1)
for columns in range(2, 102):  # a thread's working memory grows to the most that a launch needs
    compiled(torch.rand(300, columns), ids)
torch.compiler.set_stance("fail_on_recompile")
print(*growth(lambda: all(compiled(x, ids) is not None for _ in range(-(-10**6 // launches)))))
shapes = [(2 + n // 100, 2 + n % 100) for n in range(10**4)]
print(*growth(lambda: all(compiled(torch.rand(shape), ids) is not None for shape in shapes)))
print(*growth(lambda: failing(10**4)))
"""


@pytest.mark.slow
def test_a_million_launches_and_ten_thousand_shapes_leak_nothing(backend):
    run_a_kernel(backend)
    rows = [[int(word) for word in line.split()] for line in in_a_process(backend, LEAK_CHECK).splitlines()]
    assert len(rows) == 3
    for heap_bytes, python_blocks, references in rows:
        # One lost allocation for each shape would be 320 kB, or 10,000 blocks.
        assert (heap_bytes < 100_000, python_blocks < 1000, references) == (True, True, 0), rows


def test_kernels_survive_a_fork(backend):
    run_a_kernel(backend)
    script = """
import os, torch
torch.set_num_threads(2)
compiled, x = torch.compile(lambda x: (x @ x).softmax(-1), backend=BACKEND), torch.randn(600, 600) / 20
expected = compiled(x).tolist()
if not os.fork():
    torch.set_num_threads(1)  # as a DataLoader's worker does, for ATen's sake
    os._exit((compiled(x) - torch.tensor(expected)).abs().max() > 1e-7)
print(os.wait()[1], compiled(x).tolist() == expected)
"""
    assert in_a_process(backend, script) == "0 True\n"


def test_child_that_is_forked_after_many_calls_runs_its_kernels(backend):
    run_a_kernel(backend)
    script = """
import os, signal, torch
def fn(x):
    return (x * 2).tanh() + 1
x = torch.ones(2000, 2000)
compiled, unused = (torch.compile(fn, backend=BACKEND, isolate_recompiles=True) for _ in range(2))
expected = {compiled(x)[-1, -1].item() for _ in range(40)}
if not os.fork():
    signal.alarm(200)
    os._exit({each(x)[-1, -1].item() for each in (compiled, unused) for _ in range(40)} != expected)
print(os.wait()[1])
"""
    assert in_a_process(backend, script) == "0\n"


INTERRUPTED = """
import signal, threading, time, torch
from tests.harness.compilers import watch

def many_steps(x, total):
    for _ in range(60):
        x = x @ x
    total.copy_(x)

def one_kernel(x, total):
    for _ in range(150):
        x = x.sin()
    total.copy_(x)

def leave(*_):
    raise SystemExit

for fn, number, error in [
    (many_steps, signal.SIGINT, KeyboardInterrupt),
    (many_steps, signal.SIGTERM, SystemExit),
    (one_kernel, signal.SIGINT, KeyboardInterrupt),
]:
    signal.signal(signal.SIGINT, signal.default_int_handler), signal.signal(signal.SIGTERM, leave)
    compiled = torch.compile(fn, backend=BACKEND, dynamic=True)
    small = torch.zeros(64, 64), torch.ones(64, 64)
    compiled(*small)
    x = torch.zeros([1500 if fn is many_steps else 5000] * 2)
    total = torch.ones_like(x)
    threading.Timer(0.2, signal.pthread_kill, (threading.main_thread().ident, number)).start()
    try:
        compiled(x, total)
    except error:
        is_unfinished = bool(total.any())
        small[1].fill_(1)
        activity = watch(compiled, *small)
        print(is_unfinished, bool(activity.kernels or activity.contractions) and not small[1].any())
"""


def test_a_signal_stops_a_plan_before_its_end(backend):
    run_a_kernel(backend)
    assert in_a_process(backend, INTERRUPTED) == "True True\n" * 3


def test_same_bits_for_any_number_of_threads(backend):
    def fn(x, y):
        z = (x * y).exp()
        return z.sum(), z.sum(0), z.softmax(0), z.log_softmax(1), x.var(), z.view(4, -1).mean(1)

    compiled, args = torch.compile(fn, backend=backend), (torch.randn(700, 900), torch.randn(900))
    results = []
    for count in (1, 2, 2, 5):
        with threads(count):
            results.append(compiled(*args))
    assert watch(compiled, *args).kernels
    assert_same_bits(results[1:], results[:1] * 3)
