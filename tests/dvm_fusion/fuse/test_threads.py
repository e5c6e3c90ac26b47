"""Tensors that several threads use while a trace waits to run."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from tests.harness.compilers import fused, watch


def in_thread(fn, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(fn, *args).result(timeout=60)


@pytest.fixture(params=["eager", "fused"])
def other(request):
    """Runs a function in another thread, which may be recording too."""
    return lambda fn, *args: in_thread(fused(fn) if request.param == "fused" else fn, *args)


@pytest.mark.parametrize(
    "read",
    [lambda y: y + 1, lambda y: torch.cat([y, y]), lambda y: torch.tensor(y.tolist()), lambda y: y.sort()[0]],
)
def test_another_thread_reads_a_result(other, read):
    x = torch.randn(6, 40)
    ours = fused(lambda x: other(read, (x * 2).t()[1:]) * 2)
    for _ in range(2):
        torch.testing.assert_close(ours(x), read((x * 2).t()[1:]) * 2)
    assert watch(ours, x).kernels


@pytest.mark.parametrize("make", [torch.Tensor, nn.Parameter])
@pytest.mark.parametrize("write", [lambda x: x.add_(1), lambda x: x.data.add_(1), lambda x: x[:].add_(1)])
def test_another_thread_writes_an_operand(other, make, write):
    @fused
    def fn(x):
        y = x * 2
        other(torch.no_grad()(write), x)
        return y, x * 2

    x = make(torch.ones(9))
    for value in (2, 4):
        activity = watch(fn, x)
        assert [each.tolist() for each in activity.result] == [[value] * 9, [value + 2] * 9]
        assert activity.kernels
        assert type(x) is make


def through_a_new_thread(work):
    return lambda: ((thread := threading.Thread(target=work)).start(), thread.join())


def through_a_pool(work):
    pool = ThreadPoolExecutor(1)
    pool.submit(int).result()  # its thread is now waiting
    return lambda: (pool.submit(work), pool.shutdown())


def waiting_on(make, signal, wait):
    def through(work):
        made = make()
        (thread := threading.Thread(target=lambda: (wait(made), work()))).start()
        return lambda: (signal(made), thread.join())

    return through


@pytest.mark.parametrize(
    "through",
    [
        through_a_new_thread,
        through_a_pool,
        waiting_on(queue.Queue, lambda q: q.put(0), lambda q: q.get(timeout=60)),
        waiting_on(threading.Event, lambda e: e.set(), lambda e: e.wait(60)),
        waiting_on(lambda: threading.Semaphore(0), lambda s: s.release(), lambda s: s.acquire(timeout=60)),
    ],
)
def test_a_signalled_thread_uses_a_view_from_before_the_call(through):
    x = torch.ones(9)
    view, seen, start = x[2:], [], threading.Thread.start
    hand_over = through(lambda: (seen.append(view.tolist()), view.add_(1)))

    def fn():
        y = x.mul_(3) * 2
        hand_over()
        return y.tolist(), (x * 2).tolist()

    activity = watch(fused(fn))
    assert (activity.result, seen) == (([6] * 9, [6] * 2 + [8] * 7), [[3] * 7])
    assert activity.kernels
    assert threading.Thread.start is start


def test_another_thread_reads_an_updated_parameter(other):
    weight = nn.Parameter(torch.ones(9))

    @torch.no_grad()
    def fn():
        weight.mul_(3)
        return other(lambda: (weight + 1).tolist())

    assert fused(fn)() == [4] * 9
    assert type(weight) is nn.Parameter


def test_threads_share_one_fused_model():
    model = nn.Sequential(nn.Conv1d(8, 16, 3), nn.BatchNorm1d(16), nn.GELU(), nn.Conv1d(16, 8, 1)).eval()
    ours, batches = fused(model), [torch.randn(2, 8, 500 + n % 7) for n in range(60)]

    def serve(x):
        with torch.no_grad():
            return ours(x)

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(serve, batches))
    torch.testing.assert_close(results, [model(x) for x in batches])
    assert {type(x) for x in (*results, *batches, *model.buffers())} == {torch.Tensor}
    assert watch(serve, batches[0]).contractions
