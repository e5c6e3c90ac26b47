"""Timing contenders in turns, after checking their results."""

import statistics
import sys
import time

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

EAGER, STOCK, COPY = "eager", "inductor", "copy"


def seconds(fn, args, calls):
    fn(*args)  # refill the caches that the previous contender emptied
    start = time.perf_counter()
    for _ in range(calls):
        fn(*args)
    return (time.perf_counter() - start) / calls


def settle():
    """Until the previous contender's threads have stopped spinning."""
    time.sleep(0.02)


def in_turns(timers, rounds):
    """Each timer's result in each round, after a round that warms up."""
    times = {name: [] for name in timers}
    for turn in range(rounds + 1):
        for name in list(timers)[:: 1 if turn % 2 else -1]:
            settle()
            times[name] += [timers[name]()][: bool(turn)]
    return times


def check_model(name, got, fn, args):
    """Against the largest value of all, because some gradients are only noise."""
    got, eager = (torch.cat([t.flatten() for t in tree_leaves(r)]) for r in (got, fn(*args)))
    if not (error := (got - eager).abs().max()) <= 2e-5 * eager.abs().max():
        sys.exit(f"{name}: error {error:.3g} in values of up to {eager.abs().max():.3g}")


def check_kernel(name, got, fn, args):
    """Fail unless `got` is about as near to the exact result as eager is."""
    wide = tree_map_only(torch.Tensor, lambda t: t.double() if t.is_floating_point() else t, args)
    for g, e, x in zip(*map(tree_leaves, (got, fn(*args), fn(*wide))), strict=True):
        if (g.shape, g.dtype) != (e.shape, e.dtype):
            sys.exit(f"{name}: {g.dtype}{list(g.shape)} where eager has {e.dtype}{list(e.shape)}")
        x = x.double()
        allowed = 4 * (e - x).abs().max() + 32 * torch.finfo(torch.float32).eps * x.abs().max()
        error = (g - x).abs().max()
        if not error <= allowed:
            sys.exit(f"{name}: error {error:.3g} above {allowed:.3g}")


def compiled(forward, contender, dynamic=None):
    """A contender is "fuse", a backend, "BACKEND:frozen", "BACKEND:drawing" or "inductor_npu:TIER".

    "inductor_npu:tuned" has mode="max-autotune".
    """
    backend, _, variant = contender.partition(":")
    if backend == "fuse":
        import dvm_fusion

        return dvm_fusion.fuse(forward)

    def call(*args):
        return forward(*args)

    # A code object of its own, so that no contender pays for another's guards.
    call.__code__ = call.__code__.replace(co_name=f"call_{backend}_{variant}")
    if variant == "tuned":
        return torch.compile(call, backend=backend, dynamic=dynamic, mode="max-autotune")
    variants = {"": None, "frozen": {"freezing": True}, "drawing": {"fallback_random": False}}
    options = variants.get(variant, {"tier": variant})
    return torch.compile(call, backend=backend, dynamic=dynamic, options=options)


def plain_copy(fn, args):
    """Moves as many bytes as the kernel reads and writes, between buffers that exist already."""
    moved = sum(tensor.nbytes for tensor in tree_leaves((args, fn(*args))))
    source, target = torch.ones(2, moved // 8)
    return lambda *_: target.copy_(source)


def with_backward(fn, parameters):
    return (lambda *args: torch.autograd.grad(fn(*args), parameters)) if parameters else fn


def race(name, workload, backends, check, *, rounds, warmup, dynamic=False, other_args=None):
    """Each contender's time in each round. Eager and stock Inductor always take part."""
    forward, args, parameters = workload
    torch.compiler.reset()
    eager = with_backward(forward, parameters)
    contenders = {EAGER: eager}
    for contender in (STOCK, *backends):
        if contender == COPY:
            contenders[COPY] = plain_copy(eager, args)
            continue
        fn = contenders[contender] = with_backward(compiled(forward, contender, dynamic), parameters)
        result = fn(*args)
        if contender == STOCK:
            continue
        check(name, result, eager, args)
        if other_args:
            check(name, fn(*other_args), eager, other_args)
        deadline = time.perf_counter() + warmup
        while time.perf_counter() < deadline:
            fn(*args)
        check(name, fn(*args), eager, args)
    calls = max(1, int(0.01 / seconds(contenders[STOCK], args, 3)))
    times, others = {contender: [] for contender in contenders}, [STOCK, *backends]
    for turn in range(rounds):
        first = turn % len(others)  # following eager is a handicap
        for contender in (EAGER, *others[first:], *others[:first]):
            times[contender].append(seconds(contenders[contender], args, calls))
    return times


def speedup(times, contender, over=STOCK):
    return statistics.median(a / b for a, b in zip(times[over], times[contender], strict=True))
