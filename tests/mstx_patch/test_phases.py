"""Which calls become which ranges."""

import functools
import gc
import io
import pickle
import threading
import time

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import load, save
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, IterableDataset

from mstx_patch import annotate, apply_mstx_patch
from tests.harness.processes import run_python

from .support import contains, counts, make_loader, make_model, ranges, summary, train

PAUSE = 0.02
PAUSE_US = PAUSE * 1e6


def test_a_plain_loop_gets_its_phases_in_order_and_learns_the_same(trace):
    with apply_mstx_patch(trace):
        recorded = train(3)
    phases = [event["name"] for event in ranges(trace) if event["name"] != "step"]
    assert phases == ["dataloader", *["dataloader", "backward", "optimizer"] * 3, "dataloader"]
    assert [step["args"]["step"] for step in ranges(trace, "step")] == [0, 1, 2]
    torch.testing.assert_close(recorded.state_dict(), train(3).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}])
def test_each_epoch_has_a_start_each_batch_and_an_end(trace, options):
    with apply_mstx_patch(trace):
        loader = make_loader(3, **options)
        assert [len(list(loader)) for _ in range(2)] == [3, 3]
    assert counts(trace) == {"dataloader": 2 * (1 + 3 + 1)}
    assert len(list(trace.iterdir())) == 1


class SlowToStart(IterableDataset):
    def __iter__(self):
        time.sleep(PAUSE)
        return iter(range(2))


def test_a_loaders_start_up_is_timed(trace):
    with apply_mstx_patch(trace):
        iter(DataLoader(SlowToStart()))
    (start,) = ranges(trace)
    assert start["dur"] >= PAUSE_US


def test_an_iterator_made_before_the_patch_is_timed(trace):
    batches = iter(make_loader(2))
    with apply_mstx_patch(trace):
        next(batches)
    assert counts(trace) == {"dataloader": 1}


def slowly(batch):
    time.sleep(PAUSE)
    return batch


def subclass(style):
    class Generator(DataLoader):
        def __iter__(self):
            for batch in super().__iter__():
                yield slowly(batch)

    class Mapped(DataLoader):
        def __iter__(self):
            return map(slowly, super().__iter__())

    class OwnIterator(DataLoader):
        def __iter__(self):
            self.batches = super().__iter__()
            return self

        def __next__(self):
            return slowly(next(self.batches))

    class Derived(torch.utils.data.dataloader._SingleProcessDataLoaderIter):
        def __next__(self):
            return slowly(super().__next__())

    class DerivedIterator(DataLoader):
        def _get_iterator(self):
            return Derived(self)

    return locals()[style]


@pytest.mark.parametrize("defined", ["before", "after"])
@pytest.mark.parametrize("style", ["Generator", "Mapped", "OwnIterator", "DerivedIterator"])
def test_a_subclass_is_timed_once_with_its_own_work(trace, style, defined):
    early = subclass(style)
    with apply_mstx_patch(trace):
        loader = (early if defined == "before" else subclass(style))(range(3))
        assert [int(batch) for batch in loader] == [0, 1, 2]
    found = ranges(trace)
    assert len(found) == 5
    assert all(batch["dur"] >= PAUSE_US for batch in found[1:4])
    assert [int(batch) for batch in loader] == [0, 1, 2]


def test_leaving_a_generator_subclass_early_closes_it(trace):
    closed = []

    class Loader(DataLoader):
        def __iter__(self):
            try:
                yield from super().__iter__()
            finally:
                closed.append(True)

    with apply_mstx_patch(trace):
        for _ in Loader(range(3)):
            break
        assert closed == [True]


class Failing(Dataset):
    def __init__(self, error):
        self.error = error

    def __len__(self):
        return 1

    def __getitem__(self, index):
        raise self.error

    def __reduce__(self):
        raise self.error


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt, SystemExit])
def test_ranges_close_when_the_call_raises_and_later_ones_are_recorded(trace, error):
    def fail(*_):
        raise error

    model = make_model()
    model[0].register_forward_hook(fail)
    weight = torch.ones(1, requires_grad=True)
    weight.register_hook(fail)
    calls = {
        "dataloader": functools.partial(next, iter(DataLoader(Failing(error)))),
        "save_checkpoint": lambda: torch.save(Failing(error), io.BytesIO()),
        "forward": lambda: model(torch.ones(4)),
        "backward": lambda: (weight * 2).backward(),
        "optimizer": lambda: torch.optim.SGD([weight]).step(fail),
    }
    with apply_mstx_patch(trace, model=model):
        for call in calls.values():
            with pytest.raises(error):
                call()
        with annotate("later"):
            torch.save(0, io.BytesIO())
    *failed, later, saved = ranges(trace)
    assert [event["name"] for event in failed] == [*calls, "closure"]
    assert all(event["ts"] + event["dur"] <= later["ts"] for event in failed)
    assert saved["name"] == "save_checkpoint"


