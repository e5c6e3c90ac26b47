"""Applying and removing the patch, among other tools' patches and faults."""

import functools
import gc
import inspect
import io
import sys
import threading
import types
from unittest import mock

import cloudpickle
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import mstx_patch
from mstx_patch import apply_mstx_patch, remove_mstx_patch
from mstx_patch._observe import steps as _steps
from mstx_patch._observe.intercept import Patches, Probe
from tests.harness.processes import run_python

from .snapshot import snapshot
from .support import counts, make_model, ranges, train


def save_something():
    torch.save(1, io.BytesIO())


def test_removal_leaves_everything_as_it_was(trace):
    train(1)
    before, threads = snapshot(), set(threading.enumerate())
    with apply_mstx_patch(trace):
        train(1)
        assert snapshot() != before
    assert snapshot() == before
    assert set(threading.enumerate()) <= threads


def test_module_call_is_never_touched(trace):
    def machinery():
        functions = [torch.nn.Module.__call__, torch.nn.Module._call_impl]
        hooks = [
            dict(value)
            for name, value in vars(torch.nn.modules.module).items()
            if name.startswith("_global_") and isinstance(value, dict)
        ]
        return [(each, each.__code__) for each in functions], hooks

    before = machinery()
    with apply_mstx_patch(trace, model="auto"):
        model = train(2)
        assert machinery() == before
        assert not model._forward_hooks and not model._forward_pre_hooks


def test_functions_keep_their_identity_signature_and_source(trace):
    def described():
        functions = [torch.save, torch.load, torch.autograd.backward, dist.isend, dist.all_reduce]
        return [(each, inspect.signature(each), inspect.getsource(each), each.__doc__) for each in functions]

    before = described()
    with apply_mstx_patch(trace):
        assert described() == before
        with pytest.raises(TypeError, match=r"save\(\) missing 1 required positional argument: 'f'"):
            torch.save(1)


def test_repeating_either_call_is_harmless(trace):
    remove_mstx_patch()
    apply_mstx_patch(trace)
    apply_mstx_patch(trace)
    save_something()
    remove_mstx_patch()
    remove_mstx_patch()
    save_something()
    assert counts(trace) == {"save_checkpoint": 1}


def test_only_the_block_that_applied_the_patch_removes_it(trace):
    with apply_mstx_patch(trace):
        with apply_mstx_patch():
            save_something()
        save_something()
    save_something()
    assert counts(trace) == {"save_checkpoint": 2}


def test_other_options_for_a_patch_already_applied_get_a_warning(trace, tmp_path):
    with apply_mstx_patch(trace), pytest.warns(UserWarning, match="already applied"):
        apply_mstx_patch(tmp_path / "other")
    assert not (tmp_path / "other").exists()


def test_the_default_folder_is_fixed_when_applied_and_none_means_no_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with apply_mstx_patch(None):
        train(1)
    assert not list(tmp_path.iterdir())
    with apply_mstx_patch():
        monkeypatch.chdir(tmp_path.parent)
        save_something()
    assert counts(tmp_path / "mstx_trace") == {"save_checkpoint": 1}


@pytest.mark.parametrize("style", ["wraps", "bare", "partial"])
@pytest.mark.parametrize(
    "order", ["+us +them -them -us", "+us +them -us -them", "+them +us -them -us", "+them +us -us -them"]
)
def test_another_tools_patch_works_beside_ours_in_any_order(trace, monkeypatch, order, style):
    original, theirs = torch.save, mock.Mock()

    def wrapper(*args):
        theirs()
        return original(*args)

    wrapper = {"wraps": functools.wraps(original), "bare": lambda same: same, "partial": functools.partial}[
        style
    ](wrapper)
    actions = {
        "+us": lambda: apply_mstx_patch(trace),
        "-us": remove_mstx_patch,
        "+them": lambda: monkeypatch.setattr(torch, "save", wrapper),
        "-them": lambda: monkeypatch.setattr(torch, "save", original),
    }
    order = order.split()
    for action in order:
        actions[action]()
        save_something()
    assert theirs.call_count == order.index("-them") - order.index("+them")
    assert counts(trace) == {"save_checkpoint": order.index("-us") - order.index("+us")}
    assert torch.save is original


def test_a_scripts_classes_can_be_sent_by_value_without_us(trace):
    with apply_mstx_patch(trace):

        class Loader(DataLoader):
            def __iter__(self):
                yield 5

        class Optimizer(torch.optim.Optimizer):
            def step(self):
                return 6

        Optimizer(make_model().parameters(), {})
        sent = cloudpickle.dumps((Loader, Optimizer))
    del Loader, Optimizer
    gc.collect()  # Or cloudpickle would hand the same classes back.
    loader, optimizer = cloudpickle.loads(sent)
    assert list(loader([])) == [5]
    assert optimizer(make_model().parameters(), {}).step() == 6


