"""The memory that plans keep between calls."""

import concurrent.futures
import os
import re
import threading

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import dvm_fusion
from dvm_fusion._loader import LoadedPlan
from dvm_fusion._options import Options
from tests.harness.compilers import assert_same_bits, watch
from tests.harness.processes import run_python

from .test_plan import plan_of

ROW = 64 * 4  # bytes


@pytest.fixture(autouse=True)
def empty_arena():
    dvm_fusion.empty_cache()


def layers(x, weight):
    for _ in range(5):
        x = (x @ weight).tanh()
    return x.sum(-1)


def arguments(rows):
    return torch.randn(rows, 64), torch.randn(64, 64) / 8


def loaded(fn=layers, **options):
    return LoadedPlan(plan_of(fn, *arguments(9), dynamic=True), Options(**options))


def allocations(fn, *args):
    with torch.profiler.profile(profile_memory=True) as profile:
        fn(*args)
    events = profile.profiler.kineto_results.events()
    return [event.nbytes() for event in events if event.name() == "[memory]" and event.nbytes() > 0]


def test_only_results_are_allocated_and_two_buffers_serve_all_layers():
    compiled, args = torch.compile(layers, backend="dvm"), arguments(100)
    torch.testing.assert_close(watch(compiled, *args).result, layers(*args))
    assert allocations(compiled, *args) == [100 * 4]
    assert dvm_fusion.arena_bytes() == 2 * 100 * ROW


def test_it_grows_with_the_sizes_and_can_be_emptied():
    run = loaded()
    for rows, held in [(10, 10), (9000, 9000), (10, 9000)]:
        args = arguments(rows)
        torch.testing.assert_close(run(*args), layers(*args))
        assert dvm_fusion.arena_bytes() == 2 * held * ROW
    dvm_fusion.empty_cache()
    assert dvm_fusion.arena_bytes() == 0
    torch.testing.assert_close(run(*args), layers(*args))
    assert dvm_fusion.arena_bytes() == 2 * 10 * ROW


def test_emptying_gives_the_memory_back_to_the_system():
    def resident():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    run = loaded(lambda x, weight: (x.double() @ weight.double()).sum(-1))  # ATen gets tensors over the arena
    run(*arguments(40_000))
    before, held = resident(), dvm_fusion.arena_bytes()
    dvm_fusion.empty_cache()
    assert before - resident() > 0.9 * held > 30e6


@pytest.mark.parametrize(("megabytes", "buffers"), [(0, 0), (0.3, 1), (0.6, 2)])
def test_what_does_not_fit_the_limit_is_allocated(megabytes, buffers):
    args = arguments(1000)
    assert_same_bits(loaded(arena_mb=megabytes)(*args), loaded(arena_mb=0)(*args))
    assert dvm_fusion.arena_bytes() == buffers * 1000 * ROW


def test_threads_get_arenas_of_their_own_within_one_limit():
    run, calls = loaded(arena_mb=1), [arguments(rows) for rows in (700, 900, 1100, 1300) * 3]
    expected = [run(*args) for args in calls]
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        assert_same_bits(list(pool.map(lambda args: run(*args), calls * 10)), expected * 10)
    assert 0 < dvm_fusion.arena_bytes() <= 1e6


class Interrupting(TorchDispatchMode):
    """Calls `interrupt` with cumsum's operand, while the plan has live values in its arena."""

    def __init__(self, interrupt):
        super().__init__()
        self.interrupt = interrupt

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.cumsum.default:
            self.interrupt(args[0])
        return op(*args, **kwargs or {})


def around_cumsum(x, weight):
    y = (x @ weight).tanh()
    return (y.cumsum(0) + y).sum(-1)


@pytest.mark.usefixtures("cumsum_in_aten")
def test_plan_can_be_entered_again_and_the_arena_emptied_during_a_call():
    run, outer, inner = loaded(around_cumsum), arguments(20), arguments(20)
    expected, results = [run(*inner), run(*outer)], []
    with Interrupting(lambda _: (results.append(run(*inner)), dvm_fusion.empty_cache())):
        results.append(run(*outer))
    assert_same_bits(results, expected)


@pytest.mark.usefixtures("cumsum_in_aten")
def test_tensor_over_an_emptied_arena_can_still_be_read():
    run, kept = loaded(around_cumsum), []
    with Interrupting(kept.append):
        run(*arguments(20))
    del run
    dvm_fusion.empty_cache()
    assert kept[0].abs().sum() == 0


@pytest.mark.usefixtures("cumsum_in_aten")
def test_fork_while_another_thread_is_in_a_call():
    run, args, inside, done = loaded(around_cumsum), arguments(8), threading.Event(), threading.Event()
    expected = run(*args)

    def paused():
        with Interrupting(lambda _: (inside.set(), done.wait())):
            return run(*args)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        result = pool.submit(paused)
        inside.wait()
        if not (child := os.fork()):
            os._exit(run(*args).tolist() != expected.tolist() or run(args[0] * 2, args[1]) is None)
        status = os.waitpid(child, 0)[1]
        done.set()
    assert status == 0
    assert_same_bits(result.result(), expected)


def test_calls_in_and_out_of_inference_mode():
    run, args = loaded(lambda x, weight: layers(x.double(), weight.double())), arguments(5)
    with torch.inference_mode():
        expected = run(*args)
    assert_same_bits(run(*args), expected)


def test_arena_that_cannot_be_allocated_says_so():
    script = """
import resource, torch
compiled = torch.compile(lambda x: (x @ x.T).sum(), backend="dvm", dynamic=True, options={"arena_mb": 1e6})
compiled(torch.ones(50, 40))
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 30),) * 2)
try:
    compiled(torch.ones(40_000, 40))
except MemoryError as error:
    print(error)
print(compiled(torch.ones(50, 40)).item())
"""
    message, result = run_python("-c", script).stdout.splitlines()
    assert re.search(r"refused \d{10} bytes for the arena.*'arena_mb'", message) and result == "100000.0"