STATE = {"a": torch.ones(3), "b": torch.zeros(2)}
captured_save = functools.partial(torch.save, STATE)


def save_distributed(path):
    dcp.save(STATE, storage_writer=dcp.FileSystemWriter(path, thread_count=2), no_dist=True)


def load_distributed(path):
    state = {name: torch.empty_like(value) for name, value in STATE.items()}
    dcp.load(state, checkpoint_id=path, no_dist=True)
    return state


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    ("write", "read"),
    [
        (lambda path: torch.save(STATE, path), lambda path: torch.load(path)),
        (lambda path: save(obj=STATE, f=path), load),
        (captured_save, torch.serialization.load),
        (lambda path: torch.save(STATE, path, _use_new_zipfile_serialization=False), load),
        (functools.partial(safetensors.torch.save_file, STATE), safetensors.torch.load_file),
        (save_distributed, load_distributed),
    ],
    ids=["attribute", "from-import", "captured", "legacy", "safetensors", "distributed"],
)
def test_a_checkpoint_is_one_range_however_it_is_made(trace, tmp_path, write, read):
    with apply_mstx_patch(trace):
        write(tmp_path / "state")
        torch.testing.assert_close(read(tmp_path / "state"), STATE)
    assert [event["name"] for event in ranges(trace)] == ["save_checkpoint", "load_checkpoint"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_model_is_a_checkpoint(trace, tmp_path):
    with apply_mstx_patch(trace):
        torch.jit.save(torch.jit.script(make_model()), tmp_path / "model")
        torch.jit.load(tmp_path / "model")
    assert counts(trace) == {"save_checkpoint": 1, "load_checkpoint": 1}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_an_asynchronous_save_is_split_into_the_stall_and_the_background(trace, tmp_path):
    with apply_mstx_patch(trace):
        dcp.async_save(STATE, checkpoint_id=tmp_path / "state").result()
    phases = summary(trace)["phases"]
    assert phases["save_checkpoint"]["count"] == phases["save_checkpoint (background)"]["count"] == 1


class Stored(Dataset):
    def __init__(self, path):
        self.path = path

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return torch.load(self.path)


def test_pickling_a_tensor_and_reading_a_sample_are_not_checkpoints(trace, tmp_path):
    torch.save(torch.ones(2), tmp_path / "sample")
    with apply_mstx_patch(trace):
        pickle.loads(pickle.dumps(torch.ones(2)))
        for workers in (0, 1):
            list(DataLoader(Stored(tmp_path / "sample"), num_workers=workers))
    assert counts(trace) == {"dataloader": 8}


def test_threads_that_save_at_once_each_get_their_range(trace):
    both_inside = threading.Barrier(2, timeout=60)

    class Meeting:
        def __reduce__(self):
            both_inside.wait()
            return int, ()

    threads = [threading.Thread(target=torch.save, args=(Meeting(), io.BytesIO())) for _ in range(2)]
    with apply_mstx_patch(trace):
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert sorted(event["tid"] for event in ranges(trace)) == sorted(thread.native_id for thread in threads)


def test_backward_within_backward_is_one_range(trace):
    inputs = torch.ones(4, requires_grad=True)
    with apply_mstx_patch(trace):
        checkpoint(make_model(), inputs, use_reentrant=True).sum().backward()
        torch.autograd.backward([inputs.sum()])
    assert counts(trace) == {"forward": 1, "step": 1, "backward": 2}


# Past a depth of 60 the engine goes on in a thread of its own, as it always does for a device.
DEEP_BACKWARD = """
import sys, threading, torch, mstx_patch

class Nested(torch.autograd.Function):
    @staticmethod
    def forward(ctx, inputs, depth):
        ctx.depth = depth
        return inputs.clone()

    @staticmethod
    def backward(ctx, gradient):
        print(threading.get_ident())
        if ctx.depth:
            with torch.enable_grad():
                Nested.apply(torch.ones(1, requires_grad=True), ctx.depth - 1).backward()
        return gradient, None

with mstx_patch.apply_mstx_patch(sys.argv[1]):
    Nested.apply(torch.ones(1, requires_grad=True), 64).backward()
"""


def test_backward_within_backward_on_the_engines_thread_is_no_range(trace):
    # In a process of its own: once the engine has threads, forked children cannot go backward.
    threads = set(run_python("-c", DEEP_BACKWARD, trace).stdout.split())
    assert (len(threads), counts(trace)) == (2, {"backward": 1})


def test_a_collection_is_a_range_on_the_thread_that_it_stopped(trace):
    with apply_mstx_patch(trace), annotate("around"):
        gc.collect()
    (around,) = ranges(trace)
    inside = [pause for pause in ranges(trace, "gc") if contains(around, pause)]
    assert max(inside, key=lambda pause: pause["dur"])["tid"] == around["tid"]
