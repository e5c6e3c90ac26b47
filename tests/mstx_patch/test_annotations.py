"""The user's own ranges."""

import asyncio
import gc
import inspect
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Dataset

from mstx_patch import annotate, apply_mstx_patch, mark, range_end, range_start, remove_mstx_patch
from mstx_patch._record import recorder as _recorder

from .support import contains, counts, events, in_fork, make_model, ranges, summary, train


def test_blocks_nest_and_carry_their_domain(trace):
    with apply_mstx_patch(trace):
        for _ in range(2):
            with annotate("outer"), annotate("outer", domain="mine"):
                mark("here", domain="mine")
    outer, inner, *again = ranges(trace)
    assert contains(outer, inner)
    assert [event["cat"] for event in (outer, inner, *again)] == ["default", "mine"] * 2
    assert summary(trace)["marks"] == {"mine/here": 2}


def test_a_decorator_made_before_the_patch_keeps_the_function_and_may_recurse(trace):
    @annotate()
    def factorial(n):
        """Its words."""
        return n * factorial(n - 1) if n else 1

    @annotate
    def bare():
        raise KeyError

    named = annotate("named", domain="mine")(abs)
    with apply_mstx_patch(trace):
        assert (factorial(3), named(-2), annotate("named", domain="mine")(abs)(-3)) == (6, 2, 3)
        with pytest.raises(KeyError):
            bare()
    assert counts(trace) == {"factorial": 4, "named": 2, "bare": 1}
    assert (factorial.__name__, factorial.__doc__) == ("factorial", "Its words.")


def test_a_decorated_generator_or_coroutine_is_timed_while_it_runs(trace):
    @annotate()
    def generate():
        with annotate("generating"):
            yield 1

    @annotate()
    async def wait():
        with annotate("waiting"):
            await asyncio.sleep(0)
        return 2

    with apply_mstx_patch(trace):
        assert (list(generate()), asyncio.run(wait())) == ([1], 2)
    first, in_first, second, in_second = ranges(trace)
    assert contains(first, in_first) and contains(second, in_second)
    assert inspect.isgeneratorfunction(generate) and inspect.iscoroutinefunction(wait)


def test_one_object_may_be_open_twice_and_on_many_threads(trace):
    shared, together = annotate("shared"), threading.Barrier(4, timeout=60)

    def work(_):
        for _ in range(200):
            with shared, shared:
                together.wait()
        return threading.get_native_id()

    with apply_mstx_patch(trace), ThreadPoolExecutor(4) as pool:
        tids = list(pool.map(work, range(4)))
    found = ranges(trace)
    for tid in tids:
        own = [event for event in found if event["tid"] == tid]
        assert len(own) == 400
        assert all(map(contains, own[::2], own[1::2]))


def test_a_block_in_a_generator_may_end_on_another_thread(trace):
    def generate():
        with annotate("travelling"):
            yield

    with apply_mstx_patch(trace), ThreadPoolExecutor(1) as pool:
        next(generator := generate())
        pool.submit(list, generator).result()
        mark("later")
    (travelling,) = ranges(trace)
    (later,) = [event for event in events(trace) if event["ph"] == "i"]
    assert travelling["ts"] + travelling["dur"] <= later["ts"]


def test_ranges_by_id_may_overlap_and_end_on_any_thread(trace):
    with apply_mstx_patch(trace), ThreadPoolExecutor(1) as pool:
        first, second = range_start("first"), range_start("second", None, "mine")
        pool.submit(range_end, first).result()
        range_end(second, "mine")
        range_end(second, "mine")
    assert 0 < first < second
    first, second = ranges(trace)
    assert first["ts"] < second["ts"] < first["ts"] + first["dur"] < second["ts"] + second["dur"]


def test_removal_closes_what_is_open(trace):
    apply_mstx_patch(trace)
    range_id = range_start("by id")
    with annotate("block"):
        remove_mstx_patch()
    range_end(range_id)
    assert counts(trace) == {"by id": 1, "block": 1}


def test_without_the_patch_nothing_is_kept():
    with annotate("block"):
        mark("mark")
        assert range_start("by id") == 0
        range_end(0)
    assert _recorder.recorder.events == []


def test_ranges_that_are_never_ended_do_not_pile_up(trace, monkeypatch, faults):
    monkeypatch.setattr(_recorder, "MAX_UNENDED_RANGES", 10)
    with apply_mstx_patch(trace):
        for _ in range(100):
            range_start("forgotten")
        assert len(_recorder.recorder._unended) <= 10
    assert counts(trace) == {"forgotten": 100}
    assert "range_end" in faults()[0]


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda: mark(""), "message is ''"),
        (lambda: mark("a", domain=None), "domain is None"),
        (lambda: range_start(5), "message is 5"),
        (lambda: range_end(None), r"range_end\(None\)"),
        (lambda: annotate(["a"]).__enter__(), r"message is \['a'\]"),
        (lambda: annotate().__enter__(), "message is ''"),
    ],
)
def test_a_bad_argument_warns_at_the_users_line_and_records_nothing(trace, call, complaint):
    with apply_mstx_patch(trace), pytest.warns(UserWarning, match=complaint) as caught:
        assert not call()
    assert caught[0].filename == __file__
    assert counts(trace) == {}


TEXT = st.text(st.characters() | st.sampled_from('%"\\\n,]\0\ud800'), min_size=1)


@settings(derandomize=True, deadline=None, max_examples=10)
@given(st.lists(st.tuples(TEXT, TEXT), min_size=10, max_size=30))
def test_any_text_comes_back_as_it_went_in(tmp_path_factory, names):
    trace = tmp_path_factory.mktemp("trace")
    with apply_mstx_patch(trace):
        for message, domain in names:
            with annotate(message, domain=domain):
                pass
    assert [(event["name"], event["cat"]) for event in ranges(trace)] == names


def test_a_huge_name_is_cut(trace):
    with apply_mstx_patch(trace), annotate("x" * 10**6):
        pass
    assert counts(trace) == {"x" * 1024: 1}


def test_a_forked_child_records_its_own_ranges_and_none_of_the_parents(trace):
    def child():
        range_end(inherited)
        with annotate("child"):
            gc.collect(0)
        optimizer = torch.optim.SGD([torch.ones(1)])
        for _ in range(9):  # The parent's optimizer is alive, so this one leads from its eighth step.
            optimizer.step()

    with apply_mstx_patch(trace), annotate("open in the parent"):
        model = make_model()
        train(1, model, leader := torch.optim.SGD(model.parameters()))
        inherited = range_start("by id")
        pid = in_fork(child)
        in_fork(lambda: gc.collect(0))
        del leader
    owners = [(event["name"], event["pid"]) for event in ranges(trace) if event["cat"] == "default"]
    assert owners == [("open in the parent", os.getpid()), ("by id", os.getpid()), ("child", pid)]
    assert [step["pid"] for step in ranges(trace, "step")] == [os.getpid(), pid, pid]
    assert sorted(json.loads(file.read_text())[0]["pid"] for file in trace.iterdir()) == sorted(
        [os.getpid(), pid]
    )


class Annotated(Dataset):
    def __len__(self):
        return 6

    @annotate("decode")
    def __getitem__(self, index):
        return index


def test_ranges_in_loader_workers_arrive_as_background(trace):
    with apply_mstx_patch(trace):
        list(DataLoader(Annotated(), num_workers=2))
    result = summary(trace)
    assert result["phases"]["decode (background)"]["count"] == 6
    assert (len(result["ranks"]), result["notes"]) == (1, [])