def test_a_module_imported_later_is_observed_and_keeps_its_loader(trace, tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "safetensors.torch", raising=False)
    monkeypatch.setattr("safetensors.torch", None, raising=False)
    with apply_mstx_patch(trace):
        from safetensors.torch import save_file

        save_file({"a": torch.ones(1)}, tmp_path / "state")
    assert counts(trace) == {"save_checkpoint": 1}
    assert type(sys.modules["safetensors.torch"].__loader__).__name__ == "SourceFileLoader"


@st.composite
def signatures_and_calls(draw):
    only, either, keyword = (draw(st.integers(0, 2)) for _ in range(3))
    rest, more = draw(st.booleans()), draw(st.booleans())
    required = draw(st.integers(0, only + either))
    parts = [f"p{index}" + f"={-index}" * (index >= required) for index in range(only + either)]
    parts[only:only] = ["/"] * bool(only)
    parts += ["*rest"] if rest else ["*"] * bool(keyword)
    parts += [f"k{index}" + "=9" * draw(st.booleans()) for index in range(keyword)] + ["**more"] * more
    keywords = draw(st.dictionaries(st.sampled_from(["p0", "p2", "k0", "k1", "self", "args"]), st.just(7)))
    return ", ".join(parts), range(draw(st.integers(0, 5))), keywords


@settings(derandomize=True, deadline=None, max_examples=200)
@given(signatures_and_calls())
def test_an_observed_function_binds_its_arguments_as_before(case):
    parameters, args, kwargs = case
    scope = {}
    exec(f"def make(free):\n  def f({parameters}): return free, locals()\n  return f", scope)
    owner = types.SimpleNamespace(f=scope["make"]("cell"))

    def outcome():
        try:
            return owner.f(*args, **kwargs)
        except TypeError as error:
            return str(error)

    expected, seen, patches = outcome(), [], Patches()
    patches.observe(owner, "f", Probe(before=lambda *call: seen.append(call)))
    assert outcome() == expected
    patches.undo()
    assert outcome() == expected
    assert len(seen) == (not isinstance(expected, str))


def test_a_fault_in_a_probe_is_logged_once_and_the_job_goes_on(trace, monkeypatch, faults):
    monkeypatch.setattr(_steps.Steps, "end", lambda *_: 1 / 0)
    with apply_mstx_patch(trace):
        recorded = train(3)
    torch.testing.assert_close(recorded.state_dict(), train(3).state_dict())
    assert len(ranges(trace, "optimizer")) == 3
    (fault,) = faults()
    assert "ZeroDivisionError" in fault


def test_a_part_of_torch_that_has_moved_costs_only_its_own_ranges(trace, monkeypatch, faults):
    with monkeypatch.context() as moved:
        moved.delattr(torch.utils.data.dataloader, "_BaseDataLoaderIter")
        apply_mstx_patch(trace)
    train(2)
    remove_mstx_patch()
    assert counts(trace)["step"] == 2
    assert len(faults()) == 1 and "data loaders" in faults()[0]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"output_dir": 5}, "output_dir must be a path"),
        ({"output_dir": __file__}, "it is not a folder"),
        ({"model": "model"}, "model must be an nn.Module"),
        ({"steps": (5, 5)}, "first < stop"),
        ({"steps": (-1, 5)}, "0 <= first"),
        ({"steps": 5}, r"steps must be \(first, stop\)"),
        ({"signal": "USR3"}, "not a signal"),
        ({"signal": "SIGKILL"}, "SIGKILL cannot switch"),
        ({"paused": True}, "needs a signal"),
        ({"max_mb": 0}, "at least 1 MB"),
        ({"max_mb": float("nan")}, "at least 1 MB"),
    ],
)
def test_a_bad_option_is_named_and_changes_nothing(trace, options, complaint):
    before = snapshot()
    with pytest.raises((TypeError, ValueError, OSError), match=complaint):
        apply_mstx_patch(**{"output_dir": trace} | options)
    assert snapshot() == before
    assert not trace.exists()


def test_importing_the_package_changes_nothing():
    run_python(
        "-c",
        "from tests.mstx_patch.snapshot import snapshot; before = snapshot()\n"
        "from mstx_patch import *; assert snapshot() == before",
    )


def test_the_public_names():
    public = ["annotate", "apply_mstx_patch", "mark", "range_end", "range_start", "remove_mstx_patch"]
    assert [name for name in dir(mstx_patch) if not name.startswith("_")] == mstx_patch.__all__ == public
